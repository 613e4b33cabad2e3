//! What a Python process can do when a request does not fit.

use elbowroom_core::Relief;
use elbowroom_report::Device;
use pyo3::prelude::*;

use crate::{frames, helper, hooks, pressure};

/// The sizes of a CUDA and a CPU generator's state. `get_state` allocates them under both the GIL and the generator's
/// lock, so lending the GIL then could deadlock beyond the reach of any deadline.
const GENERATOR_STATES: [u64; 2] = [16, 5056];

pub struct ProcessRelief {
    pub device: Device,
    pub bytes: u64,
}

impl ProcessRelief {
    fn ask(&self, job: fn(Python<'_>) -> bool) -> Option<bool> {
        let is_risky = self.device == Device::Cpu && GENERATOR_STATES.contains(&self.bytes) && helper::holds_the_gil();
        if is_risky { None } else { helper::ask(job) }
    }
}

impl Relief for ProcessRelief {
    fn trim_foreign(&self) {
        if let Device::Cuda(index) = self.device {
            hooks::trim_foreign(index);
        }
    }

    fn collect(&self) -> bool {
        // Through `gc`, since the C function does nothing while the collector is disabled.
        self.ask(|py| py.import("gc").and_then(|gc| gc.call_method0("collect")).is_ok()).is_some()
    }

    fn may_spill(&self) -> bool {
        self.ask(frames::is_searching_for_a_batch_size) != Some(true)
    }

    fn spilled(&self) {
        pressure::note_spill(self.device);
    }
}
