//! Keeps `torch.compile` away from elbowroom's own Python code.

use pyo3::prelude::*;

/// Inside a compiled function, dynamo would try to compile each frame that `call` runs.
pub fn without_compiling<T>(py: Python<'_>, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let set_eval_frame = py.import("torch._C")?.getattr("_dynamo")?.getattr("eval_frame")?.getattr("set_eval_frame")?;
    let compiler = set_eval_frame.call1((py.None(),))?;
    let result = call();
    set_eval_frame.call1((compiler,)).and(result)
}
