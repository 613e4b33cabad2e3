//! How much of each device is in use, and giving idle pages back.

use std::collections::BTreeMap;

use elbowroom_capi::{devices, runtime};
use elbowroom_core::{Device, Tier};
use pyo3::prelude::*;

use crate::torch::errors::device_error;

#[pyclass(frozen, get_all)]
pub struct DeviceUsage {
    /// With the CPU's older tensors, if they have been adopted.
    live_bytes: u64,
    reserved_bytes: u64,
    spilled_bytes: u64,
    /// What could still be allocated without spilling.
    free_bytes: u64,
}

#[pyfunction]
pub fn device_usage() -> BTreeMap<String, DeviceUsage> {
    let live = runtime().live_bytes();
    let room = |(device, live_bytes): (Device, u64)| {
        let mut allocator = devices().get(device)?.lock();
        let (reserved_bytes, spilled_bytes) =
            (allocator.counters().reserved.current, allocator.counters().spilled.current);
        let free_bytes = allocator.device_room().unwrap_or(0) + allocator.cached();
        Some((device.to_string(), DeviceUsage { live_bytes, reserved_bytes, spilled_bytes, free_bytes }))
    };
    live.into_iter().filter_map(room).collect()
}

/// What this process has of a GPU outside the allocator: the CUDA context, and libraries' own memory.
#[pyfunction]
pub fn context_bytes(index: i32) -> Option<u64> {
    let mut allocator = devices().get(Device::Cuda(index))?.lock();
    let (capacity, reserved) = (allocator.geometry().capacity, allocator.counters().reserved.current);
    let used = capacity.saturating_sub(allocator.backend().available(Tier::Device).ok()?);
    drop(allocator);
    let others: u64 = elbowroom_backend::other_processes(index, reserved).iter().map(|process| process.bytes).sum();
    used.checked_sub(reserved + others)
}

#[pyfunction]
pub fn release_idle_pages(py: Python<'_>) -> PyResult<()> {
    let release = || devices().all().try_for_each(|managed| managed.with(|manager| manager.empty_cache()));
    py.detach(release).map_err(device_error)
}

/// A GPU's free and total memory, narrowed to the budget.
#[pyfunction]
pub fn within_budget(free: u64, total: u64, reserved: u64) -> (u64, u64) {
    devices().config().within_budget(free, total, reserved)
}
