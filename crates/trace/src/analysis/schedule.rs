//! Chooses the moments at which to take stock.

use super::{
    Reason,
    first_pass::{DeviceSurvey, Survey},
};

/// Taking stock visits every live block, so a job with very many gets fewer moments.
const MOST_BLOCK_VISITS: usize = 4_000_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Appointment {
    pub event: u64,
    /// An index into the survey's devices.
    pub device: usize,
    pub reason: Reason,
}

/// Latest first, so that the next is popped from the end.
pub(super) fn schedule(survey: &Survey) -> Vec<Appointment> {
    let mut all = Vec::new();
    for (device, each) in survey.devices.iter().enumerate() {
        all.extend(wanted(survey, each).map(|(event, reason)| Appointment { event, device, reason }));
    }
    all.sort_unstable();
    all.dedup_by_key(|appointment| (appointment.event, appointment.device));
    all.reverse();
    all
}

fn wanted(survey: &Survey, device: &DeviceSurvey) -> impl Iterator<Item = (u64, Reason)> {
    let affordable = MOST_BLOCK_VISITS / survey.devices.len() / device.most_blocks.max(1);
    let count = survey.resolution.split(survey.devices.len()).moments.min(affordable);
    let step = &device.peak.step;
    let through_peak_step = (step.start + 1..step.end).step_by((step.end - step.start) as usize / (count / 4 + 1) + 1);
    let samples = device.timeline.summits(count * 5 / 8).map(|point| point.at.event).chain(through_peak_step);
    let marks = survey.marks.kept.iter().step_by(survey.marks.kept.len() / (count / 8 + 1) + 1);
    [(device.peak.event, Reason::Peak), (survey.now.event, Reason::End)]
        .into_iter()
        .chain(device.failures.kept.iter().map(|failure| (failure.at.event, Reason::Failure)))
        .chain(device.most_reserved_event.map(|event| (event, Reason::MostReserved)))
        .chain(marks.map(|mark| (mark.at.event, Reason::Mark)))
        .chain(samples.map(|event| (event, Reason::Sample)))
}
