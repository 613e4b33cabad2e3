//! Holds the binding's own locks across `fork`. The runtime looks after its own.

use std::{
    cell::RefCell,
    sync::{Arc, MutexGuard, Once},
};

use crate::{
    cpython::{
        gc,
        helper_thread::{self, Helper},
    },
    diagnostics::origins,
};

/// Neither is ever held together with another lock, so their order does not matter.
type Held = (MutexGuard<'static, Option<Arc<Helper>>>, MutexGuard<'static, origins::Table>);

thread_local!(static HELD: RefCell<Option<Held>> = const { RefCell::new(None) });

pub fn register_handlers() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers live as long as the process, since Python never unloads an extension.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(release), Some(in_child));
    });
}

extern "C" fn before() {
    // A thread's first use of `HELD` takes the loader's lock, which must not be waited for with ours held.
    let _ = HELD.try_with(|held| held.replace(Some((helper_thread::slot(), origins::table()))));
}

extern "C" fn release() {
    let _ = HELD.try_with(RefCell::take);
}

extern "C" fn in_child() {
    release();
    gc::resume();
}
