//! Calls the package's review of spilling, after a backward pass or when the runtime's timer asks.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use elbowroom_capi::runtime;
use pyo3::{exceptions::PyException, prelude::*, types::PyTuple};

use crate::cpython::{interruption::call_until_exit, pending_call::PendingCall};

/// Python's `review(after_backward)`.
pub static REVIEW: OnceLock<Py<PyAny>> = OnceLock::new();

pub static ON_MAIN_THREAD: PendingCall =
    PendingCall::new(|py| runtime().timed_review(|| review(py, false)).unwrap_or(Ok(())));

/// Only an interrupt or a panic gets through: a review is never worth the job.
pub fn review(py: Python<'_>, is_after_backward: bool) -> PyResult<()> {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    let Some(review) = REVIEW.get().filter(|_| !runtime().is_exiting()) else { return Ok(()) };
    // Inside a compiled function, dynamo would try to compile the review's own frames.
    let set_eval_frame = py.import("torch._C")?.getattr("_dynamo")?.getattr("eval_frame")?.getattr("set_eval_frame")?;
    let compiler = set_eval_frame.call1((py.None(),))?;
    let result = call_until_exit(review.bind(py), &PyTuple::new(py, [is_after_backward])?, None);
    set_eval_frame.call1((compiler,))?;
    match result {
        Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
        // On a broken device every review fails, twenty times a second.
        Err(error) if !HAS_FAILED.swap(true, Relaxed) => error.write_unraisable(py, Some(review.bind(py))),
        _ => {}
    }
    runtime().warn_between_steps(is_after_backward);
    Ok(())
}
