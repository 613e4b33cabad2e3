//! The native side of `fit_batch` and `no_spill`.

use elbowroom_core::Device;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::devices;

/// Calls nest, and count for every thread: the backward pass allocates on its own.
/// It ignores further arguments, so that it can be a context manager's `__exit__`.
#[pyfunction]
#[pyo3(signature = (suspend, *_error))]
pub fn suspend_spilling(suspend: bool, _error: &Bound<'_, pyo3::types::PyTuple>) -> PyResult<()> {
    let mut policy = devices::policy();
    policy.suspensions = policy.suspensions.saturating_add_signed(if suspend { 1 } else { -1 });
    let applied = policy.apply();
    drop(policy);
    applied.map_err(|(managed, fault)| devices::python_error(managed, &fault))
}

/// The same for both spilling and collecting, so that a test sees what the program itself does.
#[pyfunction]
pub fn suspend_relief(suspend: bool) -> PyResult<()> {
    let mut policy = devices::policy();
    policy.tests = policy.tests.saturating_add_signed(if suspend { 1 } else { -1 });
    let applied = policy.apply();
    drop(policy);
    applied.map_err(|(managed, fault)| devices::python_error(managed, &fault))
}

#[pyclass]
pub struct BatchSearch(elbowroom_core::BatchSearch);

#[pymethods]
impl BatchSearch {
    #[new]
    fn new(largest: u64) -> Self {
        Self(elbowroom_core::BatchSearch::new(largest))
    }

    #[getter]
    fn best(&self) -> u64 {
        self.0.best()
    }

    /// Gives idle pages back and starts measuring. Returns the batch to try, or `None` when the search is over.
    fn start_trial(&self) -> PyResult<Option<u64>> {
        for managed in devices::all() {
            let mut allocator = managed.allocator.lock();
            let emptied = allocator.empty_cache();
            allocator.take_unused();
            drop(allocator);
            emptied.map_err(|fault| devices::python_error(managed, &fault))?;
        }
        Ok(self.0.next_trial())
    }

    fn end_trial(&mut self, batch: u64, fitted: bool) -> PyResult<()> {
        // Without a budget the CPU has no limit to find, short of the kernel killing the process.
        let unused = devices::all().filter_map(|managed| {
            let mut allocator = managed.allocator.lock();
            let is_bounded = managed.device != Device::Cpu || allocator.limits().budget.is_some();
            is_bounded.then(|| allocator.take_unused())
        });
        let unbounded = "fit_batch has no limit to search for: step() used no GPU, and the CPU has no budget. Call \
                         elbowroom.install(budget=...) first";
        let unused = unused.min().ok_or_else(|| PyValueError::new_err(unbounded))?;
        self.0.note(batch, fitted.then_some(unused));
        Ok(())
    }
}
