//! Puts the forward pass's operations on the tape.

use std::sync::Arc;

use super::{offload::Activations, saved::Place};
use crate::{
    Address, Exposure, LiveBlock, Request, Stream,
    allocator::HIDDEN,
    policy::recompute::{Operands, Operation, OperationStart, Recipe, Slot, ValueId},
};

/// An operation on fewer bytes than this is not worth taping. Its outputs are held instead, if a replay needs them.
const SMALLEST: u64 = 16 << 10;
/// Bounds the memory of a program that never runs a backward pass.
const MOST_VALUES: usize = 1 << 16;
/// A check makes the outputs a second time, so they may take only this part of the device.
const CHECKS_PER_DEVICE: u64 = 4;
/// Only this part is worth making spill pages for.
const SMALL_CHECKS_PER_DEVICE: u64 = 12;

/// An operation that is running. `Activations::abandon_operation` or `Manager::end_operation` must follow.
pub struct Begun {
    key: u64,
    pub(crate) kind: u64,
    pub(crate) stream: Stream,
    inputs: Operands<ValueId>,
    pub(crate) addresses: Operands<Address>,
    target: Option<Address>,
    is_product: bool,
    has_cached_plan: bool,
    /// The newest block before it began.
    serial: u64,
    /// The bytes that had overflowed by then.
    overflow_bytes: u64,
    /// For the check of an operation in place, a copy of what it overwrites.
    pub(crate) original: Option<Address>,
}

impl Begun {
    pub(crate) fn is_in_place(&self) -> bool {
        self.target.is_some() && self.target == self.addresses.first().copied()
    }
}

impl Activations<'_> {
    /// Has the pass that begins now recorded, if that may help. Returns whether it is.
    pub fn start_taping(&mut self) -> bool {
        let is_possible = self.allocator.may_spill(0) && !self.allocator.has_captured();
        self.recompute.is_taping = is_possible && !self.recompute.is_resting();
        self.recompute.is_taping
    }

    pub fn has_tape(&self) -> bool {
        self.recompute.is_taping || !self.recompute.tape.is_empty()
    }

    /// Comes before each operator that may be replayable. Returns its key, unless no replay is going to need it.
    /// `signature` must be the same for its place in the program whatever the shapes.
    pub fn key_to_tape(&mut self, signature: u64) -> Option<u64> {
        self.recompute.key_to_tape(signature)
    }

    /// Comes after `touch` for each input, and before `before_write` for the target.
    pub(crate) fn begin(&mut self, start: OperationStart) -> Option<Begun> {
        let OperationStart { key, kind, target, stream, has_cached_plan, .. } = start;
        let has_room =
            self.recompute.is_taping && self.recompute.tape.count() < MOST_VALUES && !self.allocator.has_captured();
        let has_lost_plan = has_cached_plan && self.allocator.counters().may_have_refused;
        let blocks: Operands<_> =
            start.inputs.iter().map(|&address| self.private_block(address)).collect::<Option<_>>()?;
        let bytes = blocks.iter().copied().chain(target.and_then(|at| self.private_block(at))).map(|it| it.requested);
        if !has_room
            || has_lost_plan
            || stream.transient
            || (bytes.sum::<u64>() < SMALLEST && !self.recompute.is_forced)
        {
            return None;
        }
        let value_of = |(slot, block): (usize, LiveBlock)| {
            self.recompute
                .tape
                .current(block.serial)
                .unwrap_or_else(|| self.recompute.add_value(block, Slot::Input(slot).key_in(key)))
        };
        let (inputs, addresses) = ((0..).zip(blocks).map(value_of).collect(), Operands::from_slice(start.inputs));
        let (serial, overflow_bytes, original) =
            (self.allocator.serial(), self.allocator.counters().overflow_bytes, None);
        let is_product = self.saved.slow_products.is_running();
        Some(Begun {
            key,
            kind,
            stream,
            inputs,
            addresses,
            target,
            is_product,
            has_cached_plan,
            serial,
            overflow_bytes,
            original,
        })
    }

    pub fn abandon_operation(&mut self, begun: Begun) {
        begun.original.into_iter().for_each(|copy| self.free_hidden(copy));
    }

    /// The operation's outputs, unless they are not what a replay would give: new blocks of its stream, or its target.
    pub(crate) fn outputs_of(&self, begun: &Begun, outputs: &[Address]) -> Option<Operands<LiveBlock>> {
        let output = |(at, &address): (usize, &Address)| {
            let block = self.private_block(address).filter(|block| block.stream == begun.stream)?;
            let is_its_own = begun.target.map_or(block.serial > begun.serial, |target| target == address);
            let is_taken = outputs[..at].contains(&address) || self.recompute.tape.current(block.serial).is_some();
            (is_its_own && !is_taken).then_some(block)
        };
        let is_taped = begun.inputs.iter().all(|&input| self.recompute.tape.get(input).is_some());
        outputs.iter().enumerate().map(output).collect::<Option<_>>().filter(|_| is_taped && !outputs.is_empty())
    }

    pub(crate) fn is_checked(&self, kind: u64) -> bool {
        self.recompute.kinds.is_checked(kind)
    }

    /// Whether the operation's kind needs a check that writes `bytes`, and this is a good time for it.
    pub(crate) fn wants_check(&mut self, begun: &Begun, bytes: u64) -> bool {
        // A kernel that works over the bus is slow, and would be timed wrongly.
        if self.is_checked(begun.kind)
            || begun.overflow_bytes != self.allocator.counters().overflow_bytes
            || begun.addresses.iter().any(|&address| self.allocator.spilled_at(address) > 0)
        {
            return false;
        }
        let size = self.allocator.device_size();
        let with_a_page = self.saved.bytes(Place::Device).min(self.allocator.idle_spill_bytes());
        let may_leave = self.saved.bytes(Place::Leaving) + with_a_page + size / SMALL_CHECKS_PER_DEVICE;
        bytes <= size / CHECKS_PER_DEVICE && self.allocator.could_fit((2 * bytes).saturating_sub(may_leave)) == Ok(true)
    }

    /// The bytes by which an operation's time is scaled.
    pub(crate) fn bytes_of(&self, begun: &Begun, outputs: &[LiveBlock]) -> u64 {
        let inputs = begun.addresses.iter().filter_map(|&address| self.allocator.live_block(address));
        inputs.chain(outputs.iter().copied()).map(|block| block.requested).sum()
    }

    /// `draws` is how far it has advanced its random generator.
    pub(crate) fn finish(&mut self, begun: Begun, recipe: Box<dyn Recipe>, outputs: &[Address], draws: u64) {
        let Some(blocks) = self.outputs_of(&begun, outputs) else { return self.abandon_operation(begun) };
        let seconds = self.recompute.kinds.seconds(begun.kind, self.bytes_of(&begun, &blocks), draws);
        self.recompute.pass.has_unreplayable |= seconds.is_none();
        let value_of = |(slot, block)| self.recompute.add_value(block, Slot::Output(slot).key_in(begun.key));
        let outputs = Operands::from_iter((0..).zip(blocks).map(value_of));
        let Begun { key, stream, is_product, has_cached_plan, .. } = begun;
        let has_lost_plan = has_cached_plan && self.allocator.counters().may_have_refused;
        if let Some(mut seconds) = seconds.filter(|_| !has_lost_plan) {
            if self.streaming.is_active() {
                let spilled = begun.addresses.iter().map(|&address| self.allocator.spilled_at(address)).sum();
                seconds += self.allocator.counters().bus_time(spilled).as_secs_f64();
            }
            let (order, inputs, is_in_place) = (outputs[0], begun.inputs.clone(), begun.is_in_place());
            let operation = Arc::new(Operation {
                order,
                key,
                recipe,
                inputs,
                outputs,
                is_in_place,
                is_product,
                has_cached_plan,
                stream,
                seconds,
            });
            operation.outputs.iter().for_each(|&id| self.recompute.tape.at(id).maker = Some(operation.clone()));
        }
        self.abandon_operation(begun);
    }

    /// A request for a copy of what the operation is about to overwrite, if its kind needs a check.
    pub(crate) fn request_for_original(&mut self, begun: &Begun) -> Option<Request> {
        let bytes = self.allocator.live_block(begun.target.filter(|_| begun.is_in_place())?)?.requested;
        self.wants_check(begun, bytes).then_some(Request { bytes, stream: begun.stream, origin: HIDDEN })
    }

    /// A block whose every write is reported.
    fn private_block(&self, address: Address) -> Option<LiveBlock> {
        self.allocator.live_block(address).filter(|_| self.allocator.exposure(address) == Exposure::Private)
    }
}
