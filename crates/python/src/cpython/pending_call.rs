//! Has the main thread run a function at its next bytecode.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use elbowroom_core::Poisoned;
use elbowroom_runtime::unless_panic;
use pyo3::{exceptions::PyRuntimeError, ffi, prelude::*};

pub struct PendingCall {
    /// Its error is raised in the program.
    run: fn(Python<'_>) -> PyResult<()>,
    is_queued: AtomicBool,
}

impl PendingCall {
    pub const fn new(run: fn(Python<'_>) -> PyResult<()>) -> Self {
        Self { run, is_queued: AtomicBool::new(false) }
    }

    /// Does nothing if it is queued already. It needs no GIL, but the interpreter must not be shutting down.
    pub fn queue(&'static self) {
        let this = std::ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the function may be called without the GIL, and the pointer lasts.
        if !self.is_queued.swap(true, SeqCst) && unsafe { ffi::Py_AddPendingCall(Some(Self::call), this) } != 0 {
            self.is_queued.store(false, SeqCst);
        }
    }

    extern "C" fn call(this: *mut c_void) -> c_int {
        // SAFETY: only `queue` passes this function to Python.
        let this = unsafe { &*this.cast::<Self>() };
        this.is_queued.store(false, SeqCst);
        Python::attach(|py| {
            // A live address may have been left with no page, so the program must hear of a panic.
            let result = unless_panic(|| (this.run)(py));
            let result = result.unwrap_or_else(|| Err(PyRuntimeError::new_err(Poisoned.to_string())));
            result.map_err(|error| error.restore(py)).map_or(-1, |()| 0)
        })
    }
}
