//! Follows one call of a compiled region's forward or backward code, from each operator to the next.

use std::cmp::Reverse;

use elbowroom_capi::{abi::Pointer, current_stream, devices};
use elbowroom_core::{Activations, Device, MIB};
use pyo3::Python;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{
    schedule::{NEVER, Offset, Schedule},
    variables::{Idle, aliases_in},
};
use crate::cpython::frame_layout::Running;

/// One of the backward's own results can leave if it has this size, and is left alone for this many operators.
const SMALLEST_SWAPPED: u64 = MIB;
const OPERATORS_WORTH_A_SWAP: usize = 8;

/// A saved block, by its serial number.
pub type BlockKey = (Device, u64);

pub fn with_activations<T>(device: Device, work: impl FnOnce(&mut Activations) -> T) -> Option<T> {
    devices().get(device).map(|managed| work(&mut managed.lock().activations()))
}

/// A block, and the proof behind its seal.
struct Sealed {
    block: BlockKey,
    _idle: Box<Idle>,
}

impl Drop for Sealed {
    fn drop(&mut self) {
        with_activations(self.block.0, |activations| activations.unseal(self.block.1));
    }
}

/// What the forward code returns is saved, apart from the region's own outputs.
#[derive(Default)]
pub struct Forward {
    /// For each slot whose tensor has been noted, its storage.
    noted: FxHashMap<usize, Pointer>,
    sealed: Vec<Sealed>,
}

impl Forward {
    /// Notes and seals the tensors that only wait to be returned, except those in the slots of `outputs`.
    pub fn advance(&mut self, py: Python<'_>, frame: &Running, schedule: &Schedule, outputs: &FxHashSet<usize>) {
        let is_known = |slot| self.noted.contains_key(&slot) || outputs.contains(&slot);
        let waiting = aliases_in(py, frame, schedule, is_known).into_iter();
        let waiting = waiting.filter(|aliases| schedule.is_the_return(aliases.next_use())).filter_map(|aliases| {
            let idle = aliases.prove_idle(py, schedule)?;
            let (_, bytes) = aliases.managed.lock().activations().block_for_region(aliases.address)?;
            Some((aliases, idle, bytes))
        });
        let waiting = Vec::from_iter(waiting);
        // Each counts as saved when it was made, so that the forecast does not depend on when following began.
        let mut newer: u64 = waiting.iter().map(|(_, _, bytes)| bytes).sum();
        for (aliases, idle, bytes) in waiting {
            newer -= bytes;
            self.noted.extend(aliases.slots().map(|slot| (slot, aliases.storage)));
            let (device, stream) = (aliases.managed.device, current_stream(aliases.managed.device));
            // SAFETY: the proof is kept until the block is unsealed, and a block with no operation is never dropped.
            let serial = aliases
                .managed
                .lock()
                .activations()
                .save_sealed(aliases.address, stream, newer, unsafe { idle.seal() });
            self.sealed.extend(serial.map(|serial| Sealed { block: (device, serial), _idle: idle }));
        }
        if schedule.next_operator(schedule.line_at(frame.offset() as Offset)) == NEVER {
            // The seals run out at the return, which would waste the copies that are still under way.
            for &Sealed { block: (device, serial), .. } in &self.sealed {
                with_activations(device, |activations| activations.settle_saved(serial));
            }
        }
    }

    /// The slots that have been noted, if their storage is among these.
    pub fn slots_of<'a>(&'a self, storages: &'a [Pointer]) -> impl Iterator<Item = usize> + 'a {
        self.noted.iter().filter(|(_, storage)| storages.contains(storage)).map(|(&slot, _)| slot)
    }
}

/// The backward code gets all that the node has saved as its arguments.
pub struct Backward {
    /// Those that have not been recalled, each with its places among what the node has saved.
    waiting: FxHashMap<BlockKey, Vec<usize>>,
    /// The last is used first.
    sealed: Vec<Unused>,
    has_begun: bool,
    /// The rest of the pass does not fit, so the code's own results are sealed too.
    is_short: bool,
}

struct Unused {
    until: Offset,
    slots: SmallVec<[usize; 2]>,
    sealed: Sealed,
}

impl Unused {
    fn is_sealed(&self) -> bool {
        with_activations(self.sealed.block.0, |activations| activations.is_sealed(self.sealed.block.1)) == Some(true)
    }
}

impl Backward {
    pub fn new(saved: &[(Device, Option<u64>)]) -> Self {
        let mut waiting = FxHashMap::<_, Vec<_>>::default();
        for (place, &(device, serial)) in saved.iter().enumerate() {
            serial.into_iter().for_each(|serial| waiting.entry((device, serial)).or_default().push(place));
        }
        Self { waiting, sealed: Vec::new(), has_begun: false, is_short: false }
    }

    /// Recalls what is used up to the next operator. The first call returns the places of what it could still have sealed.
    pub fn advance(&mut self, py: Python<'_>, frame: &Running, schedule: &Schedule) -> Option<FxHashSet<usize>> {
        let due = schedule.next_operator(schedule.line_at(frame.offset() as Offset));
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if is_first {
            devices().all().for_each(|managed| managed.lock().activations().begin_backward_region());
        }
        // A move that another thread tries to finish fails, and costs the block its seal.
        if self.sealed.iter().rev().take_while(|it| it.until <= due).any(|it| !it.is_sealed()) {
            self.sealed.retain(Unused::is_sealed);
            self.seal(py, frame, schedule);
        } else if is_first || self.is_short {
            self.seal(py, frame, schedule);
        }
        let places = || self.sealed.iter().flat_map(|it| &self.waiting[&it.sealed.block]).copied().collect();
        let late = is_first.then(places);
        let mut used = FxHashSet::from_iter(self.sealed.last().map(|it| it.sealed.block.0));
        while let Some(Unused { sealed, .. }) = self.sealed.pop_if(|it| it.until <= due) {
            let (device, serial) = sealed.block;
            self.waiting.remove(&sealed.block);
            used.insert(device);
            let stream = current_stream(device);
            // After a failure the tensor is still valid where it is.
            with_activations(device, |activations| activations.recall_alone(Some(serial), true, stream));
        }
        let is_short = |device| with_activations(device, |it| it.fetch_ahead_in_region()) == Some(Ok(true));
        self.is_short = used.into_iter().filter(|&device| is_short(device)).count() > 0;
        late
    }

    fn seal(&mut self, py: Python<'_>, frame: &Running, schedule: &Schedule) {
        let line = schedule.line_at(frame.offset() as Offset);
        let soon = (0..OPERATORS_WORTH_A_SWAP).fold(line, |line, _| schedule.next_operator(line));
        let known = FxHashSet::from_iter(self.sealed.iter().flat_map(|it| it.slots.iter().copied()));
        for aliases in aliases_in(py, frame, schedule, |slot| known.contains(&slot)) {
            let (managed, device, until) = (aliases.managed, aliases.managed.device, aliases.next_use());
            let Some((serial, bytes)) = managed.lock().activations().block_for_region(aliases.address) else {
                continue;
            };
            let is_worth_a_swap = self.is_short && bytes >= SMALLEST_SWAPPED && soon < until && until != NEVER;
            let is_wanted = is_worth_a_swap || self.waiting.contains_key(&(device, serial));
            let Some(idle) = is_wanted.then(|| aliases.prove_idle(py, schedule)).flatten() else { continue };
            // SAFETY: the proof is kept until the block is unsealed, and a block with no operation is never dropped.
            let (seal, stream) = (unsafe { idle.seal() }, current_stream(device));
            if managed.lock().activations().seal_until_used(aliases.address, stream, until, seal).is_some() {
                let sealed = Sealed { block: (device, serial), _idle: idle };
                self.sealed.push(Unused { until, slots: aliases.slots().collect(), sealed });
            }
        }
        self.sealed.sort_by_key(|unused| Reverse(unused.until));
    }
}
