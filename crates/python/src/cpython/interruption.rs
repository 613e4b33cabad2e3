//! What can happen to Python code that Rust calls: Ctrl-C, and the end of the interpreter.

use std::{
    ffi::{c_int, c_void},
    ptr, thread,
};

use pyo3::{
    exceptions::PyException,
    ffi,
    prelude::*,
    types::{PyDict, PyTuple},
};

/// The value, for a caller that can do without it. An interrupt is not lost: Python raises it at its next chance.
pub fn unless_failed<T>(py: Python<'_>, result: PyResult<T>) -> Option<T> {
    match result {
        Err(error) if !error.is_instance_of::<PyException>(py) => {
            raise_later(error);
            None
        }
        result => result.ok(),
    }
}

/// As `unless_failed`, for work that always ends the same way. If a second try succeeds, the first error came from a signal
/// handler, so it is not lost either.
pub fn twice<T>(py: Python<'_>, work: impl Fn() -> PyResult<T>) -> Option<T> {
    let error = match work() {
        Ok(value) => return Some(value),
        Err(error) => error,
    };
    let value = unless_failed(py, work());
    if value.is_some() || !error.is_instance_of::<PyException>(py) {
        raise_later(error);
    }
    value
}

fn raise_later(error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: pending calls run once, with the GIL, and the pointer is the box from below.
        unsafe { Box::from_raw(error.cast::<PyErr>()).restore(Python::assume_attached()) };
        -1
    }
    // SAFETY: `raise` takes the box over.
    unsafe { ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(error)).cast()) };
}

/// Takes the GIL, from a callback of torch's. `Python::attach` would take it for held whenever one of our own functions is
/// further up the stack, though torch has given it up since.
pub fn with_the_gil<T>(work: impl FnOnce(Python<'_>) -> T) -> T {
    struct Held(ffi::PyGILState_STATE);
    impl Drop for Held {
        fn drop(&mut self) {
            // SAFETY: it came from the call below, on this thread.
            unsafe { ffi::PyGILState_Release(self.0) };
        }
    }
    // SAFETY: callers stop before the interpreter shuts down.
    let _held = Held(unsafe { ffi::PyGILState_Ensure() });
    Python::attach(work)
}

/// Calls code that may still be running at exit. Before Python 3.14 its thread is then ended by unwinding, which aborts
/// the process on reaching PyO3's frames. Here the thread sleeps instead, as it does from 3.14 on.
pub fn call_until_exit<'py>(
    callable: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    options: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    type Call =
        unsafe extern "C-unwind" fn(*mut ffi::PyObject, *mut ffi::PyObject, *mut ffi::PyObject) -> *mut ffi::PyObject;
    struct Sleep;
    impl Drop for Sleep {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }
    // SAFETY: the signature is the same but for the unwinding. The compiler must not see which function it is, since
    // PyO3 declares that it never unwinds.
    let call = std::hint::black_box(unsafe { std::mem::transmute::<*const (), Call>(ffi::PyObject_Call as *const ()) });
    let sleep = Sleep;
    // SAFETY: the GIL is held, and the objects are alive.
    let result = unsafe { call(callable.as_ptr(), arguments.as_ptr(), options.map_or(ptr::null_mut(), Bound::as_ptr)) };
    std::mem::forget(sleep);
    // SAFETY: the call returns a new reference, or null with an error set.
    unsafe { Bound::from_owned_ptr_or_err(callable.py(), result) }
}

pub fn call0_until_exit<'py>(callable: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    call_until_exit(callable, &PyTuple::empty(callable.py()), None)
}
