//! What a Python process can do when a request does not fit.

use std::cell::RefCell;

use elbowroom_core::{Device, Relief};
use elbowroom_holders::Moment;

use crate::{
    collecting, devices,
    failure::{self, Place},
    frames, garbage, helper, hooks, pressure,
};

pub struct ProcessRelief {
    device: Device,
    /// A glance that has been taken already.
    moment: RefCell<Option<Box<Moment>>>,
}

impl ProcessRelief {
    #[inline]
    pub fn new(device: Device) -> Self {
        Self { device, moment: RefCell::new(None) }
    }

    /// The holders as they are now.
    pub fn moment(&self) -> Option<Moment> {
        self.moment.take().map(|moment| *moment).or_else(|| failure::glance_at(self.device))
    }
}

impl Relief for ProcessRelief {
    fn trim_foreign(&self) {
        if let Device::Cuda(index) = self.device {
            hooks::trim_foreign(index);
        }
    }

    fn may_collect(&self) -> bool {
        devices::policy().may_relieve(self.device) && !pressure::is_exiting()
    }

    fn schedule_collection(&self) {
        collecting::schedule(self.device);
    }

    fn garbage(&self, wanted: u64) -> u64 {
        let Some(moment) = self.moment() else { return 0 };
        let garbage = garbage::bytes(self.device, &moment, wanted);
        self.moment.replace(Some(Box::new(moment)));
        garbage
    }

    fn may_have_old_garbage(&self) -> bool {
        self.moment().is_none_or(|moment| moment.needs_full_walk_for_old_blocks())
    }

    fn may_spill(&self) -> bool {
        helper::ask(frames::is_searching_for_a_batch_size) != Some(true)
    }

    fn spilled(&self) {
        pressure::note_spill(self.device, Place::Allocation);
    }
}
