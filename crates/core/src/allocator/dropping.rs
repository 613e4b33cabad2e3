//! Blocks whose memory and whose owner's view of them differ.
//!
//! A **dropped** block is live for the program, but has no memory. Its address is one that is never mapped. A **hidden**
//! block has memory, but the program does not have it: it counts in no figure of live memory, and causes no event.

use std::ops::Range;

use super::{Allocator, AllocatorEvent, Block, Body, HIDDEN};
use crate::Address;

impl Allocator {
    /// Every address that a dropped block may have. Stitched blocks are among them too.
    pub fn dropped_addresses(&self) -> Range<Address> {
        self.views.addresses()
    }

    /// Frees a block's memory if `repoint` agrees to the block's new address, which it then returns.
    pub(crate) fn drop_block(&mut self, address: Address, repoint: impl FnOnce(Address) -> bool) -> Option<Address> {
        let requested = self.live.get(address)?.requested;
        let (addresses, range) = self.views.take_scratch(requested.next_multiple_of(self.geometry.granule))?;
        if !repoint(range.start) {
            self.views.return_scratch(addresses);
            return None;
        }
        self.forget_spilling(address);
        let block = self.live.remove(address).expect("just seen");
        self.live.insert(range.start, Block { body: Body::Dropped(addresses), ..block });
        self.driver.counters.dropped.add(requested);
        self.release(address, block);
        Some(range.start)
    }

    /// Gives a dropped block the memory and the address of the hidden block at `made`.
    pub(crate) fn restore_block(&mut self, dropped: Address, made: Address) {
        let old = self.live.remove(dropped).expect("the block is dropped");
        let new = self.live.remove(made).expect("a replay has made the block");
        assert!(new.origin == HIDDEN && new.requested == old.requested);
        self.driver.counters.recomputed_bytes += old.requested;
        self.live.insert(made, Block { serial: old.serial, origin: old.origin, ..new });
        self.recycle(old);
    }

    /// To the program, this frees the block. Returns its allocated size.
    pub(crate) fn hide(&mut self, address: Address) -> u64 {
        let block = self.live.remove(address).expect("the block is live");
        let (requested, serial) = (block.requested, block.serial);
        self.live.insert(address, Block { origin: HIDDEN, ..block });
        self.count_free(requested);
        self.emit(|_| AllocatorEvent::Freed { serial });
        self.rounded(requested)
    }

    /// Counts a block that a replay has left behind, such as a library's workspace, as the program's.
    pub(crate) fn reveal(&mut self, address: Address) {
        if self.live.get(address).is_some_and(|block| block.origin == HIDDEN && block.serial == 0) {
            let block = self.live.remove(address).expect("just seen");
            self.admit_block(address, Block { origin: 0, ..block });
        }
    }

    /// The live bytes that take memory, on the device or off it.
    pub(crate) fn own_live_in_memory(&self) -> u64 {
        self.own_live - self.driver.counters.dropped.current
    }
}
