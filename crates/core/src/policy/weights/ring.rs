//! Which copies the staging buffer holds, and where the next one goes.

use super::order::Span;
use crate::{Address, Event, Stream};

/// A copy keeps the operand's alignment up to this, since libraries choose their kernels by it.
pub const ALIGNMENT: u64 = 512;

pub struct Slot {
    pub offset: u64,
    pub span: Span,
    /// False once the block may have changed, or if the copy is for one operator only.
    pub is_valid: bool,
    /// The end of the copy, until the buffer's stream has been made to wait for it.
    pub copied: Option<Event>,
    /// Operators that have the copy and have not yet queued their work.
    pub readers: u32,
}

pub struct Ring {
    pub start: Address,
    pub bytes: u64,
    pub stream: Stream,
    /// By offset.
    pub slots: Vec<Slot>,
}

impl Ring {
    pub fn find(&mut self, span: Span) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.is_valid && slot.span == span)
    }

    pub fn is_being_read(&self) -> bool {
        self.slots.iter().any(|slot| slot.readers > 0)
    }

    /// The offset of the smallest gap of `bytes` between the slots that are being read or that `must_stay`.
    pub fn gap_for(&self, bytes: u64, must_stay: impl Fn(&Slot) -> bool) -> Option<u64> {
        let staying = self.slots.iter().filter(|slot| slot.readers > 0 || must_stay(slot));
        let ends = staying
            .map(|slot| (slot.offset, (slot.offset + slot.span.bytes).next_multiple_of(ALIGNMENT)))
            .chain([(self.bytes, self.bytes)]);
        let gaps = ends.scan(0, |start, (next, end)| Some(std::mem::replace(start, end)..next));
        gaps.filter(|gap| gap.end - gap.start >= bytes).min_by_key(|gap| gap.end - gap.start).map(|gap| gap.start)
    }

    /// Removes the slots that overlap that range.
    pub fn clear(&mut self, offset: u64, bytes: u64) -> Vec<Slot> {
        let overlaps = |slot: &mut Slot| slot.offset < offset + bytes && offset < slot.offset + slot.span.bytes;
        self.slots.extract_if(.., overlaps).collect()
    }

    pub fn insert(&mut self, slot: Slot) {
        self.slots.insert(self.slots.partition_point(|other| other.offset < slot.offset), slot);
    }
}
