//! Publishes this process's figures for `elbowroom status`.
//!
//! Every GPU job does this, so a thread reads the counters a few times a second instead of listening to each event.

use std::{
    process,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use elbowroom_system::{GpuUsage, publish_usage};

use crate::devices::{DeviceRegistry, ManagedDevice};

#[derive(Default)]
pub struct Publisher {
    /// A forked child has copies of the allocators, but none of their memory.
    process: AtomicU32,
}

impl Publisher {
    /// If publishing fails, `status` shows the driver's total alone.
    pub fn start(&'static self, devices: &'static DeviceRegistry) {
        if self.process.swap(process::id(), Relaxed) != process::id() {
            let _ = publish_usage(|| self.sample(devices));
        }
    }

    /// Each open GPU's figures, and its count of allocations. It never calls the driver, which may be shutting down.
    pub fn sample(&self, devices: &DeviceRegistry) -> Vec<(GpuUsage, u64)> {
        let usage = |managed: &ManagedDevice| {
            let (uuid, manager) = (managed.uuid?, managed.lock());
            let counters = manager.counters();
            let (live, reserved, spilled) =
                (counters.all().live.current, counters.reserved.current, counters.spilled.current);
            Some((GpuUsage { uuid, live, reserved, spilled, idle_seconds: 0 }, manager.serial()))
        };
        let is_publisher = self.process.load(Relaxed) == process::id();
        devices.all().filter(|_| is_publisher).filter_map(usage).collect()
    }
}
