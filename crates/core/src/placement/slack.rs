//! How far the heap may grow past the peak of live bytes, to spare requests a view.

use std::time::Duration;

use crate::MIB;

/// The peak is divided by one of these: just under 4%, or a third.
const USUAL_DIVISOR: u64 = 27;
const THRASHING_DIVISOR: u64 = 3;
const FIXED: u64 = 12 * MIB;
/// New views are judged in batches of this many, more than a first step is likely to open in one burst.
const BATCH: u32 = 128;
/// The wall time of a batch may be no less than this many times what its views took.
const TOLERATED: u32 = 10;

/// Blocks with random sizes and lifetimes never settle into a layout. If mapping for them takes a tenth of the run,
/// the heap is left to grow as a plain best fit would.
#[derive(Default)]
pub struct Slack {
    is_thrashing: bool,
    batch_start: Duration,
    views: u32,
    spent: Duration,
}

impl Slack {
    /// The size that the heap may freely reach.
    pub fn target(&self, peak_live: u64) -> u64 {
        peak_live + peak_live / if self.is_thrashing { THRASHING_DIVISOR } else { USUAL_DIVISOR } + FIXED
    }

    pub fn note_new_view(&mut self, start: Duration, end: Duration) {
        if self.views == 0 {
            self.batch_start = start;
        }
        self.views += 1;
        self.spent += end - start;
        if self.views == BATCH {
            let is_thrashing = self.is_thrashing || self.spent * TOLERATED > end - self.batch_start;
            *self = Self { is_thrashing, ..Self::default() };
        }
    }
}
