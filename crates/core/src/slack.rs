//! How far the heap may grow past the peak of live bytes, to spare requests a view.

use std::time::Duration;

use crate::MIB;

/// The peak is divided by this: just under 4%.
const USUAL_DIVISOR: u64 = 27;
const LEAST_DIVISOR: u64 = 3;
const FIXED: u64 = 12 * MIB;
/// New views are judged in batches of this many.
const BATCH: u32 = 32;
/// The wall time of a batch may be no less than this many times what its views took.
const TOLERATED: u32 = 5;

/// Blocks with random sizes and lifetimes never settle into a layout. If mapping for them comes to dominate the run,
/// the slack doubles until it does not.
pub struct Slack {
    divisor: u64,
    batch_start: Duration,
    views: u32,
    spent: Duration,
}

impl Default for Slack {
    fn default() -> Self {
        Self { divisor: USUAL_DIVISOR, batch_start: Duration::ZERO, views: 0, spent: Duration::ZERO }
    }
}

impl Slack {
    /// The size that the heap may freely reach.
    pub fn target(&self, peak_live: u64) -> u64 {
        peak_live + peak_live / self.divisor + FIXED
    }

    pub fn note_new_view(&mut self, start: Duration, end: Duration) {
        if self.views == 0 {
            self.batch_start = start;
        }
        self.views += 1;
        self.spent += end - start;
        if self.views == BATCH {
            let is_thrashing = self.spent * TOLERATED > end - self.batch_start;
            let divisor = if is_thrashing { (self.divisor / 2).max(LEAST_DIVISOR) } else { self.divisor };
            *self = Self { divisor, ..Self::default() };
        }
    }
}
