//! What the policy remembers.

use std::time::Duration;

use super::{order::Order, ring::Ring, tracked::Tracked};
use crate::{Address, Allocator};

#[derive(Default)]
pub struct Streaming {
    pub(super) active: Option<Box<Active>>,
    /// Since the last operator that autograd recorded. `None` if there has been none.
    pub(super) products_since_graph: Option<u32>,
}

#[derive(Default)]
pub(super) struct Active {
    pub tracked: Tracked,
    pub order: Order,
    pub ring: Option<Ring>,
    /// The largest part of a weight that a product has read from spill pages.
    pub largest_read: u64,
    /// Counts operators, and how many of them used a weight.
    pub tick: u64,
    pub uses: u64,
    /// Blocks up to the first serial number have lasted. The second, noted at that tick, is the next to count.
    pub horizon: (u64, u64, u64),
    /// The peak of live bytes since the weights were last cooled at `cooled_at` uses, and in the period before that.
    pub peaks: [u64; 2],
    pub cooled_at: u64,
    /// Device memory to leave free beyond the peak, for the parts of pages that cannot be used.
    pub margin: u64,
    pub is_ring_too_small: bool,
    /// The uses at which to plan next, and the tick before which not even an overflow leads to a plan.
    pub next_plan: u64,
    pub quiet_until: u64,
    /// Plans in a row that moved weights only to improve their spread, or that could not make room.
    pub rearrangements: u32,
    pub failures: u32,
    pub plan: Option<Plan>,
    /// The tick, and when it was first seen at the end of a step.
    pub idle_since: (u64, Duration),
}

pub(super) struct Plan {
    pub off: Vec<Address>,
    pub on: Vec<Address>,
    /// The bytes that must be off the device.
    pub wanted: u64,
    pub ring_bytes: u64,
}

impl Streaming {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.active.is_some()
    }

    /// Such a block must keep its address.
    pub fn is_weight(&self, address: Address) -> bool {
        self.active.as_ref().is_some_and(|active| active.tracked.contains(address))
    }

    /// For a block that is being freed.
    pub fn forget(&mut self, address: Address) {
        if let Some(active) = &mut self.active
            && let Some(weight) = active.tracked.remove(address)
        {
            active.peaks = active.peaks.map(|peak| peak.saturating_sub(weight.bytes));
        }
    }

    /// Gives the staging buffer back, unless an operator is reading it. Returns whether there is none now.
    pub fn close_ring(&mut self, allocator: &mut Allocator) -> bool {
        let Some(active) = &mut self.active else { return true };
        if let Some(ring) = active.ring.take_if(|ring| !ring.is_being_read()) {
            ring.slots.iter().filter_map(|slot| slot.copied).for_each(|event| allocator.backend().recycle(event));
            allocator.close_staging();
        }
        active.ring.is_none()
    }
}
