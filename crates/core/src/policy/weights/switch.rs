//! Decides when streaming starts and ends, and which blocks count as weights.
//!
//! Inference streams as soon as it overflows. A training job whose activations overflow is better served by offloading
//! them, so it streams only if its lasting blocks take most of the device, or if offloading is not enough.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::{
    keeping::DOUBLINGS_IN_TRAINING,
    operator::{Operand, OperatorCall},
    state::{Active, Weights},
};
use crate::{Address, LiveBlock, SMALLEST_WEIGHT, policy::long_lived::LongLived};

/// A block has lasted once this many operators have run since it was made, and this many for each weight.
const LASTING: u64 = 2048;
const LASTING_PER_WEIGHT: u64 = 32;
/// This many requests that overflow before a pass begins show that a model is being loaded.
const LOADING_OVERFLOWS: u32 = 4;
/// After this many products with no autograd graph, the program is taken to have stopped training.
pub(super) const INFERENCE_PRODUCTS: u32 = 256;
/// The share of the device, in eighths, that lasting blocks must take for training to stream, and to go on streaming.
const EIGHTHS_TO_START: u64 = 6;
const EIGHTHS_TO_STAY: u64 = 5;
/// As if they had been used twice, so that optimizer state and idle tensors leave before them.
const HEAT_OF_BLOCKS_IN_USE: f64 = 2.0;
/// Streaming ends after this long with no operator, if what is live fits.
const LINGER: Duration = Duration::from_secs(20);

/// What the framework knows of the blocks when streaming might start. Other blocks count as weights once they last.
#[derive(Clone, Debug, Default)]
pub struct Models {
    /// Parameters, gradients and optimizer state.
    pub blocks: Vec<Address>,
    pub parameters_in_use: Vec<Address>,
    /// The other blocks that the program holds.
    pub other_tensors: Vec<Address>,
    /// The sizes of the blocks that libraries keep for their products, which no operator is seen to use.
    pub workspace_sizes: Vec<u64>,
}

impl Weights<'_> {
    /// Whether `consider_starting` should come before this operator, which no other contains.
    pub fn may_start(&mut self, call: &OperatorCall) -> bool {
        let allocator = &*self.mover.allocator;
        !self.is_streaming()
            && allocator.may_spill(0)
            && allocator.holds_spill_pages()
            && !allocator.is_capturing()
            && ((call.has_graph && self.mover.saved.slow_products.missing().is_some()) || self.is_short_now(call))
    }

    pub fn consider_starting(&mut self, call: &OperatorCall, models: &Models) {
        if !self.may_start(call) {
            return;
        }
        let (size, granule) = (self.mover.allocator.device_size(), self.mover.allocator.geometry().granule);
        let is_short_now = self.is_short_now(call);
        let LongLived { allocator, history, is_offloading, .. } = &self.mover;
        let was_loaded = self.streaming.products_since_graph.is_none() && history.overflows() >= LOADING_OVERFLOWS;
        let horizon = if was_loaded { allocator.serial() } else { self.streaming.last_pass_end };
        let mut active = Box::new(Active { tick: 1, horizon: (horizon, allocator.serial(), 0), ..Active::default() });
        let known = FxHashSet::from_iter(&models.blocks);
        active.track(&self.mover, |block| known.contains(&block.address));

        let others = FxHashSet::from_iter(&models.other_tensors);
        for (address, weight) in active.tracked.iter_mut() {
            weight.is_tensor = known.contains(&address) || others.contains(&address);
        }
        active.workspace_sizes = models.workspace_sizes.clone();
        let (lasting, overflow) = (active.weight_bytes(), history.lasting_overflow());
        // Even a little of a product's workspace on spill pages makes it very slow.
        let is_slow = overflow >= size / 16 || (overflow > 0 && self.mover.saved.passes_with_no_room() >= 2);
        let makes_way = active.bytes_to_make_way(&self.mover) > 0;
        active.is_last_resort = makes_way || (*is_offloading && is_slow && lasting >= 2 * overflow);
        if !makes_way && !is_short_now {
            return self.mover.saved.slow_products.wait_longer();
        }
        if call.has_graph && lasting < size / 8 * EIGHTHS_TO_START && !active.is_last_resort {
            // The second and third passes are asked too, since optimizer state comes only after the first.
            self.streaming.passes_to_wait = 1 << self.streaming.refusals.saturating_sub(3).min(10);
            self.streaming.refusals += 1;
            return;
        }
        for &address in models.parameters_in_use.iter().filter(|_| call.has_graph) {
            active.tracked.around(address).into_iter().for_each(|(_, it)| it.heat = HEAT_OF_BLOCKS_IN_USE);
        }
        if makes_way {
            // The product may come late in the pass, and room for it can be made only before the backward.
            active.planning.peaks[0] = history.latest_peak();
            for (address, weight) in active.tracked.iter_mut() {
                if others.contains(&address) && !self.mover.saved.slow_products.is_idle(weight.serial) {
                    weight.heat = HEAT_OF_BLOCKS_IN_USE;
                }
            }
        }
        active.planning.margin = size / 128 + (4 * granule).min(size / 16);
        (active.planning.device_size, active.planning.needs_a_ring) = (size, !call.has_graph);
        // Rearranging is worth nothing until a second pass has begun.
        active.planning.next_plan = active.tracked.count() * 9 / 8 + 1;
        active.small.note_lasting(allocator);
        self.streaming.active = Some(active);
        // The heap stays full, so each new shape is stitched. Larger pages than offloading's make that cheaper still.
        self.mover.allocator.size_new_pages(Some(2 * size));
        // The peak so far may include memory that has been freed for good.
        self.mover.history.take_streaming_peak(self.mover.allocator);
    }

    /// Returns whether moving weights has made room for the pass, so that the next need not offload for it.
    pub(crate) fn end_pass(&mut self) -> bool {
        let size = self.mover.allocator.device_size();
        self.streaming.last_pass_end = self.mover.allocator.serial();
        self.streaming.passes_to_wait = self.streaming.passes_to_wait.saturating_sub(1);
        let Some(active) = &mut self.streaming.active else {
            self.mover.history.take_overflows();
            return false;
        };
        if !active.is_last_resort && active.weight_bytes() < size / 8 * EIGHTHS_TO_STAY {
            self.stop();
            return false;
        }
        active.is_between_passes = true;
        active.keeping.doublings = active.keeping.doublings.max(DOUBLINGS_IN_TRAINING);
        let planning = &mut active.planning;
        // Only now is the pass's peak known, and the plans so far have moved more than it needs.
        if planning.overflows > 0 || self.mover.history.overflows() > 0 {
            planning.next_plan = active.uses;
        }
        planning.failures == 0
    }

    /// Ends streaming once everything fits. The policy for long-lived blocks then moves the weights back.
    pub(crate) fn end_step(&mut self) {
        let now = self.mover.allocator.now();
        let Some(active) = &mut self.streaming.active else { return };
        if active.idle_since.0 != active.tick {
            active.idle_since = (active.tick, now);
        } else if now > active.idle_since.1 + LINGER {
            active.planning.peaks = [0; 2];
        }
        let size = self.mover.allocator.device_size();
        if !self.mover.allocator.may_spill(0) || self.peak() + size / 64 <= size {
            self.stop();
        }
    }

    /// For a block that has just been freed. A model that is deleted takes its share of the peak with it.
    pub(crate) fn forget(&mut self, address: Address) {
        let Some(active) = &mut self.streaming.active else { return };
        let Some(weight) = active.tracked.remove(address) else { return };
        active.copies.forget(address, self.mover.allocator);
        let is_old = weight.tracked_at == 0 || active.uses >= weight.tracked_at + active.tracked.count();
        if is_old && !weight.is_recurring {
            self.peak();
            let peaks = self.streaming.active.iter_mut().flat_map(|active| &mut active.planning.peaks);
            peaks.for_each(|peak| *peak = peak.saturating_sub(weight.bytes));
        }
    }

    /// Whether this forward pass has run out of room, and it is time to ask why.
    fn is_short_now(&mut self, call: &OperatorCall) -> bool {
        let is_due = call.has_graph && self.streaming.passes_to_wait == 0;
        (is_due || self.is_inferring(call))
            && (self.mover.history.overflows() > 0 || self.reads_a_weight_with_no_room(call))
    }

    fn is_inferring(&self, call: &OperatorCall) -> bool {
        let has_stopped_training = self.streaming.products_since_graph.is_none_or(|count| count >= INFERENCE_PRODUCTS);
        call.may_multiply && !call.has_graph && !call.may_have_graph && has_stopped_training
    }

    /// As after `resume` on a device that is too small. Nothing need overflow then.
    fn reads_a_weight_with_no_room(&mut self, call: &OperatorCall) -> bool {
        let LongLived { allocator, residence, .. } = &mut self.mover;
        let is_left_out = |it: &Operand| allocator.spilled_at(it.storage) > 0 && !residence.is_parked(it.storage);
        call.may_multiply
            && call.operands.iter().any(is_left_out)
            && allocator.own_live().saturating_sub(residence.parked_bytes()) > allocator.device_size()
    }

    fn stop(&mut self) {
        if self.release_copies() {
            self.streaming.active = None;
            self.mover.allocator.size_new_pages(None);
            self.mover.history.take_overflows();
        }
    }
}

impl Active {
    /// Adds the blocks that have lasted, and those that are `known` to.
    pub(super) fn track(&mut self, mover: &LongLived, known: impl Fn(&LiveBlock) -> bool) {
        let LongLived { allocator, saved, .. } = mover;
        if self.tick >= self.horizon.2 + LASTING.max(LASTING_PER_WEIGHT * self.tracked.count()) {
            self.horizon = (self.horizon.1.max(self.horizon.0), allocator.serial(), self.tick);
        }
        for block in allocator.live_blocks().filter(|block| block.requested >= SMALLEST_WEIGHT) {
            if (block.serial <= self.horizon.0 || known(&block)) && !saved.may_move(block.serial) {
                self.tracked.add(block.address, block.serial, block.requested, self.uses, &mut self.writes);
            }
        }
    }

    fn weight_bytes(&self) -> u64 {
        self.tracked.iter().filter(|(_, weight)| !self.is_workspace(weight)).map(|(_, weight)| weight.bytes).sum()
    }
}
