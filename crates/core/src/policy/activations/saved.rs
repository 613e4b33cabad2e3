//! The blocks that autograd keeps for a backward pass, and where each is.

use std::{
    collections::BTreeMap,
    ops::{Range, RangeTo},
};

use rustc_hash::FxHashMap;

use super::{
    bus_balance::BusBalance,
    forecast::{Forecast, is_the_same_peak},
    seal::Seal,
    slow_products::SlowProducts,
    steering::Steering,
};
use crate::{Address, Allocator, Fault, Tier};

/// Parts of pages are stranded, which is allowed for in steps of this many pages.
const PAGES_PER_STEP: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    Leaving,
    Offloaded,
    Returning,
    /// It has no memory, and keeps its seal until it is restored.
    Dropped,
    /// Long-lived, exposed, or used on other streams or by a captured graph, so it stays where it is.
    Pinned,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) place: Place,
    /// The lower, the later it is needed.
    pub(super) urgency: i64,
    pub(super) address: Address,
    pub(super) bytes: u64,
    pub(super) seal: Option<Seal>,
    /// A copy or a replay put it where it is, which only its own stream has waited for.
    pub(super) has_moved: bool,
}

/// The operators whose saves have not been noted yet.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub(super) operators: u32,
    /// The sum of all allocations before the first.
    pub(super) allocated: u64,
}

#[derive(Default)]
pub struct Saved {
    /// By the block's serial number.
    entries: FxHashMap<u64, Entry>,
    /// For each place, its sealed blocks by urgency, with their bytes.
    queues: [BTreeMap<(i64, u64), u64>; 6],
    bytes: [u64; 6],
    /// The part of those that is sealed.
    sealed_bytes: [u64; 6],
    /// The most that had been sent or could be, at any save of this pass and of the last.
    pub(super) most_sendable: [u64; 2],
    pub(super) clock: i64,
    /// The urgencies of the latest backward region's blocks.
    pub(super) region_ranks: Range<i64>,
    /// The blocks that have lost their seal or been freed, until the framework asks.
    pub(super) changed: Vec<u64>,
    pub(super) batch: Option<Batch>,
    pub(super) forecast: Forecast,
    pub(super) steering: Steering,
    pub slow_products: SlowProducts,
    pub bus_balance: BusBalance,
    /// The bytes that this pass has saved, and those of them that are on the tape.
    pub(super) saved_bytes: u64,
    pub(super) taped_bytes: u64,
    /// The device's size for this pass, plus what was already off it at the start.
    pub(super) room: u64,
    /// What saved tensors can take on the spill pages that the heap had at its start.
    pub(super) spill_room: u64,
    /// The peak of live bytes that is expected of this pass.
    pub(super) expected: u64,
    /// How much of that recomputation is expected to take away.
    pub(super) relief: u64,
    /// The margin for unusable parts of pages is `margin_steps` of this size.
    pub(super) step: u64,
    pub(super) margin_steps: u64,
    /// Nothing tells how large this pass will be.
    pub(super) is_open_ended: bool,
    /// A request needed room that the forecast had not made.
    pub(super) was_caught_short: bool,
    pub(super) most_offloaded: u64,
}

impl Saved {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn get(&self, serial: u64) -> Option<Entry> {
        self.entries.get(&serial).copied()
    }

    pub(super) fn entry(&self, serial: u64) -> Entry {
        self.entries[&serial]
    }

    pub(super) fn serials(&self) -> Vec<u64> {
        self.entries.keys().copied().collect()
    }

    pub fn blocks(&self) -> impl Iterator<Item = Address> {
        self.entries.values().map(|entry| entry.address)
    }

    pub fn may_move(&self, serial: u64) -> bool {
        self.get(serial).is_some_and(|entry| entry.place != Place::Pinned)
    }

    /// The serial numbers of the blocks whose address only offloading may change.
    pub fn movable(&self) -> impl Iterator<Item = u64> {
        self.entries.keys().copied().filter(|&serial| self.may_move(serial))
    }

    pub fn note_new_address(&mut self, serial: u64, address: Address) {
        self.update(serial, |entry| entry.address = address);
    }

    pub(super) fn bytes(&self, place: Place) -> u64 {
        self.bytes[place as usize]
    }

    pub(super) fn offloaded(&self) -> u64 {
        self.bytes(Place::Offloaded) + self.bytes(Place::Returning)
    }

    /// The bytes off the device, without offloaded activations.
    pub fn other_spilled(&self, allocator: &Allocator) -> u64 {
        allocator.counters().spilled.current.saturating_sub(self.offloaded())
    }

    /// Cancels every transfer, so that pages may change.
    pub fn cancel_transfers(&mut self, allocator: &mut Allocator) {
        let moving: Vec<_> = self.queue(Place::Leaving).chain(self.queue(Place::Returning)).collect();
        moving.into_iter().for_each(|serial| self.cancel_transfer(serial, allocator));
    }

    pub fn cancel_transfer(&mut self, serial: u64, allocator: &mut Allocator) {
        let Some(Entry { place, address, .. }) = self.get(serial) else { return };
        let stays = match place {
            Place::Leaving => Place::Device,
            Place::Returning => Place::Offloaded,
            _ => return,
        };
        allocator.cancel_transfer(address);
        self.update(serial, |entry| entry.place = stays);
    }

    /// As `cancel_transfer`, but a backward region's block waits for its copy. Otherwise the memory would be freed at a
    /// different point in each pass, and the full heap would have to stitch its blocks anew.
    pub(super) fn call_off_transfer(&mut self, serial: u64, allocator: &mut Allocator) -> Result<(), Fault> {
        let Entry { address, urgency, .. } = self.entry(serial);
        if self.region_ranks.contains(&urgency) && allocator.await_transfer(address)?.is_some() {
            allocator.discard_copy(address);
        }
        self.cancel_transfer(serial, allocator);
        Ok(())
    }

    /// Such a pass has a few huge blocks, which it stitches while the bus is idle.
    pub fn has_followed_a_region(&self) -> bool {
        !self.region_ranks.is_empty()
    }

    pub(super) fn sent(&self) -> u64 {
        self.offloaded() + self.bytes(Place::Leaving)
    }

    /// Returns what has been sent, or could be now.
    pub(super) fn note_sendable(&mut self) -> u64 {
        let sendable = self.sent() + self.sealed_bytes[Place::Device as usize];
        self.most_sendable[0] = self.most_sendable[0].max(sendable);
        sendable
    }

    /// Whether this pass differs in size from the last. Its large blocks will then need new views.
    pub(super) fn has_a_new_shape(&self) -> bool {
        !is_the_same_peak(self.expected, self.forecast.last_peak())
    }

    /// For a block that is being freed.
    pub fn forget(&mut self, serial: u64) {
        if self.remove(serial).is_some() {
            self.changed.push(serial);
        }
    }

    pub(super) fn remove(&mut self, serial: u64) -> Option<Entry> {
        let entry = self.entries.remove(&serial)?;
        self.queues[entry.place as usize].remove(&(entry.urgency, serial));
        self.bytes[entry.place as usize] -= entry.bytes;
        self.sealed_bytes[entry.place as usize] -= entry.seal.map_or(0, |_| entry.bytes);
        Some(entry)
    }

    pub(super) fn insert(&mut self, serial: u64, entry: Entry) {
        if entry.seal.is_some() {
            self.queues[entry.place as usize].insert((entry.urgency, serial), entry.bytes);
            self.sealed_bytes[entry.place as usize] += entry.bytes;
        }
        self.bytes[entry.place as usize] += entry.bytes;
        self.entries.insert(serial, entry);
        self.most_offloaded = self.most_offloaded.max(self.offloaded());
    }

    pub(super) fn update(&mut self, serial: u64, change: impl FnOnce(&mut Entry)) {
        if let Some(mut entry) = self.remove(serial) {
            change(&mut entry);
            self.insert(serial, entry);
        }
    }

    /// The sealed blocks in a place, the least urgent first.
    pub(super) fn queue(&self, place: Place) -> impl DoubleEndedIterator<Item = u64> {
        self.queues[place as usize].keys().map(|&(_, serial)| serial)
    }

    /// Those of them with such an urgency, each with its bytes.
    pub(super) fn sized_queue(&self, place: Place, urgency: RangeTo<i64>) -> impl Iterator<Item = (u64, u64)> {
        self.queues[place as usize].range(..(urgency.end, 0)).map(|(&(_, serial), &bytes)| (serial, bytes))
    }

    pub(super) fn count(&self, place: Place) -> usize {
        self.queues[place as usize].len()
    }

    /// The passes in a row with a product that only moving long-lived tensors could keep off the bus.
    pub fn passes_with_no_room(&self) -> u32 {
        self.steering.stuck_passes()
    }

    /// Starts a pass.
    pub(super) fn measure_room(&mut self, allocator: &mut Allocator, ring_bytes: u64) {
        self.room = (allocator.device_size() + self.other_spilled(allocator)).saturating_sub(ring_bytes);
        self.step = PAGES_PER_STEP * allocator.page_bytes(Tier::Device, 0);
        self.spill_room = (allocator.free_spill_bytes() + self.sent()).saturating_sub(self.step);
    }

    /// How much must be off the device when `live` bytes are live.
    pub(super) fn excess(&self, live: u64) -> u64 {
        (live + self.step + (self.margin_steps * self.step).min(self.room / 64)).saturating_sub(self.room)
    }
}
