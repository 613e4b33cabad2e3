//! The exceptions that torch itself would raise.

use elbowroom_runtime::DeviceFault;
use pyo3::{exceptions::PyRuntimeError, prelude::*};

pub fn device_error(error: DeviceFault) -> PyErr {
    let message = error.to_string();
    let from_the_driver = |code| {
        Python::attach(|py| {
            let error = py.import("torch")?.getattr("AcceleratorError")?.call1((&message,))?;
            error.setattr("error_code", code).map(|()| PyErr::from_value(error))
        })
    };
    let from_the_driver = error.fault.driver_code().and_then(|code| from_the_driver(code).ok());
    from_the_driver.unwrap_or_else(|| PyRuntimeError::new_err(message))
}

pub fn out_of_memory_error(py: Python<'_>, message: String) -> PyErr {
    let error = py.import("torch").and_then(|torch| torch.call_method1("OutOfMemoryError", (message,)));
    error.map_or_else(|failure| failure, PyErr::from_value)
}
