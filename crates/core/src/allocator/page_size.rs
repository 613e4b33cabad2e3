//! How large new pages are, and replacing small pages with large ones.

use super::Allocator;
use crate::{Bound, Fault, Geometry, Tier, placement::heap::pool};

const PAGES_PER_HEAP: u64 = 1024;
const PAGES_PER_FULL_HEAP: u64 = 512;
const PAGES_PER_SPILL_LIMIT: u64 = 256;
const SPILL_PAGES_PER_DEVICE: u64 = 32;
/// Replacing fewer small pages than this is not worth waiting for the device and closing its views.
const WORTH_ENLARGING: usize = 64;

impl Allocator {
    pub(crate) fn has_large_pages(&self) -> bool {
        self.large_pages_for.is_some()
    }

    /// As `resize_pages`, but only for the pages that are made from now on.
    pub(crate) fn size_new_pages(&mut self, device_size: Option<u64>) {
        self.large_pages_for = device_size.filter(|_| self.geometry.aliases);
    }

    /// Replaces the idle pages with large ones for a device of that size, or with `None` goes back to the usual size.
    pub(crate) fn resize_pages(&mut self, device_size: Option<u64>) -> Result<(), Fault> {
        let (start, stream_id, old_page_bytes) = (self.now(), self.busiest_stream(), self.page_bytes(Tier::Device, 0));
        self.large_pages_for = device_size;
        if self.page_bytes(Tier::Device, 0) != old_page_bytes {
            let released = self.shrink(Tier::Device, u64::MAX)?;
            self.grow_anywhere((stream_id, Tier::Device), released)?;
        }
        self.driver.counters.spill_nanos += (self.now() - start).as_nanos() as u64;
        Ok(())
    }

    /// Replaces the small pages that were in use during `resize_pages`, and are idle now.
    pub(crate) fn enlarge_pages(&mut self) -> Result<(), Fault> {
        let (start, stream_id) = (self.now(), self.busiest_stream());
        let (free, page_bytes) = (pool(stream_id, Tier::Device), self.page_bytes(Tier::Device, 0));
        let small_pages: usize = self.heap.runs_of_small_pages(free, page_bytes).iter().map(|run| run.1).sum();
        if small_pages < WORTH_ENLARGING || !self.drain()? {
            return Ok(());
        }
        self.quiesce(Tier::Device)?;
        let released = self.heap.remove_small_pages(&mut self.driver, free, page_bytes);
        self.grow_anywhere((stream_id, Tier::Device), released)?;
        self.driver.counters.spill_nanos += (self.now() - start).as_nanos() as u64;
        Ok(())
    }

    /// Follows a move of `bytes` off a heap with large pages. The next pass then finds the heap as all later ones will.
    pub(crate) fn replace_moved_pages(&mut self, bytes: u64) -> Result<(), Fault> {
        let stream_id = self.busiest_stream();
        self.enlarge_pages()?;
        self.grow_anywhere((stream_id, Tier::Device), bytes)
    }

    /// The driver's cost is per page, while each hole strands part of a page. So pages grow with the heap, except
    /// under a limit, where the last fraction of a percent may decide whether the job fits.
    pub(crate) fn page_bytes(&self, tier: Tier, adding: u64) -> u64 {
        let Geometry { granule, largest_page, .. } = self.geometry;
        let share = match (tier, self.large_pages_for) {
            // A spill page can move to the device only whole.
            (Tier::Spill, _) => {
                let device = self.limits.bound().map_or(u64::MAX, Bound::bytes);
                (self.limits.spill / PAGES_PER_SPILL_LIMIT).min(device / SPILL_PAGES_PER_DEVICE)
            }
            (Tier::Device, Some(size)) => size / PAGES_PER_FULL_HEAP,
            (Tier::Device, None) if self.limits.bound().is_some() => granule,
            (Tier::Device, None) => (self.driver.held(tier) + adding) / PAGES_PER_HEAP,
        };
        granule << (share.min(largest_page) / granule).max(1).ilog2()
    }
}
