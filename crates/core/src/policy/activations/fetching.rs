//! Brings offloaded tensors back ahead of their use in the backward pass, as far as the forecast leaves room.

use super::{
    offload::Activations,
    saved::{Entry, Place},
};
use crate::{Fault, Stream, Tier, allocator::Fence};

/// The backward is promised this fraction of the pass's growth beyond its needs. Prefetching up to the brim would make
/// it stitch its temporaries, and cancel copies for what is stranded.
const ELBOW: u64 = 10;

impl Activations<'_> {
    /// Brings a saved block back for work on `stream`, and starts on those that are needed next. `is_last` says that no
    /// later part of this backward pass needs it. A dropped block stays dropped until it is touched.
    pub fn recall_saved(&mut self, serial: Option<u64>, is_last: bool, stream: Stream) -> Result<(), Fault> {
        self.recall_alone(serial, is_last, stream)?;
        let Some(must_stay_off) = self.note_read(ELBOW) else { return Ok(()) };
        self.land_arrivals()?;
        self.prefetch(must_stay_off);
        Ok(())
    }

    /// As `recall_saved`, but it starts on no other block.
    pub fn recall_alone(&mut self, serial: Option<u64>, is_last: bool, stream: Stream) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.recompute.pass.is_in_backward, true) {
            self.release_held();
        }
        self.allocator.split_timing(stream);
        if let Some(value) = serial.and_then(|serial| self.recompute.tape.current_mut(serial)) {
            value.needed_at.get_or_insert(self.saved.forecast.next_point());
        }
        if let Some(serial) = serial.filter(|&serial| self.saved.get(serial).is_some()) {
            let fetched = self.fetch_now(serial);
            self.hand_over(serial, stream).and(fetched)?;
            if self.saved.entry(serial).has_moved {
                self.allocator.note_lap();
            }
            if is_last {
                self.saved.update(serial, |entry| entry.urgency = -entry.urgency.abs());
            }
        }
        Ok(())
    }

    /// Starts a point of the forecast. Returns how much must stay off the device to leave the fraction `elbow` of the
    /// pass's growth free, or `None` if nothing may move.
    pub(super) fn note_read(&mut self, elbow: u64) -> Option<u64> {
        let peak = self.history.take_recent_peak(self.allocator);
        let expected = self.saved.forecast.read(self.allocator.own_live(), peak);
        let elbow = self.saved.forecast.growth().saturating_sub(self.recompute.pass.most_relief) / elbow;
        let relief = self.recompute.relief_in_backward(self.saved.bytes(Place::Dropped));
        (!self.allocator.is_capturing()).then(|| self.saved.excess((expected + elbow).saturating_add_signed(-relief)))
    }

    pub(super) fn prefetch(&mut self, must_stay_off: u64) {
        self.with_one_fence(|it, fence| {
            while let Some((serial, Entry { bytes, .. })) = it.next_to_fetch()
                && it.saved.bytes(Place::Offloaded) - bytes >= must_stay_off
                && it.fetch_behind(serial, fence) == Ok(true)
            {}
        });
    }

    pub(super) fn next_to_fetch(&self) -> Option<(u64, Entry)> {
        let serial = self.saved.queue(Place::Offloaded).next_back()?;
        Some((serial, self.saved.entry(serial))).filter(|(_, entry)| entry.urgency >= 0)
    }

    pub(super) fn fetch_now(&mut self, serial: u64) -> Result<(), Fault> {
        let Entry { place, urgency, bytes, seal, .. } = self.saved.entry(serial);
        if self.allocator.is_capturing() || seal.is_none() {
            return Ok(());
        }
        while place == Place::Offloaded
            && !self.fetch(serial)?
            && !self.allocator.could_fit(2 * bytes)?
            && self.evict_one(bytes, urgency)?
        {}
        match self.saved.entry(serial).place {
            Place::Returning => self.finish_moving(serial, Place::Device).map(drop),
            Place::Leaving => self.saved.call_off_transfer(serial, self.allocator),
            _ => Ok(()),
        }
    }

    /// Gives the blocks whose fetch has ended their new address now, since some are next used with no warning.
    fn land_arrivals(&mut self) -> Result<(), Fault> {
        loop {
            let Some(serial) = self.saved.queue(Place::Returning).next_back() else { return Ok(()) };
            if !self.allocator.has_arrived(self.saved.entry(serial).address)
                || !self.finish_moving(serial, Place::Device)?
            {
                return Ok(());
            }
        }
    }

    pub(super) fn fetch(&mut self, serial: u64) -> Result<bool, Fault> {
        self.with_one_fence(|it, fence| it.fetch_behind(serial, fence))
    }

    pub(super) fn fetch_behind(&mut self, serial: u64, fence: &mut Fence) -> Result<bool, Fault> {
        if self.saved.bus_balance.is_timing() && self.only_offloads() {
            self.allocator.start_timing(self.saved.entry(serial).address);
        }
        self.start_moving(serial, Tier::Device, Place::Returning, fence)
    }
}
