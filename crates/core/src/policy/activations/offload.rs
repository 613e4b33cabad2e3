//! Sends the tensors that autograd saved off the device, oldest first, and brings them back ahead of the backward.
//!
//! Copies start as soon as the forecast says that the pass will not fit, but a block gives up its device memory only
//! when a request needs it. So a forecast that is too high wastes bus time, and one that is too low costs a stall.
//!
//! A move changes the block's address, so only a sealed block moves. Saved blocks go by their serial numbers.

use super::{
    Allocator, Body, Exposure, Seal,
    saved::{Entry, Place},
};
use crate::{Address, Fault, MIB, Stream, Tier, placement::heap::pool, placement::streams::Lane};

/// Smaller tensors cost more in driver calls than they free.
const SMALLEST: u64 = 128 << 10;
/// Parts of pages are stranded, which is allowed for in steps of this many pages.
const PAGES_PER_STEP: u64 = 4;
const MOST_MARGIN_STEPS: u64 = 8;
/// How many of the least urgent tensors are considered when one is chosen by size.
const CANDIDATES: usize = 64;

impl Allocator {
    /// Notes that autograd keeps the block at `address` for work on `stream`. Returns its serial number if it may be
    /// moved once it is sealed. It is remembered until it is freed, or until `forget_saved`.
    pub fn note_saved(&mut self, address: Address, stream: Stream) -> Option<u64> {
        if self.captures > 0 || !self.may_spill(0) {
            return None;
        }
        let serial = self.track(address, stream);
        if self.saved.forecast.is_at_start() {
            let already_off = self.driver.counters.spilled.current.saturating_sub(self.saved.away());
            self.saved.room = self.device_size() + already_off;
            self.saved.step = PAGES_PER_STEP * self.page_bytes(Tier::Device, 0);
        }
        let peak = self.take_recent_peak();
        self.saved.expected = self.saved.forecast.save(self.own_live, peak);
        self.send_ahead();
        serial
    }

    /// Where a saved block is now, unless it can never move.
    pub fn saved_address(&self, serial: u64) -> Option<Address> {
        self.saved.get(serial).filter(|entry| entry.place != Place::Pinned).map(|entry| entry.address)
    }

    /// Lets a saved block move. Returns whether it took the seal, which it does only if it has none.
    pub fn seal_saved(&mut self, serial: u64, seal: Seal) -> bool {
        let may_take = self.saved.get(serial).is_some_and(|entry| entry.seal.is_none() && entry.place != Place::Pinned);
        if may_take {
            self.saved.update(serial, |entry| entry.seal = Some(seal));
        }
        may_take
    }

    pub fn is_sealed(&self, serial: u64) -> bool {
        self.saved.get(serial).is_some_and(|entry| entry.seal.is_some())
    }

    /// The saved blocks that have lost their seal or been freed since the last call.
    pub fn take_changed_saved(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.saved.changed)
    }

    /// Readies the block at `address`, if it is a saved one, for work on `stream`. It stays where it is from now on.
    pub fn touch(&mut self, address: Address, stream: impl FnOnce() -> Stream) -> Result<(), Fault> {
        let Some(serial) = self.live.get(address).map(|block| block.serial) else { return Ok(()) };
        if self.saved.get(serial).is_some() { self.hand_over(serial, stream()) } else { Ok(()) }
    }

    /// Whether this pass has sent saved tensors away.
    pub(crate) fn is_offloading(&self) -> bool {
        self.saved.sent() > 0 && !self.is_between_passes()
    }

    pub fn is_between_passes(&self) -> bool {
        self.saved.forecast.is_at_start()
    }

    /// Brings a saved block back for work on `stream`, and starts on those that are needed next. `is_last` says that no
    /// later part of this backward pass needs it.
    pub fn recall_saved(&mut self, serial: Option<u64>, is_last: bool, stream: Stream) -> Result<(), Fault> {
        if let Some(serial) = serial.filter(|&serial| self.saved.get(serial).is_some()) {
            let fetched = self.fetch_now(serial);
            self.hand_over(serial, stream).and(fetched)?;
            if is_last {
                self.saved.update(serial, |entry| entry.urgency = -entry.urgency.abs());
            }
        }
        let peak = self.take_recent_peak();
        let expected = self.saved.forecast.read(self.own_live, peak);
        if self.captures == 0 {
            self.land_arrivals()?;
            self.prefetch(self.saved.excess(expected));
        }
        Ok(())
    }

    /// For a block that autograd has let go of.
    pub fn forget_saved(&mut self, serial: u64) {
        self.stop_moving(serial);
        self.saved.remove(serial);
    }

    /// Learns from the pass that has ended. Returns the most that was away.
    pub(super) fn end_offload_pass(&mut self, recent_peak: u64, pass_peak: u64) -> u64 {
        let saved = &mut self.saved;
        // What outlives its backward may be read by another, in the same order.
        saved
            .serials()
            .into_iter()
            .for_each(|serial| saved.update(serial, |entry| entry.urgency = entry.urgency.abs()));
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
        let is_own = |allocator: &Self| {
            let next = allocator.saved.queue(Place::Leaving).next();
            next.is_some_and(|serial| allocator.lane_of_saved(serial) == lane)
        };
        while self.captures == 0
            && self.may_spill(0)
            && self.saved.away() < enough
            && is_own(self)
            && self.release_one()?
        {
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
        let is_later = |&serial: &u64| self.saved.entry(serial).urgency < urgency;
        let returning = self.saved.queue(Place::Returning).next().filter(is_later);
        if let Some(serial) = returning {
            self.stop_moving(serial);
            return Ok(true);
        }
        if self.saved.bytes(Place::Leaving) > 0 {
            return self.release_one();
        }
        self.saved.was_caught_short = true;
        Ok(self.send_one(missing, false)? && self.release_one()?)
    }

    /// Cancels every transfer, so that pages may change.
    pub(super) fn stop_offloading(&mut self) {
        let moving: Vec<_> = self.saved.queue(Place::Leaving).chain(self.saved.queue(Place::Returning)).collect();
        moving.into_iter().for_each(|serial| self.stop_moving(serial));
    }

    /// Keeps a block at its address for good.
    pub(super) fn pin_saved(&mut self, serial: u64) {
        self.unseal(serial);
        self.saved.update(serial, |entry| entry.place = Place::Pinned);
    }

    fn track(&mut self, address: Address, stream: Stream) -> Option<u64> {
        let block = self.live.get(address).filter(|block| block.requested >= SMALLEST)?;
        let must_stay = stream.transient
            || self.lanes.stream(block.lane) != stream
            || self.residence.is_long_lived(address)
            || self.exposure(address) > Exposure::Private;
        let (serial, bytes) = (block.serial, block.requested);
        let is_away = self.holds_spill_pages() && self.spilled_in(block) > bytes / 2;
        self.unseal(serial);
        let known = self.saved.remove(serial);
        let place = match known {
            _ if must_stay => Place::Pinned,
            Some(Entry { place: Place::Pinned, .. }) => Place::Pinned,
            _ if is_away => Place::Away,
            _ => Place::Device,
        };
        self.saved.clock += 1;
        let (urgency, has_moved) = (self.saved.clock, known.is_some_and(|entry| entry.has_moved));
        let entry = Entry { place, urgency, address, bytes, seal: None, has_moved };
        self.saved.insert(serial, entry);
        self.driver.has_spilled = true;
        Some(serial)
    }

    fn lane_of_saved(&self, serial: u64) -> Lane {
        self.live.get(self.saved.entry(serial).address).expect("freeing a block forgets it").lane
    }

    fn unseal(&mut self, serial: u64) {
        if self.is_sealed(serial) {
            self.stop_moving(serial);
            self.saved.update(serial, |entry| entry.seal = None);
            self.saved.changed.push(serial);
        }
    }

    /// Leaves a block to whoever is about to use it on `stream`.
    fn hand_over(&mut self, serial: u64, stream: Stream) -> Result<(), Fault> {
        if self.captures > 0 {
            self.pin_saved(serial);
            return Ok(());
        }
        self.unseal(serial);
        if self.saved.entry(serial).has_moved {
            self.order_after(stream, self.lanes.stream(self.lane_of_saved(serial)))?;
        }
        Ok(())
    }

    fn fetch_now(&mut self, serial: u64) -> Result<(), Fault> {
        let Entry { place, urgency, bytes, seal, .. } = self.saved.entry(serial);
        if self.captures > 0 || seal.is_none() {
            return Ok(());
        }
        while place == Place::Away
            && !self.fetch(serial)?
            && !self.could_fit(2 * bytes)?
            && self.evict_one(bytes, urgency)?
        {}
        if self.saved.entry(serial).place == Place::Returning {
            self.finish_moving(serial, Place::Device)?;
        }
        Ok(())
    }

    /// Gives the blocks whose fetch has ended their new address now, since some are next used with no warning.
    fn land_arrivals(&mut self) -> Result<(), Fault> {
        loop {
            let Some(serial) = self.saved.queue(Place::Returning).next_back() else { return Ok(()) };
            if !self.has_arrived(self.saved.entry(serial).address) || !self.finish_moving(serial, Place::Device)? {
                return Ok(());
            }
        }
    }

    fn send_ahead(&mut self) {
        let excess = self.saved.excess(self.saved.expected);
        // Early in the pass, a tensor much larger than what is missing waits for a better fit to be saved.
        let may_wait = self.saved.expected.saturating_sub(self.own_live) > excess;
        // After a failure the pass still runs, on spill pages.
        while excess > self.saved.sent() && self.send_one(excess - self.saved.sent(), may_wait) == Ok(true) {}
    }

    fn prefetch(&mut self, must_stay_away: u64) {
        loop {
            let Some(serial) = self.saved.queue(Place::Away).next_back() else { return };
            let Entry { urgency, bytes, .. } = self.saved.entry(serial);
            if urgency < 0 || self.saved.bytes(Place::Away) - bytes < must_stay_away || self.fetch(serial) != Ok(true) {
                return;
            }
        }
    }

    fn fetch(&mut self, serial: u64) -> Result<bool, Fault> {
        self.start_moving(serial, Tier::Device, Place::Returning)
    }

    /// Starts the least urgent tensor that is not much larger than `missing`, or failing that the smallest.
    fn send_one(&mut self, missing: u64, may_wait: bool) -> Result<bool, Fault> {
        let saved = &self.saved;
        let candidates = || saved.queue(Place::Device).take(CANDIDATES);
        let bytes = |&serial: &u64| saved.entry(serial).bytes;
        let fitting = candidates().find(|serial| bytes(serial) <= missing + saved.step / 2);
        match fitting.or_else(|| candidates().min_by_key(bytes).filter(|_| !may_wait)) {
            Some(serial) => self.start_moving(serial, Tier::Spill, Place::Leaving),
            None => Ok(false),
        }
    }

    fn start_moving(&mut self, serial: u64, to: Tier, place: Place) -> Result<bool, Fault> {
        let started = self.start_transfer(self.saved.entry(serial).address, to)?;
        if started {
            self.saved.update(serial, |entry| entry.place = place);
        }
        Ok(started)
    }

    fn release_one(&mut self) -> Result<bool, Fault> {
        let Some(serial) = self.saved.queue(Place::Leaving).next() else { return Ok(false) };
        self.finish_moving(serial, Place::Away)
    }

    /// Cancels the move instead if the tensor has been reached meanwhile. Returns false if the copy has stalled.
    fn finish_moving(&mut self, serial: u64, place: Place) -> Result<bool, Fault> {
        let Entry { address: from, seal, .. } = self.saved.entry(serial);
        let Some(to) = self.await_transfer(from)? else { return Ok(false) };
        if seal.is_some_and(|seal| seal.storages.repoint(seal.ticket, to)) {
            self.finish_transfer(from);
            self.saved.update(serial, |entry| (entry.place, entry.address, entry.has_moved) = (place, to, true));
        } else {
            self.unseal(serial);
        }
        Ok(true)
    }

    fn stop_moving(&mut self, serial: u64) {
        let Some(Entry { place, address, .. }) = self.saved.get(serial) else { return };
        let stays = match place {
            Place::Leaving => Place::Device,
            Place::Returning => Place::Away,
            _ => return,
        };
        self.cancel_transfer(address);
        self.saved.update(serial, |entry| entry.place = stays);
    }
}
