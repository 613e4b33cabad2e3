//! Decides, between steps, which long-lived blocks belong on the device.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::{Allocator, Stopped, relocate::Permit};
use crate::{Address, Fault, MIB, Tier};

/// Blocks this small come home whenever there is room between steps: they cost little, and may be used constantly.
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
    /// Not touched by the last pass, so better off the device than anything that is.
    pub idle: Vec<Address>,
}

#[derive(Clone, Copy, Default)]
struct Step {
    peak: u64,
    /// The most that was on spill pages for want of room, above what was there at the start.
    overflow: u64,
}

#[derive(Clone, Copy)]
pub(super) struct OverflowRecord {
    of_step: u64,
    has_overflowed: bool,
    total: u64,
    peak: u64,
}

#[derive(Default)]
pub(super) struct Balance {
    /// For `take_unused`.
    trial_peak: u64,
    /// The step under way, then the last three.
    steps: [Step; 4],
    spilled_at_start: u64,
    /// When `rebalance` last ended.
    last_run: Option<Duration>,
    /// How often in a row `rebalance` has moved nothing, and with how much to spare the last time. Unless more room
    /// appears, it is tried again after ever more steps.
    futile_runs: u32,
    futile_spare: u64,
    steps_to_wait: u32,
}

impl Allocator {
    /// Ends a step. Returns whether `rebalance` has anything to do.
    pub fn end_step(&mut self) -> Result<bool, Fault> {
        self.take_recent_peak();
        self.balance.steps.rotate_right(1);
        self.balance.steps[0] = Step::default();
        self.balance.spilled_at_start = self.driver.counters.spilled.current.saturating_sub(self.saved.away());
        self.forget_spilling_if_over();
        if self.captures > 0 || self.driver.held(Tier::Spill) == 0 {
            return Ok(false);
        }
        self.settle_arrivals();
        let is_calm = !self.arming.is_armed && self.balance.steps.iter().take(3).all(|step| step.overflow == 0);
        if is_calm && self.residence.long_lived_bytes() == 0 {
            self.release_spill_pages()?;
        }
        self.balance.steps_to_wait = self.balance.steps_to_wait.saturating_sub(1);
        if self.is_resting() {
            return Ok(false);
        }
        let is_due = self.balance.steps_to_wait == 0;
        let has_room = self.spare_bytes() >= self.balance.futile_spare + self.geometry.granule;
        let may_return = self.residence.has_returning() && (is_due || has_room);
        Ok(may_return || (is_due && (self.lasting_overflow() > 0 || self.driver.backend.has_stale_pages())))
    }

    fn is_resting(&self) -> bool {
        let (blocks, now) = (self.driver.counters.all().blocks.current as usize, self.driver.backend.now());
        let rest = REST_PER_BLOCK * blocks.saturating_sub(MANY_BLOCKS) as u32;
        self.balance.last_run.is_some_and(|last_run| now < last_run + rest)
    }

    /// Pressure has begun or passed, so what they showed no longer holds.
    pub(super) fn forget_earlier_steps(&mut self) {
        self.balance.steps[1..].fill(Step::default());
        (self.balance.futile_runs, self.balance.steps_to_wait) = (0, 0);
    }

    /// Whether `rebalance` could do more with other threads stopped.
    pub fn needs_a_stop(&self, roles: &Roles) -> bool {
        let may_send = !roles.idle.is_empty() || (!roles.cold.is_empty() && self.is_under_pressure());
        self.holds_spill_pages() && (may_send || !self.can_return_unseen() || self.driver.backend.has_stale_pages())
    }

    /// Sends idle and cold blocks out, and brings others home, as far as is safe with those threads stopped. Returns
    /// whether any went out.
    pub fn rebalance(&mut self, roles: &Roles, stopped: Stopped) -> Result<bool, Fault> {
        let (outward, Some(homeward)) = (self.permit(Tier::Spill, stopped), self.permit(Tier::Device, stopped)) else {
            return Ok(false);
        };
        if !self.drain()? {
            return Ok(false);
        }
        let returning = self.residence.returning();
        let before = self.driver.counters;
        if let Some(permit) = outward.filter(|_| self.driver.backend.has_stale_pages()) {
            self.renew_stale_pages(permit)?;
        }
        let (hot, cold) = (FxHashSet::from_iter(&roles.hot), FxHashSet::from_iter(&roles.cold));
        let idle = self.named_or_all(Some(&roles.idle));
        self.residence.idle.extend(idle);
        self.driver.has_spilled = true;
        let is_urgent = |address: &Address| {
            let is_small = !cold.contains(address) && self.size_of(*address).is_some_and(|bytes| bytes <= SMALL);
            (hot.contains(address) || is_small) && !self.residence.idle.contains(address)
        };
        let (urgent, others): (Vec<_>, Vec<_>) = returning.into_iter().partition(is_urgent);
        let hot_off_device =
            urgent.iter().filter(|address| hot.contains(address)).map(|&address| self.spilled_at(address)).sum::<u64>();
        let spare = self.spare_bytes();
        if let Some(permit) = outward {
            let mut wanted = self.lasting_overflow() + hot_off_device.saturating_sub(spare);
            wanted = wanted.saturating_sub(self.send_out(&roles.idle, wanted + self.arming.last_away, permit)?);
            self.send_out(&roles.cold, wanted, permit)?;
        }
        let has_sent = self.driver.counters.spilled.current > before.spilled.current;
        if !urgent.is_empty() {
            self.move_home(&urgent, spare.max(hot_off_device + SMALL), homeward)?;
        }
        let brought = before.spilled.current.saturating_sub(self.driver.counters.spilled.current);
        if spare > brought && !has_sent && !others.is_empty() {
            self.move_home(&others, spare - brought, homeward)?;
        }
        let (was_futile, balance) =
            (self.driver.counters.spill_moved_bytes == before.spill_moved_bytes, &mut self.balance);
        (balance.futile_runs, balance.futile_spare) =
            if was_futile { (balance.futile_runs + 1, spare) } else { (0, 0) };
        balance.steps_to_wait = 1 << balance.futile_runs.min(MOST_DOUBLINGS);
        balance.last_run = Some(self.driver.backend.now());
        self.balance.spilled_at_start = self.driver.counters.spilled.current.saturating_sub(self.saved.away());
        Ok(has_sent)
    }

    /// Returns the bytes that left.
    fn send_out(&mut self, blocks: &[Address], wanted: u64, permit: Permit) -> Result<u64, Fault> {
        let before = self.driver.counters.spilled.current;
        // Moving anything stops the device and closes its views, which a sliver of what is wanted does not repay.
        if wanted > 0 && self.may_spill(0) && self.placement(Some(blocks))[0] > wanted / 16 {
            let margin = self.device_size() / MARGIN_DIVISOR;
            self.move_out(blocks, wanted + margin, self.limits.spill, permit)?;
        }
        Ok(self.driver.counters.spilled.current - before)
    }

    /// What has lately landed on spill pages step after step, so that offloading is not enough.
    fn lasting_overflow(&self) -> u64 {
        let [_, last, earlier @ ..] = self.balance.steps;
        last.overflow.min(earlier.iter().map(|step| step.overflow).max().unwrap_or(0))
    }

    /// Whether anything but `park` has put memory off the device.
    pub fn is_under_pressure(&self) -> bool {
        let has_overflowed = self.balance.steps.iter().any(|step| step.overflow > 0);
        self.arming.is_armed || has_overflowed || self.driver.counters.spilled.current > self.residence.parked.bytes
    }

    pub fn holds_spill_pages(&self) -> bool {
        self.driver.held(Tier::Spill) > 0
    }

    /// Whether the last few steps had no use for spill pages.
    pub fn is_idle_off_device(&self) -> bool {
        let has_overflowed = self.balance.steps.iter().any(|step| step.overflow > 0);
        self.driver.counters.spilled.current == 0 && self.transfers.is_empty() && !has_overflowed
    }

    /// What the peak since the last call left unused of the device.
    pub fn take_unused(&mut self) -> u64 {
        self.take_recent_peak();
        let peak = std::mem::take(&mut self.balance.trial_peak).saturating_sub(self.driver.counters.spilled.current);
        let size = self.device_size();
        (size - size % self.geometry.granule).saturating_sub(peak)
    }

    pub(super) fn note_overflow(&mut self, bytes: u64) {
        if bytes == 0 {
            return;
        }
        // What was off the device at the start may have gone since, as gradients do.
        let before = self.driver.counters.spilled.current.saturating_sub(self.saved.away());
        self.balance.spilled_at_start = self.balance.spilled_at_start.min(before);
        self.driver.counters.spilled.add(bytes);
        self.driver.counters.overflow_bytes += bytes;
        let off_device = self.driver.counters.spilled.current.saturating_sub(self.saved.away());
        let overflow = off_device.saturating_sub(self.balance.spilled_at_start).max(1);
        self.balance.steps[0].overflow = self.balance.steps[0].overflow.max(overflow);
        self.arming.has_overflowed = true;
    }

    /// What `note_overflow` has told the policy so far.
    pub(super) fn overflow_record(&self) -> OverflowRecord {
        let counters = &self.driver.counters;
        OverflowRecord {
            of_step: self.balance.steps[0].overflow,
            has_overflowed: self.arming.has_overflowed,
            total: counters.overflow_bytes,
            peak: counters.spilled.peak,
        }
    }

    /// Takes back the overflow since `record`, which was no sign of pressure after all.
    pub(super) fn forgive_overflow(&mut self, record: OverflowRecord) {
        let counters = &mut self.driver.counters;
        self.balance.steps[0].overflow = self.balance.steps[0].overflow.min(record.of_step);
        self.arming.has_overflowed &= record.has_overflowed;
        (counters.overflow_bytes, counters.spilled.peak) = (record.total, record.peak.max(counters.spilled.current));
    }

    /// The peak of live bytes since the last call. It is the only peak that the fast path keeps for policy.
    pub(super) fn take_recent_peak(&mut self) -> u64 {
        let peak = std::mem::replace(&mut self.recent_peak, self.own_live);
        for longer in [
            &mut self.own_peak,
            &mut self.arming.pass_peak,
            &mut self.balance.steps[0].peak,
            &mut self.balance.trial_peak,
        ] {
            *longer = peak.max(*longer);
        }
        peak
    }

    /// What the last two steps left unused of the device.
    fn spare_bytes(&mut self) -> u64 {
        let off_device = self.residence.long_lived_bytes();
        let peak = self.balance.steps[1].peak.max(self.balance.steps[2].peak).saturating_sub(off_device);
        let size = self.device_size();
        (size - size / MARGIN_DIVISOR).saturating_sub(peak)
    }
}
