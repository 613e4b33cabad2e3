//! Tracks the tensors that autograd saved, and moves them between the tiers.
//!
//! A move changes the block's address, so only a sealed block moves. Saved blocks go by their serial numbers.

use super::{
    saved::{Entry, Place, Saved},
    seal::Seal,
};
use crate::{
    Address, Allocator, Exposure, Fault, MIB, Request, Stream, Tier,
    allocator::Fence,
    policy::{
        history::History,
        recompute::{Recompute, ValueId},
        residence::Residence,
        weights::Streaming,
    },
};

/// Smaller tensors cost more in driver calls than they free.
pub(super) const SMALLEST: u64 = 128 << 10;
pub(super) const MOST_MARGIN_STEPS: u64 = 8;

/// The policy's state with what it works on, for the length of a call.
pub struct Activations<'a> {
    pub(crate) saved: &'a mut Saved,
    pub(crate) allocator: &'a mut Allocator,
    pub(crate) history: &'a mut History,
    pub(crate) residence: &'a mut Residence,
    pub(crate) streaming: &'a Streaming,
    pub(crate) recompute: &'a mut Recompute,
}

/// A dropped block, which `SharedManager::restore` must make again before the caller goes on.
#[derive(Clone, Copy, Debug)]
pub struct Dropped(pub(super) ValueId);

impl Activations<'_> {
    /// Where a saved block is now, unless it can never move.
    pub fn saved_address(&self, serial: u64) -> Option<Address> {
        self.saved.get(serial).filter(|entry| entry.place != Place::Pinned).map(|entry| entry.address)
    }

    /// Lets a saved block move. Returns whether it took the seal, which it does only if it has none.
    pub fn seal_saved(&mut self, serial: u64, seal: Seal) -> bool {
        let may_take = self.saved.get(serial).is_some_and(|entry| entry.seal.is_none() && entry.place != Place::Pinned);
        // A replay reads blocks that no operator is seen to use.
        let may_take = may_take && self.recompute.replay.is_none();
        if may_take {
            self.saved.update(serial, |entry| entry.seal = Some(seal));
            self.consider_dropping(serial);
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
    /// If it is dropped, it must be restored and the call repeated.
    pub fn touch(&mut self, address: Address, stream: impl FnOnce() -> Stream) -> Result<Option<Dropped>, Fault> {
        let Some(block) = self.allocator.live_block(address) else { return Ok(None) };
        let (is_saved, value) = (self.saved.get(block.serial).is_some(), self.recompute.tape.current(block.serial));
        let dropped = self.dropped(block.serial);
        if dropped.is_some() || !(is_saved || value.is_some()) {
            return Ok(dropped);
        }
        let stream = stream();
        // Dropping it would free memory that the other stream may still be reading.
        value.into_iter().filter(|_| stream != block.stream).for_each(|id| self.recompute.tape.at(id).maker = None);
        if is_saved { self.hand_over(block.serial, stream).map(|()| None) } else { Ok(None) }
    }

    /// The block, if it is dropped.
    pub fn dropped(&self, serial: u64) -> Option<Dropped> {
        self.saved.get(serial).filter(|entry| entry.place == Place::Dropped)?;
        self.recompute.tape.current(serial).map(Dropped)
    }

    /// Whether this pass has sent saved tensors off the device, or dropped any.
    pub(crate) fn is_offloading(&self) -> bool {
        (self.saved.sent() > 0 || self.has_dropped()) && !self.is_between_passes()
    }

    /// Whether this pass has been followed from its start, and depends on offloading to fit.
    pub(super) fn only_offloads(&self) -> bool {
        self.has_little_to_drop() && !self.recompute.pass.is_partial && !self.streaming.is_active()
    }

    pub fn is_between_passes(&self) -> bool {
        self.saved.forecast.is_at_start()
    }

    /// For a block that autograd has let go of. Returns false if it is dropped, and so must keep its seal.
    pub fn forget_saved(&mut self, serial: u64) -> bool {
        let may_forget = self.dropped(serial).is_none();
        if may_forget {
            self.saved.cancel_transfer(serial, self.allocator);
            self.saved.remove(serial);
        }
        may_forget
    }

    /// Forgets the blocks that have no seal, unless a node has saved them. A compiled region leaves such blocks behind.
    pub fn forget_strays(&mut self, is_saved: impl Fn(u64) -> bool) {
        for serial in self.saved.serials() {
            if !self.is_sealed(serial) && !is_saved(serial) {
                self.forget_saved(serial);
            }
        }
    }

    /// Learns from the pass that has ended. Returns the most that was offloaded, plus the most that dropping saved.
    pub(super) fn end_pass(&mut self, recent_peak: u64, pass_peak: u64) -> u64 {
        let (relief, peaks) = (self.recompute.pass.most_relief, self.saved.forecast.peaks(recent_peak));
        self.release_held();
        let (has_little_to_drop, work) = (self.has_little_to_drop(), self.allocator.take_work_time());
        let excess = if self.only_offloads() { self.saved.excess(pass_peak.saturating_sub(relief)) } else { 0 };
        if pass_peak > 0 {
            self.saved.bus_balance.end_pass(excess, work, self.allocator.counters().bus_bytes_per_second);
        }
        self.recompute.end_pass(&peaks, pass_peak.saturating_sub(self.saved.room), has_little_to_drop, self.allocator);
        let saved = &mut *self.saved;
        (saved.saved_bytes, saved.taped_bytes, saved.most_sendable) = (0, 0, [0, saved.most_sendable[0]]);
        // What outlives its backward may be read by another, in the same order.
        saved
            .serials()
            .into_iter()
            .for_each(|serial| saved.update(serial, |entry| entry.urgency = entry.urgency.abs()));
        // Evictions that a right forecast did not foresee show that more is stranded than was allowed for.
        if std::mem::take(&mut saved.was_caught_short) && saved.expected + saved.step / 2 >= pass_peak {
            saved.margin_steps = (saved.margin_steps + 1).min(MOST_MARGIN_STEPS);
        }
        // With no profile, a region cannot know of the room that its backward needs at once.
        if saved.forecast.is_rough() {
            self.history.discount_overflow();
        }
        saved.forecast.end_pass(recent_peak, pass_peak);
        saved.steering.end_pass(saved.room, 2 * saved.step);
        saved.slow_products.end_pass(self.allocator);
        saved.is_open_ended = false;
        std::mem::take(&mut saved.most_offloaded) + relief
    }

    /// Follows `touch` for each of an operator's storages, if any is large enough to be steered.
    pub fn note_operator(&mut self, storages: impl Iterator<Item = Address>, is_in_product: bool) {
        let serials = storages.filter_map(|address| Some(self.allocator.live_block(address)?.serial));
        let Saved { steering, slow_products, .. } = &mut *self.saved;
        let serials = serials.inspect(|&serial| slow_products.note_use(serial));
        steering.note_operator(serials, is_in_product, self.allocator.serial());
        if !is_in_product {
            slow_products.end_product(self.allocator);
        }
    }

    /// Comes before each product of a watched pass, at any depth, and after any `note_operator` for it.
    pub fn note_product(&mut self, storages: impl Iterator<Item = Address>, is_outermost: bool) {
        if is_outermost {
            self.saved.slow_products.end_product(self.allocator);
        }
        self.saved.steering.note_product(self.allocator.serial());
        self.begin_product(storages);
    }

    /// Long-lived operands do not count, since other policies decide where those are.
    pub(super) fn begin_product(&mut self, storages: impl Iterator<Item = Address>) {
        let blocks = storages.filter_map(|address| self.allocator.live_block(address));
        let own = blocks.filter(|block| self.saved.slow_products.is_of_this_pass(block.serial));
        let own = own.filter(|block| !self.streaming.is_weight(block.address));
        let spilled = own.map(|block| self.allocator.spilled_at(block.address)).sum();
        self.saved.slow_products.begin_product(spilled, self.allocator);
    }

    /// Follows a request of the program's that put `bytes` on spill pages.
    pub(crate) fn note_overflow(&mut self, bytes: u64) {
        let saved = &mut *self.saved;
        let mut steering = std::mem::take(&mut saved.steering);
        steering.note_overflow(bytes, self.allocator, |serial| saved.get(serial).is_some());
        saved.steering = steering;
    }

    /// Comes before a large request of a watched pass. Returns how much of it should go on spill pages.
    pub(crate) fn part_to_steer(&mut self, bytes: u64) -> u64 {
        let may_steer = !self.allocator.is_capturing() && self.allocator.may_spill(bytes);
        let part = self.saved.steering.before_request(bytes, self.allocator.serial() + 1, self.saved.room);
        if may_steer { part } else { 0 }
    }

    /// Serves a request with the memory of blocks that are leaving anyway, while that is cheaper than stitching.
    pub(crate) fn allocate_from_leaving(&mut self, request: Request) -> Result<Option<Address>, Fault> {
        let enough = self.saved.offloaded() + 2 * self.allocator.rounded(request.bytes) + 64 * MIB;
        while !self.allocator.is_capturing()
            && self.allocator.may_spill(0)
            && self.saved.offloaded() < enough
            && self.saved.queue(Place::Leaving).next().is_some_and(|serial| self.stream_of(serial) == request.stream)
            && self.release_one()?
        {
            if let Some(address) = self.allocator.allocate_cached(request) {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    /// Makes room that the forecast did not foresee, with what is needed after `urgency`. Returns whether it could.
    pub(crate) fn evict_one(&mut self, wanted: u64, urgency: i64) -> Result<bool, Fault> {
        if self.allocator.is_capturing() {
            return Ok(false);
        }
        let missing = wanted.saturating_sub(self.allocator.cached()).max(self.saved.step);
        let is_later = |&serial: &u64| self.saved.entry(serial).urgency < urgency;
        let returning = self.saved.queue(Place::Returning).next().filter(is_later);
        // What a region has sent, it has sent to make room for what is returning.
        let is_swapping = |&serial: &u64| self.saved.region_ranks.contains(&self.saved.entry(serial).urgency);
        if let Some(serial) = returning.filter(|serial| self.saved.bytes(Place::Leaving) == 0 || !is_swapping(serial)) {
            return self.saved.call_off_transfer(serial, self.allocator).map(|()| true);
        }
        if self.saved.bytes(Place::Leaving) > 0 {
            return self.release_one();
        }
        if self.drop_one(urgency) {
            return Ok(true);
        }
        self.saved.was_caught_short = true;
        let has_sent = self.with_one_fence(|it, fence| it.send_one(0, missing, false, i64::MAX, fence))?;
        Ok((has_sent && self.release_one()?) || self.release_held())
    }

    /// Keeps a block at its address for good.
    pub(crate) fn pin_saved(&mut self, serial: u64) {
        if self.dropped(serial).is_none() {
            self.unseal(serial);
            self.saved.update(serial, |entry| entry.place = Place::Pinned);
        }
    }

    pub(super) fn track(&mut self, address: Address, stream: Stream) -> Option<u64> {
        let block =
            self.allocator.live_block(address).filter(|it| it.requested >= SMALLEST || self.recompute.is_forced)?;
        if self.dropped(block.serial).is_some() {
            return Some(block.serial);
        }
        let must_stay = stream.transient
            || block.stream != stream
            || self.residence.is_long_lived(address)
            || self.streaming.is_weight(address)
            || self.allocator.exposure(address) > Exposure::Private;
        let (serial, bytes) = (block.serial, block.requested);
        let is_offloaded = self.allocator.holds_spill_pages() && self.allocator.spilled_at(address) > bytes / 2;
        self.unseal(serial);
        let known = self.saved.remove(serial);
        if known.is_none() && !self.recompute.pass.is_in_backward {
            self.saved.saved_bytes += bytes;
            self.saved.taped_bytes += if self.recompute.tape.current(serial).is_some() { bytes } else { 0 };
        }
        let place = match known {
            _ if must_stay => Place::Pinned,
            Some(Entry { place: Place::Pinned, .. }) => Place::Pinned,
            _ if is_offloaded => Place::Offloaded,
            _ => Place::Device,
        };
        self.saved.clock += 1;
        let (urgency, has_moved) = (self.saved.clock, known.is_some_and(|entry| entry.has_moved));
        let entry = Entry { place, urgency, address, bytes, seal: None, has_moved };
        self.saved.insert(serial, entry);
        Some(serial)
    }

    pub(super) fn stream_of(&self, serial: u64) -> Stream {
        self.allocator.live_block(self.saved.entry(serial).address).expect("freeing a block forgets it").stream
    }

    /// Cancels any move. A dropped block keeps its seal.
    pub fn unseal(&mut self, serial: u64) {
        if self.is_sealed(serial) && self.dropped(serial).is_none() {
            self.saved.cancel_transfer(serial, self.allocator);
            self.saved.update(serial, |entry| entry.seal = None);
            self.saved.changed.push(serial);
        }
    }

    /// For when the framework cannot tell which blocks autograd is about to hand out.
    pub fn unseal_all(&mut self) {
        self.saved.serials().into_iter().for_each(|serial| self.unseal(serial));
    }

    /// Leaves a block to whoever is about to use it on `stream`.
    pub(super) fn hand_over(&mut self, serial: u64, stream: Stream) -> Result<(), Fault> {
        if self.allocator.is_capturing() {
            self.pin_saved(serial);
            return Ok(());
        }
        self.unseal(serial);
        if self.saved.entry(serial).has_moved {
            self.allocator.order_after(stream, self.stream_of(serial))?;
        }
        Ok(())
    }

    /// For transfers that start together.
    pub(super) fn with_one_fence<T>(&mut self, start: impl FnOnce(&mut Self, &mut Fence) -> T) -> T {
        let mut fence = Fence::default();
        let result = start(self, &mut fence);
        self.allocator.recycle_fence(fence);
        result
    }

    pub(super) fn start_moving(
        &mut self,
        serial: u64,
        to: Tier,
        place: Place,
        fence: &mut Fence,
    ) -> Result<bool, Fault> {
        let gives_way = to == Tier::Spill && self.saved.has_a_new_shape();
        let started = self.allocator.start_transfer(self.saved.entry(serial).address, to, gives_way, fence)?;
        if started {
            self.saved.update(serial, |entry| entry.place = place);
        }
        Ok(started)
    }

    pub(super) fn release_one(&mut self) -> Result<bool, Fault> {
        let Some(serial) = self.saved.queue(Place::Leaving).next() else { return Ok(false) };
        self.finish_moving(serial, Place::Offloaded)
    }

    /// Cancels the move instead if the tensor has been reached meanwhile. Returns false if the copy has stalled.
    pub(super) fn finish_moving(&mut self, serial: u64, place: Place) -> Result<bool, Fault> {
        let Entry { address: from, seal, .. } = self.saved.entry(serial);
        let Some(to) = self.allocator.await_transfer(from)? else { return Ok(false) };
        #[expect(unsafe_code)]
        // SAFETY: the block has this seal, and its stream now waits for the copy.
        let has_moved = seal.is_some_and(|seal| unsafe { seal.repoint(to) });
        if has_moved {
            self.allocator.finish_transfer(from);
            self.residence.forget(from);
            self.recompute.tape.current_mut(serial).into_iter().for_each(|value| value.address = to);
            self.residence.note_arrival(to, self.allocator.spilled_at(to));
            self.saved.update(serial, |entry| (entry.place, entry.address, entry.has_moved) = (place, to, true));
        } else {
            self.unseal(serial);
        }
        Ok(true)
    }
}
