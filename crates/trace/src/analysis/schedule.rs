//! Chooses the moments at which live memory is broken down.

use super::{
    Reason,
    first_pass::{DeviceFirstPass, FirstPass},
};

/// A breakdown visits every live block, so a job with very many gets fewer moments.
const MOST_BLOCK_VISITS: usize = 4_000_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ScheduledMoment {
    pub event: u64,
    /// An index into the first pass's devices.
    pub device: usize,
    pub reason: Reason,
}

/// Latest first, so that the next is popped from the end.
pub(super) fn schedule(first_pass: &FirstPass) -> Vec<ScheduledMoment> {
    let mut all = Vec::new();
    for (device, each) in first_pass.devices.iter().enumerate() {
        all.extend(wanted(first_pass, each).map(|(event, reason)| ScheduledMoment { event, device, reason }));
    }
    all.sort_unstable();
    all.dedup_by_key(|moment| (moment.event, moment.device));
    all.reverse();
    all
}

fn wanted(first_pass: &FirstPass, device: &DeviceFirstPass) -> impl Iterator<Item = (u64, Reason)> {
    let affordable = MOST_BLOCK_VISITS / first_pass.devices.len() / device.most_blocks.max(1);
    let count = first_pass.resolution.split(first_pass.devices.len()).moments.min(affordable);
    let step = &device.peak.step;
    let through_peak_step = (step.start + 1..step.end).step_by((step.end - step.start) as usize / (count / 4 + 1) + 1);
    let samples = device.timeline.highest_points(count * 5 / 8).map(|point| point.at.event).chain(through_peak_step);
    let marks = first_pass.marks.kept.iter().step_by(first_pass.marks.kept.len() / (count / 8 + 1) + 1);
    [(device.peak.event, Reason::Peak), (first_pass.now.event, Reason::End)]
        .into_iter()
        .chain(device.failures.kept.iter().map(|failure| (failure.at.event, Reason::Failure)))
        .chain(device.most_reserved_event.map(|event| (event, Reason::MostReserved)))
        .chain(marks.map(|mark| (mark.at.event, Reason::Mark)))
        .chain(samples.map(|event| (event, Reason::Sample)))
}
