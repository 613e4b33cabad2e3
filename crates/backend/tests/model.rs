//! Random and faulty histories on the simulated device.
#![cfg(not(feature = "shuttle"))]

#[path = "support/model.rs"]
mod model;

use elbowroom_core::{Limits, MIB};
use model::{CAPACITY, Model, Operation, PEER_STREAMS, STREAMS};
use proptest::{
    prelude::*,
    strategy::ValueTree,
    test_runner::{Config, RngSeed, TestRunner},
};

fn operation() -> impl Strategy<Value = Operation> {
    let bytes = prop_oneof![1..4096u64, 1..3 * MIB, 1..40 * MIB, (1..12u64).prop_map(|pages| pages * 2 * MIB)];
    let stream = || prop_oneof![Just(0), 0..STREAMS.len()];
    prop_oneof![
        24 => (bytes, stream()).prop_map(|(bytes, stream)| Operation::Allocate { bytes, stream }),
        18 => any::<usize>().prop_map(Operation::Free),
        6 => (any::<usize>(), 0..STREAMS.len()).prop_map(|(block, stream)| Operation::RecordStream { block, stream }),
        3 => (any::<usize>(), 0..PEER_STREAMS.len()).prop_map(|(block, stream)| Operation::RecordPeerStream { block, stream }),
        10 => (any::<usize>(), prop::option::of(stream())).prop_map(|(block, stream)| Operation::ReadUnannounced { block, stream }),
        1 => (any::<usize>(), 0..4usize).prop_map(|(block, degree)| Operation::Expose { block, degree }),
        1 => (any::<usize>(), stream()).prop_map(|(block, stream)| Operation::Touch { block, stream }),
        1 => Just(Operation::ToggleOldDriver),
        4 => stream().prop_map(Operation::Drain),
        10 => any::<usize>().prop_map(Operation::Save),
        6 => (any::<usize>(), stream()).prop_map(|(block, stream)| Operation::Recall { block, stream }),
        2 => Just(Operation::EndPass),
        3 => any::<u64>().prop_map(Operation::EndStep),
        1 => any::<u64>().prop_map(Operation::Park),
        1 => any::<u64>().prop_map(Operation::Resume),
        1 => Just(Operation::EmptyCache),
        1 => Just(Operation::ToggleCapture),
        1 => (0..20 * MIB).prop_map(Operation::StockHolds),
        1 => (0..2 * CAPACITY).prop_map(Operation::OthersHold),
    ]
}

fn limits() -> impl Strategy<Value = Limits> {
    let spill = prop_oneof![Just(0), 0..100 * MIB, Just(2048 * MIB)];
    (prop::option::of(MIB..200 * MIB), spill).prop_map(|(budget, spill)| Limits { budget, cap: None, spill })
}

fn seeded(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |text| text.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn any_history_agrees_with_the_model(limits in limits(), history in prop::collection::vec(operation(), 0..250)) {
        let mut model = Model::new(limits);
        history.into_iter().for_each(|operation| model.apply(operation));
        model.finish();
    }
}

#[test]
fn a_driver_failure_at_any_call_leaves_the_allocator_consistent_and_leaks_nothing() {
    let mut runner = TestRunner::new(seeded(1));
    for spill in [0, 64 * MIB] {
        let history = prop::collection::vec(operation(), 120).new_tree(&mut runner).unwrap().current();
        let run = |failing, fail_as_exhausted| {
            let mut model = Model::new(Limits { budget: Some(64 * MIB), cap: None, spill });
            model.backend.device().failing = failing;
            model.backend.device().fail_as_exhausted = fail_as_exhausted;
            history.iter().for_each(|&operation| model.apply(operation));
            let (calls, moved) = (model.backend.device().calls, model.allocator.counters().moved_bytes);
            model.finish();
            (calls, moved)
        };
        let (calls, moved) = run(0..0, false);
        assert!(calls > 100 && moved > 0, "the history is too tame to test anything");
        for first in 2..=calls {
            // Runs of failures also break the calls that roll the first one back.
            for (length, as_exhausted) in [(1, false), (1, true), (3, false), (u64::MAX / 2, false)] {
                run(first..first + length, as_exhausted);
            }
        }
    }
}
