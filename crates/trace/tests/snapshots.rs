//! What PyTorch's snapshots turn into.

mod support;

use elbowroom_core::{Device::Cuda, Limits};
use elbowroom_trace::{Change, Phase, replay_file};
use serde_json::{Value, json};
use support::{Reading, entry, file, gzip, pickle, read, sample, segment};

fn reading(segments: &[Value], traces: &[&[Value]]) -> Reading {
    read(&pickle(&json!({"segments": segments, "device_traces": traces}))).unwrap()
}

fn alloc_from(address: u64, frames: &[(&str, &str)]) -> Value {
    let mut alloc = entry("alloc", address, 8, 100 + address);
    alloc["frames"] = frames.iter().map(|(file, name)| json!({"filename": file, "name": name, "line": 7})).collect();
    alloc
}

/// The changes that concern every device.
fn outline(reading: &Reading) -> Vec<Change> {
    let changes = reading.events.iter().map(|event| event.change.clone());
    changes.filter(|change| matches!(change, Change::Step | Change::Phase(_) | Change::Mark(_))).collect()
}

fn has_note(reading: &Reading, words: &str) -> bool {
    reading.details.notes.iter().any(|note| note.contains(words))
}

#[test]
fn a_real_snapshot_has_torchs_own_peaks_and_the_users_lines() {
    let reading = read(&std::fs::read(sample()).unwrap()).unwrap();
    assert_eq!(reading.peaks[&Cuda(0)], (5_262_181_264, 5_765_070_848));
    assert!(reading.details.has_clock && !has_note(&reading, "history"), "{:?}", reading.details.notes);
    let mut frames = reading.details.sites.iter().flat_map(|site| &site.frames);
    assert!(frames.all(|frame| ["workloads.py", "snapshot.py"].contains(&frame.file.as_str())));
    let [forward, backward, optimizer, other] =
        [Phase::Forward, Phase::Backward, Phase::Optimizer, Phase::Other].map(Change::Phase);
    let step = [forward, backward, optimizer, Change::Step, other];
    assert_eq!(outline(&reading), [step.clone(), step.clone(), step].concat());
}

#[test]
fn a_late_history_starts_with_what_was_there() {
    let trace = [
        entry("segment_map", 0, 4000, 1),
        entry("alloc", 30, 700, 2),
        entry("free_completed", 20, 200, 3),
        entry("alloc", 20, 50, 4),
        entry("segment_unmap", 0, 1000, 5),
        entry("segment_free", 0, 500, 6),
    ];
    let blocks = [(10, 100, "active_allocated"), (20, 50, "active_allocated"), (30, 700, "active_allocated")];
    let reading = reading(&[segment(0, 4500, &blocks), segment(0, 500, &[(40, 9, "inactive")])], &[&trace]);
    assert_eq!(reading.events[0].change, Change::Reserved(2500));
    assert_eq!(reading.peaks[&Cuda(0)], (1000, 6500));
    assert!(has_note(&reading, "starts with 300 bytes") && !has_note(&reading, "gaps"), "{:?}", reading.details.notes);
}

#[test]
fn a_block_is_live_until_its_free_completes() {
    let [alloc, request, next, completion] =
        [("alloc", 1), ("free_requested", 1), ("alloc", 2), ("free_completed", 1)].map(|it| entry(it.0, it.1, 10, 1));
    let peak = |blocks: &[_], trace: &[Value]| reading(&[segment(0, 99, blocks)], &[trace]).peaks[&Cuda(0)].0;
    let (trace, kept) = ([alloc, request, next, completion], (2, 10, "active_allocated"));
    assert_eq!(peak(&[kept], &trace), 20);
    assert_eq!(peak(&[kept, (1, 10, "active_pending_free")], &trace[..3]), 20);
    assert_eq!(peak(&[kept], &trace[..3]), 10, "with completions left out, requests stand for them");
}

#[test]
fn segments_alone_give_the_last_moment() {
    let old_block = json!({"size": 512, "state": "active_allocated", "history": [{"real_size": 5}]});
    let old = json!({"device": 0, "address": 4096, "total_size": 1024, "blocks": [old_block, old_block]});
    let segments = json!([segment(2, 2048, &[(1, 100, "active_allocated"), (2, 9, "inactive")]), old]);
    for snapshot in [json!({"segments": segments, "device_traces": [[], []]}), segments] {
        let reading = read(&gzip(&pickle(&snapshot))).unwrap();
        assert_eq!(reading.peaks, [(Cuda(0), (10, 1024)), (Cuda(2), (100, 2048))].into());
        assert!(has_note(&reading, "no history for cuda:2") && !reading.details.has_clock);
    }
    assert!(has_note(&read(&pickle(&json!([]))).unwrap(), "empty"));
}

#[test]
fn gaps_are_mended_and_noted() {
    let trace = [entry("alloc", 1, 10, 9), entry("alloc", 1, 30, 5), entry("new_action", 0, 0, 6)];
    let reading = reading(&[segment(0, 512, &[])], &[&trace]);
    assert_eq!(reading.peaks[&Cuda(0)], (30, 512));
    assert!(has_note(&reading, "gaps (2 found)") && reading.events.last().unwrap().change == Change::Free { id: 1 });
}

#[test]
fn devices_merge_by_time_and_the_fullest_is_replayed() {
    let first = [entry("alloc", 1, 10, 100), entry("alloc", 2, 10, 300)];
    let second = [entry("alloc", 1, 5 << 20, 200), json!({"action": "oom", "size": 1u64 << 40, "time_us": 400})];
    let bytes = pickle(&json!({"device_traces": [first, [], second]}));
    let events = read(&bytes).unwrap().events;
    let order: Vec<_> = events.iter().map(|event| (event.nanos, event.device)).collect();
    assert_eq!(order, [(0, Cuda(0)), (100_000, Cuda(2)), (200_000, Cuda(0)), (300_000, Cuda(2))]);
    assert!(matches!(events[3].change, Change::Failure { bytes, .. } if bytes == 1 << 40));

    let replay = |budget| replay_file(file(&bytes).path(), Limits { budget, ..Limits::default() }, &mut |_| ());
    let roomy = replay(None).unwrap();
    assert_eq!((roomy.device, roomy.counters.peaks().live), (Some(Cuda(2)), 5 << 20));
    assert!(roomy.failure.is_none() && roomy.notes.iter().any(|note| note.contains("ran out of memory")));
    let failure = replay(Some(4 << 20)).unwrap().failure.unwrap();
    assert_eq!((failure.event, failure.line, failure.id), (1, None, 1));
}

#[test]
fn a_site_keeps_the_frames_nearest_to_the_user() {
    let frames = [
        ("CUDACachingAllocator.cpp", "malloc"),
        ("??", "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)"),
        ("/usr/local/src/Python/ceval.c", "_PyEval_EvalFrame"),
        ("/env/lib/python3.12/site-packages/torch/nn/modules/linear.py", "forward"),
        ("/env/lib/python3.12/site-packages/transformers/gpt2.py", "forward"),
        ("/home/me/torch/linear.py", "forward"),
        ("/usr/lib/python3.12/contextlib.py", "inner"),
        ("<ipython-input-3>", "<module>"),
        ("<frozen runpy>", "_run_code"),
    ];
    for (depth, expected) in [(9, &[5, 7][..]), (5, &[4]), (4, &[3]), (3, &[1]), (1, &[])] {
        let sites = reading(&[], &[&[alloc_from(1, &frames[..depth])]]).details.sites;
        let files: Vec<_> = sites.last().unwrap().frames.iter().map(|frame| frame.file.as_str()).collect();
        assert_eq!(files, expected.iter().map(|&index: &usize| frames[index].0).collect::<Vec<_>>());
    }
}

#[test]
fn steps_come_from_the_stacks_or_the_annotations() {
    let (model, step) = (("/me/model.py", "forward"), ("/env/site-packages/torch/optim/optimizer.py", "wrapper"));
    let engine = ("??", "torch::autograd::Engine::evaluate_function");
    let stacks = [&[model][..], &[("/me/train.py", "loss")], &[], &[step], &[model, step], &[model, engine]];
    let trace: Vec<_> = (0..).zip(stacks).map(|(index, frames)| alloc_from(10 * index, frames)).collect();
    let [forward, backward, optimizer, other] =
        [Phase::Forward, Phase::Backward, Phase::Optimizer, Phase::Other].map(|phase| move || Change::Phase(phase));
    let inferred = [forward(), backward(), optimizer(), Change::Step, forward(), backward(), Change::Step];
    assert_eq!(outline(&reading(&[], &[&trace])), inferred);

    let (outer, inner) = ("Optimizer.step#Lookahead.step", "Optimizer.step#SGD.step");
    let ranges = [("too early", 1, 2), ("load", 101, 102), (outer, 125, 136), (inner, 126, 127), (inner, 137, 138)];
    let ends = ranges.iter().flat_map(|&(name, start, end)| [(name, "START", start), (name, "END", end)]);
    let ends: Vec<_> = ends.map(|(name, stage, time)| json!({"name": name, "stage": stage, "time_us": time})).collect();
    let reading = read(&pickle(&json!({"device_traces": [trace[..4]], "external_annotations": ends}))).unwrap();
    let mark = Change::Mark("load".into());
    assert_eq!(
        outline(&reading),
        [forward(), mark, backward(), optimizer(), Change::Step, other(), optimizer(), other()]
    );
}
