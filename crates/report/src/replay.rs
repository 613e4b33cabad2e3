//! What `elbowroom replay` prints.

use elbowroom_core::{Bytes, MIB};
use elbowroom_trace::{Failure, Replay};
use serde_json::json;

use crate::summary::peaks_text;

const MOST_STEPS_LISTED: usize = 32;

pub fn replay_json(replay: &Replay) -> String {
    let peaks = replay.counters.peaks();
    let failure = replay.failure.map(|Failure { event, line, id, shortfall }| {
        json!({
            "event": event,
            "line": line,
            "id": id,
            "requested_bytes": shortfall.requested,
            "live_bytes": shortfall.live,
            "reserved_bytes": shortfall.reserved,
        })
    });
    let report = json!({
        "fits": failure.is_none(),
        "device": replay.device,
        "events": replay.events,
        "budget_bytes": replay.limits.budget,
        "peak_live_bytes": peaks.live,
        "peak_allocated_bytes": peaks.allocated,
        "peak_reserved_bytes": peaks.reserved,
        "peak_spilled_bytes": peaks.spilled,
        "moved_bytes": replay.counters.moved_bytes,
        "steps": replay.steps,
        "failure": failure,
        "notes": replay.notes,
    });
    format!("{report:#}\n")
}

pub fn replay_text(replay: &Replay) -> String {
    let peaks = replay.counters.peaks();
    let mut text = format!("{} events, {} steps\n", replay.events, replay.steps.len());
    text += &(peaks_text(peaks.live, peaks.reserved) + "\n");
    if replay.limits.spill > 0 {
        text += &format!("peak spilled {}\n", Bytes(peaks.spilled));
    }
    if !replay.steps.is_empty() {
        let moved: Vec<_> = replay.steps.iter().map(|step| step.moved_bytes.div_ceil(MIB)).collect();
        let (listed, later) = moved.split_at(moved.len().min(MOST_STEPS_LISTED));
        let listed: Vec<_> = listed.iter().map(u64::to_string).collect();
        let later = later.iter().max().map_or(String::new(), |most| format!(", and then at most {most}"));
        text += &format!("MiB of idle pages moved per step: {}{later}\n", listed.join(" "));
    }
    if let (Some(budget), None) = (replay.limits.budget, replay.failure) {
        let what = if replay.is_partial { "The part that was replayed" } else { "It" };
        text += &format!("{what} fits in {}{}.\n", Bytes(budget), if peaks.spilled > 0 { " by spilling" } else { "" });
    }
    for note in &replay.notes {
        text += &format!("{note}\n");
    }
    text
}

pub fn replay_failure(failure: &Failure) -> String {
    let Failure { event, line, id, shortfall } = failure;
    let place = line.map_or_else(String::new, |line| format!("line {line}, "));
    format!(
        "the trace does not fit in {}: event {event} ({place}alloc of id {id}) asks for {} while {} is live and \
         {} is reserved. Replay it with no --budget to see what it needs",
        Bytes(shortfall.bound.bytes()),
        Bytes(shortfall.requested),
        Bytes(shortfall.live),
        Bytes(shortfall.reserved),
    )
}
