//! Memory that a stream may have only after waiting for other work.
//!
//! The stock allocator gives a freed block only to the stream that allocated it, and programs rely on that: any stream
//! may still be reading it, with no `record_stream`. So another stream gets it only after all the work that the device
//! has queued. That costs overlap, so it is done only when the heap cannot grow.

use super::{Allocator, Body};
use crate::{
    Backend, Fault, Stream, Tier, placement::heap::pool, placement::stitch::Plan, placement::streams::StreamId,
};

/// With more streams than this to draw on, their memory is merged first, so that no request visits them all twice.
const MOST_STREAMS: usize = 8;

impl Allocator {
    /// Serves a request that the stream's own free memory and new pages cannot.
    pub(super) fn place_after_waiting(&mut self, stream_id: StreamId, bytes: u64) -> Result<Option<Body>, Fault> {
        if self.captures > 0 || !self.could_fit(bytes)? {
            return Ok(None);
        }
        let (own, grown) = (pool(stream_id, Tier::Device), (stream_id, Tier::Device));
        while self.await_oldest_pending(stream_id)? {
            if let Some(body) = self.assemble(Plan::new(bytes), &[own], grown)? {
                return Ok(Some(body));
            }
        }
        let others =
            self.heap.streams_with_free(Tier::Device).filter(|&other| other != stream_id).take(MOST_STREAMS + 1);
        let pools: Vec<_> =
            [stream_id].into_iter().chain(others).map(|stream_id| pool(stream_id, Tier::Device)).collect();
        if pools.len() == 1 || !self.order_after_all(stream_id)? {
            return Ok(None);
        }
        // Taking only what is needed leaves the others their working memory, and so spares them a wait of their own.
        if pools.len() <= 1 + MOST_STREAMS
            && let Some(body) = self.assemble(Plan::new(bytes), &pools, grown)?
        {
            return Ok(Some(body));
        }
        self.heap.merge_streams(stream_id, Tier::Device);
        self.assemble(Plan::new(bytes), &[own], grown)
    }

    /// Gives `stream_id` all the free memory of both tiers. Returns whether it gained any.
    pub(super) fn take_from_other_streams(&mut self, stream_id: StreamId) -> Result<bool, Fault> {
        let mut has_gained = false;
        while self.captures == 0 && self.await_oldest_pending(stream_id)? {
            has_gained = true;
        }
        let tiers = [Tier::Device, Tier::Spill];
        let others_have_some =
            tiers.iter().any(|&tier| self.heap.streams_with_free(tier).any(|other| other != stream_id));
        if self.captures > 0 || !others_have_some || !self.order_after_all(stream_id)? {
            return Ok(has_gained);
        }
        tiers.into_iter().for_each(|tier| self.heap.merge_streams(stream_id, tier));
        Ok(true)
    }

    pub(crate) fn could_fit(&mut self, bytes: u64) -> Result<bool, Fault> {
        let held = self.cached() + self.driver.counters.all().pending.bytes;
        Ok(held >= bytes || held + self.room_to_grow()? >= bytes)
    }

    /// Waits for all of the device's work, for something that the program did not ask for. Returns false during
    /// capture, or if that work has stalled.
    pub fn drain(&mut self) -> Result<bool, Fault> {
        let own = self.stream_ids.lasting_stream(self.busiest_stream());
        Ok(self.captures == 0 && self.driver.drain(own)?)
    }

    /// Puts the stream's next work after all that the device has queued. A collective among that may be waiting for this
    /// very stream, so while spilling is the other choice, it returns false if the work has stalled.
    fn order_after_all(&mut self, stream_id: StreamId) -> Result<bool, Fault> {
        let stream = self.stream_ids.stream(stream_id);
        if self.may_spill(0) {
            return self.driver.drain(Some(stream));
        }
        let Some(event) = self.driver.backend.record_all()? else { return self.driver.synchronize().map(|()| true) };
        let held = self.driver.backend.hold(stream, event);
        self.driver.backend.recycle(event);
        held.map(|()| true)
    }

    /// Gives the oldest pending block back to its stream, once its other streams are done. Returns whether it could.
    fn await_oldest_pending(&mut self, stream_id: StreamId) -> Result<bool, Fault> {
        let Some(owner) = self.pending.blocks().next().map(|block| block.stream_id) else { return Ok(false) };
        let (stream, may_spill) = (self.stream_ids.stream(stream_id), self.may_spill(0));
        let wait = |backend: &mut dyn Backend, event| match (may_spill, owner == stream_id) {
            (true, _) => backend.finish_unless_stalled(Some(event), Some(stream)),
            (false, true) => backend.hold(stream, event).map(|()| true),
            (false, false) => backend.finish(event).map(|()| true),
        };
        let block = self.pending.take_oldest(&mut *self.driver.backend, wait)?;
        Ok(block.map(|block| self.recycle_pending(block)).is_some())
    }

    /// Holds `stream` until the work now queued on `earlier` is done.
    pub(crate) fn order_after(&mut self, stream: Stream, earlier: Stream) -> Result<(), Fault> {
        if stream == earlier {
            return Ok(());
        }
        let event = self.driver.backend.record(earlier)?;
        let held = self.driver.backend.hold(stream, event);
        self.driver.backend.recycle(event);
        held
    }
}
