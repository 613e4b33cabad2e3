//! The native side of `fit_batch` and `no_spill`.

use elbowroom_capi::devices;
use elbowroom_core::Device;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::torch::errors::device_error;

/// Calls nest, and count for every thread: the backward pass allocates on its own.
/// It ignores further arguments, so that it can be a context manager's `__exit__`.
#[pyfunction]
#[pyo3(signature = (suspend, *_error))]
pub fn suspend_spilling(suspend: bool, _error: &Bound<'_, pyo3::types::PyTuple>) -> PyResult<()> {
    devices().configure(|config| count(&mut config.no_spill_blocks, suspend)).map_err(device_error)
}

/// The same for both spilling and collecting, so that a test sees what the program itself does.
#[pyfunction]
pub fn suspend_spilling_and_collecting(suspend: bool) -> PyResult<()> {
    devices().configure(|config| count(&mut config.tests, suspend)).map_err(device_error)
}

fn count(open: &mut u32, is_opening: bool) {
    *open = open.saturating_add_signed(if is_opening { 1 } else { -1 });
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
        for managed in devices().all() {
            managed.with(|manager| manager.empty_cache().map(|()| _ = manager.take_unused())).map_err(device_error)?;
        }
        Ok(self.0.next_trial())
    }

    fn end_trial(&mut self, batch: u64, fitted: bool) -> PyResult<()> {
        // Without a budget the CPU has no limit to find, short of the kernel killing the process.
        let unused = devices().all().filter_map(|managed| {
            let mut manager = managed.lock();
            let is_bounded = managed.device != Device::Cpu || manager.limits().budget.is_some();
            is_bounded.then(|| manager.take_unused())
        });
        let unbounded = "fit_batch has no limit to search for: step() used no GPU, and the CPU has no budget. Call \
                         elbowroom.install(budget=...) first";
        let unused = unused.min().ok_or_else(|| PyValueError::new_err(unbounded))?;
        self.0.note(batch, fitted.then_some(unused));
        Ok(())
    }
}
