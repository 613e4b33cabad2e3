//! One device's allocator together with its policies. A call that concerns both goes through here.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use crate::{
    Address, Allocator, Backend, Exposure, Fault, Limits, Share, Stopped, Stream,
    policy::{
        activations::{Activations, Saved, Switch},
        garbage::{CollectionOutcome, Garbage},
        history::History,
        leak_stop::{Growth, LeakStop},
        levels::{Levels, LiveLevel},
        long_lived::{LongLived, Schedule},
        recompute::Recompute,
        residence::Residence,
        weights::{Streaming, Weights},
    },
};

/// It dereferences to the allocator, whose public methods concern no policy. `ladder` has its ways to allocate.
pub struct Manager {
    pub(crate) allocator: Allocator,
    pub(crate) history: History,
    pub(crate) garbage: Garbage,
    pub(crate) recompute: Recompute,
    pub(crate) levels: Levels,
    residence: Residence,
    pub(crate) saved: Saved,
    pub(crate) offloading: Switch,
    schedule: Schedule,
    streaming: Streaming,
    growth: Growth,
}

impl Manager {
    pub fn new(backend: Box<dyn Backend>, limits: Limits) -> Result<Self, Fault> {
        let (history, garbage, recompute, levels, residence, saved, offloading, schedule, streaming, growth) =
            Default::default();
        let allocator = Allocator::new(backend, limits)?;
        Ok(Self {
            allocator,
            history,
            garbage,
            recompute,
            levels,
            residence,
            saved,
            offloading,
            schedule,
            streaming,
            growth,
        })
    }

    pub fn activations(&mut self) -> Activations<'_> {
        let Self { saved, allocator, history, residence, streaming, recompute, .. } = self;
        Activations { saved, allocator, history, residence, streaming, recompute }
    }

    pub fn long_lived(&mut self) -> LongLived<'_> {
        self.weights().mover
    }

    pub fn weights(&mut self) -> Weights<'_> {
        let Self { schedule, allocator, history, residence, saved, recompute, offloading, streaming, .. } = self;
        let (is_streaming, is_offloading) = (streaming.is_active(), offloading.is_on() || offloading.has_joined());
        let last_offloaded = offloading.last_offloaded();
        Weights {
            streaming,
            mover: LongLived {
                schedule,
                allocator,
                history,
                residence,
                saved,
                recompute,
                is_offloading,
                last_offloaded,
                is_streaming,
            },
        }
    }

    pub fn leak_stop(&mut self) -> LeakStop<'_> {
        LeakStop { growth: &mut self.growth, allocator: &mut self.allocator }
    }

    pub fn garbage(&mut self) -> &mut Garbage {
        &mut self.garbage
    }

    /// Frees a block and returns its allocated size, or `None` if no block starts at `address`.
    #[inline]
    pub fn free(&mut self, address: Address) -> Option<u64> {
        if self.residence.is_in_use()
            || !self.saved.is_empty()
            || self.streaming.is_active()
            || self.recompute.is_in_use()
        {
            return self.forget_and_free(address);
        }
        self.allocator.free(address)
    }

    /// Notes who else can reach the block at `address`, if one starts there. It keeps that address from now on.
    pub fn expose(&mut self, address: Address, exposure: Exposure) {
        if let Some(serial) = self.allocator.expose(address, exposure) {
            self.activations().pin_saved(serial);
        }
    }

    /// `expose`, for every block that overlaps `bytes` from `start`.
    pub fn expose_range(&mut self, start: Address, bytes: u64, exposure: Exposure) {
        self.allocator.blocks_overlapping(start, bytes).into_iter().for_each(|at| self.expose(at, exposure));
    }

    /// Lets another process map the block. Also returns where the block starts in its first page.
    pub fn share(&mut self, address: Address) -> Option<(Share, u64)> {
        self.expose(address, Exposure::Registered);
        self.allocator.share(address)
    }

    /// Spill pages for one of the stock allocator's pools, if spilling is allowed. `stream` may be capturing.
    pub fn allocate_pool_segment(&mut self, bytes: u64, stream: Stream) -> Result<Option<Address>, Fault> {
        let address = self.allocator.allocate_pool_segment(bytes, stream)?;
        Ok(address.inspect(|_| self.history.note_overflow(bytes, self.saved.other_spilled(&self.allocator))))
    }

    /// Waits for the device, then gives back every page with no live block on it. Does nothing during capture.
    pub fn empty_cache(&mut self) -> Result<(), Fault> {
        self.history.take_recent_peak(&mut self.allocator);
        self.release_staging();
        let emptied = self.allocator.empty_cache();
        self.residence.clear_if_nothing_is_spilled(&self.allocator);
        emptied
    }

    /// Gives back the memory that holds copies of spilled operands, unless one is being read or a graph captured.
    /// The blocks that are held in case a tensor is dropped go too, and so do the slots for scalars.
    pub fn release_staging(&mut self) {
        self.allocator.remove_scalar_slots();
        self.activations().release_held();
        self.weights().release_copies();
    }

    /// Changes the limits, and gives back the memory that they leave no room for.
    pub fn set_limits(&mut self, limits: Limits) -> Result<(), Fault> {
        if limits.bound() != self.limits().bound() {
            self.release_staging();
        }
        self.allocator.set_limits(limits)
    }

    /// Ends a step. Returns whether `LongLived::rebalance` has anything to do.
    pub fn end_step(&mut self) -> Result<bool, Fault> {
        if !self.is_capturing() {
            self.weights().end_step();
        }
        self.long_lived().end_step()
    }

    /// Whether the pass under way has overflowed or will, and is not being offloaded yet.
    pub fn should_join_pass(&self) -> bool {
        self.offloading.should_join(self.history.has_pass_overflowed() && !self.garbage.is_borrowing())
            && !self.streaming.is_active()
            && self.may_spill(0)
            && !self.is_capturing()
    }

    /// The framework must report what the pass has saved, until `end_pass` or `leave_pass` says otherwise.
    pub fn join_pass(&mut self) {
        let Self { saved, allocator, history, residence, streaming, offloading, recompute, .. } = self;
        offloading.join_pass(Activations { saved, allocator, history, residence, streaming, recompute });
    }

    /// For when no backward pass has come for a while. Returns whether a pass that was joined is over.
    pub fn leave_pass(&mut self) -> bool {
        let Self { saved, allocator, history, residence, streaming, offloading, recompute, .. } = self;
        offloading.leave_pass(Activations { saved, allocator, history, residence, streaming, recompute })
    }

    /// Whether a pass has been joined, or is about to be.
    pub fn is_joining(&self) -> bool {
        self.offloading.is_alert()
    }

    /// Whether the framework must report what is saved.
    pub fn is_offloading(&self) -> bool {
        self.offloading.is_on() || self.offloading.is_alert()
    }

    /// Ends a forward and backward pass. Returns whether the next should report what it saves.
    pub fn end_pass(&mut self) -> Result<bool, Fault> {
        self.leak_stop().end_pass();
        if self.weights().end_pass() {
            self.history.excuse_pass();
        }
        let Self { saved, allocator, history, residence, streaming, offloading, recompute, .. } = self;
        let was_on = offloading.is_on();
        let ended = offloading.end_pass(Activations { saved, allocator, history, residence, streaming, recompute });
        if was_on != self.offloading.is_on() {
            self.long_lived().forget_earlier_steps();
        }
        let has_dropped = self.activations().has_dropped();
        ended.map(|()| has_dropped || (self.offloading.is_on() && self.allocator.may_spill(0)))
    }

    pub fn last_pass_did_not_fit(&self) -> bool {
        self.offloading.last_pass_did_not_fit()
    }

    /// Whether `settle` has blocks to move.
    pub fn has_borrowed_blocks(&self) -> bool {
        self.garbage.has_borrowed_blocks(&self.allocator)
    }

    /// Follows a garbage collection that freed `freed` bytes. With `None` for `stopped`, nothing may move.
    pub fn settle(&mut self, freed: u64, took: Duration, stopped: Option<Stopped>) -> Result<CollectionOutcome, Fault> {
        let borrowing = self.garbage.end_borrowing(freed, took, &mut self.allocator);
        borrowing.map_or(Ok(CollectionOutcome::Fitted), |borrowing| borrowing.settle(freed, stopped, self.long_lived()))
    }

    pub fn levels(&self) -> &[LiveLevel] {
        self.levels.all()
    }

    /// The peak of live bytes in the latest step, or in the pass that has just ended, and what the device has for them.
    pub fn latest_peak_and_room(&mut self, is_after_backward: bool) -> (u64, u64) {
        let peak = if is_after_backward { self.offloading.last_peak() } else { self.history.latest_peak() };
        (peak.max(self.own_live()), self.allocator.device_size())
    }

    /// What the peak since the last call left unused of the device.
    pub fn take_unused(&mut self) -> u64 {
        let peak = self.history.take_trial_peak(&mut self.allocator).saturating_sub(self.counters().spilled.current);
        let size = self.allocator.device_size();
        (size - size % self.geometry().granule).saturating_sub(peak)
    }

    /// Panics unless the allocator is consistent, and the policies' records agree with it.
    pub fn validate(&self) {
        self.allocator.validate();
        self.residence.validate(&self.allocator);
        self.recompute.tape.validate();
        assert!(self.saved.blocks().all(|address| self.size_of(address).is_some()), "a freed block is remembered");
    }

    /// Follows an allocation that may have overflowed onto spill pages.
    pub(crate) fn note_overflow(&mut self, address: Address) {
        let spilled = self.allocator.spilled_at(address);
        self.history.note_overflow(spilled, self.saved.other_spilled(&self.allocator));
        self.residence.note_arrival(address, spilled);
    }

    #[cold]
    fn forget_and_free(&mut self, address: Address) -> Option<u64> {
        let serial = self.allocator.live_block(address)?.serial;
        self.saved.cancel_transfer(serial, &mut self.allocator);
        self.saved.forget(serial);
        self.residence.forget(address);
        let bytes = self.activations().hold_if_needed(address, serial).or_else(|| self.allocator.free(address));
        self.weights().forget(address);
        bytes
    }
}

impl Deref for Manager {
    type Target = Allocator;

    #[inline]
    fn deref(&self) -> &Allocator {
        &self.allocator
    }
}

impl DerefMut for Manager {
    #[inline]
    fn deref_mut(&mut self) -> &mut Allocator {
        &mut self.allocator
    }
}
