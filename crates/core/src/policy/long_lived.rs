//! Decides, between steps, which long-lived blocks belong on the device. They keep their addresses when they move,
//! except to or from a slab.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::{activations::Saved, history::History, recompute::Recompute, residence::Residence};
use crate::{Address, Allocator, Exposure, Fault, MIB, Stopped, Tier, allocator::Permit};

/// Blocks this small move back whenever there is room between steps: they cost little, and may be used constantly.
const SMALL: u64 = 64 * MIB;
/// Kept free of returning blocks, so that they do not push the next step over.
const MARGIN_DIVISOR: u64 = 64;
const MOST_DOUBLINGS: u32 = 10;
/// A move visits every live block. From this many on, each adds to a rest that keeps those visits to 3% of the time.
const MANY_BLOCKS: usize = 10_000;
const REST_PER_BLOCK: Duration = Duration::from_micros(20);

/// What the framework knows of long-lived blocks.
#[derive(Clone, Debug, Default)]
pub struct Roles {
    /// Read by matrix products, which are very slow off the device: parameters.
    pub hot: Vec<Address>,
    /// Touched once a step: optimizer state.
    pub cold: Vec<Address>,
    /// Those of `cold` that one kernel reads and writes, and no other.
    pub fused: Vec<Address>,
    /// Not touched by the last pass, so better off the device than anything that is.
    pub idle: Vec<Address>,
}

/// When to rebalance next.
#[derive(Default)]
pub struct Schedule {
    /// When `rebalance` last ended.
    last_run: Option<Duration>,
    /// How often in a row `rebalance` has moved nothing, and with how much to spare the last time. Unless more room
    /// appears, it is tried again after ever more steps.
    futile_runs: u32,
    futile_spare: u64,
    steps_to_wait: u32,
    /// The next run is only for speed. If it is futile, that must not delay one that is needed.
    is_optional: bool,
}

/// The policy's state with what it works on, for the length of a call.
pub struct LongLived<'a> {
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) allocator: &'a mut Allocator,
    pub(crate) history: &'a mut History,
    pub(crate) residence: &'a mut Residence,
    pub(crate) saved: &'a mut Saved,
    pub(crate) recompute: &'a mut Recompute,
    pub(crate) is_offloading: bool,
    /// The most that the last pass had offloaded.
    pub(crate) last_offloaded: u64,
    /// The policy for weights then decides where long-lived blocks are.
    pub(crate) is_streaming: bool,
}

impl LongLived<'_> {
    /// Ends a step. Returns whether `rebalance` has anything to do.
    pub(crate) fn end_step(&mut self) -> Result<bool, Fault> {
        self.history.end_step(self.allocator);
        self.history.count_overflow_from(self.saved.other_spilled(self.allocator));
        self.residence.clear_if_nothing_is_spilled(self.allocator);
        self.allocator.trim_spill_pages()?;
        if self.allocator.is_capturing() || !self.allocator.holds_spill_pages() {
            return Ok(false);
        }
        self.residence.settle_arrivals(self.allocator, |serial| self.saved.may_move(serial));
        if !self.is_streaming
            && !self.is_offloading
            && !self.history.has_overflowed(2)
            && self.residence.long_lived_bytes() == 0
        {
            self.allocator.release_spill_pages()?;
        }
        self.schedule.steps_to_wait = self.schedule.steps_to_wait.saturating_sub(1);
        if self.is_resting() {
            return Ok(false);
        }
        let is_due = self.schedule.steps_to_wait == 0 || self.history.has_begun_swapping();
        if self.is_streaming {
            return Ok(is_due && self.allocator.has_stale_pages());
        }
        let has_room = self.spare_bytes() >= self.schedule.futile_spare + self.allocator.geometry().granule;
        let may_return = self.residence.has_returning() && (is_due || has_room);
        let is_needed =
            may_return || (is_due && (self.history.lasting_overflow() > 0 || self.allocator.has_stale_pages()));
        self.schedule.is_optional = !is_needed && self.saved.bus_balance.surplus() > 0;
        Ok(is_needed || self.schedule.is_optional)
    }

    /// Whether `rebalance` could do more with other threads stopped.
    pub fn needs_a_stop(&self, roles: &Roles) -> bool {
        let (allocator, is_under_pressure) = (&*self.allocator, self.is_under_pressure());
        let may_send = !roles.idle.is_empty() || (!roles.cold.is_empty() && is_under_pressure);
        let may_move = !self.is_streaming && (may_send || !allocator.can_return_unseen());
        allocator.holds_spill_pages() && (may_move || allocator.has_stale_pages())
    }

    /// Moves idle and cold blocks off the device, and others back, as far as is safe with those threads stopped.
    /// Returns whether any left the device.
    pub fn rebalance(&mut self, roles: &Roles, stopped: Stopped) -> Result<bool, Fault> {
        let outward = self.allocator.permit(Tier::Spill, stopped);
        let Some(inward) = self.allocator.permit(Tier::Device, stopped) else { return Ok(false) };
        if !self.allocator.drain()? {
            return Ok(false);
        }
        let (returning, before) = (self.residence.returning(), *self.allocator.counters());
        if let Some(permit) = outward.filter(|_| self.allocator.has_stale_pages()) {
            self.relocate(|allocator| allocator.renew_stale_pages(permit))?;
        }
        if self.is_streaming {
            return Ok(false);
        }
        let (hot, cold) = (FxHashSet::from_iter(&roles.hot), FxHashSet::from_iter(&roles.cold));
        self.residence.note_idle(self.allocator.live_among(Some(&roles.idle)));
        let is_urgent = |&address: &Address| {
            let is_small = self.allocator.size_of(address).is_some_and(|bytes| bytes <= SMALL);
            (hot.contains(&address) || (is_small && !cold.contains(&address))) && !self.residence.is_idle(address)
        };
        let (urgent, others): (Vec<_>, Vec<_>) = returning.into_iter().partition(is_urgent);
        let hot_blocks = urgent.iter().filter(|address| hot.contains(address));
        let hot_off_device: u64 = hot_blocks.map(|&address| self.allocator.spilled_at(address)).sum();
        let (spare, surplus) = (self.spare_bytes(), self.saved.bus_balance.take_surplus());
        if let Some(permit) = outward {
            let wanted = self.history.lasting_overflow() + hot_off_device.saturating_sub(spare);
            let sent = self.send_out(&roles.idle, wanted + self.last_offloaded, permit)?;
            let sent = sent + self.send_out(&roles.fused, wanted.max(surplus).saturating_sub(sent), permit)?;
            self.send_out(&roles.cold, wanted.saturating_sub(sent), permit)?;
        }
        let has_sent = self.spilled() > before.spilled.current;
        if !urgent.is_empty() {
            self.relocate(|allocator| allocator.move_to_device(&urgent, spare.max(hot_off_device + SMALL), inward))?;
        }
        let brought = before.spilled.current.saturating_sub(self.spilled());
        if spare > brought && !has_sent && !others.is_empty() {
            self.relocate(|allocator| allocator.move_to_device(&others, spare - brought, inward))?;
        }
        if self.spilled() < before.spilled.current {
            self.saved.bus_balance.start_again();
        }
        if has_sent && (surplus > 0 || self.saved.has_followed_a_region()) && self.allocator.has_large_pages() {
            self.allocator.replace_moved_pages(self.spilled().saturating_sub(before.spilled.current))?;
        }
        let was_futile = self.allocator.counters().spill_moved_bytes == before.spill_moved_bytes;
        let (futile_runs, futile_spare) = if was_futile { (self.schedule.futile_runs + 1, spare) } else { (0, 0) };
        let (last_run, steps_to_wait) = (Some(self.allocator.now()), 1 << futile_runs.min(MOST_DOUBLINGS));
        if !(std::mem::take(&mut self.schedule.is_optional) && was_futile) {
            *self.schedule = Schedule { last_run, futile_runs, futile_spare, steps_to_wait, is_optional: false };
        }
        self.history.count_overflow_from(self.saved.other_spilled(self.allocator));
        Ok(has_sent)
    }

    /// Moves blocks (with `None`, all) off the device until `resume`, and gives idle pages back. At most `limit` bytes
    /// of spill pages are held. Whoever can reach a block exposed `up_to` that degree must be stopped meanwhile.
    pub fn park(&mut self, blocks: Option<&[Address]>, limit: u64, up_to: Exposure) -> Result<(), Fault> {
        let blocks = self.allocator.live_among(blocks);
        blocks.iter().for_each(|&address| self.residence.note_parked(address, self.allocator.spilled_at(address)));
        self.relocate(|allocator| allocator.move_off_device(&blocks, u64::MAX, limit, Permit::stopped(up_to)))?;
        self.allocator.keep_spill_pages_in_use();
        self.allocator.shrink(Tier::Device, u64::MAX)?;
        self.residence.clear_if_nothing_is_spilled(self.allocator);
        Ok(())
    }

    /// Moves blocks back to the device as far as there is room, under the conditions of `park`.
    pub fn resume(&mut self, blocks: Option<&[Address]>, up_to: Exposure) -> Result<(), Fault> {
        let blocks = self.allocator.live_among(blocks);
        blocks.iter().for_each(|&address| self.residence.note_resumed(address));
        self.residence.recount(self.allocator);
        if !self.allocator.holds_spill_pages() {
            return Ok(());
        }
        self.relocate(|allocator| allocator.move_to_device(&blocks, u64::MAX, Permit::stopped(up_to)))
    }

    /// Whether anything but `park` has put memory off the device.
    pub fn is_under_pressure(&self) -> bool {
        self.is_streaming
            || self.is_offloading
            || self.history.has_overflowed(3)
            || self.spilled() > self.residence.parked_bytes()
    }

    /// Whether the last few steps had no use for spill pages.
    pub fn are_spill_pages_unused(&self) -> bool {
        self.spilled() == 0 && !self.allocator.has_transfers() && !self.history.has_overflowed(3)
    }

    /// For when pressure has begun or passed, so that what they showed no longer holds.
    pub(crate) fn forget_earlier_steps(&mut self) {
        self.history.forget_earlier_steps();
        (self.schedule.futile_runs, self.schedule.steps_to_wait) = (0, 0);
    }

    /// Every change of the pages under live blocks goes through here, so that the records follow it.
    pub(super) fn relocate(&mut self, change: impl FnOnce(&mut Allocator) -> Result<(), Fault>) -> Result<(), Fault> {
        if !self.allocator.is_capturing() {
            self.saved.cancel_transfers(self.allocator);
        }
        let before = self.allocator.counters().spill_moved_bytes;
        let (known, spilled) = (self.allocator.address_changes().len(), self.spilled());
        let result = change(self.allocator);
        if self.spilled() > spilled {
            self.saved.slow_products.start_again();
        }
        self.follow_address_changes(known);
        if self.allocator.counters().spill_moved_bytes != before {
            self.residence.recount(self.allocator);
        }
        result
    }

    /// Catches up with all but the first `known` changes. Each block has changed at most once since.
    fn follow_address_changes(&mut self, known: usize) {
        for &(from, to) in &self.allocator.address_changes()[known..] {
            let serial = self.allocator.live_block(to).expect("it has just moved there").serial;
            self.residence.note_new_address(from, to);
            self.saved.note_new_address(serial, to);
            self.recompute.tape.current_mut(serial).into_iter().for_each(|value| value.address = to);
        }
    }

    /// Returns the bytes that left.
    fn send_out(&mut self, blocks: &[Address], wanted: u64, permit: Permit) -> Result<u64, Fault> {
        let before = self.spilled();
        // Moving anything stops the device and closes its views, which is not worth it for 6% of what is wanted.
        let is_worth_it = |[on_device, off_device]: [u64; 2]| {
            // What an earlier move left mostly shares its pages, and a region's layout takes two passes to settle again.
            let is_settled = self.saved.has_followed_a_region() && !self.history.has_overflowed(1);
            on_device > wanted / 16 && !(is_settled && on_device < off_device / 8)
        };
        if wanted > 0 && self.allocator.may_spill(0) && is_worth_it(self.allocator.placement(Some(blocks))) {
            let (margin, limit) = (self.allocator.device_size() / MARGIN_DIVISOR, self.allocator.limits().spill);
            self.relocate(|allocator| allocator.move_off_device(blocks, wanted + margin, limit, permit))?;
        }
        Ok(self.spilled() - before)
    }

    fn spilled(&self) -> u64 {
        self.allocator.counters().spilled.current
    }

    fn is_resting(&self) -> bool {
        let blocks = self.allocator.counters().all().blocks.current as usize;
        let rest = REST_PER_BLOCK * blocks.saturating_sub(MANY_BLOCKS) as u32;
        self.schedule.last_run.is_some_and(|last_run| self.allocator.now() < last_run + rest)
    }

    /// What the last two steps left unused of the device.
    fn spare_bytes(&mut self) -> u64 {
        let peak = self.history.peak_of_last_two_steps().saturating_sub(self.residence.long_lived_bytes());
        let size = self.allocator.device_size();
        (size - size / MARGIN_DIVISOR).saturating_sub(peak)
    }
}
