//! Where the program's steps end: after each backward pass, and after each optimizer step.

use std::collections::{BTreeMap, VecDeque};

use elbowroom_core::Device;

use crate::{
    devices::{DeviceRegistry, ManagedDevice},
    lock_order::{Rank, RankedGuard, RankedMutex},
};

const MOST_MARKS: usize = 1024;

/// For each device, the serial number of its newest block at each mark.
type Marks = BTreeMap<Device, VecDeque<u64>>;

pub struct StepMarks(RankedMutex<Marks>);

impl Default for StepMarks {
    fn default() -> Self {
        Self(RankedMutex::new(Rank::Steps, Marks::new()))
    }
}

impl StepMarks {
    pub fn lock(&self) -> RankedGuard<'_, Marks> {
        self.0.lock()
    }

    pub fn mark(&self, devices: &DeviceRegistry) {
        let mut all = self.lock();
        for managed in devices.all() {
            let (marks, serial) = (all.entry(managed.device).or_default(), managed.lock().serial());
            if marks.back() != Some(&serial) {
                marks.drain(..marks.len().saturating_sub(MOST_MARKS));
                marks.push_back(serial);
            }
        }
    }

    /// The marks, and after them the present.
    pub fn with_present(&self, devices: &DeviceRegistry) -> Vec<(Device, Vec<u64>)> {
        let all = self.lock();
        let of_device = |managed: &ManagedDevice| {
            let marks = all.get(&managed.device).into_iter().flatten().copied();
            (managed.device, marks.chain([managed.lock().serial()]).collect())
        };
        devices.all().map(of_device).collect()
    }
}
