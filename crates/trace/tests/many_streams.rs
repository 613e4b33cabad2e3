//! A request's cost must not grow with the number of streams. A report of a CSV trace includes its replay.

use std::time::{Duration, Instant};

use elbowroom_core::{Limits, MIB};
use elbowroom_trace::{Action, Row, replay};

/// One block on each stream, of which `live` are kept at a time.
fn cost(streams: u64, live: u64, budget: Option<u64>) -> Duration {
    let turn = |id: u64| {
        let free = id.checked_sub(live).map(|id| Action::Free { id });
        free.into_iter().chain([Action::Alloc { id, bytes: 3 * MIB, stream: id }])
    };
    let once = |_| {
        let rows = (0..streams).flat_map(turn).map(|action| Ok(Row { line: 0, action }));
        let start = Instant::now();
        let result = replay(rows, Limits { budget, ..Limits::default() }).unwrap();
        assert!(result.failure.is_none() && result.counters.peaks().live == 3 * MIB * live.min(streams));
        start.elapsed()
    };
    // The fastest is the one that other processes disturbed least.
    (0..3).map(once).min().unwrap()
}

/// Searching a list makes no call that could be counted, so this compares times. Linear gives 16, and quadratic 256.
#[test]
fn replay_is_linear_in_the_number_of_streams() {
    for (live, budget) in [(u64::MAX, None), (1, None), (8, Some(64 * MIB))] {
        let [few, many] = [1250, 20_000].map(|streams| cost(streams, live, budget));
        assert!(many < 64 * few, "{few:?}, then {many:?}, with {live} live under {budget:?}");
    }
}
