//! The bookkeeping of a replay. Its operations run between these calls, with the lock released.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    offload::{Activations, Dropped},
    saved::Place,
};
use crate::{
    Address,
    policy::recompute::{Operation, State, ValueId},
};

pub struct Replay {
    pub(crate) script: Vec<Arc<Operation>>,
    /// The values that it has pinned.
    pinned: Vec<ValueId>,
    /// The hidden blocks that it has made, for values that are gone.
    temporaries: FxHashMap<ValueId, Address>,
}

impl Activations<'_> {
    /// Whether the replay must run on a new thread. A library that was refused memory since the operation ran may have
    /// cached another plan for it, on any thread that exists.
    pub fn needs_a_new_thread(&self, Dropped(id): Dropped) -> bool {
        let script = || self.recompute.tape.script(id, usize::MAX).unwrap_or_default();
        self.allocator.counters().may_have_refused && script().iter().any(|operation| operation.has_cached_plan)
    }

    /// Readies what the replay of a dropped block reads. `None` if the block has been restored or freed meanwhile.
    pub(crate) fn begin_replay(&mut self, Dropped(id): Dropped) -> Option<Replay> {
        self.recompute.tape.get(id).filter(|value| value.state() == State::Dropped)?;
        let script = self.recompute.tape.script(id, usize::MAX).expect("a dropped value pins what it needs");
        // Nothing that it reads may go, even if another thread frees the dropped block.
        let pinned = Vec::from_iter(script.iter().flat_map(|operation| &operation.inputs).copied());
        self.recompute.tape.change_pins(&pinned, true);
        self.recompute.replay = Some(Vec::new());
        let stream = script[0].stream;
        for &input in &pinned {
            let value = self.recompute.tape.at(input);
            let Some(serial) = value.has_memory().then_some(value.serial) else { continue };
            if self.saved.get(serial).is_some() {
                // After a failure the block is still valid where it is, and a broken device fails the operators.
                let _ = self.fetch_now(serial).and(self.hand_over(serial, stream));
            }
            self.allocator.record_stream(self.recompute.tape.at(input).address, stream);
            self.recompute.replay_reads.insert(serial, stream);
        }
        Some(Replay { script, pinned, temporaries: FxHashMap::default() })
    }

    pub(crate) fn replay_inputs(&mut self, replay: &Replay, at: usize) -> Vec<Address> {
        let address = |id| replay.temporaries.get(id).copied().unwrap_or_else(|| self.recompute.tape.at(*id).address);
        let inputs = Vec::from_iter(replay.script[at].inputs.iter().map(address));
        self.saved.slow_products.end_product(self.allocator);
        if replay.script[at].is_product {
            self.begin_product(inputs.iter().copied());
        }
        inputs
    }

    /// Gives the dropped blocks among an operation's outputs their memory. Returns whether the outputs can be trusted.
    pub(crate) fn take_outputs(&mut self, replay: &mut Replay, at: usize, outputs: &[Address]) -> bool {
        let (operation, later) = (&replay.script[at], &replay.script[at + 1..]);
        let is_trusted = !(operation.has_cached_plan && self.recompute.has_refused_a_replay)
            && outputs.iter().all(|&address| self.allocator.live_block(address).is_some());
        if operation.is_in_place {
            replay.temporaries.remove(&operation.inputs[0]);
        }
        for (&id, &address) in operation.outputs.iter().zip(outputs) {
            if !(is_trusted && self.adopt(id, address)) {
                replay.temporaries.insert(id, address);
            }
        }
        self.allocator.counters_mut().recompute_nanos += (operation.seconds * 1e9) as u64;
        let is_read_later = |id: &ValueId| later.iter().any(|operation| operation.inputs.contains(id));
        for id in operation.inputs.iter().chain(&operation.outputs).filter(|id| !is_read_later(id)) {
            replay.temporaries.remove(id).into_iter().for_each(|address| self.free_hidden(address));
        }
        is_trusted
    }

    /// If the block is still dropped, the replay has failed, and using its storage raises an error from now on.
    pub(crate) fn end_replay(&mut self, replay: Replay, Dropped(id): Dropped) {
        if let Some(value) = self.recompute.tape.get(id).filter(|value| value.state() == State::Dropped) {
            #[expect(unsafe_code)]
            // SAFETY: a dropped block keeps its seal.
            self.saved.entry(value.serial).seal.into_iter().for_each(|seal| unsafe { seal.invalidate() });
        }
        self.saved.slow_products.end_product(self.allocator);
        replay.temporaries.into_values().for_each(|address| self.free_hidden(address));
        self.end_hidden_allocations();
        self.recompute.tape.change_pins(&replay.pinned, false);
        self.release_unpinned();
    }

    pub(crate) fn end_hidden_allocations(&mut self) {
        self.recompute.has_refused_a_replay = false;
        self.recompute.replay.take().into_iter().flatten().for_each(|address| self.allocator.reveal(address));
    }

    /// Returns false if the value is not dropped, or its storage is being destroyed.
    fn adopt(&mut self, id: ValueId, made: Address) -> bool {
        let value = self.recompute.tape.get(id).filter(|value| value.state() == State::Dropped);
        let Some((serial, placeholder)) = value.map(|value| (value.serial, value.address)) else { return false };
        #[expect(unsafe_code)]
        // SAFETY: a dropped block keeps its seal, and the replay has queued its contents on the block's stream.
        if !self.saved.entry(serial).seal.is_some_and(|seal| unsafe { seal.restore(made) }) {
            return false;
        }
        self.allocator.restore_block(placeholder, made);
        let is_offloaded = self.allocator.spilled_at(made) > self.saved.entry(serial).bytes / 2;
        let place = if is_offloaded { Place::Offloaded } else { Place::Device };
        self.saved.update(serial, |entry| (entry.place, entry.address, entry.has_moved) = (place, made, true));
        self.unseal(serial);
        self.recompute.tape.at(id).address = made;
        self.recompute.tape.set_state(id, State::Present);
        true
    }
}
