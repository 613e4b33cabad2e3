//! The runtime's methods for starting, reading and ending observers.

use std::io;

use elbowroom_core::{Address, Device};
use elbowroom_report::{DeviceSummary, Summary};
use elbowroom_system::GpuUsage;

use super::{
    meters::{MeterId, MeterLimit, MeterReadings},
    recorder::Recorder,
    recording::{Recording, RecordingOptions},
};
use crate::{ManagedDevice, Runtime};

impl Runtime {
    /// Whether to note the source line of each new block. Calls nest.
    pub fn set_origins(&self, is_on: bool) {
        self.observers.set_origins(is_on);
    }

    /// Measures the rise and the peak of live bytes from now on. The allocators' own peaks are untouched.
    pub fn start_meter(&'static self, limit: Option<MeterLimit>) -> MeterId {
        self.observers.change(&self.devices, |locked| self.observers.meters.start(locked, limit))
    }

    /// `None` once it is stopped.
    pub fn read_meter(&self, id: MeterId) -> Option<MeterReadings> {
        self.observers.meters.read(id)
    }

    pub fn stop_meter(&'static self, id: MeterId) -> Option<MeterReadings> {
        let readings = self.read_meter(id)?;
        // The limit's callback is dropped with no lock held.
        drop(self.observers.change(&self.devices, |_| self.observers.meters.stop(id)));
        Some(readings)
    }

    /// Counts CPU memory that another allocator made before the install, so that meters see it freed.
    pub fn adopt(&self, address: Address, bytes: u64) {
        self.observers.meters.adopt(address, bytes);
    }

    /// Undoes `adopt`, for memory that does not go through `free`.
    pub fn forget_adopted(&self, address: Address) {
        self.observers.meters.forget_adopted(address);
    }

    /// Each device's live bytes, with the adopted ones.
    pub fn live_bytes(&self) -> Vec<(Device, u64)> {
        let adopted = self.observers.meters.adopted_bytes();
        let live = |managed: &ManagedDevice| {
            let live = managed.lock().counters().all().live.current;
            (managed.device, live + if managed.device == Device::Cpu { adopted } else { 0 })
        };
        self.devices.all().map(live).collect()
    }

    pub fn recorder(&self) -> &Recorder {
        &self.observers.recorder
    }

    pub fn start_recording(&'static self, options: RecordingOptions) -> io::Result<Recording> {
        Recording::start(options, &self.observers, &self.devices, self.embedder)
    }

    /// What this process publishes for `elbowroom status`.
    pub fn gpu_usage(&self) -> Vec<GpuUsage> {
        self.observers.status.sample(&self.devices).into_iter().map(|(usage, _)| usage).collect()
    }

    pub fn summary(&self) -> Summary {
        let of_device = |managed: &ManagedDevice| {
            let manager = managed.lock();
            DeviceSummary::new(managed.device, manager.limits(), manager.counters())
        };
        Summary::new(self.devices.all().map(of_device).collect())
    }
}
