//! The memory targets, on the recorded traces. Replay is deterministic, so these are exact.

use std::path::Path;

use elbowroom_core::{Limits, MIB};
use elbowroom_trace::{CsvTrace, Replay, replay};

const TRACES: [(&str, u64); 7] = [
    ("gpt_fixed", 26094),
    ("gpt_varlen", 25117),
    ("lora_checkpointed", 8734),
    ("generate", 5271),
    ("resnet_resize", 7478),
    ("unet3d", 5018),
    ("small_ops", 334),
];

fn run(name: &str, budget: Option<u64>) -> Replay {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../bench/traces/{name}.csv.gz"));
    replay(CsvTrace::open(&path).unwrap(), Limits { budget, ..Limits::default() }).unwrap()
}

#[test]
fn every_trace_stays_within_four_percent_and_fits_within_one() {
    for (name, live_mib) in TRACES {
        let peaks = run(name, None).counters.peaks();
        assert!((peaks.live / MIB).abs_diff(live_mib) <= 1, "{name}: {peaks:?}");
        assert!(peaks.reserved <= peaks.live + peaks.live / 25 + 16 * MIB, "{name}: {peaks:?}");
        let budget = peaks.live + peaks.live / 100 + 16 * MIB;
        let tight = run(name, Some(budget));
        assert!(tight.failure.is_none() && tight.counters.peaks().reserved <= budget, "{name}");
        assert!(run(name, Some(peaks.live - 1)).failure.is_some(), "{name}");
    }
}

#[test]
fn steady_steps_map_nothing() {
    for name in ["gpt_fixed", "unet3d"] {
        assert!(
            run(name, None).steps[2..].iter().all(|step| step.mapping_calls == 0 && step.moved_bytes == 0),
            "{name}"
        );
    }
}

#[test]
fn ids_that_make_no_sense_are_named() {
    for (rows, expected) in
        [("free,3,,", "line 2: id 3 is freed"), ("alloc,1,8,0\nalloc,1,8,0", "line 3: id 1 is allocated")]
    {
        let trace = CsvTrace::from_text(&format!("event,id,bytes,stream\n{rows}\n")).unwrap();
        let message = replay(trace, Limits::default()).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}
