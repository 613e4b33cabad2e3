//! When the heap may take new pages, and how large they are.

use super::Allocator;
use crate::{
    Bound, Fault, Geometry, MIB, Refusal, Shortfall, Tier,
    heap::{Site, pool},
    streams::Lane,
};

/// Left on the device for the driver and libraries, which load kernels and make handles as the job goes.
const HEADROOM: u64 = 512 * MIB;
const PAGES_PER_HEAP: u64 = 1024;
const PAGES_PER_SPILL_LIMIT: u64 = 256;

impl Allocator {
    /// Grows to fit `bytes` in one extent, if the heap stays near the peak of live bytes. A little slack spares most
    /// requests a view.
    pub(super) fn grow_freely(&mut self, lane: Lane, bytes: u64) -> Result<bool, Fault> {
        let peak = self.own_peak.max(self.own_live + bytes);
        let slack = self.slack.target(peak).saturating_sub(self.driver.held(Tier::Device));
        let Some(site) = self.heap.site_for(lane, Tier::Device, bytes).filter(|site| site.bytes <= slack) else {
            return Ok(false);
        };
        let room = self.room(Tier::Device, HEADROOM)?;
        self.grow(site, (lane, Tier::Device), room.min(slack))
    }

    /// Grows towards a block of `bytes` that free pieces leave `missing` short.
    pub(super) fn grow_as_needed(
        &mut self,
        (lane, tier): (Lane, Tier),
        bytes: u64,
        missing: u64,
    ) -> Result<bool, Fault> {
        let room = self.room(tier, self.headroom())?;
        let least = missing.max(1).next_multiple_of(self.geometry.granule);
        if least > room {
            return Ok(false);
        }
        let in_one_extent = self.heap.site_for(lane, tier, bytes).filter(|site| site.bytes <= least);
        match in_one_extent.or_else(|| self.heap.any_site(tier, least)) {
            // Spill pages are slow to make and to map, so they are rounded up to full size.
            Some(site) => self.grow(site, (lane, tier), if tier == Tier::Spill { room } else { site.bytes }),
            None => Ok(false),
        }
    }

    /// Takes what room the device has left, for a block that will spill the rest.
    pub(super) fn grow_to_the_limit(&mut self, lane: Lane, bytes: u64) -> Result<(), Fault> {
        let room = self.room(Tier::Device, self.headroom())?.min(bytes) / self.geometry.granule * self.geometry.granule;
        if let Some(site) = self.heap.any_site(Tier::Device, room).filter(|_| room > 0) {
            self.grow(site, (lane, Tier::Device), room)?;
        }
        Ok(())
    }

    /// The bytes that could still be reserved.
    pub fn device_room(&mut self) -> Result<u64, Fault> {
        self.room(Tier::Device, 0)
    }

    /// No larger block could be made from both tiers, so trying would only fill them.
    pub(super) fn most_with_spilling(&mut self, lane: Lane) -> Result<u64, Fault> {
        let in_tier = |tier| Ok(self.room(tier, self.headroom())? + self.heap.layout.free_bytes(pool(lane, tier)));
        [Tier::Device, Tier::Spill].into_iter().map(in_tier).sum()
    }

    pub(super) fn may_spill(&self, bytes: u64) -> bool {
        let within = |limit: u64| self.driver.counters.all().allocated.current + bytes <= limit;
        let is_capped = matches!(self.limits.bound(), Some(Bound::Cap(_))) || !self.limits.cap.is_none_or(within);
        self.limits.spill > 0 && !is_capped
    }

    #[cold]
    pub(super) fn shortfall(&mut self, requested: u64, spill_limit: Option<u64>) -> Refusal {
        let available = self.driver.backend.available(Tier::Device).unwrap_or(0);
        let counters = &self.driver.counters;
        let reserved = counters.reserved.current;
        let came_first = |bound: &Bound| bound.bytes().saturating_sub(reserved) <= available;
        Refusal::Full(Box::new(Shortfall {
            requested,
            live: counters.all().live.current,
            reserved,
            spilled: counters.spilled.current,
            bound: self.limits.bound().filter(came_first).unwrap_or(Bound::Capacity(self.geometry.capacity)),
            available,
            spill_limit,
        }))
    }

    /// With nowhere to spill, a request has a better claim to the last of the device than the libraries do.
    fn headroom(&self) -> u64 {
        if self.may_spill(0) { HEADROOM } else { 0 }
    }

    fn room(&mut self, tier: Tier, headroom: u64) -> Result<u64, Fault> {
        let (limit, held, headroom) = match tier {
            Tier::Device => {
                let limit = self.limits.bound().map_or(u64::MAX, Bound::bytes);
                (limit, self.driver.counters.reserved.current, headroom.min(self.geometry.capacity / 32))
            }
            Tier::Spill => (self.limits.spill, self.driver.held(tier), 0),
        };
        let allowed = limit.saturating_sub(held);
        if allowed < self.geometry.granule {
            return Ok(0);
        }
        Ok(allowed.min(self.driver.backend.available(tier)?.saturating_sub(headroom)))
    }

    /// Adds pages at `site`, rounded up to whole ones if that takes no more than `most`.
    fn grow(&mut self, mut site: Site, (lane, tier): (Lane, Tier), most: u64) -> Result<bool, Fault> {
        if site.bytes > most {
            return Ok(false);
        }
        let page_bytes = self.page_bytes(tier, site.bytes);
        if site.bytes.next_multiple_of(page_bytes) <= most.min(site.most) {
            site.bytes = site.bytes.next_multiple_of(page_bytes);
        }
        match self.heap.grow(&mut self.driver, site, (lane, tier), page_bytes) {
            Err(Fault::Exhausted) => Ok(false),
            grown => grown.map(|()| true),
        }
    }

    /// The driver's cost is per page, while each hole strands part of a page. So pages grow with the heap, except
    /// under a limit, where the last fraction of a percent may decide whether the job fits.
    fn page_bytes(&self, tier: Tier, adding: u64) -> u64 {
        let Geometry { granule, largest_page, .. } = self.geometry;
        let share = match tier {
            Tier::Device if self.limits.bound().is_some() => granule,
            Tier::Device => (self.driver.held(tier) + adding) / PAGES_PER_HEAP,
            Tier::Spill => self.limits.spill / PAGES_PER_SPILL_LIMIT,
        };
        granule << (share.min(largest_page) / granule).max(1).ilog2()
    }
}
