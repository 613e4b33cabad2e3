//! Finds how much of a job's excess would be better off the device as optimizer state than as activations.
//!
//! An activation crosses the bus twice, one way at a time. That is free while the device has other work. A fused
//! optimizer uses its state in host memory in both directions at once, which takes two thirds as long but is never free.
//! So state should make up the part of the excess for which the backward pass has to wait.

use std::time::Duration;

/// New host pages for the state take as long as this many passes then gain.
const PASSES_TO_PAY: u32 = 20;
/// The first of these passes that can be timed ends the first period.
const WARM_UP: u64 = 3;
const MOST_DOUBLINGS: u32 = 4;
/// The share of the backward's own time in which the bus is taken to work. It also has to wait for room.
const BUSY_SHARE: f64 = 0.75;
/// A surplus under this part of the excess is not worth a move.
const LEAST_SURPLUS: u64 = 10;

/// The passes are divided into periods, and the last pass of each is timed.
#[derive(Default)]
pub struct BusBalance {
    /// All the passes so far, and the number of the next that is timed.
    passes: u64,
    next_timed: Option<u64>,
    periods: u32,
    /// The least excess of a pass in this period.
    least_excess: Option<u64>,
    surplus: u64,
}

impl BusBalance {
    /// A job that is too large from its start has a first period of one pass, so that it pays while it warms up.
    pub(super) fn is_timing(&self) -> bool {
        self.next_timed.is_none_or(|next| self.passes >= next)
    }

    /// The bytes of state that should leave after the last pass.
    pub fn surplus(&self) -> u64 {
        self.surplus
    }

    pub fn take_surplus(&mut self) -> u64 {
        std::mem::take(&mut self.surplus)
    }

    /// For when long-lived blocks have come back, as they do during a pause in training.
    pub fn start_again(&mut self) {
        self.next_timed = self.next_timed.map(|_| self.passes + u64::from(PASSES_TO_PAY));
        (self.periods, self.least_excess) = (0, None);
    }

    /// `excess` is what only offloading could make up. `work` is how long the device worked from the first fetch until it
    /// needed the last.
    pub(super) fn end_pass(&mut self, excess: u64, work: Option<Duration>, bus_bytes_per_second: u64) {
        let is_timed = self.is_timing();
        (self.passes, self.surplus) = (self.passes + 1, 0);
        if self.next_timed.is_none() && work.is_none() && self.passes < WARM_UP {
            return;
        }
        let least = *self.least_excess.insert(self.least_excess.unwrap_or(excess).min(excess));
        if !is_timed {
            return;
        }
        let hidden = work.map_or(least, |work| (BUSY_SHARE * work.as_secs_f64() * bus_bytes_per_second as f64) as u64);
        self.surplus = Some(least.saturating_sub(hidden)).filter(|&it| it > least / LEAST_SURPLUS).unwrap_or(0);
        self.next_timed = Some(self.passes + u64::from(PASSES_TO_PAY << self.periods.min(MOST_DOUBLINGS)));
        (self.periods, self.least_excess) = (if least > 0 { self.periods + 1 } else { 0 }, None);
    }
}
