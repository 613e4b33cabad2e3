//! Joins the results of the two passes into an [`Analysis`].

use super::{
    Analysis, DeviceAnalysis, Growth,
    breakdown_pass::{Breakdowns, DeviceBreakdowns},
    first_pass::{DeviceFirstPass, FirstPass},
    resolution::clip,
};
use crate::Details;

const LONGEST_NOTE: usize = 1000;

pub(super) fn analysis(first_pass: FirstPass, breakdowns: Breakdowns, details: Details) -> Analysis {
    let steps = first_pass.stage.steps;
    let device = |(first_pass, breakdowns)| device_analysis(first_pass, breakdowns, steps);
    Analysis {
        rank: details.rank,
        command: details.command.map(|command| clip(&command, LONGEST_NOTE)),
        budget_bytes: details.budget_bytes,
        has_clock: details.has_clock,
        has_phases: first_pass.phase_changes > 0,
        is_cut_short: details.is_cut_short,
        notes: details.notes.iter().map(|note| clip(note, LONGEST_NOTE)).collect(),
        events: first_pass.now.event,
        skipped_events: first_pass.skipped_events,
        duration_nanos: first_pass.now.nanos,
        steps,
        mark_count: first_pass.marks.count,
        marks: first_pass.marks.kept.into(),
        step_ends: first_pass.step_ends,
        phases: breakdowns.phases,
        gaps: first_pass.gaps.kept.into(),
        devices: first_pass.devices.into_iter().zip(breakdowns.devices).map(device).collect(),
    }
}

fn device_analysis(first_pass: DeviceFirstPass, breakdowns: DeviceBreakdowns, steps: u64) -> DeviceAnalysis {
    let per_step_bytes = first_pass.steps.growth(breakdowns.kept_per_step);
    DeviceAnalysis {
        device: first_pass.device,
        peak_live_bytes: first_pass.peaks.live_bytes,
        peak_reserved_bytes: first_pass.has_reserved.then_some(first_pass.peaks.reserved_bytes),
        is_reserved_replayed: false,
        peak_spilled_bytes: first_pass.peaks.spilled_bytes,
        allocations: first_pass.allocations,
        costs: first_pass.costs,
        growth: (per_step_bytes > 0).then_some(Growth { per_step_bytes, by_line: breakdowns.kept_by_line }),
        surge: first_pass.steps.surge(first_pass.peak.live_bytes, per_step_bytes.saturating_mul(steps)),
        failure_count: first_pass.failures.count,
        failures: first_pass.failures.kept.into(),
        holders: first_pass.holders,
        timeline: first_pass.timeline.points(breakdowns.close_up),
        moments: breakdowns.moments,
        whole_peak: breakdowns.whole_peak,
    }
}
