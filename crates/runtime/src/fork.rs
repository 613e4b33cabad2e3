//! Holds every lock across `fork`, so that a child never inherits one that another thread had taken.

use std::{
    cell::RefCell,
    sync::{Arc, MutexGuard, Once},
};

use elbowroom_core::Locked;

use crate::{
    collecting, collector,
    devices::{self, Policy},
    failure,
    helper::{self, Helper},
    install, meters, origins, pressure, recorder, seam, stderr, steps,
};

struct Held {
    _allocators: Vec<Locked<'static>>,
    _policy: MutexGuard<'static, Policy>,
    _pressure: MutexGuard<'static, pressure::State>,
    _seam: MutexGuard<'static, seam::Switch>,
    _helper: MutexGuard<'static, Option<Arc<Helper>>>,
    _meters: MutexGuard<'static, meters::Meters>,
    _marks: MutexGuard<'static, steps::Marks>,
    _origins: MutexGuard<'static, origins::Table>,
    _failures: MutexGuard<'static, failure::Failures>,
    _collecting: MutexGuard<'static, collecting::State>,
    _queues: MutexGuard<'static, recorder::Queues>,
    _installing: MutexGuard<'static, ()>,
    is_isolated: bool,
}

thread_local!(static HELD: RefCell<Option<Held>> = const { RefCell::new(None) });

/// At import, since `holders` takes locks and pauses the collector with nothing installed.
pub fn register_handlers() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers live as long as the process, since Python never unloads an extension.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

extern "C" fn before() {
    // A thread's first use of `HELD` takes the loader's lock, which must not be waited for with ours held.
    let _ = HELD.try_with(|held| held.replace(Some(take_all())));
}

/// In the order in which everyone else takes them.
fn take_all() -> Held {
    let _installing = install::installing();
    let (_helper, _pressure, _seam, _policy) = (helper::slot(), pressure::state(), seam::switch(), devices::policy());
    let (_meters, _marks, _origins, _failures) =
        (meters::meters(), steps::state(), origins::table(), failure::failures());
    let _collecting = collecting::state();
    let mut allocators: Vec<_> = devices::all().flat_map(|managed| managed.allocator.lock_unless_poisoned()).collect();
    let is_isolated = allocators.iter_mut().all(|allocator| allocator.backend().prepare_for_fork().is_ok());
    let _queues = recorder::queues();
    Held {
        _allocators: allocators,
        _policy,
        _pressure,
        _seam,
        _helper,
        _meters,
        _marks,
        _origins,
        _failures,
        _collecting,
        _queues,
        _installing,
        is_isolated,
    }
}

fn release() -> bool {
    HELD.try_with(RefCell::take).ok().flatten().is_none_or(|held| held.is_isolated)
}

extern "C" fn in_parent() {
    release();
}

extern "C" fn in_child() {
    if !release() {
        stderr::say("elbowroom: this child would share spilled tensors with its parent. Use the spawn start method\n");
        // SAFETY: it is safe after fork.
        unsafe { libc::_exit(1) };
    }
    devices::policy().start_in_child();
    recorder::queues().forget_in_child();
    seam::gate::reset_in_child();
    collecting::reset_in_child();
    collector::resume();
}
