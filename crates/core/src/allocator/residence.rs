//! Where long-lived blocks are, and moving them at the program's request.

use rustc_hash::FxHashSet;

use super::Allocator;
use crate::{Address, Fault, Tier};

/// Which live blocks are off the device, and since when.
#[derive(Default)]
pub(super) struct Residence {
    /// On spill pages at the end of the last step, so not one of its temporaries.
    pub(super) settled: FxHashSet<Address>,
    pub(super) parked: FxHashSet<Address>,
    /// Sent out as idle, so in no hurry to return.
    pub(super) idle: FxHashSet<Address>,
}

impl Residence {
    pub(super) fn forget(&mut self, address: Address) {
        self.settled.remove(&address);
        self.parked.remove(&address);
        self.idle.remove(&address);
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Address> {
        self.settled.iter().chain(&self.parked).chain(&self.idle)
    }

    pub(super) fn is_long_lived(&self, address: Address) -> bool {
        self.settled.contains(&address) || self.parked.contains(&address)
    }
}

impl Allocator {
    /// Moves blocks (with `None`, all) off the device until `resume`, and gives idle pages back. At most `limit`
    /// bytes of spill pages are held. No other thread may use the device meanwhile.
    pub fn park(&mut self, blocks: Option<&[Address]>, limit: u64) -> Result<(), Fault> {
        let blocks = self.named_or_all(blocks);
        self.residence.parked.extend(&blocks);
        self.driver.has_spilled = true;
        self.move_out(&blocks, u64::MAX, limit)?;
        self.shrink(Tier::Device, u64::MAX).map(drop)
    }

    /// Brings blocks home as far as there is room, under the conditions of `park`.
    pub fn resume(&mut self, blocks: Option<&[Address]>) -> Result<(), Fault> {
        let blocks = self.named_or_all(blocks);
        self.residence.parked.retain(|address| blocks.binary_search(address).is_err());
        if self.holds_spill_pages() { self.move_home(&blocks, u64::MAX) } else { Ok(()) }
    }

    /// With no spill pages every block is at home, and frees can take the short way again.
    pub(super) fn forget_spilling_if_over(&mut self) {
        if !self.holds_spill_pages() {
            (self.residence, self.driver.has_spilled) = (Residence::default(), false);
        }
    }

    /// The bytes of a live block that are off the device.
    pub(super) fn spilled_at(&self, address: Address) -> u64 {
        self.live.get(address).map_or(0, |block| self.spilled_in(block))
    }

    /// The bytes of these blocks (with `None`, of all) that are on the device, and off it.
    pub fn placement(&self, blocks: Option<&[Address]>) -> [u64; 2] {
        self.named_or_all(blocks).iter().filter_map(|&address| self.live.get(address)).fold(
            [0, 0],
            |[on, off], block| {
                let spilled = self.spilled_in(block);
                [on + block.requested - spilled, off + spilled]
            },
        )
    }

    pub(super) fn named_or_all(&self, blocks: Option<&[Address]>) -> Vec<Address> {
        let mut blocks = blocks.map_or_else(|| self.live.iter().map(|(address, _)| address).collect(), <[_]>::to_vec);
        blocks.retain(|address| self.live.contains(*address));
        blocks.sort_unstable();
        blocks.dedup();
        blocks
    }
}
