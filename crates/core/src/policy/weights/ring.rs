//! The buffer through which spilled weights pass: which copies it holds, and where the next one goes.

use super::order::Span;
use crate::{Address, Event};

/// A copy keeps the operand's alignment up to this, since libraries choose their kernels by it.
pub const ALIGNMENT: u64 = 512;

/// A place on the device for one copy.
pub struct Slot {
    /// The buffer that it lies in, and its own start.
    pub buffer: Address,
    pub address: Address,
    pub span: Span,
    /// False before the copy is queued, once the block may have changed, or if it is for one operator only.
    pub is_valid: bool,
    /// The end of the copy, until the readers' stream has been made to wait for it.
    pub copied: Option<Event>,
    /// Operators that have the copy and have not yet queued their work.
    pub readers: u32,
    /// The operators that have had the copy.
    pub reads: u32,
}

impl Slot {
    pub fn new(buffer: Address, address: Address, span: Span) -> Self {
        Self { buffer, address, span, is_valid: false, copied: None, readers: 0, reads: 0 }
    }

    pub fn end(&self) -> Address {
        self.address + self.span.bytes
    }
}

pub struct Ring {
    pub start: Address,
    pub bytes: u64,
    /// By address.
    pub slots: Vec<Slot>,
}

impl Ring {
    /// A place for `bytes` between the slots that must stay. `needed_at` gives the turn at which such a slot is read.
    ///
    /// It takes the smallest gap, at the end whose neighbour is read later. What is left then joins the space that is
    /// freed first.
    pub fn place_for(&self, bytes: u64, needed_at: impl Fn(&Slot) -> Option<usize>) -> Option<Address> {
        let (bytes, never) = (bytes.next_multiple_of(ALIGNMENT), usize::MAX);
        let staying = self.slots.iter().filter_map(|slot| {
            let turn = if slot.readers > 0 { 0 } else { needed_at(slot)? };
            Some((slot.address, slot.address + slot.span.bytes.next_multiple_of(ALIGNMENT), turn))
        });
        let gaps =
            staying.chain([(self.end(), self.end(), never)]).scan((self.start, never), |last, (next, end, turn)| {
                let (start, turn_before) = std::mem::replace(last, (end, turn));
                Some((next - start, if turn_before >= turn { start } else { next.saturating_sub(bytes) }))
            });
        gaps.filter(|gap| gap.0 >= bytes).min().map(|gap| gap.1)
    }

    /// Makes a slot for `span` at `address`. Returns it, and the slots that were in its way.
    pub fn replace(&mut self, address: Address, span: Span) -> (&mut Slot, Vec<Slot>) {
        let slot = Slot::new(self.start, address, span);
        let replaced = self.slots.extract_if(.., |other| other.address < slot.end() && address < other.end()).collect();
        let at = self.slots.partition_point(|other| other.address < address);
        self.slots.insert(at, slot);
        (&mut self.slots[at], replaced)
    }

    fn end(&self) -> Address {
        self.start + self.bytes
    }
}
