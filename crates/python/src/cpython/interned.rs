//! Values that are made on first use, without giving up the GIL.

use pyo3::{panic::PanicException, prelude::*, types::PyTuple};

/// Like PyO3's `intern!`, whose first use gives up the GIL while it holds a lock. Other threads would then run in the
/// middle of a walk, and a `fork` by one of them would leave the lock held for ever.
macro_rules! intern {
    ($py:expr, $text:literal) => {{
        static NAME: std::sync::OnceLock<pyo3::Py<pyo3::types::PyString>> = std::sync::OnceLock::new();
        NAME.get_or_init(|| pyo3::types::PyString::intern($py, $text).unbind()).bind($py)
    }};
}

pub(crate) use intern;

/// Has PyO3 make now what it would otherwise make that way, at the first error, `collect` or class name.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    PyTuple::empty(py).try_iter()?.size_hint();
    py.get_type::<PanicException>().name().map(drop)
}
