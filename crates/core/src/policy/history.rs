//! The peaks of recent passes and steps, and how much they overflowed onto spill pages.
//!
//! A pass is one forward and its backward. A step ends with each pass, or on a timer in a program that has none.

use crate::Allocator;

/// Swaps of up to this part of the device cost less than any cure.
const FEW_SWAPS: u64 = 16;

#[derive(Clone, Copy, Default)]
struct Step {
    peak: u64,
    /// The most that was on spill pages for lack of room, above what was there at the start.
    overflow: u64,
    /// What the pass that ended in it and the pass before have both swapped.
    swapped: u64,
}

/// The overflow so far, to go back to if what follows turns out to be caused by garbage.
#[derive(Clone, Copy)]
pub struct OverflowMark {
    of_step: u64,
    overflows: u32,
    has_pass_overflowed: bool,
    total: u64,
    peak: u64,
}

#[derive(Default)]
pub struct History {
    pass_peak: u64,
    has_pass_overflowed: bool,
    /// The peak since `take_trial_peak`.
    trial_peak: u64,
    /// The peak since `take_streaming_peak`, and the requests that overflowed since `take_overflows`.
    streaming_peak: u64,
    overflows: u32,
    /// What the backward has sent off the device to make room for something more urgent, in this pass and in the last.
    swapped: [u64; 2],
    /// The current step, then the last three.
    steps: [Step; 4],
    /// The bytes off the device at the start of the step, without offloaded activations.
    spilled_at_start: u64,
}

impl History {
    /// Returns the peak of live bytes since the last call, and adds it to the longer peaks.
    pub fn take_recent_peak(&mut self, allocator: &mut Allocator) -> u64 {
        let peak = allocator.take_recent_peak();
        for longer in [&mut self.pass_peak, &mut self.steps[0].peak, &mut self.trial_peak, &mut self.streaming_peak] {
            *longer = peak.max(*longer);
        }
        peak
    }

    pub fn take_trial_peak(&mut self, allocator: &mut Allocator) -> u64 {
        self.take_recent_peak(allocator);
        std::mem::take(&mut self.trial_peak)
    }

    pub fn take_streaming_peak(&mut self, allocator: &mut Allocator) -> u64 {
        self.take_recent_peak(allocator);
        std::mem::take(&mut self.streaming_peak)
    }

    /// For a pass whose overflow will not come again.
    pub fn excuse_pass(&mut self) {
        self.has_pass_overflowed = false;
    }

    /// For a step whose overflow says nothing of how much later ones will have.
    pub fn discount_overflow(&mut self) {
        self.steps[0].overflow = 0;
    }

    pub fn has_pass_overflowed(&self) -> bool {
        self.has_pass_overflowed
    }

    pub fn overflows(&self) -> u32 {
        self.overflows
    }

    pub fn take_overflows(&mut self) -> u32 {
        std::mem::take(&mut self.overflows)
    }

    /// Returns the pass's peak, and whether it overflowed. `room` is what the device had for it.
    pub fn end_pass(&mut self, room: u64) -> (u64, bool) {
        let [now, before] = self.swapped.map(|bytes| if bytes > room / FEW_SWAPS { bytes } else { 0 });
        (self.steps[0].swapped, self.swapped) = (now.min(before), [0, now]);
        (std::mem::take(&mut self.pass_peak), std::mem::take(&mut self.has_pass_overflowed))
    }

    pub fn end_step(&mut self, allocator: &mut Allocator) {
        self.take_recent_peak(allocator);
        self.steps.rotate_right(1);
        self.steps[0] = Step::default();
    }

    /// Counts the step's overflow from here. `spilled` leaves out offloaded activations, here and below.
    pub fn count_overflow_from(&mut self, spilled: u64) {
        self.spilled_at_start = spilled;
    }

    pub fn forget_earlier_steps(&mut self) {
        self.steps[1..].fill(Step::default());
    }

    /// Follows a request that put `bytes` on spill pages, after which `spilled` are there.
    pub fn note_overflow(&mut self, bytes: u64, spilled: u64) {
        if bytes > 0 {
            // What was off the device at the start may have been freed since, as gradients are.
            self.spilled_at_start = self.spilled_at_start.min(spilled.saturating_sub(bytes));
            self.steps[0].overflow = self.steps[0].overflow.max(spilled - self.spilled_at_start).max(1);
            (self.has_pass_overflowed, self.overflows) = (true, self.overflows.saturating_add(1));
        }
    }

    pub fn note_swap(&mut self, bytes: u64) {
        self.swapped[0] += bytes;
    }

    pub fn mark(&self, allocator: &Allocator) -> OverflowMark {
        OverflowMark {
            of_step: self.steps[0].overflow,
            overflows: self.overflows,
            has_pass_overflowed: self.has_pass_overflowed,
            total: allocator.counters().overflow_bytes,
            peak: allocator.counters().spilled.peak,
        }
    }

    pub fn forget_overflow_since(&mut self, mark: OverflowMark, allocator: &mut Allocator) {
        let counters = allocator.counters_mut();
        self.steps[0].overflow = self.steps[0].overflow.min(mark.of_step);
        self.overflows = self.overflows.min(mark.overflows);
        self.has_pass_overflowed &= mark.has_pass_overflowed;
        (counters.overflow_bytes, counters.spilled.peak) = (mark.total, mark.peak.max(counters.spilled.current));
    }

    /// Whether the current step, or one of the `earlier` steps before it, overflowed. Three are remembered.
    pub fn has_overflowed(&self, earlier: usize) -> bool {
        self.steps[..=earlier].iter().any(|step| step.overflow > 0)
    }

    /// What has overflowed or been swapped in step after step, so that offloading is not enough.
    pub fn lasting_overflow(&self) -> u64 {
        let [_, last, earlier @ ..] = self.steps;
        // What leaves for good keeps as many activations on the device, and a third of those are in the way in their turn.
        last.overflow.min(earlier.iter().map(|step| step.overflow).max().unwrap_or(0)) + last.swapped * 3 / 2
    }

    /// Whether the last step is the first in a row to count swaps as lasting.
    pub fn has_begun_swapping(&self) -> bool {
        self.steps[1].swapped > 0 && self.steps[2..].iter().all(|step| step.swapped == 0)
    }

    /// That of the step under way, or of the last one if that was higher.
    pub fn latest_peak(&self) -> u64 {
        self.steps[0].peak.max(self.steps[1].peak)
    }

    pub fn peak_of_last_two_steps(&self) -> u64 {
        self.steps[1].peak.max(self.steps[2].peak)
    }
}
