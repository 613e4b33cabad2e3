//! Offloads within one compiled region, whose single node would otherwise save, and then need, everything at once.
//!
//! The framework seals a block while the region's code has no use for it. Such a seal runs out by itself, so a copy is
//! finished before that, and a block is never dropped under one.
//!
//! A compiler orders the backward as it likes, and may leave all the weights' gradients to its end. So there blocks are
//! ranked by their next use, and the backward's own results can leave too.

use super::{
    offload::{Activations, MOST_MARGIN_STEPS},
    saved::{Entry, Place},
    seal::Seal,
};
use crate::{Address, Fault, Stream, allocator::Fence};

/// A region is followed from within once it has taken this part of the device.
const LARGE_REGION: u64 = 8;
/// How many urgencies a region has to itself.
const RANKS: i64 = 1 << 26;
/// A backward region leaves this part of the pass's growth free. It is less than in eager code, since what it leaves free
/// may have to be swapped out.
const ELBOW: u64 = 40;
/// It swaps until this part of the device holds what it needs next.
const LEAD: u64 = 16;

impl Activations<'_> {
    /// The live bytes, and how far a region must raise them to be worth following.
    pub fn region_threshold(&mut self) -> (u64, u64) {
        if self.saved.room == 0 {
            self.saved.measure_room(self.allocator, self.streaming.ring_bytes());
        }
        (self.allocator.own_live(), self.saved.room / LARGE_REGION)
    }

    /// Comes before a backward region seals anything. Its blocks are more urgent than any so far.
    pub fn begin_backward_region(&mut self) {
        self.saved.region_ranks = self.saved.clock + 1..self.saved.clock + 1 + RANKS;
        self.saved.clock += RANKS;
    }

    /// The serial number and the bytes of a block that no replay could make.
    pub fn block_for_region(&self, address: Address) -> Option<(u64, u64)> {
        let block = self.allocator.live_block(address)?;
        self.recompute.tape.current(block.serial).is_none().then_some((block.serial, block.requested))
    }

    /// Notes a block as saved, and seals it. `newer` are the live bytes that came after it. Returns its serial number if it
    /// took the seal.
    pub fn save_sealed(&mut self, address: Address, stream: Stream, newer: u64, seal: Seal) -> Option<u64> {
        // A region's peak can come while nothing can leave, and each later rise of the margin would change its layout.
        self.saved.margin_steps = MOST_MARGIN_STEPS;
        self.saved.forecast.note_region();
        let live = self.allocator.own_live().saturating_sub(newer);
        let serial = self.note_saved_earlier(address, stream, Some(live))?;
        self.seal_saved(serial, seal).then(|| self.send_ahead())?;
        Some(serial)
    }

    /// Whether a saved block could be fetched later, by a region that runs on `stream`.
    pub fn may_fetch_later(&self, serial: u64, stream: Stream) -> bool {
        self.is_sealed(serial) && self.recompute.tape.current(serial).is_none() && self.stream_of(serial) == stream
    }

    /// Finishes the block's move, if it has begun one. It keeps its seal.
    pub fn settle_saved(&mut self, serial: u64) -> Result<(), Fault> {
        match self.saved.get(serial).filter(|_| !self.allocator.is_capturing()).map(|entry| entry.place) {
            Some(Place::Leaving) => self.finish_moving(serial, Place::Offloaded).map(drop),
            Some(Place::Returning) => self.finish_moving(serial, Place::Device).map(drop),
            _ => Ok(()),
        }
    }

    /// Seals a block, saved or not, for a backward region on `stream`. `next_use` is a place in the region's code. Returns
    /// its serial number if it took the seal.
    pub fn seal_until_used(&mut self, address: Address, stream: Stream, next_use: u32, seal: Seal) -> Option<u64> {
        let serial = self.allocator.live_block(address).filter(|block| block.stream == stream)?.serial;
        if self.saved.get(serial).is_none() && self.may_offload() {
            self.track(address, stream);
        }
        let urgency = self.saved.region_ranks.end - (i64::from(next_use) + 1).min(RANKS);
        self.seal_saved(serial, seal).then(|| self.saved.update(serial, |entry| entry.urgency = urgency))?;
        Some(serial)
    }

    /// Comes before each operator of a backward region. If there is no room for what it needs next, that is swapped for
    /// blocks that are needed later. Returns whether the rest of the pass does not fit.
    pub fn fetch_ahead_in_region(&mut self) -> Result<bool, Fault> {
        let Some(must_stay_off) = self.note_read(ELBOW) else { return Ok(false) };
        self.prefetch(must_stay_off);
        let sent = self.saved.sent();
        if must_stay_off > 0 {
            self.with_one_fence(|it, fence| it.swap(must_stay_off, fence))?;
        }
        self.history.note_swap(self.saved.sent().saturating_sub(sent));
        Ok(must_stay_off > 0)
    }

    /// Behind one fence, the copies in the two directions overlap.
    fn swap(&mut self, must_stay_off: u64, fence: &mut Fence) -> Result<(), Fault> {
        while let Some((serial, Entry { urgency, bytes, .. })) = self.next_to_fetch()
            && self.bytes_ready_before(urgency) < self.saved.room / LEAD
        {
            let staying = self.saved.bytes(Place::Offloaded) + self.saved.bytes(Place::Leaving) - bytes;
            let goes_on = if staying < must_stay_off {
                self.send_one(0, u64::MAX / 2, false, urgency, fence)?
            } else {
                self.fetch_behind(serial, fence)? || self.release_one()?
            };
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    /// The sealed bytes on the device, or on their way to it, that are needed before `urgency`.
    fn bytes_ready_before(&self, urgency: i64) -> u64 {
        let sum = |place, end| self.saved.sized_queue(place, ..end).map(|(_, bytes)| bytes).sum::<u64>();
        [Place::Device, Place::Returning].map(|place| sum(place, i64::MAX) - sum(place, urgency)).iter().sum()
    }
}
