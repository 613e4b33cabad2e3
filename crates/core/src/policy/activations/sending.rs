//! Sends saved tensors off the device, oldest first.
//!
//! Copies start as soon as the forecast says that the pass will not fit, but a block gives up its device memory only
//! when a request needs it. So a forecast that is too high wastes bus time, and one that is too low costs a stall.

use super::{offload::Activations, saved::Place};
use crate::{Fault, Tier, allocator::Fence};

/// The last batch of copies in a forward pass takes at most this part of the device.
const LAST_BATCH: u64 = 12;
/// How many of the least urgent tensors are considered when one is chosen by size.
const CANDIDATES: usize = 64;
/// The same, when small ones are passed over.
const CANDIDATES_WITH_SMALL_ONES: usize = 512;

impl Activations<'_> {
    pub(super) fn send_ahead(&mut self) {
        let excess = self.saved.excess(self.saved.expected).saturating_sub(self.saved.relief);
        // Early in the pass, a tensor much larger than what is missing waits for a better fit to be saved.
        let may_wait = self.saved.expected.saturating_sub(self.allocator.own_live()) > excess;
        let has_choice = may_wait && excess > self.saved.sent() && self.saved.relief > excess;
        let least = if has_choice { self.recompute.smallest_to_copy(excess) } else { 0 };
        let goal = excess - self.held_back(excess);
        // After a failure the pass still runs, on spill pages.
        self.with_one_fence(|it, fence| {
            while goal > it.saved.sent()
                && it.send_one(least, excess - it.saved.sent(), may_wait, i64::MAX, fence) == Ok(true)
            {}
        });
    }

    /// Starts the least urgent tensor that is not much larger than `missing`, or failing that the smallest. One under
    /// `least` goes only if no larger one may, or if there are very many such.
    pub(super) fn send_one(
        &mut self,
        least: u64,
        missing: u64,
        may_wait: bool,
        urgency: i64,
        fence: &mut Fence,
    ) -> Result<bool, Fault> {
        let candidates = |count| self.saved.sized_queue(Place::Device, ..urgency).take(count);
        // One large copy too many costs less than many small ones, as long as it needs no new page.
        let spare = self.saved.spill_room.saturating_sub(self.saved.sent());
        let most = (missing + self.saved.step / 2).max(spare.min(2 * least));
        let first_from = |least: u64, count| candidates(count).find(|(_, bytes)| (least..=most).contains(bytes));
        let is_choosy = (1..=most).contains(&least) && self.saved.count(Place::Device) < CANDIDATES_WITH_SMALL_ONES;
        let fitting = if is_choosy { first_from(least, usize::MAX) } else { first_from(0, CANDIDATES) };
        match fitting.or_else(|| candidates(CANDIDATES).filter(|_| !may_wait).min_by_key(|&(_, bytes)| bytes)) {
            Some((serial, _)) => self.start_moving(serial, Tier::Spill, Place::Leaving, fence),
            None => Ok(false),
        }
    }

    /// The part of `excess` that waits until it can all start at once. The host then reaches the backward pass while those
    /// last copies run.
    fn held_back(&mut self, excess: u64) -> u64 {
        let (batch, sendable) = ((excess / 2).min(self.saved.room / LAST_BATCH), self.saved.note_sendable());
        // More than the excess gives a choice of sizes. The last pass shows whether that much will come.
        let is_coming = sendable < excess + batch / 2 && excess + batch <= self.saved.most_sendable[1];
        let has_time = self.saved.excess(self.allocator.own_live()) < excess / 2;
        if is_coming && has_time && self.only_offloads() { batch } else { 0 }
    }
}
