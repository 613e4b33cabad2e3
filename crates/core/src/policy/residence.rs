//! Where long-lived blocks are, and moving them at the program's request.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Allocator, Exposure, relocate::Permit};
use crate::{Address, Fault, Tier};

/// Some live blocks, each with its bytes off the device.
#[derive(Default)]
pub(super) struct Group {
    blocks: FxHashMap<Address, u64>,
    pub(super) bytes: u64,
}

impl Group {
    fn insert(&mut self, address: Address, spilled: u64) {
        self.bytes = self.bytes + spilled - self.blocks.insert(address, spilled).unwrap_or(0);
    }

    fn remove(&mut self, address: Address) {
        self.bytes -= self.blocks.remove(&address).unwrap_or(0);
    }

    fn contains(&self, address: Address) -> bool {
        self.blocks.contains_key(&address)
    }
}

/// Which live blocks are off the device, and since when. It is kept up as blocks come and go, so that the end of a step
/// visits only those that the step placed.
#[derive(Default)]
pub(super) struct Residence {
    /// Put on spill pages during this step, or saved for a backward pass.
    arrivals: FxHashSet<Address>,
    /// On spill pages at the end of the last step, so not one of its temporaries.
    settled: Group,
    /// Those of `settled` that have outlived only one step.
    newly_settled: FxHashSet<Address>,
    pub(super) parked: Group,
    /// Sent out as idle, so in no hurry to return.
    pub(super) idle: FxHashSet<Address>,
}

impl Residence {
    pub(super) fn note_arrival(&mut self, address: Address, spilled: u64) {
        if spilled > 0 {
            self.arrivals.insert(address);
        }
    }

    pub(super) fn forget(&mut self, address: Address) {
        self.unsettle(address);
        self.parked.remove(address);
        self.idle.remove(&address);
    }

    fn unsettle(&mut self, address: Address) {
        self.arrivals.remove(&address);
        self.settled.remove(address);
        self.newly_settled.remove(&address);
    }

    pub(super) fn is_long_lived(&self, address: Address) -> bool {
        self.settled.contains(address) || self.parked.contains(address)
    }

    pub(super) fn long_lived_bytes(&self) -> u64 {
        self.settled.bytes + self.parked.bytes
    }

    pub(super) fn has_returning(&self) -> bool {
        self.settled.blocks.len() > self.newly_settled.len()
    }

    /// The blocks that should come home when there is room, by address.
    pub(super) fn returning(&self) -> Vec<Address> {
        let mut blocks: Vec<_> = self.settled.blocks.keys().copied().collect();
        blocks.retain(|address| !self.newly_settled.contains(address));
        blocks.sort_unstable();
        blocks
    }
}

impl Allocator {
    /// Moves blocks (with `None`, all) off the device until `resume`, and gives idle pages back. At most `limit` bytes
    /// of spill pages are held. Whoever can reach a block exposed `up_to` that degree must be stopped meanwhile.
    pub fn park(&mut self, blocks: Option<&[Address]>, limit: u64, up_to: Exposure) -> Result<(), Fault> {
        let blocks = self.named_or_all(blocks);
        for &address in &blocks {
            self.residence.unsettle(address);
            self.residence.parked.insert(address, self.spilled_at(address));
        }
        self.driver.has_spilled = true;
        self.move_out(&blocks, u64::MAX, limit, Permit::stopped(up_to))?;
        self.shrink(Tier::Device, u64::MAX).map(drop)
    }

    /// Brings blocks home as far as there is room, under the conditions of `park`.
    pub fn resume(&mut self, blocks: Option<&[Address]>, up_to: Exposure) -> Result<(), Fault> {
        let blocks = self.named_or_all(blocks);
        blocks.iter().for_each(|&address| self.residence.parked.remove(address));
        self.recount_residence();
        if self.holds_spill_pages() { self.move_home(&blocks, u64::MAX, Permit::stopped(up_to)) } else { Ok(()) }
    }

    /// At the end of a step, takes what it left on spill pages for long-lived, unless autograd is keeping it.
    pub(super) fn settle_arrivals(&mut self) {
        self.residence.newly_settled = FxHashSet::default();
        for address in std::mem::take(&mut self.residence.arrivals) {
            if self.live.get(address).is_some_and(|block| self.saved.may_move(block.serial)) {
                self.residence.arrivals.insert(address);
            } else {
                self.residence.settled.insert(address, self.spilled_at(address));
                self.residence.newly_settled.insert(address);
            }
        }
    }

    /// Catches up after pages have changed under live blocks.
    pub(super) fn recount_residence(&mut self) {
        for (address, block) in self.live.iter() {
            match (self.spilled_in(block), &mut self.residence) {
                (spilled, Residence { parked, .. }) if parked.contains(address) => parked.insert(address, spilled),
                (0, residence) => residence.unsettle(address),
                (spilled, Residence { settled, .. }) if settled.contains(address) => settled.insert(address, spilled),
                (spilled, residence) => residence.note_arrival(address, spilled),
            }
        }
    }

    pub(super) fn validate_residence(&self) {
        let Residence { arrivals, settled, newly_settled, parked, idle } = &self.residence;
        for group in [settled, parked] {
            let is_right = |(&at, &spilled): (&Address, &u64)| self.live.contains(at) && self.spilled_at(at) == spilled;
            assert!(group.blocks.iter().all(is_right) && group.bytes == group.blocks.values().sum());
        }
        assert!(arrivals.iter().chain(idle).all(|&address| self.live.contains(address)), "a freed block is remembered");
        assert!(newly_settled.iter().all(|&address| settled.contains(address)));
        for (address, _) in self.live.iter().filter(|(_, block)| self.spilled_in(block) > 0) {
            let listings = [arrivals.contains(&address), settled.contains(address), parked.contains(address)];
            assert_eq!(listings.into_iter().filter(|&is_listed| is_listed).count(), 1);
        }
    }

    /// With no spill pages every block is at home, and frees can take the short way again.
    pub(super) fn forget_spilling_if_over(&mut self) {
        if !self.holds_spill_pages() {
            (self.residence, self.driver.has_spilled) = (Residence::default(), !self.saved.is_empty());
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
