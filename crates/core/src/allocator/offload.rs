//! Sends the tensors that autograd saved off the device, oldest first, and brings them back ahead of the backward.
//!
//! Copies start as soon as the forecast says that the pass will not fit, but a block gives up its device memory only
//! when a request needs it. So a forecast that is too high wastes bus time, and one that is too low costs a stall.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::{Allocator, Body};
use crate::{
    Address, Fault, MIB, Stream, Tier,
    forecast::{Forecast, is_the_same_peak},
    heap::pool,
    streams::Lane,
};

/// Smaller tensors cost more in driver calls than they free.
const SMALLEST: u64 = 128 << 10;
/// Parts of pages are stranded, which is allowed for in steps of this many pages.
const PAGES_PER_STEP: u64 = 4;
const MOST_MARGIN_STEPS: u64 = 8;
/// How many of the least urgent tensors are considered when one is chosen by size.
const CANDIDATES: usize = 64;

/// One saved reference to a tensor. Its fields mean something only to [`Storages`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub object: u64,
    pub tensor: u64,
}

/// The framework's side of a move. Called under the allocator's lock, so it must not block or run user code.
pub trait Storages: Send + Sync {
    /// The storage's block, if nothing but `holders` can reach it.
    fn exclusive_block(&self, storage: u64, holders: &[Holder]) -> Option<Address>;

    /// Only for a storage that is exclusive.
    fn repoint(&self, storage: u64, to: Address);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Device,
    Leaving,
    Away,
    Returning,
    /// Long-lived, or used on other streams or by a captured graph, so it stays where it is.
    Pinned,
}

struct Entry {
    holders: Vec<Holder>,
    place: Place,
    /// The lower, the later it is needed.
    urgency: i64,
    address: Address,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Saved {
    storages: Option<&'static dyn Storages>,
    entries: FxHashMap<u64, Entry>,
    /// For each place, its storages by urgency, and their bytes.
    queues: [BTreeSet<(i64, u64)>; 5],
    bytes: [u64; 5],
    clock: i64,
    forecast: Forecast,
    /// The device's size for this pass, plus what was already off it at the start.
    room: u64,
    expected: u64,
    step: u64,
    margin_steps: u64,
    was_caught_short: bool,
    most_away: u64,
}

impl Saved {
    pub(super) fn away(&self) -> u64 {
        self.bytes[Place::Away as usize] + self.bytes[Place::Returning as usize]
    }

    fn sent(&self) -> u64 {
        self.away() + self.bytes[Place::Leaving as usize]
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Address> {
        self.entries.values().filter(|entry| entry.place != Place::Pinned).map(|entry| entry.address)
    }

    /// Then its large blocks will need new views.
    pub(super) fn has_a_new_shape(&self) -> bool {
        !is_the_same_peak(self.expected, self.forecast.last_peak())
    }

    fn remove(&mut self, storage: u64) -> Option<Entry> {
        let entry = self.entries.remove(&storage)?;
        self.queues[entry.place as usize].remove(&(entry.urgency, storage));
        self.bytes[entry.place as usize] -= entry.bytes;
        Some(entry)
    }

    fn insert(&mut self, storage: u64, entry: Entry) {
        self.queues[entry.place as usize].insert((entry.urgency, storage));
        self.bytes[entry.place as usize] += entry.bytes;
        self.entries.insert(storage, entry);
        self.most_away = self.most_away.max(self.away());
    }

    fn update(&mut self, storage: u64, change: impl FnOnce(&mut Entry)) {
        if let Some(mut entry) = self.remove(storage) {
            change(&mut entry);
            self.insert(storage, entry);
        }
    }

    fn queue(&self, place: Place) -> impl DoubleEndedIterator<Item = u64> {
        self.queues[place as usize].iter().map(|&(_, storage)| storage)
    }

    fn can_move(&self, storage: u64) -> bool {
        let entry = &self.entries[&storage];
        self.storages.and_then(|storages| storages.exclusive_block(storage, &entry.holders)) == Some(entry.address)
    }

    /// How much must be off the device when `live` bytes are live.
    fn excess(&self, live: u64) -> u64 {
        (live + self.step + (self.margin_steps * self.step).min(self.room / 64)).saturating_sub(self.room)
    }
}

impl Allocator {
    /// Notes that autograd keeps the block at `address` for work on `stream`. Returns whether it may be moved.
    /// `forget_saved` must be called before the holder goes.
    pub fn note_saved(
        &mut self,
        storages: &'static dyn Storages,
        (storage, holder): (u64, Holder),
        address: Address,
        stream: Stream,
    ) -> bool {
        if self.captures > 0 || !self.may_spill(0) {
            return false;
        }
        self.saved.storages = Some(storages);
        let is_tracked = self.track(storage, holder, address, stream);
        if self.saved.forecast.is_at_start() {
            let already_off = self.driver.counters.spilled.current.saturating_sub(self.saved.away());
            self.saved.room = self.device_size() + already_off;
            self.saved.step = PAGES_PER_STEP * self.page_bytes(Tier::Device, 0);
        }
        let peak = self.take_recent_peak();
        self.saved.expected = self.saved.forecast.save(self.own_live, peak);
        // Early in the pass, a tensor much larger than what is missing waits for a better fit to be saved.
        let may_wait = self.saved.expected.saturating_sub(self.own_live) > self.saved.excess(self.saved.expected);
        loop {
            let missing = self.saved.excess(self.saved.expected).saturating_sub(self.saved.sent());
            // After a failure the pass still runs, on spill pages.
            if missing == 0 || self.send_one(missing, may_wait) != Ok(true) {
                break;
            }
        }
        is_tracked
    }

    /// Whether this pass has sent saved tensors away.
    pub(crate) fn is_offloading(&self) -> bool {
        self.saved.sent() > 0 && !self.is_between_passes()
    }

    pub fn is_between_passes(&self) -> bool {
        self.saved.forecast.is_at_start()
    }

    /// Readies a saved tensor for work on `stream`, and starts bringing back those that are needed next.
    pub fn recall_saved(&mut self, storage: u64, stream: Stream) -> Result<(), Fault> {
        if self.saved.entries.contains_key(&storage) {
            self.recall(storage, stream)?;
        }
        let peak = self.take_recent_peak();
        let expected = self.saved.forecast.read(self.own_live, peak);
        if self.captures == 0 {
            self.prefetch(self.saved.excess(expected));
        }
        Ok(())
    }

    pub fn forget_saved(&mut self, storage: u64, holder: Holder) {
        let Some(entry) = self.saved.entries.get_mut(&storage) else { return };
        if let Some(index) = entry.holders.iter().position(|&known| known == holder) {
            entry.holders.swap_remove(index);
        }
        if entry.holders.is_empty() {
            self.stop_moving(storage);
            self.saved.remove(storage);
        }
    }

    /// Learns from the pass that has ended. Returns the most that was away.
    pub(super) fn end_offload_pass(&mut self, recent_peak: u64, pass_peak: u64) -> u64 {
        let saved = &mut self.saved;
        // What outlives its backward may be read by another, in the same order.
        let read: Vec<_> =
            saved.entries.iter().filter(|(_, entry)| entry.urgency < 0).map(|(&storage, _)| storage).collect();
        read.into_iter().for_each(|storage| saved.update(storage, |entry| entry.urgency = -entry.urgency));
        // Evictions that a right forecast did not foresee show that more is stranded than was allowed for.
        if std::mem::take(&mut saved.was_caught_short) && saved.expected + saved.step / 2 >= pass_peak {
            saved.margin_steps = (saved.margin_steps + 1).min(MOST_MARGIN_STEPS);
        }
        saved.forecast.end_pass(recent_peak, pass_peak);
        std::mem::take(&mut saved.most_away)
    }

    /// Takes the memory of blocks that are leaving anyway, while that is cheaper than stitching.
    pub(super) fn take_from_leaving(&mut self, lane: Lane, bytes: u64) -> Result<Option<Body>, Fault> {
        let enough = self.saved.away() + 2 * bytes + 64 * MIB;
        while self.captures == 0 && self.may_spill(0) && self.saved.away() < enough && self.release_one()? {
            if let Some(body) = self.take_whole(&[pool(lane, Tier::Device)], bytes) {
                return Ok(Some(body));
            }
        }
        Ok(None)
    }

    /// Makes room that the forecast did not foresee, with what is needed after `urgency`. Returns whether it could.
    pub(super) fn evict_one(&mut self, wanted: u64, urgency: i64) -> Result<bool, Fault> {
        if self.captures > 0 {
            return Ok(false);
        }
        let missing = wanted.saturating_sub(self.cached()).max(self.saved.step);
        let is_later = |saved: &Saved, storage| saved.entries[&storage].urgency < urgency;
        let returning = self.saved.queue(Place::Returning).next().filter(|&storage| is_later(&self.saved, storage));
        if let Some(storage) = returning {
            self.stop_moving(storage);
            return Ok(true);
        }
        if self.release_one()? {
            return Ok(true);
        }
        self.saved.was_caught_short = true;
        Ok(self.send_one(missing, false)? && self.release_one()?)
    }

    /// Cancels every transfer, so that pages may change.
    pub(super) fn stop_offloading(&mut self) {
        let moving: Vec<_> = self.saved.queue(Place::Leaving).chain(self.saved.queue(Place::Returning)).collect();
        moving.into_iter().for_each(|storage| self.stop_moving(storage));
    }

    fn track(&mut self, storage: u64, holder: Holder, address: Address, stream: Stream) -> bool {
        let Some(block) = self.live.get(address).filter(|block| block.requested >= SMALLEST) else { return false };
        let must_stay =
            stream.transient || self.lanes.stream(block.lane) != stream || self.residence.is_long_lived(address);
        let (bytes, is_away) =
            (block.requested, self.driver.held(Tier::Spill) > 0 && self.spilled_in(block) > block.requested / 2);
        self.stop_moving(storage);
        let (mut holders, was) =
            self.saved.remove(storage).map_or((Vec::new(), None), |entry| (entry.holders, Some(entry.place)));
        holders.push(holder);
        let place = match was {
            Some(Place::Pinned) => Place::Pinned,
            _ if must_stay => Place::Pinned,
            _ if is_away => Place::Away,
            _ => Place::Device,
        };
        self.saved.clock += 1;
        self.saved.insert(storage, Entry { holders, place, urgency: self.saved.clock, address, bytes });
        true
    }

    fn recall(&mut self, storage: u64, stream: Stream) -> Result<(), Fault> {
        let Entry { place, urgency, address, bytes, .. } = self.saved.entries[&storage];
        let home_stream = self.live.get(address).map(|block| self.lanes.stream(block.lane));
        if self.captures > 0 || place == Place::Leaving {
            self.stop_moving(storage);
        } else if place == Place::Away && self.saved.can_move(storage) {
            while !self.fetch(storage)? && self.evict_one(bytes, urgency)? {}
        }
        if self.saved.entries[&storage].place == Place::Returning {
            self.finish_moving(storage, Place::Device)?;
        }
        let is_elsewhere = home_stream.filter(|&home| home != stream && place != Place::Pinned && self.captures == 0);
        if let Some(home) = is_elsewhere {
            self.order_after(stream, home)?;
        }
        let is_pinned = self.captures > 0 || is_elsewhere.is_some();
        self.saved.update(storage, |entry| {
            entry.place = if is_pinned { Place::Pinned } else { entry.place };
            // The last holder has its turn now, so only another backward can need it again.
            entry.urgency = if entry.holders.len() == 1 { -entry.urgency.abs() } else { entry.urgency };
        });
        Ok(())
    }

    fn prefetch(&mut self, must_stay_away: u64) {
        loop {
            let saved = &self.saved;
            let next = saved.queue(Place::Away).rev().take(8).find(|&storage| saved.can_move(storage));
            let Some(storage) = next.filter(|storage| saved.entries[storage].urgency > 0) else { return };
            let fits = saved.bytes[Place::Away as usize] - saved.entries[&storage].bytes >= must_stay_away;
            if !fits || self.fetch(storage) != Ok(true) {
                return;
            }
        }
    }

    fn fetch(&mut self, storage: u64) -> Result<bool, Fault> {
        let started = self.start_transfer(self.saved.entries[&storage].address, Tier::Device)?;
        if started {
            self.saved.update(storage, |entry| entry.place = Place::Returning);
        }
        Ok(started)
    }

    /// Starts the least urgent tensor that is not much larger than `missing`, or failing that the smallest.
    fn send_one(&mut self, missing: u64, may_wait: bool) -> Result<bool, Fault> {
        let saved = &self.saved;
        let candidates = || saved.queue(Place::Device).filter(|&storage| saved.can_move(storage)).take(CANDIDATES);
        let bytes = |storage: &u64| saved.entries[storage].bytes;
        let fitting = candidates().find(|storage| bytes(storage) <= missing + saved.step / 2);
        let Some(storage) = fitting.or_else(|| candidates().min_by_key(bytes).filter(|_| !may_wait)) else {
            return Ok(false);
        };
        let started = self.start_transfer(self.saved.entries[&storage].address, Tier::Spill)?;
        if started {
            self.saved.update(storage, |entry| entry.place = Place::Leaving);
        }
        Ok(started)
    }

    fn release_one(&mut self) -> Result<bool, Fault> {
        let Some(storage) = self.saved.queue(Place::Leaving).next() else { return Ok(false) };
        self.finish_moving(storage, Place::Away).map(|()| true)
    }

    /// Falls back on cancelling if the tensor has been reached meanwhile, as a weak reference can do.
    fn finish_moving(&mut self, storage: u64, place: Place) -> Result<(), Fault> {
        let from = self.saved.entries[&storage].address;
        let moved = if self.saved.can_move(storage) { self.finish_transfer(from)? } else { None };
        match moved.zip(self.saved.storages) {
            Some((address, storages)) => {
                storages.repoint(storage, address);
                self.saved.update(storage, |entry| (entry.place, entry.address) = (place, address));
            }
            None => self.stop_moving(storage),
        }
        Ok(())
    }

    fn stop_moving(&mut self, storage: u64) {
        let Some(&Entry { place, address, .. }) = self.saved.entries.get(&storage) else { return };
        let stays = match place {
            Place::Leaving => Place::Device,
            Place::Returning => Place::Away,
            _ => return,
        };
        self.cancel_transfer(address);
        self.saved.update(storage, |entry| entry.place = stays);
    }
}
