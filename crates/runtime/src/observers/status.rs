//! Publishes this process's figures for `elbowroom status`. A native thread samples them, so allocations do nothing.

use std::{
    process,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering},
    },
};

use elbowroom_backend::cuda_devices;
use elbowroom_core::Device;
use elbowroom_system::{GpuUsage, publish_usage};

use crate::devices::{self, Managed};

/// By ordinal. They are kept so that the thread never calls the driver, which may be shutting down.
static UUIDS: OnceLock<Vec<u128>> = OnceLock::new();
/// A forked child has copies of the allocators, but none of their memory.
static PUBLISHER: AtomicU32 = AtomicU32::new(0);

/// Called as a GPU opens. If publishing fails, `status` shows the driver's total alone.
pub fn start() {
    if PUBLISHER.swap(process::id(), Ordering::Relaxed) != process::id() {
        UUIDS.get_or_init(|| cuda_devices().into_iter().flatten().map(|device| device.uuid).collect());
        let _ = publish_usage(sample);
    }
}

/// Each open GPU's figures, and its count of allocations.
pub fn sample() -> Vec<(GpuUsage, u64)> {
    let usage = |managed: &Managed| {
        let Device::Cuda(ordinal) = managed.device else { return None };
        let uuid = *UUIDS.get()?.get(ordinal as usize)?;
        let allocator = managed.allocator.lock();
        let counters = allocator.counters();
        let (live, reserved, spilled) =
            (counters.all().live.current, counters.reserved.current, counters.spilled.current);
        Some((GpuUsage { uuid, live, reserved, spilled, idle_seconds: 0 }, allocator.serial()))
    };
    let is_publisher = PUBLISHER.load(Ordering::Relaxed) == process::id();
    devices::all().filter(|_| is_publisher).filter_map(usage).collect()
}
