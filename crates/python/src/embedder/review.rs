//! Calls the package's review of spilling, after a backward pass or when the runtime's timer asks.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use elbowroom_capi::runtime;
use pyo3::{exceptions::PyException, prelude::*, types::PyTuple};

use crate::{
    cpython::{interruption::call_until_exit, pending_call::PendingCall},
    torch::dynamo::without_compiling,
};

/// Python's `review(after_backward)`.
pub static REVIEW: OnceLock<Py<PyAny>> = OnceLock::new();

pub static ON_MAIN_THREAD: PendingCall =
    PendingCall::new(|py| runtime().timed_review(|| review(py, false)).unwrap_or(Ok(())));

/// Only an interrupt or a panic gets through: a review is never worth the job.
pub fn review(py: Python<'_>, is_after_backward: bool) -> PyResult<()> {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    let Some(review) = REVIEW.get().filter(|_| !runtime().is_exiting()) else { return Ok(()) };
    let result =
        without_compiling(py, || call_until_exit(review.bind(py), &PyTuple::new(py, [is_after_backward])?, None));
    match result {
        Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
        // On a broken device every review fails, twenty times a second.
        Err(error) if !HAS_FAILED.swap(true, Relaxed) => error.write_unraisable(py, Some(review.bind(py))),
        _ => {}
    }
    runtime().warn_between_steps(is_after_backward);
    Ok(())
}
