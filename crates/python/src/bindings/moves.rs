//! `park`, `resume`, and the moves between steps.

use elbowroom_capi::{devices, runtime};
use elbowroom_core::{Address, Roles};
use pyo3::prelude::*;

use crate::{embedder::users::with_memory_users, torch::exports};

#[pyfunction]
pub fn rebalance(
    py: Python<'_>,
    hot: Vec<Address>,
    cold: Vec<Address>,
    fused: Vec<Address>,
    idle: Vec<Address>,
) -> PyResult<()> {
    with_memory_users(py, |users| runtime().rebalance(&Roles { hot, cold, fused, idle }, users))
}

/// Returns the bytes that moved, and those that are still in the old place. So does `resume`.
#[pyfunction]
pub fn park(py: Python<'_>, blocks: Option<Vec<Address>>) -> PyResult<(u64, u64)> {
    with_memory_users(py, |users| runtime().park(blocks.as_deref(), users)).map(|done| (done.moved, done.left))
}

#[pyfunction]
pub fn resume(py: Python<'_>, blocks: Option<Vec<Address>>) -> PyResult<(u64, u64)> {
    with_memory_users(py, |users| runtime().resume(blocks.as_deref(), users)).map(|done| (done.moved, done.left))
}

/// `function` must be native, keep the GIL and run no operator. Returns whether it was called.
#[pyfunction]
pub fn call_with_threads_stopped(function: &Bound<'_, PyAny>) -> PyResult<bool> {
    let stop = runtime().stop_threads(&|| exports::is_launching_elsewhere(function.py()));
    stop.map_or(Ok(false), |_stop| function.call0().map(|_| true))
}

#[pyfunction]
pub fn has_captured() -> bool {
    devices().all().any(|managed| managed.lock().has_captured())
}

#[pyfunction]
pub fn is_managed(address: Address) -> bool {
    devices().has_block_at(address)
}

/// The live bytes that the stock allocator holds on devices that elbowroom manages.
#[pyfunction]
pub fn stock_bytes() -> u64 {
    devices().all().map(|managed| managed.lock().stock_usage().live()).sum()
}
