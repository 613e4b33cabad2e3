//! Copies a live block to the other tier in the background, then gives it the copy's address.
//!
//! Until a transfer is finished the block stays valid where it is, so cancelling loses nothing.

use super::{Allocator, Block, Body};
use crate::{Address, Event, Fault, Stream, Tier, heap::pool, stitch::Plan, streams::Lane};

pub(super) struct Transfer {
    /// Holds the copy's memory, and counts in no figure.
    pub(super) copy: Block,
    stream: Stream,
    done: Event,
}

impl Allocator {
    /// Starts copying the block, which nothing may write to from now on. Returns whether there was room.
    pub(super) fn start_transfer(&mut self, address: Address, to: Tier) -> Result<bool, Fault> {
        let Some(&Block { requested, lane, .. }) = self.live.get(address) else { return Ok(false) };
        let stream = match self.driver.backend.copy_stream(to) {
            // Another process may have left no memory for a stream. Spill pages need none.
            Err(Fault::Exhausted) => return Ok(false),
            stream => stream?,
        };
        let body = match to {
            Tier::Device => self.place(lane, self.rounded(requested))?,
            Tier::Spill => self.place_off_device(lane, self.rounded(requested))?,
        };
        let Some(body) = body else { return Ok(false) };
        let copy = Block::new(body, requested, lane);
        match self.enqueue_copy(address, &copy, stream, to == Tier::Spill && self.saved.has_a_new_shape()) {
            Ok(done) => {
                self.driver.counters.spill_moved_bytes += requested;
                self.driver.counters.streamed_bytes += requested;
                self.transfers.insert(address, Transfer { copy, stream, done });
                Ok(true)
            }
            Err(fault) => {
                self.abandon(address, copy, stream);
                Err(fault)
            }
        }
    }

    /// Holds the block's stream until the copy is done, frees the original, and returns the block's new address.
    pub(super) fn finish_transfer(&mut self, address: Address) -> Result<Option<Address>, Fault> {
        let Some(transfer) = self.transfers.get(&address) else { return Ok(None) };
        self.driver.backend.hold(self.lanes.stream(transfer.copy.lane), transfer.done)?;
        let Transfer { copy, done, .. } = self.transfers.remove(&address).expect("just seen");
        self.driver.backend.recycle(done);
        let original = self.live.remove(address).expect("freeing a block cancels its transfer");
        let (before, after) = (self.spilled_in(&original), self.spilled_in(&copy));
        self.driver.counters.spilled.shift(before, after);
        self.residence.forget(address);
        // The copy came after its guests' work, and its own stream now comes after the copy.
        self.guests.remove(&address);
        let copy = Block { serial: original.serial, origin: original.origin, ..copy };
        self.recycle(original);
        let moved_to = self.address_of(&copy.body);
        self.live.insert(moved_to, copy);
        Ok(Some(moved_to))
    }

    pub(super) fn cancel_transfer(&mut self, address: Address) {
        if let Some(Transfer { copy, stream, done }) = self.transfers.remove(&address) {
            self.driver.backend.recycle(done);
            self.abandon(address, copy, stream);
        }
    }

    /// Spill pages cost as much to map as to fill, so a block there is stitched only at the limit.
    pub(super) fn place_off_device(&mut self, lane: Lane, bytes: u64) -> Result<Option<Body>, Fault> {
        let own = [pool(lane, Tier::Spill)];
        if self.heap.layout.best_fit(own[0], bytes).is_none() {
            self.recycle_finished();
        }
        if self.heap.layout.best_fit(own[0], bytes).is_none() {
            self.grow_off_device(lane, bytes)?;
        }
        self.assemble(Plan::new(bytes), &own, (lane, Tier::Spill))
    }

    fn enqueue_copy(
        &mut self,
        address: Address,
        copy: &Block,
        stream: Stream,
        gives_way: bool,
    ) -> Result<Event, Fault> {
        let guests = self.guests.get(&address).cloned().unwrap_or_default();
        for user in guests.into_iter().chain([self.lanes.stream(copy.lane)]) {
            self.order_after(stream, user)?;
        }
        let to = self.address_of(&copy.body);
        match gives_way {
            true => self.driver.backend.copy_giving_way(stream, address, to, copy.requested)?,
            false => self.driver.backend.copy(stream, address, to, copy.requested)?,
        }
        self.driver.backend.record(stream)
    }

    /// The copy may still be running, so both blocks wait for its stream before reuse.
    fn abandon(&mut self, address: Address, copy: Block, stream: Stream) {
        self.record_stream(address, stream);
        self.defer(copy, vec![stream]);
    }
}
