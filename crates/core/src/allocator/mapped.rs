//! Counts weights that are mapped from a file. They take none of the heap's pages, but they take the budget.
//!
//! The kernel can drop a mapped page and read it again, so what does not fit counts as spilled without being copied.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{Allocator, AllocatorEvent, LiveBlock};
use crate::{Address, Bound, Refusal, Stream, Tier};

#[derive(Default)]
pub(super) struct Mapped {
    /// By address and size, each block and how many storages stand for it.
    blocks: BTreeMap<(Address, u64), (LiveBlock, usize)>,
    /// The live bytes that fit in the budget.
    pub(super) reserved: u64,
    /// The other live bytes.
    pub(super) spilled: u64,
}

impl Allocator {
    /// Counts one more storage over these mapped bytes.
    pub fn count_mapped(&mut self, address: Address, bytes: u64, origin: u32) -> Result<(), Refusal> {
        if let Some((_, storages)) = self.mapped.blocks.get_mut(&(address, bytes)) {
            *storages += 1;
            return Ok(());
        }
        self.shrink(Tier::Device, self.excess(bytes))?;
        let spilled = self.excess(bytes).min(bytes);
        if self.may_spill(bytes) {
            self.shrink(Tier::Spill, spilled.saturating_sub(self.room_to_spill_mapped(bytes)))?;
        }
        if spilled > self.room_to_spill_mapped(bytes) {
            return Err(self.shortfall(bytes, self.may_spill(bytes).then_some(self.limits.spill)));
        }
        self.serial += 1;
        let block = LiveBlock { address, requested: bytes, stream: Stream::default(), serial: self.serial, origin };
        self.mapped.blocks.insert((address, bytes), (block, 1));
        self.driver.counters.allocated(bytes, bytes);
        self.set_mapped(self.mapped.reserved + bytes - spilled, self.mapped.spilled + spilled);
        self.emit(|_| AllocatorEvent::Allocated(block));
        Ok(())
    }

    /// Undoes one `count_mapped`.
    pub fn release_mapped(&mut self, address: Address, bytes: u64) {
        let Entry::Occupied(mut entry) = self.mapped.blocks.entry((address, bytes)) else { return };
        entry.get_mut().1 -= 1;
        let Some((block, _)) = (entry.get().1 == 0).then(|| entry.remove()) else { return };
        self.driver.counters.freed(bytes, bytes);
        let spilled = self.mapped.spilled.min(bytes);
        self.set_mapped(self.mapped.reserved - (bytes - spilled), self.mapped.spilled - spilled);
        self.emit(|_| AllocatorEvent::Freed { serial: block.serial });
    }

    pub fn mapped_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        self.mapped.blocks.values().map(|entry| entry.0)
    }

    /// Spills mapped bytes to make room for a block of `bytes`, as they are the cheapest. Returns whether it did.
    pub(crate) fn spill_mapped(&mut self, bytes: u64) -> bool {
        let wanted = self.excess(bytes.next_multiple_of(self.geometry.granule));
        let moved = wanted.min(self.mapped.reserved).min(self.room_to_spill_mapped(bytes));
        self.set_mapped(self.mapped.reserved - moved, self.mapped.spilled + moved);
        moved > 0
    }

    /// By how much `bytes` more would pass the budget.
    fn excess(&self, bytes: u64) -> u64 {
        let limit = self.limits.bound().map_or(u64::MAX, Bound::bytes);
        self.driver.counters.reserved.current.saturating_add(bytes).saturating_sub(limit)
    }

    fn room_to_spill_mapped(&self, bytes: u64) -> u64 {
        let limit = if self.may_spill(bytes) { self.limits.spill } else { 0 };
        limit.saturating_sub(self.driver.held(Tier::Spill) + self.mapped.spilled)
    }

    fn set_mapped(&mut self, reserved: u64, spilled: u64) {
        let counters = &mut self.driver.counters;
        counters.reserved.shift(std::mem::replace(&mut self.mapped.reserved, reserved), reserved);
        counters.spilled.shift(std::mem::replace(&mut self.mapped.spilled, spilled), spilled);
    }
}
