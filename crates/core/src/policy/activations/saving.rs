//! Follows the forward pass's saves: each updates the forecast, and so how much is dropped and sent away.

use super::{
    offload::Activations,
    saved::{Batch, Place},
};
use crate::{Address, Stream, policy::recompute::Bus};

/// With no plan, room is made ahead for this part of the device. In a pass of unknown size it is at most twice the excess.
const LOOK_AHEAD: u64 = 8;
/// Operations are taped for a pass that is this fraction larger than its forecast.
const FORECAST_ERROR: u64 = 32;
/// Saves may be noted this many operators late, or once this part of the device has been allocated, while this part of it
/// is free.
const OPERATORS_PER_BATCH: u32 = 24;
const BATCHES_PER_DEVICE: u64 = 16;
const FREE_FOR_BATCHES: u64 = 4;

impl Activations<'_> {
    /// Notes that autograd keeps the block at `address` for work on `stream`. Returns its serial number if it may be
    /// moved once it is sealed. It is remembered until it is freed, or until `forget_saved`.
    pub fn note_saved(&mut self, address: Address, stream: Stream) -> Option<u64> {
        self.note_saved_earlier(address, stream, None)
    }

    /// Comes before an operator. Returns the live bytes, if what has been saved need not be noted or sealed yet.
    pub fn postpone_saves(&mut self) -> Option<u64> {
        let (saved, recompute, counters) = (&mut *self.saved, &*self.recompute, self.allocator.counters());
        let allocated = counters.all().live.added;
        let batch = saved.batch.take().unwrap_or(Batch { operators: 0, allocated });
        let away = saved.bytes(Place::Dropped) + saved.offloaded();
        let on_device = (self.allocator.own_live() + recompute.held_bytes).saturating_sub(away);
        // With no plan, a value is cheap to make again only while the program still has its inputs.
        let may_wait = saved.forecast.is_settled()
            && !(recompute.is_unplanned() || recompute.is_forced || recompute.pass.is_in_backward)
            && batch.operators < OPERATORS_PER_BATCH
            && allocated.abs_diff(batch.allocated) < saved.room / BATCHES_PER_DEVICE
            && on_device < saved.room - saved.room / FREE_FOR_BATCHES;
        saved.batch = may_wait.then_some(Batch { operators: batch.operators + 1, ..batch });
        may_wait.then(|| self.allocator.own_live())
    }

    /// As `note_saved`, with what `postpone_saves` returned at the time.
    pub fn note_saved_earlier(&mut self, address: Address, stream: Stream, live: Option<u64>) -> Option<u64> {
        if !self.may_offload() {
            return None;
        }
        let serial = self.track(address, stream);
        if self.saved.forecast.is_at_start() {
            self.saved.measure_room(self.allocator, self.streaming.ring_bytes());
        }
        let (peak, live) = (self.history.take_recent_peak(self.allocator), live.unwrap_or(self.allocator.own_live()));
        self.saved.expected = self.saved.forecast.save(live, peak);
        if !self.recompute.pass.is_in_backward {
            self.plan_relief(live);
        }
        self.send_ahead();
        serial
    }

    pub(super) fn may_offload(&self) -> bool {
        !self.allocator.is_capturing() && self.allocator.may_spill(0)
    }

    fn plan_relief(&mut self, live: u64) {
        let saved = &mut *self.saved;
        if saved.is_open_ended {
            saved.expected += (2 * saved.excess(live)).min(saved.room / LOOK_AHEAD);
        }
        let expected = saved.expected;
        if self.recompute.is_unplanned() {
            // What is still to be dropped is not known, so copies start only shortly before they are needed.
            saved.relief = self.recompute.pass.most_relief + expected.saturating_sub(live + saved.room / LOOK_AHEAD);
            return;
        }
        // On the CPU a copy is made at once, and streamed weights keep the bus busy.
        let overlaps = self.allocator.geometry().aliases && !self.streaming.is_active();
        let bytes_per_second = if overlaps { self.allocator.counters().bus_bytes_per_second } else { 0 };
        let bus = Bus { bytes_per_second, page_bytes: saved.spill_room };
        let most_excess = saved.forecast.is_settled().then(|| saved.excess(expected + expected / FORECAST_ERROR));
        saved.relief = self.recompute.aim(saved.excess(expected), most_excess, bus);
        self.drop_due();
    }
}
