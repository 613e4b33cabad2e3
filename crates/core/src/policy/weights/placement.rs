//! Follows the program's operators, and decides when streaming starts and ends and which weights move.

use std::time::Duration;

use super::{
    operator::{Operand, OperatorKind},
    plan::{Candidate, choose},
    state::{Active, Plan, Streaming},
};
use crate::{Address, Fault, MIB, Stopped, Tier, policy::long_lived::LongLived};

/// Smaller blocks are not worth a move or a copy.
pub const SMALLEST_WEIGHT: u64 = MIB / 4;
/// A block has lasted once this many operators have run since it was made.
const LASTING: u64 = 2048;
/// This many requests that overflow before a pass begins show that a model is being loaded.
const LOADING_OVERFLOWS: u32 = 4;
/// After this many products with no autograd graph, the program is taken to have stopped training.
const INFERENCE_PRODUCTS: u32 = 256;
/// Weights are cooled after each has had this many uses on average. A move costs about as much as ten fetches.
const USES_PER_COOLING: u64 = 16;
/// The staging buffer is 6% of the device, up to this, and at least twice the largest read.
const USUAL_RING: u64 = 256 * MIB;
/// Weights leave and return in turns of this size, so that few spill pages are needed beyond those that stay.
const BATCH: u64 = 256 * MIB;
/// Streaming ends after this long with no operator, if what is live fits.
const LINGER: Duration = Duration::from_secs(20);

/// The policy's state with what it works on, for the length of a call.
pub struct Weights<'a> {
    pub(crate) streaming: &'a mut Streaming,
    pub(crate) mover: LongLived<'a>,
}

impl Weights<'_> {
    pub fn is_streaming(&self) -> bool {
        self.streaming.is_active()
    }

    /// Comes before an operator that no other contains. `has_graph` says that autograd records it.
    ///
    /// A training job whose activations overflow is better served by offloading them. So streaming starts only for
    /// inference, or for a model that overflowed while it was being loaded.
    pub fn note_outermost(&mut self, kind: OperatorKind, has_graph: bool) {
        let (is_product, products) = (kind == OperatorKind::Product, self.streaming.products_since_graph);
        if let Some(active) = &mut self.streaming.active {
            active.tick += 1;
        } else if self.mover.allocator.may_spill(0) && self.mover.allocator.holds_spill_pages() {
            let overflows = self.mover.history.overflows();
            let is_inferring = is_product && !has_graph && products.is_none_or(|count| count >= INFERENCE_PRODUCTS);
            let was_loaded = (is_product || has_graph) && products.is_none() && overflows >= LOADING_OVERFLOWS;
            if was_loaded || (is_inferring && overflows > 0) {
                self.start();
            }
        }
        if has_graph {
            self.streaming.products_since_graph = Some(0);
        } else if is_product {
            self.streaming.products_since_graph = products.map(|count| count.saturating_add(1));
        }
    }

    /// Comes before every operator while streaming, at any depth.
    pub fn note_operand(&mut self, kind: OperatorKind, operand: Operand) {
        let Some(active) = &mut self.streaming.active else { return };
        let Some((block, weight)) = active.tracked.around(operand.storage) else { return };
        if (operand.is_written || kind != OperatorKind::ReadsLittle) && weight.last_use != active.tick {
            (weight.heat, weight.last_use) = (weight.heat + operand.bytes as f64 / weight.bytes as f64, active.tick);
            active.uses += 1;
        }
        weight.is_multiplied |= kind == OperatorKind::Product;
        weight.is_untrusted |= kind == OperatorKind::Unknown;
        if kind == OperatorKind::Product
            && operand.bytes > active.largest_read
            && self.mover.allocator.spilled_at(block) > 0
        {
            active.largest_read = operand.bytes;
            active.is_ring_too_small |= 2 * operand.bytes > self.mover.allocator.staging_bytes();
        }
        if operand.is_written || kind == OperatorKind::Unknown {
            self.note_write(operand.storage);
        }
    }

    /// Whether `place` has weights to move. It is cheap enough to ask before each outermost operator.
    pub fn wants_placement(&mut self) -> bool {
        let Some(active) = &mut self.streaming.active else { return false };
        let is_short = active.is_ring_too_small || self.mover.history.overflows() > 0;
        let is_urgent = is_short && active.tick >= active.quiet_until;
        if (is_urgent || active.uses >= active.next_plan) && !self.mover.allocator.is_capturing() {
            let plan = self.plan(is_urgent);
            self.streaming.active.iter_mut().zip(plan).for_each(|(active, plan)| active.plan = Some(plan));
        }
        self.streaming.active.as_ref().is_some_and(|active| active.plan.is_some())
    }

    /// Carries the plan out, as far as is safe with those threads stopped. With `None`, nothing may move.
    pub fn place(&mut self, stopped: Option<Stopped>) -> Result<(), Fault> {
        let Some(plan) = self.streaming.active.as_mut().and_then(|active| active.plan.take()) else { return Ok(()) };
        let moved = stopped.map_or(Ok(()), |stopped| self.move_weights(&plan, stopped));
        let is_short = self.mover.allocator.placement(Some(&plan.off))[1] + plan.ring_bytes / 2 < plan.wanted;
        if let Some(active) = &mut self.streaming.active {
            active.failures = if is_short { (active.failures + 1).min(14) } else { 0 };
            active.quiet_until = active.tick + (1 << active.failures);
        }
        moved
    }

    /// Streaming goes on in training only if the weights leave little room for anything else.
    pub(crate) fn end_pass(&mut self) {
        let Some(active) = &self.streaming.active else {
            self.mover.history.take_overflows();
            return;
        };
        let multiplied = active.tracked.iter().filter(|(_, weight)| weight.is_multiplied);
        if multiplied.map(|(_, weight)| weight.bytes).sum::<u64>() < self.mover.allocator.device_size() / 4 * 3 {
            self.stop();
        }
    }

    /// Ends streaming once everything fits. The policy for long-lived blocks then moves the weights back.
    pub(crate) fn end_step(&mut self) {
        let now = self.mover.allocator.now();
        let Some(active) = &mut self.streaming.active else { return };
        if active.idle_since.0 != active.tick {
            active.idle_since = (active.tick, now);
        } else if now > active.idle_since.1 + LINGER {
            active.peaks = [0; 2];
        }
        let size = self.mover.allocator.device_size();
        if !self.mover.allocator.may_spill(0) || self.peak() + size / 64 <= size {
            self.stop();
        }
    }

    fn start(&mut self) {
        let (allocator, history) = (&mut *self.mover.allocator, &mut *self.mover.history);
        // The peak so far may include memory that has been freed for good.
        history.take_streaming_peak(allocator);
        let (serial, margin) = (allocator.serial(), allocator.device_size() / 128 + 4 * allocator.geometry().granule);
        let active =
            Active { horizon: (serial, serial, 0), margin, is_ring_too_small: true, tick: 1, ..Active::default() };
        self.streaming.active = Some(Box::new(active));
        self.track_lasting_blocks();
    }

    fn stop(&mut self) {
        if self.streaming.close_ring(self.mover.allocator) {
            self.streaming.active = None;
            self.mover.history.take_overflows();
        }
    }

    /// The recent peak of the live bytes that are not parked.
    fn peak(&mut self) -> u64 {
        let recent = self.mover.history.take_streaming_peak(self.mover.allocator);
        let Some(active) = &mut self.streaming.active else { return 0 };
        active.peaks[0] = active.peaks[0].max(recent);
        active.peaks[0].max(active.peaks[1]).saturating_sub(self.mover.residence.parked_bytes())
    }

    fn track_lasting_blocks(&mut self) {
        let (LongLived { allocator, residence, saved, .. }, Some(active)) = (&self.mover, &mut self.streaming.active)
        else {
            return;
        };
        if active.tick >= active.horizon.2 + LASTING {
            active.horizon = (active.horizon.1, allocator.serial(), active.tick);
        }
        for block in allocator.live_blocks().filter(|block| block.requested >= SMALLEST_WEIGHT) {
            let has_lasted = block.serial <= active.horizon.0 || residence.is_long_lived(block.address);
            if has_lasted && !saved.may_move(block.serial) {
                active.tracked.add(block.address, block.serial, block.requested);
            }
        }
    }

    /// `None` if the weights are good enough where they are.
    fn plan(&mut self, is_urgent: bool) -> Option<Plan> {
        self.track_lasting_blocks();
        let (peak, size, has_overflowed) =
            (self.peak(), self.mover.allocator.device_size(), self.mover.history.take_overflows() > 0);
        let (LongLived { allocator, residence, .. }, active) = (&self.mover, self.streaming.active.as_mut()?);
        let (count, granule) = (active.tracked.len() as u64, allocator.geometry().granule);
        if active.uses >= active.cooled_at + USES_PER_COOLING * count {
            active.tracked.cool();
            (active.peaks, active.cooled_at) = ([0, active.peaks[0]], active.uses);
        }
        // A plan visits every live block.
        let interval = (2 * count).max(allocator.counters().all().blocks.current / 4).max(16);
        (active.next_plan, active.is_ring_too_small) = (active.uses + interval, false);
        active.quiet_until = active.quiet_until.max(active.tick + interval / 256);

        let candidates = active.tracked.iter().filter(|&(address, _)| !residence.is_parked(address));
        let candidates = Vec::from_iter(candidates.map(|(address, weight)| Candidate {
            address,
            bytes: weight.bytes,
            spilled: allocator.spilled_at(address),
            heat: weight.heat,
            rank: (weight.last_use, weight.serial),
        }));
        let spilled: u64 = candidates.iter().map(|candidate| candidate.spilled).sum();
        let ring_bytes = active.ring_bytes(size, granule);
        let needed = |margin: u64| (peak + ring_bytes + margin).saturating_sub(size);
        if has_overflowed && spilled >= needed(active.margin) {
            active.margin = (active.margin + size / 128 + granule).min(size / 8);
        }
        // While the working memory is still growing, a little extra saves several more moves.
        let wanted = needed(active.margin) + if has_overflowed { size / 32 } else { 0 };
        let (off, on) = choose(candidates, wanted, ring_bytes / 2);

        let is_short = is_urgent && spilled < needed(active.margin);
        let misplaced =
            on.iter().filter(|candidate| candidate.is_off()).map(|candidate| candidate.spilled).sum::<u64>();
        let is_worth_it = misplaced > ring_bytes / 2 || spilled > wanted + ring_bytes / 2 || spilled < needed(0);
        if !is_urgent {
            // Pages that several weights share can keep a plan from ever being met.
            active.rearrangements = if is_worth_it { (active.rearrangements + 1).min(12) } else { 0 };
            active.next_plan = active.uses + (interval << active.rearrangements.saturating_sub(2));
        }
        let addresses = |some: Vec<Candidate>| some.into_iter().map(|candidate| candidate.address).collect();
        (is_short || (is_worth_it && !is_urgent)).then(|| Plan {
            off: addresses(off),
            on: addresses(on),
            wanted,
            ring_bytes,
        })
    }

    fn move_weights(&mut self, plan: &Plan, stopped: Stopped) -> Result<(), Fault> {
        let permits = [Tier::Spill, Tier::Device].map(|to| self.mover.allocator.permit(to, stopped));
        let [Some(outward), Some(inward)] = permits else { return Ok(()) };
        if self.mover.allocator.is_capturing() || !self.mover.allocator.drain()? {
            return Ok(());
        }
        self.streaming.close_ring(self.mover.allocator);
        let limit = self.mover.allocator.limits().spill;
        let spilled = |mover: &LongLived, blocks: &[Address]| mover.allocator.placement(Some(blocks))[1];
        let mover = &mut self.mover;
        // A page that both kinds of weight share could otherwise go to and fro.
        for _ in 0..=plan.wanted / BATCH + 1 {
            let before = mover.allocator.counters().spill_moved_bytes;
            let missing = plan.wanted.saturating_sub(spilled(mover, &plan.off));
            if missing > 0 {
                mover.relocate(|allocator| allocator.move_off_device(&plan.off, missing.min(BATCH), limit, outward))?;
            }
            let has_sent = mover.allocator.counters().spill_moved_bytes > before;
            let misplaced = spilled(mover, &plan.on);
            let surplus = (spilled(mover, &plan.off) + misplaced).saturating_sub(plan.wanted);
            if surplus > 0 && misplaced > 0 {
                mover.relocate(|allocator| allocator.move_to_device(&plan.on, surplus, inward))?;
            }
            if !has_sent {
                break;
            }
        }
        Ok(())
    }
}

impl Active {
    pub(super) fn ring_bytes(&self, device_size: u64, granule: u64) -> u64 {
        (device_size / 16).min(USUAL_RING).max(2 * self.largest_read).min(device_size / 3).next_multiple_of(granule)
    }
}
