//! The Python functions that this module calls. The package hands them over, so no name of its files is known here.

use std::sync::OnceLock;

use pyo3::{exceptions::PyRuntimeError, prelude::*};

static CALLBACKS: OnceLock<Py<PyAny>> = OnceLock::new();

/// `callbacks` has each function as an attribute.
#[pyfunction]
pub fn set_callbacks(callbacks: Py<PyAny>) {
    CALLBACKS.get_or_init(|| callbacks);
}

pub fn callback<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    CALLBACKS.get().ok_or_else(|| PyRuntimeError::new_err("import elbowroom first"))?.bind(py).getattr(name)
}
