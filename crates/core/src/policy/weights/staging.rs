//! Gives a product a copy of its spilled operand on the device, and fetches the next ones ahead.
//!
//! A copy that is made for one operator, on that operator's stream, is always right. A copy that is made ahead, or used
//! again, is right only if the weight has not been written since. So that is done only for a span that the program has
//! read since its last write, and only while every write is known to be reported.

use super::{
    operator::Operand,
    order::Span,
    placement::{SMALLEST_WEIGHT, Weights},
    ring::{ALIGNMENT, Ring, Slot},
    state::Active,
};
use crate::{Address, Allocator, Exposure, Fault, Stream};

/// Bounds what is remembered of a block that is read in ever different parts.
const MOST_SPANS: usize = 1024;

impl Weights<'_> {
    /// For any write that `note_operand` does not hear of, and for a raw pointer.
    pub fn note_write(&mut self, storage: Address) {
        let Some(active) = &mut self.streaming.active else { return };
        let Some((block, weight)) = active.tracked.around(storage) else { return };
        weight.read_since_write.clear();
        let slots = active.ring.iter_mut().flat_map(|ring| &mut ring.slots);
        slots.filter(|slot| slot.span.block == block).for_each(|slot| slot.is_valid = false);
    }

    /// For an operand that a product on `stream` is about to read. If it is off the device and there is room, this
    /// returns the address of a copy of its first element, which lasts until `unstage`.
    ///
    /// `sees_writes` says that every write to a tensor is being reported, and that this operator is not part of one.
    pub fn stage(&mut self, operand: Operand, stream: Stream, sees_writes: bool) -> Result<Option<Address>, Fault> {
        let Some(span) = self.spilled_span(operand).filter(|_| !stream.transient) else { return Ok(None) };
        self.open_ring(stream)?;
        let (allocator, Some(active)) = (&mut *self.mover.allocator, &mut self.streaming.active) else {
            return Ok(None);
        };
        let may_keep = sees_writes && active.are_writes_seen(span, allocator);
        let Active { ring: Some(ring), tracked, order, .. } = &mut **active else { return Ok(None) };
        if ring.stream != stream {
            return Ok(None);
        }
        if !may_keep {
            ring.find(span).into_iter().for_each(|slot| slot.is_valid = false);
        }
        if ring.find(span).is_none() {
            let is_fetched_ahead = |slot: &Slot| slot.is_valid && slot.copied.is_some();
            let gap = ring.gap_for(span.bytes, is_fetched_ahead).or_else(|| ring.gap_for(span.bytes, |_| false));
            let Some(offset) = gap else { return Ok(None) };
            fetch(ring, span, offset, allocator)?;
        }
        let (start, slot) = (ring.start, ring.find(span).expect("it has been fetched"));
        slot.is_valid = may_keep;
        if let Some(copied) = slot.copied {
            allocator.backend().hold(stream, copied)?;
            slot.copied.take().into_iter().for_each(|event| allocator.backend().recycle(event));
        }
        slot.readers += 1;
        if may_keep {
            order.note(span, |other| tracked.of(other).is_some() && is_spilled(other, allocator));
            let read = tracked.around(span.block).map(|(_, weight)| &mut weight.read_since_write);
            read.into_iter().filter(|read| read.len() < MOST_SPANS).for_each(|read| _ = read.insert(span));
        }
        Ok(Some(start + slot.offset + (operand.offset - span.offset)))
    }

    /// Follows the operator, once its work is queued. `copy` is what `stage` returned.
    pub fn unstage(&mut self, copy: Address, sees_writes: bool) -> Result<(), Fault> {
        let (allocator, Some(active)) = (&mut *self.mover.allocator, &mut self.streaming.active) else { return Ok(()) };
        let Some(ring) = &mut active.ring else { return Ok(()) };
        let is_it = |slot: &&mut Slot| (slot.offset..slot.offset + slot.span.bytes).contains(&(copy - ring.start));
        ring.slots.iter_mut().filter(is_it).for_each(|slot| slot.readers -= 1);
        if sees_writes && !allocator.is_capturing() { active.fetch_ahead(allocator) } else { Ok(()) }
    }

    fn spilled_span(&self, operand: Operand) -> Option<Span> {
        let allocator = &*self.mover.allocator;
        let block =
            allocator.live_block(operand.storage).filter(|_| self.is_streaming() && !allocator.is_capturing())?;
        let (offset, end) = (operand.offset / ALIGNMENT * ALIGNMENT, operand.offset + operand.bytes);
        let span = Span { block: block.address, serial: block.serial, offset, bytes: end - offset };
        (operand.bytes >= SMALLEST_WEIGHT && end <= block.requested && is_spilled(span, allocator)).then_some(span)
    }

    /// The buffer goes to the stream that needs it, and grows when there is room.
    fn open_ring(&mut self, stream: Stream) -> Result<(), Fault> {
        let allocator = &mut *self.mover.allocator;
        let Some(active) = &self.streaming.active else { return Ok(()) };
        let is_good = |ring: &Ring| ring.stream == stream && ring.bytes >= active.largest_read + ALIGNMENT;
        if active.ring.as_ref().is_some_and(is_good) {
            return Ok(());
        }
        let bytes = active.ring_bytes(allocator.device_size(), allocator.geometry().granule);
        let is_best = |ring: &Ring| ring.stream == stream && ring.bytes >= bytes;
        if !active.ring.as_ref().is_some_and(is_best)
            && self.streaming.close_ring(allocator)
            && let Some(active) = &mut self.streaming.active
        {
            let start = allocator.open_staging(bytes, stream)?;
            active.ring = start.map(|start| Ring { start, bytes, stream, slots: Vec::new() });
            active.is_ring_too_small |= start.is_none();
        }
        Ok(())
    }
}

impl Active {
    /// A captured graph may write to any block, and so may whoever has been given its address.
    fn are_writes_seen(&self, span: Span, allocator: &Allocator) -> bool {
        self.tracked.of(span).is_some_and(|weight| !weight.is_untrusted)
            && allocator.exposure(span.block) == Exposure::Private
            && !allocator.has_captured()
    }

    fn fetch_ahead(&mut self, allocator: &mut Allocator) -> Result<(), Fault> {
        let (mut wanted, mut left) = (Vec::new(), self.ring.as_ref().map_or(0, |ring| ring.bytes));
        for span in self.order.upcoming() {
            let is_unchanged = self.tracked.of(span).is_some_and(|weight| weight.read_since_write.contains(&span));
            let is_live = || allocator.live_block(span.block).is_some_and(|block| block.serial == span.serial);
            if is_unchanged && !wanted.contains(&span) && is_live() && is_spilled(span, allocator) {
                let Some(rest) = left.checked_sub(span.bytes) else { break };
                wanted.extend(self.are_writes_seen(span, allocator).then_some(span));
                left = rest;
            }
        }
        let Some(ring) = &mut self.ring else { return Ok(()) };
        for &span in &wanted {
            if ring.find(span).is_none() {
                let is_wanted = |slot: &Slot| slot.is_valid && wanted.contains(&slot.span);
                let Some(offset) = ring.gap_for(span.bytes, is_wanted) else { break };
                fetch(ring, span, offset, allocator)?;
            }
        }
        Ok(())
    }
}

fn is_spilled(span: Span, allocator: &Allocator) -> bool {
    allocator.spilled_in_part(span.block, span.offset..span.offset + span.bytes) > 0
}

fn fetch(ring: &mut Ring, span: Span, offset: u64, allocator: &mut Allocator) -> Result<(), Fault> {
    let replaced = ring.clear(offset, span.bytes).into_iter().filter_map(|slot| slot.copied);
    replaced.for_each(|event| allocator.backend().recycle(event));
    let copied = allocator.copy_to_staging(span.block, span.offset..span.offset + span.bytes, offset)?;
    ring.insert(Slot { offset, span, is_valid: true, copied: Some(copied), readers: 0 });
    Ok(())
}
