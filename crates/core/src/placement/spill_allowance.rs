//! How many bytes of spill pages may be held: 10% and 512 MiB more than the recent peak of bytes in use on them.
//!
//! "Recent" starts as the last 16 to 32 steps. It gets longer each time pages that were given back are needed again,
//! so that a job whose shapes vary soon stops making and destroying pages.

use crate::MIB;

const MARGIN_DIVISOR: u64 = 10;
const MARGIN: u64 = 512 * MIB;
/// The steps in a period: at first, after pages have been needed again once, and so on.
const PERIODS: [u32; 3] = [16, 256, 1024];

#[derive(Default)]
pub struct SpillAllowance {
    /// The peak use in this period, and in the one before.
    peaks: [u64; 2],
    /// A use that counts however long ago it was.
    kept: u64,
    /// The steps of this period so far, and its index in `PERIODS`.
    steps: u32,
    period: usize,
    /// What was held after pages were last given back.
    trimmed_to: Option<u64>,
}

impl SpillAllowance {
    /// The allowance once `in_use` bytes are in use.
    pub fn bytes(&self, in_use: u64) -> u64 {
        let peak = self.peaks.into_iter().fold(in_use.max(self.kept), u64::max);
        peak + peak / MARGIN_DIVISOR + MARGIN
    }

    pub fn note_use(&mut self, in_use: u64) {
        self.peaks[0] = self.peaks[0].max(in_use);
    }

    /// Allows for this use until `forget_peaks`.
    pub fn keep(&mut self, in_use: u64) {
        self.kept = self.kept.max(in_use);
    }

    pub fn forget_peaks(&mut self) {
        *self = Self { period: self.period, ..Self::default() };
    }

    pub fn note_trim(&mut self, held: u64) {
        self.trimmed_to = Some(held);
    }

    pub fn end_step(&mut self, in_use: u64, held: u64) {
        if self.trimmed_to.take_if(|trimmed_to| held > *trimmed_to).is_some() {
            self.period = (self.period + 1).min(PERIODS.len() - 1);
        }
        self.note_use(in_use);
        self.steps += 1;
        if self.steps >= PERIODS[self.period] {
            (self.peaks, self.steps) = ([in_use, self.peaks[0]], 0);
        }
    }
}
