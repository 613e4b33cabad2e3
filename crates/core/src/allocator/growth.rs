//! When the heap may take new pages.

use std::time::Duration;

use super::Allocator;
use crate::{
    Bound, Fault, MIB, Refusal, Shortfall, Tier,
    placement::heap::{Site, pool},
    placement::streams::StreamId,
};

/// Left on the device for the driver and libraries, which load kernels and make handles as the job goes.
const HEADROOM: u64 = 512 * MIB;
/// How long a full device is not asked again for growth that the heap can do without.
const FULL_FOR: Duration = Duration::from_millis(50);

impl Allocator {
    /// Grows to fit `bytes` in one extent, if the heap stays near the peak of live bytes. A little slack spares most
    /// requests a view.
    pub(super) fn grow_freely(&mut self, stream_id: StreamId, bytes: u64) -> Result<bool, Fault> {
        let peak = self.own_peak.max(self.recent_peak).max(self.own_live + bytes);
        // Other streams' free memory is of no use to this one, so it does not count against the slack.
        let others = self.cached() - self.heap.layout.free_bytes(pool(stream_id, Tier::Device));
        let slack = self.slack.target(peak).saturating_sub(self.driver.held(Tier::Device) - others);
        // Asking the driver what is left is slow, and a heap at its limit comes here for every stitched block.
        let slack = slack.min(self.left_under_limit());
        let Some(site) = self.heap.site_for(stream_id, Tier::Device, bytes).filter(|site| site.bytes <= slack) else {
            return Ok(false);
        };
        let held = self.driver.held(Tier::Device);
        if self.found_full.is_some_and(|(then, at)| then == held && self.now() < at + FULL_FOR) {
            return Ok(false);
        }
        let room = self.room(Tier::Device, self.full_headroom())?;
        self.found_full = (room < site.bytes).then(|| (held, self.now()));
        self.grow(site, (stream_id, Tier::Device), room.min(slack))
    }

    /// Grows towards a block of `bytes` that free pieces leave `missing` short.
    pub(super) fn grow_as_needed(
        &mut self,
        (stream_id, tier): (StreamId, Tier),
        bytes: u64,
        missing: u64,
    ) -> Result<bool, Fault> {
        let room = self.room(tier, self.headroom())?;
        let least = missing.max(1).next_multiple_of(self.geometry.granule);
        if least > room && !(tier == Tier::Device && missing > 0 && self.try_for_more(least)?) {
            return Ok(false);
        }
        let in_one_extent = self.heap.site_for(stream_id, tier, bytes).filter(|site| site.bytes <= least);
        match in_one_extent.or_else(|| self.heap.any_site(tier, least)) {
            Some(mut site) => {
                site.is_for_small_block = bytes <= MIB;
                // Spill pages are slow to make and to map, so they are rounded up to full size.
                self.grow(site, (stream_id, tier), if tier == Tier::Spill { room } else { site.bytes })
            }
            None => Ok(false),
        }
    }

    /// Grows the spill pages to fit `bytes` in one extent, if the limit and the allowance leave room.
    pub(super) fn grow_off_device(&mut self, stream_id: StreamId, bytes: u64) -> Result<(), Fault> {
        if let Some(site) = self.heap.site_for(stream_id, Tier::Spill, bytes)
            && self.is_within_spill_allowance(site.bytes, bytes)
        {
            let room = self.room(Tier::Spill, 0)?;
            self.grow(site, (stream_id, Tier::Spill), room)?;
        }
        Ok(())
    }

    /// Adds a spill page for small blocks only, if the limit leaves room.
    pub(super) fn grow_apart(&mut self, stream_id: StreamId) -> Result<bool, Fault> {
        let Some(site) = self.heap.site_apart() else { return Ok(false) };
        let room = self.room(Tier::Spill, 0)?;
        self.grow(site, (stream_id, Tier::Spill), room)
    }

    /// The bytes of device pages that this allocator may hold.
    pub(crate) fn device_size(&mut self) -> u64 {
        self.driver.held(Tier::Device) + self.room_to_grow().unwrap_or(0)
    }

    pub(crate) fn room_to_grow(&mut self) -> Result<u64, Fault> {
        self.room(Tier::Device, self.headroom())
    }

    /// The bytes of spill pages that could be added to the heap, under `limit`.
    pub(super) fn spill_room(&mut self, limit: u64) -> Result<u64, Fault> {
        let spare = self.driver.spare_bytes();
        let allowed = limit.saturating_sub(self.driver.held(Tier::Spill) - spare + self.mapped.spilled);
        let room = if allowed == 0 { 0 } else { allowed.min(self.driver.backend.available(Tier::Spill)? + spare) };
        self.driver.most_spill_pages = self.driver.held(Tier::Spill) - spare + room;
        Ok(room)
    }

    /// Adds up to `bytes` of pages wherever there are addresses, as far as there is room.
    pub(super) fn grow_anywhere(&mut self, (stream_id, tier): (StreamId, Tier), bytes: u64) -> Result<(), Fault> {
        let mut left = self.room(tier, self.headroom())?.min(bytes) / self.geometry.granule * self.geometry.granule;
        while let Some(site) = self.heap.any_site(tier, left).filter(|_| left > 0) {
            if !self.grow(site, (stream_id, tier), site.bytes)? {
                break;
            }
            left -= site.bytes;
        }
        Ok(())
    }

    /// The stream with the most free memory, which is the one that trains.
    pub(super) fn busiest_stream(&self) -> StreamId {
        let free = |&stream_id: &StreamId| self.heap.layout.free_bytes(pool(stream_id, Tier::Device));
        self.heap.streams_with_free(Tier::Device).max_by_key(free).unwrap_or(StreamId(0))
    }

    /// The bytes that could still be reserved.
    pub fn device_room(&mut self) -> Result<u64, Fault> {
        self.room(Tier::Device, 0)
    }

    /// Trying to place such a block would only fill both tiers.
    pub(crate) fn is_beyond_both_tiers(&mut self, bytes: u64) -> Result<bool, Fault> {
        let held = self.cached() + self.heap.free_bytes(Tier::Spill) + self.driver.counters.all().pending.bytes;
        let held = held + self.transfers.values().map(|transfer| transfer.copy.requested).sum::<u64>();
        let held = held + self.room_to_grow()?;
        // Asking the system what is left is slow.
        Ok(bytes > held && bytes > held + self.room(Tier::Spill, 0)?)
    }

    /// Makes a call that may use that many quarters of the headroom.
    pub(crate) fn using_headroom<T>(&mut self, quarters: u64, call: impl FnOnce(&mut Self) -> T) -> T {
        self.lent_headroom = self.headroom() * quarters / 4;
        let result = call(self);
        self.lent_headroom = 0;
        result
    }

    pub fn may_spill(&self, bytes: u64) -> bool {
        let within = |limit: u64| self.driver.counters.all().allocated.current + bytes <= limit;
        let is_capped = matches!(self.limits.bound(), Some(Bound::Cap(_))) || !self.limits.cap.is_none_or(within);
        self.limits.spill > 0 && !is_capped
    }

    #[cold]
    pub(crate) fn shortfall(&mut self, requested: u64, spill_limit: Option<u64>) -> Refusal {
        let available = match self.driver.backend.available(Tier::Device) {
            // A broken device must not pass for a full one, or the program would retry with less.
            Err(fault @ (Fault::Failed(_) | Fault::Driver(..))) => return fault.into(),
            available => available.unwrap_or(0),
        };
        let counters = &self.driver.counters;
        let reserved = counters.reserved.current;
        let came_first = |bound: &Bound| bound.bytes().saturating_sub(reserved) <= available;
        Refusal::Full(Box::new(Shortfall {
            requested,
            live: counters.all().live.current,
            reserved,
            spilled: counters.spilled.current,
            dropped: counters.dropped.current,
            bound: self.limits.bound().filter(came_first).unwrap_or(Bound::Capacity(self.geometry.capacity)),
            available,
            capacity: self.geometry.capacity,
            spill_limit,
            is_leak: false,
        }))
    }

    pub(super) fn full_headroom(&self) -> u64 {
        HEADROOM.min(self.geometry.capacity / 32)
    }

    /// With nowhere to spill, a request has a better claim to the last of the device than the libraries do.
    fn headroom(&self) -> u64 {
        if self.may_spill(0) { self.full_headroom() - self.lent_headroom } else { 0 }
    }

    /// Whether the device has room for `bytes` although it reports less, as some do.
    fn try_for_more(&mut self, bytes: u64) -> Result<bool, Fault> {
        let headroom = self.headroom();
        Ok(bytes <= self.left_under_limit() && self.driver.backend.try_for_more(bytes + headroom, headroom == 0)?)
    }

    /// The bytes that the budget and the cap still allow.
    pub fn left_under_limit(&self) -> u64 {
        self.limits.bound().map_or(u64::MAX, Bound::bytes).saturating_sub(self.driver.counters.reserved.current)
    }

    fn room(&mut self, tier: Tier, headroom: u64) -> Result<u64, Fault> {
        if tier == Tier::Spill {
            return self.spill_room(self.limits.spill);
        }
        let allowed = self.left_under_limit();
        if allowed < self.geometry.granule {
            return Ok(0);
        }
        Ok(allowed.min(self.driver.backend.available(tier)?.saturating_sub(headroom)))
    }

    /// Adds pages at `site`, rounded up to whole ones if that takes no more than `most`.
    fn grow(&mut self, site: Site, (stream_id, tier): (StreamId, Tier), most: u64) -> Result<bool, Fault> {
        if site.bytes > most {
            return Ok(false);
        }
        self.off_the_clock(stream_id, |allocator| allocator.add_pages(site, (stream_id, tier), most))
    }

    fn add_pages(&mut self, mut site: Site, (stream_id, tier): (StreamId, Tier), most: u64) -> Result<bool, Fault> {
        let page_bytes = self.page_bytes(tier, site.bytes);
        if site.bytes.next_multiple_of(page_bytes) <= most.min(site.most) {
            site.bytes = site.bytes.next_multiple_of(page_bytes);
        }
        let (start, first_page) = (self.driver.backend.now(), site.start);
        let grown = self.heap.grow(&mut self.driver, site, (stream_id, tier), page_bytes);
        if tier == Tier::Spill {
            self.driver.counters.spill_nanos += (self.driver.backend.now() - start).as_nanos() as u64;
            if grown.is_ok() {
                self.measure_the_bus(first_page);
                self.order_spill_pages();
            }
        }
        match grown {
            Err(Fault::Exhausted) => Ok(false),
            grown => grown.map(|()| true),
        }
    }
}
