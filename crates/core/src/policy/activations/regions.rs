//! Offloads within one compiled region, whose single node would otherwise save, and then need, everything at once.
//!
//! The framework seals a block while the region's code has no use for it. Such a seal runs out by itself, so a copy is
//! finished before that, and a block is never dropped under one.

use super::{offload::Activations, saved::Place, seal::Seal};
use crate::{Address, Fault, Stream};

/// A region is followed from within once it has taken this part of the device.
const LARGE_REGION: u64 = 8;

impl Activations<'_> {
    /// The live bytes, and how far a region must raise them to be worth following.
    pub fn region_threshold(&mut self) -> (u64, u64) {
        if self.saved.room == 0 {
            self.saved.measure_room(self.allocator, self.streaming.ring_bytes());
        }
        (self.allocator.own_live(), self.saved.room / LARGE_REGION)
    }

    /// The serial number and the bytes of a block that no replay could make.
    pub fn block_for_region(&self, address: Address) -> Option<(u64, u64)> {
        let block = self.allocator.live_block(address)?;
        self.recompute.tape.current(block.serial).is_none().then_some((block.serial, block.requested))
    }

    /// Notes a block as saved, and seals it. `newer` are the live bytes that came after it. Returns its serial number if it
    /// took the seal.
    pub fn save_sealed(&mut self, address: Address, stream: Stream, newer: u64, seal: Seal) -> Option<u64> {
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

    /// Seals a block for a backward region on `stream`, as more urgent than any so far. Returns whether it took the seal.
    pub fn seal_until_used(&mut self, serial: u64, seal: Seal, stream: Stream) -> bool {
        let is_sealed =
            self.saved.get(serial).is_some() && self.stream_of(serial) == stream && self.seal_saved(serial, seal);
        if is_sealed {
            self.saved.clock += 1;
            let urgency = self.saved.clock;
            self.saved.update(serial, |entry| entry.urgency = urgency);
        }
        is_sealed
    }
}
