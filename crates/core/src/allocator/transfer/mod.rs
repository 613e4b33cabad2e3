//! Copies a live block to the other tier in the background, then gives it the copy's address.
//!
//! Until a transfer is finished the block stays valid where it is, so cancelling loses nothing.

mod timing;

use std::sync::Arc;

use super::{Allocator, Block, Body};
use crate::{
    Address, Event, Fault, Stream, Tier, placement::heap::pool, placement::stitch::Plan, placement::streams::StreamId,
};

/// All the work that the device had when a copy was queued, which the copy waits for.
///
/// That includes earlier copies, and the host must see it end before it relies on the copy. So transfers that start
/// together share one, which lets the host run ahead of them all. The program can free no block between them. A finished
/// transfer frees one, but its stream has then waited for that copy, and each copy comes after its block's stream.
#[derive(Default)]
#[must_use = "it goes to `Allocator::recycle_fence`"]
pub(crate) struct Fence(Option<Arc<Event>>);

pub(super) struct Transfer {
    /// Holds the copy's memory, and counts in no figure.
    pub(super) copy: Block,
    stream: Stream,
    fence: Fence,
    done: Event,
}

impl Allocator {
    /// Starts copying the block, which nothing may use from now on. Returns whether it could. With
    /// `gives_way` the copy is a little slower, and lets the driver map pages meanwhile.
    ///
    /// The stock allocator would reuse neither the block's memory nor the copy's at this point, so any stream may still
    /// be using them. The copy therefore comes after `fence`, which is set now if it is empty.
    pub(crate) fn start_transfer(
        &mut self,
        address: Address,
        to: Tier,
        gives_way: bool,
        fence: &mut Fence,
    ) -> Result<bool, Fault> {
        let Some(&Block { requested, stream_id, .. }) = self.live.get(address) else { return Ok(false) };
        let Some(stream) = self.stream_for_copies(to)? else { return Ok(false) };
        let body = match to {
            Tier::Device => self.place(stream_id, self.rounded(requested))?,
            Tier::Spill => self.place_off_device(stream_id, self.rounded(requested))?,
        };
        let Some(body) = body else { return Ok(false) };
        let copy = Block::new(body, requested, stream_id);
        let done = match self.hold_behind(fence, stream, stream_id) {
            Ok(true) => self.enqueue_copy(address, &copy, stream, gives_way),
            unordered => {
                self.recycle(copy);
                return unordered;
            }
        };
        match done {
            Ok(done) => {
                self.driver.counters.spill_moved_bytes += requested;
                self.driver.counters.streamed_bytes += requested;
                self.transfers.insert(address, Transfer { copy, stream, fence: Fence(fence.0.clone()), done });
                Ok(true)
            }
            Err(fault) => {
                self.abandon(address, copy, stream);
                Err(fault)
            }
        }
    }

    pub(crate) fn recycle_fence(&mut self, fence: Fence) {
        fence.0.and_then(Arc::into_inner).into_iter().for_each(|event| self.driver.backend.recycle(event));
    }

    /// Holds the block's stream until the copy is done, and returns the copy's address. `None` if the copy waits for
    /// stalled work, behind which the stream might never run again.
    pub(crate) fn await_transfer(&mut self, address: Address) -> Result<Option<Address>, Fault> {
        let Transfer { copy, fence, done, .. } = &self.transfers[&address];
        let (to, fence, done) = (self.address_of(&copy.body), fence.0.as_deref().copied(), *done);
        let own = self.stream_ids.stream(copy.stream_id);
        self.off_the_clock(copy.stream_id, |Self { driver, .. }| {
            if fence.is_some() && !driver.backend.finish_unless_stalled(fence, Some(own))? {
                return Ok(None);
            }
            driver.backend.hold(own, done).map(|()| Some(to))
        })
    }

    pub(crate) fn has_arrived(&mut self, address: Address) -> bool {
        self.driver.backend.is_done(self.transfers[&address].done) == Ok(true)
    }

    /// Follows `await_transfer`: frees the original, and gives the block the copy's address.
    pub(crate) fn finish_transfer(&mut self, address: Address) {
        let (copy, _) = self.take_transfer(address).expect("it was awaited");
        let original = self.live.remove(address).expect("freeing a block cancels its transfer");
        let (before, after) = (self.spilled_in(&original), self.spilled_in(&copy));
        self.driver.counters.spilled.shift(before, after);
        // The copy came after the other streams' work, and its own stream now comes after the copy.
        self.other_streams.remove(&address);
        let copy = Block { serial: original.serial, origin: original.origin, ..copy };
        self.recycle(original);
        self.live.insert(self.address_of(&copy.body), copy);
    }

    /// Follows `await_transfer`: frees the copy at once, and leaves the block where it is.
    pub(crate) fn discard_copy(&mut self, address: Address) {
        let (copy, _) = self.take_transfer(address).expect("it was awaited");
        self.recycle(copy);
    }

    pub(crate) fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }

    pub(crate) fn cancel_transfer(&mut self, address: Address) {
        if let Some((copy, stream)) = self.take_transfer(address) {
            self.abandon(address, copy, stream);
        }
    }

    /// `None` if another process has left no memory for a stream. Spill pages need none.
    pub(super) fn stream_for_copies(&mut self, to: Tier) -> Result<Option<Stream>, Fault> {
        match self.driver.backend.copy_stream(to) {
            Err(Fault::Exhausted) => Ok(None),
            stream => stream.map(Some),
        }
    }

    fn take_transfer(&mut self, address: Address) -> Option<(Block, Stream)> {
        let Transfer { copy, stream, fence, done } = self.transfers.remove(&address)?;
        self.recycle_fence(fence);
        self.driver.backend.recycle(done);
        Some((copy, stream))
    }

    /// With a driver that cannot mark all work, the host waits instead. Returns false if that work has stalled.
    fn hold_behind(&mut self, Fence(fence): &mut Fence, stream: Stream, own: StreamId) -> Result<bool, Fault> {
        if fence.is_none() {
            *fence = self.driver.backend.record_all()?.map(Arc::new);
        }
        match fence {
            Some(fence) => self.driver.backend.hold(stream, **fence).map(|()| true),
            None => self.driver.drain(self.stream_ids.lasting_stream(own)),
        }
    }

    /// Spill pages cost as much to map as to fill, so a block there is stitched only at the limit or the allowance.
    pub(super) fn place_off_device(&mut self, stream_id: StreamId, bytes: u64) -> Result<Option<Body>, Fault> {
        if self.has_slabs() {
            return self.place_on_a_slab(stream_id, bytes);
        }
        let own = [pool(stream_id, Tier::Spill)];
        if self.heap.layout.best_fit(own[0], bytes).is_none() {
            self.recycle_finished();
        }
        if self.heap.layout.best_fit(own[0], bytes).is_none() {
            self.grow_off_device(stream_id, bytes)?;
        }
        self.assemble(Plan::new(bytes), &own, (stream_id, Tier::Spill)).inspect(|_| self.note_spill_use())
    }

    fn enqueue_copy(
        &mut self,
        address: Address,
        copy: &Block,
        stream: Stream,
        gives_way: bool,
    ) -> Result<Event, Fault> {
        // No fence covers another device's streams, nor the stream's waits for them.
        let other_streams = self.other_streams.get(&address).cloned().unwrap_or_default();
        for user in other_streams
            .into_iter()
            .filter(|other| other.device != stream.device)
            .chain([self.stream_ids.stream(copy.stream_id)])
        {
            self.order_after(stream, user)?;
        }
        let to = self.address_of(&copy.body);
        #[expect(unsafe_code)]
        // SAFETY: both are blocks of that size, and `abandon` keeps them from reuse until the copy has ended.
        unsafe {
            match gives_way {
                true => self.driver.backend.copy_giving_way(stream, address, to, copy.requested)?,
                false => self.driver.backend.copy(stream, address, to, copy.requested)?,
            }
        }
        self.driver.backend.record(stream)
    }

    /// The copy may still be running, so both blocks wait for its stream before reuse.
    pub(super) fn abandon(&mut self, address: Address, copy: Block, stream: Stream) {
        self.record_stream(address, stream);
        self.defer(copy, vec![stream]);
    }
}
