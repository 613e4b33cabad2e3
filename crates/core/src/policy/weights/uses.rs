//! Follows the program's operators, and notes which weights they use and write.

use super::{
    operator::{Operand, OperatorCall, OperatorKind},
    state::Weights,
    switch::INFERENCE_PRODUCTS,
    writes::Writes,
};
use crate::{Address, SMALLEST_WEIGHT, Stream};

/// As a number of uses.
const HEAT_OF_A_POINTER: f64 = 3.0;
/// Work is counted in bytes that a device would read in the same time. This is what it takes to launch an operator.
const LAUNCH: f64 = 16e6;
/// A matrix product's work is the root of the product of its three matrices' bytes, divided by this.
const PRODUCT_DIVISOR: f64 = 280.0;

impl Weights<'_> {
    /// Comes before an operator that no other contains, whether streaming is on or not.
    pub fn note_outermost(&mut self, call: &OperatorCall) {
        let products = &mut self.streaming.products_since_graph;
        if call.has_graph {
            *products = Some(0);
        } else if call.may_have_graph {
            // A pass has begun, so what overflows now is no model that is being loaded.
            products.get_or_insert(INFERENCE_PRODUCTS);
        } else if call.may_multiply {
            *products = products.map(|count| count.saturating_add(1));
        }
        let Some(active) = &mut self.streaming.active else { return };
        (active.tick, active.work) = (active.tick + 1, active.work + call.work());
        let read =
            call.operands.iter().filter(|it| it.bytes < SMALLEST_WEIGHT && call.kind != OperatorKind::ReadsLittle);
        read.for_each(|operand| active.small.note_use(operand.storage));
        // What is live as a pass begins, such as the optimizer's new state, is not one of its activations.
        if call.has_graph && std::mem::take(&mut active.is_between_passes) {
            active.horizon.0 = self.mover.allocator.serial();
        }
    }

    /// Comes before every operator while streaming, at any depth.
    pub fn note_operand(&mut self, kind: OperatorKind, operand: Operand) {
        let (allocator, Some(active)) = (&mut *self.mover.allocator, &mut self.streaming.active) else { return };
        let Some((block, weight)) = active.tracked.around(operand.storage) else { return };
        if (operand.is_written || kind != OperatorKind::ReadsLittle) && weight.last_tick != active.tick {
            let share = operand.bytes as f64 / weight.bytes as f64;
            active.uses += 1;
            let (work, part) = (std::mem::take(&mut active.work), if weight.last_tick == 0 { 1.0 } else { 0.25 });
            (weight.heat, weight.lead) = (weight.heat + share, weight.lead + part * (work - weight.lead));
            (weight.last_tick, weight.used_at) = (active.tick, active.uses);
            let spilled = allocator.spilled_at(block);
            weight.was_spilled = spilled > 0;
            if kind != OperatorKind::Product {
                allocator.counters_mut().read_in_place_bytes += (spilled as f64 * share) as u64;
            }
        }
        if kind == OperatorKind::Product {
            weight.largest_read = weight.largest_read.max(operand.bytes);
            active.planning.is_short |= weight.was_spilled && operand.bytes > active.planning.largest_read;
        }
        weight.is_tensor = true;
        weight.is_untrusted |= kind == OperatorKind::Unknown;
    }

    /// Follows every operator that may have written to a storage, once it has queued its work on `stream`. Until then
    /// only a read that races with it can get an old copy.
    pub fn note_write(&mut self, storage: Address, stream: impl FnOnce() -> Stream) {
        let Some(active) = &mut self.streaming.active else { return };
        let Some((block, weight)) = active.tracked.around(storage) else { return };
        active.writes.note(&mut weight.last_write, stream());
        active.copies.invalidate(block);
    }

    /// Comes before `thread` takes a storage's address for the length of one call, which may write to it.
    pub fn note_pointer(&mut self, storage: Address, thread: u64) {
        let Some(active) = &mut self.streaming.active else { return };
        let Some((block, weight)) = active.tracked.around(storage) else { return active.small.note_use(storage) };
        // Whoever has the pointer gets no copy, and may read each byte many times.
        if std::mem::replace(&mut weight.last_tick, active.tick) != active.tick {
            active.uses += 1;
            (weight.heat, weight.used_at) = (weight.heat + HEAT_OF_A_POINTER, active.uses);
        }
        weight.is_tensor = true;
        Writes::note_pointer(&mut weight.last_write, thread);
        active.copies.invalidate(block);
    }
}

impl OperatorCall<'_> {
    /// A rough measure of its time. Only the proportions matter.
    fn work(&self) -> f64 {
        let sizes = || self.operands.iter().map(|operand| operand.bytes as f64);
        let larger = |[first, second]: [f64; 2], size: f64| [first.max(size), second.max(first.min(size))];
        let [first, second] = sizes().fold([0.0; 2], larger);
        match self.kind {
            OperatorKind::ReadsLittle => LAUNCH / 4.0,
            _ => {
                let arithmetic = (first * second * self.output_bytes as f64).sqrt() / PRODUCT_DIVISOR;
                LAUNCH.max(sizes().sum::<f64>() + arithmetic)
            }
        }
    }
}
