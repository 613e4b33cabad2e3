//! Follows live memory from step to step: for `leaks`, and for the warning of a plain run.

use std::collections::BTreeMap;

use elbowroom_core::Device;
use elbowroom_holders::{Holder, Sample, Suspicion, Vigil, growers, growth_per_step};
use elbowroom_report::{growth_warning, leaks_answer};
use pyo3::prelude::*;

use crate::{devices, looking, results::Shown};

fn sample(managed: &devices::Managed) -> Sample {
    let all = *managed.allocator.lock().counters().all();
    Sample { bytes: all.live.current, blocks: all.blocks.current }
}

#[pyclass]
pub struct LeakSearch {
    steps: usize,
    tolerance: u64,
    samples: Vec<Sample>,
    /// After each step.
    serials: Vec<BTreeMap<Device, u64>>,
    halfway: Vec<Holder>,
}

#[pymethods]
impl LeakSearch {
    #[new]
    fn new(steps: usize, tolerance: u64) -> Self {
        Self { steps, tolerance, samples: Vec::new(), serials: Vec::new(), halfway: Vec::new() }
    }

    fn note_step(&mut self, py: Python<'_>) -> PyResult<()> {
        let bytes = crate::meters::meters().live().map(|live| live.1).sum();
        self.samples.push(Sample { bytes, blocks: devices::all().map(|managed| sample(managed).blocks).sum() });
        self.serials.push(devices::all().map(|managed| (managed.device, managed.allocator.lock().serial())).collect());
        if self.samples.len() == self.steps / 2 {
            self.halfway = looking::everything(py, false)?;
        }
        Ok(())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Shown> {
        let growth = growth_per_step(&self.samples, || self.kept_per_step());
        let now = if growth > self.tolerance { looking::everything(py, false)? } else { Vec::new() };
        let growers = growers(&self.halfway, &now, (self.steps - self.steps / 2) as u64);
        let series: Vec<_> = self.samples.iter().map(|sample| sample.bytes).collect();
        Ok(leaks_answer(&series, growth, self.tolerance, &growers).into())
    }
}

impl LeakSearch {
    /// What the middle half of the run made and is still live.
    fn kept_per_step(&self) -> u64 {
        let (first, last) = (self.steps / 4, self.steps / 4 + self.steps / 2);
        let kept = |managed: &devices::Managed| -> u64 {
            let [from, to] = [first, last].map(|step| self.serials[step].get(&managed.device).copied().unwrap_or(0));
            let allocator = managed.allocator.lock();
            allocator
                .live_blocks()
                .filter(|block| block.serial > from && block.serial <= to)
                .map(|block| block.requested)
                .sum()
        };
        devices::all().map(kept).sum::<u64>() / (last - first) as u64
    }
}

#[pyclass]
#[derive(Default)]
pub struct GrowthWatch {
    vigils: BTreeMap<Device, Vigil>,
    suspects: Vec<Holder>,
}

#[pymethods]
impl GrowthWatch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Returns the warning, when it is due.
    fn note_step(&mut self, py: Python<'_>) -> PyResult<Option<String>> {
        for managed in devices::all() {
            let now = sample(managed);
            match self.vigils.entry(managed.device).or_default().note(now) {
                None => {}
                Some(Suspicion::Raised) => self.suspects = looking::everything(py, false)?,
                Some(Suspicion::Confirmed { bytes_per_step, steps }) => {
                    let mut growers = growers(&self.suspects, &looking::everything(py, false)?, steps);
                    growers.retain(|grower| {
                        grower.holder.device == managed.device && 10 * grower.bytes_per_step > bytes_per_step
                    });
                    return Ok(Some(growth_warning(managed.device, bytes_per_step, now.bytes, &growers)));
                }
            }
        }
        Ok(None)
    }
}
