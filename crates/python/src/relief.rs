//! What a Python process can do when a request does not fit.

use std::cell::RefCell;

use elbowroom_core::{Device, Relief};
use elbowroom_holders::Moment;
use pyo3::prelude::*;

use crate::{devices, failure, frames, helper, hooks, interruption::call0_until_exit, pressure, recovery};

/// The sizes of a CUDA and a CPU generator's state. `get_state` allocates them under both the GIL and the generator's
/// lock, so lending the GIL then could deadlock beyond the reach of any deadline.
const GENERATOR_STATES: [u64; 2] = [16, 5056];

pub fn may_lend_the_gil(device: Device, bytes: u64) -> bool {
    !(device == Device::Cpu && GENERATOR_STATES.contains(&bytes) && helper::holds_the_gil())
}

pub struct ProcessRelief {
    device: Device,
    bytes: u64,
    /// A glance that is still true, as no collection has followed it.
    moment: RefCell<Option<Box<Moment>>>,
}

impl ProcessRelief {
    #[inline]
    pub fn new(device: Device, bytes: u64) -> Self {
        Self { device, bytes, moment: RefCell::new(None) }
    }

    fn ask(&self, job: fn(Python<'_>) -> bool) -> Option<bool> {
        may_lend_the_gil(self.device, self.bytes).then(|| helper::ask(job)).flatten()
    }

    /// The holders as they are now.
    pub fn moment(&self) -> Option<Moment> {
        let glance = || may_lend_the_gil(self.device, self.bytes).then(|| failure::glance_at(self.device)).flatten();
        self.moment.take().map(|moment| *moment).or_else(glance)
    }
}

impl Relief for ProcessRelief {
    fn trim_foreign(&self) {
        if let Device::Cuda(index) = self.device {
            hooks::trim_foreign(index);
        }
    }

    fn collect(&self) -> bool {
        self.moment.take();
        let may_collect = devices::policy().may_relieve(self.device);
        let collect = |py: Python<'_>| {
            recovery::release_for_room(py);
            // Through `gc`, since the C function does nothing while the collector is disabled.
            py.import("gc").and_then(|gc| call0_until_exit(&gc.getattr("collect")?)).is_ok()
        };
        may_collect && self.ask(collect).is_some()
    }

    fn may_have_garbage(&self, bytes: u64) -> bool {
        let Some(moment) = self.moment() else { return true };
        // What a glance reaches is no garbage.
        let unreached: u64 = moment.unexplained().map(|block| block.bytes).sum();
        self.moment.replace(Some(Box::new(moment)));
        unreached >= bytes.max(1)
    }

    fn may_have_old_garbage(&self) -> bool {
        self.moment().is_none_or(|moment| moment.has_old_gaps())
    }

    fn may_spill(&self) -> bool {
        self.ask(frames::is_searching_for_a_batch_size) != Some(true)
    }

    fn spilled(&self) {
        pressure::note_spill(self.device, may_lend_the_gil(self.device, self.bytes));
    }
}
