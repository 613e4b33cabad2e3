//! Keeps the spill pages close to what is needed: orders a few ahead, and gives back those past the allowance.

use super::Allocator;
use crate::{Fault, Tier, placement::heap::pool};

/// The spill pages to have ready or under way after the heap has grown by some. That is at most 256 MiB.
const PAGES_AHEAD: u64 = 8;

impl Allocator {
    /// Follows the heap's growth by spill pages, as more growth is likely.
    pub(super) fn order_spill_pages(&mut self) {
        if self.captures == 0 {
            // A device that fails here fails the next request too.
            let room = self.spill_room(self.limits.spill).unwrap_or(0).saturating_sub(self.driver.spare_bytes());
            self.driver.order_spill_pages(self.page_bytes(Tier::Spill, 0), PAGES_AHEAD, room);
        }
    }

    /// Comes before work is timed, since the driver launches no kernel while it makes a page.
    pub(crate) fn finish_making_spill_pages(&mut self) {
        self.driver.finish_orders();
    }

    /// The bytes that could leave the device with no new spill page.
    pub(crate) fn idle_spill_bytes(&self) -> u64 {
        self.heap.free_bytes(Tier::Spill) + self.driver.spare_bytes()
    }

    /// The part of those that is in the heap. Using more than that orders more pages.
    pub(crate) fn free_spill_bytes(&self) -> u64 {
        self.heap.free_bytes(Tier::Spill)
    }

    /// Whether the heap may grow by `growth` for a block of `bytes`, and still leave room for the pages ahead.
    pub(super) fn is_within_spill_allowance(&self, growth: u64, bytes: u64) -> bool {
        // One more page, since growth is rounded up to whole ones.
        let ahead = if self.has_slabs() { 0 } else { (PAGES_AHEAD + 1) * self.page_bytes(Tier::Spill, 0) };
        self.spill_pages_in_heap() + growth + ahead <= self.spill_allowance.bytes(self.spill_bytes_in_use() + bytes)
    }

    /// Follows anything that puts more bytes on spill pages.
    pub(super) fn note_spill_use(&mut self) {
        self.spill_allowance.note_use(self.spill_bytes_in_use());
    }

    /// Keeps as many spill pages as are now in use from `trim_spill_pages`, until the cache is emptied.
    pub(crate) fn keep_spill_pages_in_use(&mut self) {
        self.spill_allowance.keep(self.spill_bytes_in_use());
    }

    /// Ends a step, and gives back the idle spill pages past the allowance. It waits for the device only if the heap
    /// has such pages.
    pub(crate) fn trim_spill_pages(&mut self) -> Result<(), Fault> {
        let held = self.driver.held(Tier::Spill);
        if held == 0 {
            self.spill_allowance.forget_peaks();
            return Ok(());
        }
        let in_use = self.spill_bytes_in_use();
        self.spill_allowance.end_step(in_use, held);
        let allowance = self.spill_allowance.bytes(in_use);
        if held <= allowance || self.captures > 0 {
            return Ok(());
        }
        self.driver.destroy_spare(held - allowance);
        if self.spill_pages_in_heap() > allowance && self.heap.has_free_pages(Tier::Spill) && self.drain()? {
            self.quiesce(Tier::Spill)?;
            // Unlike `shrink`, this leaves each stream the rest of its free memory, which its next step needs.
            for stream_id in Vec::from_iter(self.heap.streams_with_free(Tier::Spill)) {
                let excess = self.spill_pages_in_heap().saturating_sub(allowance);
                self.heap.shrink(&mut self.driver, pool(stream_id, Tier::Spill), excess);
            }
        }
        if self.driver.held(Tier::Spill) < held {
            self.spill_allowance.note_trim(self.driver.held(Tier::Spill));
        }
        self.driver.sweep()
    }

    fn spill_pages_in_heap(&self) -> u64 {
        self.driver.held(Tier::Spill) - self.driver.outside_the_heap(Tier::Spill)
    }

    /// Unlike the spilled bytes, these include copies under way, and freed blocks that wait for another stream.
    fn spill_bytes_in_use(&self) -> u64 {
        self.spill_pages_in_heap() - self.heap.free_bytes(Tier::Spill)
    }
}
