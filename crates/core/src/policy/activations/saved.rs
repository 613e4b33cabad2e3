//! The blocks that autograd keeps for a backward pass, and where each is.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::{
    Address,
    policy::activations::forecast::{Forecast, is_the_same_peak},
};

/// The framework's side of a move. Called under the allocator's lock, so it must not block or run user code.
pub trait Storages: Send + Sync {
    /// In one step, checks that nothing has reached the sealed storage and gives it a new address. Returns whether it
    /// did.
    fn repoint(&self, ticket: u64, to: Address) -> bool;
}

/// The framework's word that nothing but autograd can reach a block, and that it will call `touch` before anything does.
#[derive(Clone, Copy)]
pub struct Seal {
    pub storages: &'static dyn Storages,
    /// Means something only to `storages`, and must stay valid until the block is unsealed or forgotten.
    pub ticket: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Device,
    Leaving,
    Away,
    Returning,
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
    /// A copy put it where it is, which only its own stream has waited for.
    pub(super) has_moved: bool,
}

#[derive(Default)]
pub(super) struct Saved {
    /// By the block's serial number.
    entries: FxHashMap<u64, Entry>,
    /// For each place, its sealed blocks by urgency.
    queues: [BTreeSet<(i64, u64)>; 5],
    bytes: [u64; 5],
    pub(super) clock: i64,
    /// The blocks that have lost their seal or been freed, until the framework asks.
    pub(super) changed: Vec<u64>,
    pub(super) forecast: Forecast,
    /// The device's size for this pass, plus what was already off it at the start.
    pub(super) room: u64,
    pub(super) expected: u64,
    pub(super) step: u64,
    pub(super) margin_steps: u64,
    pub(super) was_caught_short: bool,
    pub(super) most_away: u64,
}

impl Saved {
    pub(super) fn is_empty(&self) -> bool {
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

    pub(super) fn blocks(&self) -> impl Iterator<Item = Address> {
        self.entries.values().map(|entry| entry.address)
    }

    pub(super) fn may_move(&self, serial: u64) -> bool {
        self.get(serial).is_some_and(|entry| entry.place != Place::Pinned)
    }

    pub(super) fn bytes(&self, place: Place) -> u64 {
        self.bytes[place as usize]
    }

    pub(super) fn away(&self) -> u64 {
        self.bytes(Place::Away) + self.bytes(Place::Returning)
    }

    pub(super) fn sent(&self) -> u64 {
        self.away() + self.bytes(Place::Leaving)
    }

    /// Then its large blocks will need new views.
    pub(super) fn has_a_new_shape(&self) -> bool {
        !is_the_same_peak(self.expected, self.forecast.last_peak())
    }

    /// For a block that is being freed.
    pub(super) fn forget(&mut self, serial: u64) {
        if self.remove(serial).is_some() {
            self.changed.push(serial);
        }
    }

    pub(super) fn remove(&mut self, serial: u64) -> Option<Entry> {
        let entry = self.entries.remove(&serial)?;
        self.queues[entry.place as usize].remove(&(entry.urgency, serial));
        self.bytes[entry.place as usize] -= entry.bytes;
        Some(entry)
    }

    pub(super) fn insert(&mut self, serial: u64, entry: Entry) {
        if entry.seal.is_some() {
            self.queues[entry.place as usize].insert((entry.urgency, serial));
        }
        self.bytes[entry.place as usize] += entry.bytes;
        self.entries.insert(serial, entry);
        self.most_away = self.most_away.max(self.away());
    }

    pub(super) fn update(&mut self, serial: u64, change: impl FnOnce(&mut Entry)) {
        if let Some(mut entry) = self.remove(serial) {
            change(&mut entry);
            self.insert(serial, entry);
        }
    }

    /// The sealed blocks in a place, the least urgent first.
    pub(super) fn queue(&self, place: Place) -> impl DoubleEndedIterator<Item = u64> {
        self.queues[place as usize].iter().map(|&(_, serial)| serial)
    }

    /// How much must be off the device when `live` bytes are live.
    pub(super) fn excess(&self, live: u64) -> u64 {
        (live + self.step + (self.margin_steps * self.step).min(self.room / 64)).saturating_sub(self.room)
    }
}
