//! Gives idle pages back.

use std::time::Duration;

use super::{Allocator, possible};
use crate::{
    Alias, Backend, Bound, Fault, Limits, Tier, placement::heap::pool, placement::slack::Slack,
    placement::streams::StreamId,
};

/// How long the device is not asked about its headroom again, while the heap keeps its size.
const CHECKED_FOR: Duration = Duration::from_millis(50);

impl Allocator {
    /// Waits for the device, then gives back every page with no live block on it. Does nothing during capture.
    pub(crate) fn empty_cache(&mut self) -> Result<(), Fault> {
        (self.own_peak, self.slack) = (self.own_live, Slack::default());
        self.spill_allowance.forget_peaks();
        self.shrink(Tier::Device, u64::MAX)?;
        self.shrink(Tier::Spill, u64::MAX).map(drop)
    }

    /// Changes the limits, and gives back the idle pages that they leave no room for.
    pub(crate) fn set_limits(&mut self, limits: Limits) -> Result<(), Fault> {
        self.limits = possible(limits, self.driver.spill_memory);
        let limit = limits.bound().map_or(u64::MAX, Bound::bytes);
        self.shrink(Tier::Device, self.driver.counters.reserved.current.saturating_sub(limit)).map(drop)
    }

    /// Gives back idle pages until `enough` bytes have gone, and returns how many did.
    pub(crate) fn shrink(&mut self, tier: Tier, enough: u64) -> Result<u64, Fault> {
        if self.captures > 0 || enough == 0 || self.driver.held(tier) == 0 {
            return Ok(0);
        }
        self.quiesce(tier)?;
        if tier == Tier::Device {
            self.remove_scalar_slots();
        }
        if tier == Tier::Spill {
            self.driver.destroy_spare(enough);
        }
        // Nothing is in flight, so one stream can own it all, and pages split between streams become whole.
        self.heap.merge_streams(StreamId(0), tier);
        let released = self.heap.shrink(&mut self.driver, pool(StreamId(0), tier), enough);
        self.driver.sweep().map(|()| released)
    }

    /// Gives back idle pages if half of the headroom has gone, and the heap has plenty that is free.
    ///
    /// The driver takes memory inside calls that are not seen, such as the first launch of a kernel. The headroom may have
    /// gone to a request that could not spill, or to the libraries themselves.
    #[inline]
    pub fn restore_headroom(&mut self) -> Result<(), Fault> {
        if self.cached() < 2 * self.full_headroom() || self.captures > 0 {
            return Ok(());
        }
        let (held, now) = (self.driver.held(Tier::Device), self.now());
        if self.found_headroom.is_some_and(|(then, at)| then == held && now < at + CHECKED_FOR) {
            return Ok(());
        }
        self.found_headroom = Some((held, now));
        let mut missing = self.full_headroom().saturating_sub(self.driver.backend.available(Tier::Device)?);
        if missing <= self.full_headroom() / 2 || !self.drain()? {
            return Ok(());
        }
        self.quiesce(Tier::Device)?;
        for stream_id in Vec::from_iter(self.heap.streams_with_free(Tier::Device)) {
            if missing > 0 {
                let released = self.heap.shrink(&mut self.driver, pool(stream_id, Tier::Device), missing);
                missing = missing.saturating_sub(released);
            }
        }
        self.driver.sweep()
    }

    /// Gives back the idle spill pages, unless the device's work has stalled.
    pub fn release_spill_pages(&mut self) -> Result<(), Fault> {
        if self.holds_spill_pages() && self.drain()? {
            self.shrink(Tier::Spill, u64::MAX)?;
        }
        Ok(())
    }

    /// Waits until no work uses any freed block, and closes the idle views that map pages of `tier`.
    pub(super) fn quiesce(&mut self, tier: Tier) -> Result<(), Fault> {
        self.quiesce_pages(|alias| alias.page.tier == tier)
    }

    /// The same, for the chosen pages only.
    pub(super) fn quiesce_pages(&mut self, is_chosen: impl Fn(&Alias) -> bool) -> Result<(), Fault> {
        // One by one, since such a stream may belong to another device.
        let finish = |backend: &mut dyn Backend, event| backend.finish(event).map(|()| true);
        while let Some(block) = self.pending.take_oldest(&mut *self.driver.backend, finish)? {
            self.recycle_pending(block);
        }
        self.driver.synchronize()?;
        self.views.close_idle(&mut self.driver, is_chosen);
        Ok(())
    }
}
