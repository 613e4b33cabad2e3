//! Python's collector: keeping it from starting by itself, and searching its objects.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::{
    ffi,
    prelude::*,
    types::{PyList, PyType},
};

use super::helper_thread;

/// Whether a pause has switched the collector off. Only a holder of the GIL touches it.
static IS_PAUSED: AtomicBool = AtomicBool::new(false);

/// Allocating could start a collection, and with it any finalizer.
pub struct CollectorPause {
    was_enabled: bool,
}

impl CollectorPause {
    pub fn new(_: Python<'_>) -> Self {
        // SAFETY: the GIL is held.
        let was_enabled = unsafe { ffi::PyGC_Disable() } != 0;
        IS_PAUSED.fetch_or(was_enabled, Relaxed);
        Self { was_enabled }
    }
}

impl Drop for CollectorPause {
    fn drop(&mut self) {
        if self.was_enabled {
            resume();
        }
    }
}

/// Also for a forked child, which lacks the thread that would have ended the pause.
pub fn resume() {
    if helper_thread::holds_the_gil() && IS_PAUSED.swap(false, Relaxed) {
        // SAFETY: the GIL is held.
        unsafe { ffi::PyGC_Enable() };
    }
}

/// The collector's objects of a class. Judged by type alone, as `isinstance` would run any `__class__` property.
#[pyfunction]
pub fn instances<'py>(class: &Bound<'py, PyType>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let objects = class.py().import("gc")?.call_method0("get_objects")?.cast_into::<PyList>()?;
    // SAFETY: both objects are alive, and the GIL is held.
    let is_instance =
        |object: &Bound<'py, PyAny>| unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), class.as_type_ptr()) != 0 };
    Ok(objects.iter().filter(is_instance).collect())
}
