//! Sizes as users write and read them.

use elbowroom_core::{Budget, Bytes, Size};
use pyo3::{exceptions::PyValueError, prelude::*};

use super::status::main_capacity;

#[pyfunction]
#[pyo3(signature = (bytes, signed=false))]
pub fn size_text(bytes: i64, signed: bool) -> String {
    let sign = if bytes < 0 { "-" } else { &"+"[..usize::from(signed)] };
    format!("{sign}{}", Bytes(bytes.unsigned_abs()))
}

/// Refuses a percentage that leaves no page. Asking for the device's size is slow, and 1% of any device is enough.
pub fn check_budget(py: Python<'_>, budget: Budget) -> PyResult<()> {
    let Size::Percent(..1.0) = budget.0 else { return Ok(()) };
    let checked = budget.check_share(main_capacity(py)?);
    checked.map_err(|error| PyValueError::new_err(format!("budget: {error}")))
}

/// A size that may be zero, and that belongs to no one device.
#[pyfunction]
pub fn parse_size(py: Python<'_>, name: &str, text: &str) -> PyResult<u64> {
    match text.parse::<Size>() {
        Ok(Size::Bytes(bytes)) => Ok(bytes),
        Ok(Size::Percent(percent)) => Ok(Size::Percent(percent).of(main_capacity(py)?)),
        Err(error) if error.is_zero() => Ok(0),
        Err(error) => Err(PyValueError::new_err(format!("{name}: {error}"))),
    }
}
