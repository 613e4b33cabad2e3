//! The ends of backward passes and of steps.

use elbowroom_capi::{devices, runtime, seam};
use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    cpython::interruption::call_until_exit,
    embedder::{collection, review, users::with_memory_users},
    torch::{errors::device_error, exports, offloading},
};

/// Stands in for the function that runs a backward pass, and reviews spilling after it.
#[pyclass(frozen)]
pub struct ReviewedBackward {
    #[pyo3(get, name = "__wrapped__")]
    run: Py<PyAny>,
    current_task: Py<PyAny>,
    /// Returns the mode that makes tensors fake, or `None`.
    fake_mode: Py<PyAny>,
}

#[pymethods]
impl ReviewedBackward {
    #[new]
    fn new(run: Py<PyAny>, review: Py<PyAny>, current_task: Py<PyAny>, fake_mode: Py<PyAny>) -> Self {
        review::REVIEW.get_or_init(|| review);
        Self { run, current_task, fake_mode }
    }

    #[pyo3(signature = (*arguments, **options))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
        let (py, runtime) = (arguments.py(), runtime());
        // `torch.compile` traces a backward on fake tensors, in the middle of the program's own forward pass.
        if !self.fake_mode.bind(py).call0()?.is_none() {
            return Ok(call_until_exit(self.run.bind(py), arguments, options)?.unbind());
        }
        runtime.note_start_of_backward();
        if !(seam().is_in_backward)() {
            offloading::before_backward(py);
        }
        let result = call_until_exit(self.run.bind(py), arguments, options)?.unbind();
        if self.current_task.bind(py).call0()?.eq(-1)? {
            collection::collect(py, true)?;
            runtime.mark_step();
            runtime.recorder().note_end_of_backward();
        }
        if runtime.needs_reviews() {
            review::review(py, true)?;
        } else {
            runtime.end_pass().map_err(device_error)?;
        }
        Ok(result)
    }
}

/// Ends a forward and backward pass, and prepares the next for offloading if it will need that.
#[pyfunction]
pub fn end_pass(py: Python<'_>) -> PyResult<()> {
    // A pointer that is taken unseen could outlive a move.
    offloading::end_pass(py, runtime().end_pass().map_err(device_error)? && exports::are_watched());
    Ok(())
}

/// Stops watching a pass that has turned out to have no backward.
#[pyfunction]
pub fn leave_pass(py: Python<'_>) {
    offloading::leave_pass(py);
}

/// Returns whether `rebalance` has anything to do.
#[pyfunction]
pub fn end_step(py: Python<'_>) -> PyResult<bool> {
    let needs_rebalancing = runtime().end_step().map_err(device_error)?;
    if runtime().wants_placement() {
        with_memory_users(py, |users| runtime().place_weights(users))?;
    }
    Ok(needs_rebalancing)
}

#[pyfunction]
pub fn mark_step() {
    runtime().mark_step();
}

#[pyfunction]
pub fn has_run_backward() -> bool {
    runtime().has_run_backward()
}

/// Whether the last pass did not fit.
#[pyfunction]
pub fn last_pass_did_not_fit() -> bool {
    devices().all().any(|managed| managed.lock().last_pass_did_not_fit())
}

/// So that the figures show what has become of a request that waits for a collection.
#[pyfunction]
pub fn finish_collecting(py: Python<'_>) -> PyResult<()> {
    collection::collect(py, false)
}
