//! Serves a request that the device has no room for.

use super::{Allocator, Block, Body};
use crate::{
    Address, Fault, Refusal, Stream, Tier, placement::heap::pool, placement::stitch::Plan, placement::streams::Lane,
};

impl Allocator {
    /// Allocates what `allocate` refused: in the place of saved tensors if there are any, and otherwise on what is
    /// left of the device and spill pages for the rest.
    pub fn allocate_spilled(&mut self, requested: u64, stream: Stream) -> Result<Address, Refusal> {
        let (lane, bytes) = (self.lanes.of(stream), self.rounded(requested));
        if !self.may_spill(bytes) {
            return Err(self.shortfall(requested, None));
        }
        if self.spill_mapped(bytes)
            && let Some(body) = self.place_request(lane, bytes)?
        {
            return Ok(self.admit(Block::new(body, requested, lane)));
        }
        if self.is_beyond_both_tiers(bytes)? {
            return Err(self.shortfall(requested, Some(self.limits.spill)));
        }
        while self.evict_one(bytes, i64::MAX)? {
            // Placing is dear, so it waits until it could succeed.
            if self.could_fit(bytes)?
                && let Some(body) = self.place_request(lane, bytes)?
            {
                return Ok(self.admit(Block::new(body, requested, lane)));
            }
        }
        self.overflow(lane, requested)?.ok_or_else(|| self.shortfall(requested, Some(self.limits.spill)))
    }

    /// Allocates on what is left of the device, and on spill pages for the rest.
    pub(super) fn overflow(&mut self, lane: Lane, requested: u64) -> Result<Option<Address>, Fault> {
        let mut body = self.place_on_both_tiers(lane, self.rounded(requested))?;
        if body.is_none() && self.adopt_other_lanes(lane)? {
            body = self.place_on_both_tiers(lane, self.rounded(requested))?;
        }
        let Some(block) = body.map(|body| Block::new(body, requested, lane)) else { return Ok(None) };
        let spilled = self.spilled_in(&block);
        self.note_overflow(spilled);
        let address = self.admit(block);
        self.residence.note_arrival(address, spilled);
        Ok(Some(address))
    }

    /// Spill pages that the foreign allocator will divide into blocks of its own, which it counts itself.
    /// `stream` may be capturing.
    pub fn lend_spill_pages(&mut self, bytes: u64, stream: Stream) -> Result<Option<Address>, Fault> {
        let lane = self.lanes.of(stream);
        let body = if self.may_spill(bytes) { self.place_off_device(lane, self.rounded(bytes))? } else { None };
        Ok(body.map(|body| {
            let address = self.address_of(&body);
            self.lent.insert(address, Block::new(body, bytes, lane));
            self.note_overflow(bytes);
            address
        }))
    }

    /// Undoes `lend_spill_pages`, and returns the bytes. Like `cudaFree`, it waits for the device.
    pub fn take_back_spill_pages(&mut self, address: Address) -> Result<Option<u64>, Fault> {
        if !self.lent.contains_key(&address) {
            return Ok(None);
        }
        self.driver.synchronize()?;
        let block = self.lent.remove(&address).expect("just seen");
        let bytes = block.requested;
        self.driver.counters.spilled.remove(bytes);
        self.recycle(block);
        Ok(Some(bytes))
    }

    fn place_on_both_tiers(&mut self, lane: Lane, bytes: u64) -> Result<Option<Body>, Fault> {
        if let Some(body) = self.place(lane, bytes)? {
            return Ok(Some(body));
        }
        self.grow_anywhere((lane, Tier::Device), bytes)?;
        let on_device = Plan::new(bytes).draw_on(&self.heap, &[pool(lane, Tier::Device)]);
        // A view is not worth its mapping calls for the sake of a sliver of the device, unless nothing else fits.
        let is_sliver = bytes < self.geometry.granule || bytes - on_device.missing < bytes / 8;
        if is_sliver && let Some(body) = self.place_off_device(lane, bytes)? {
            return Ok(Some(body));
        }
        let on_device = Plan::new(bytes).draw_on(&self.heap, &[pool(lane, Tier::Device)]);
        self.assemble(on_device, &[pool(lane, Tier::Spill)], (lane, Tier::Spill))
    }
}
