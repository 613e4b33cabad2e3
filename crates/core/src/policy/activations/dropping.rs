//! Drops saved tensors as the plan says, and keeps what their replays will read.

use super::{
    offload::{Activations, Dropped, SMALLEST},
    saved::{Entry, Place},
    seal::Seal,
};
use crate::{
    Address, Exposure, Fault, Stream,
    policy::recompute::{Fate, State, ValueId},
};

/// As a part of the bytes that a pass saves.
const LITTLE_TO_DROP: u64 = 3;

impl Activations<'_> {
    /// Comes before anything may write to the block at or around `address`: on a stream, or with `None` anywhere. If it
    /// returns a dropped block, that must be restored and the call repeated.
    pub fn before_write(&mut self, address: Address, stream: Option<Stream>) -> Result<Option<Dropped>, Fault> {
        if !self.recompute.is_in_use() {
            return Ok(None);
        }
        let around = || self.allocator.live_block(*self.allocator.blocks_overlapping(address, 1).first()?);
        let Some(block) = self.allocator.live_block(address).or_else(around) else { return Ok(None) };
        if let Some(id) = self.recompute.tape.current(block.serial) {
            if self.recompute.tape.at(id).state() == State::Dropped {
                return Ok(Some(Dropped(id)));
            } else if !self.may_go(id) {
                // With no reader, a replay that is running has pinned it. Restoring waits for that replay.
                return Ok(Some(Dropped(self.recompute.tape.dropped_reader(id).unwrap_or(id))));
            }
            self.recompute.tape.at(id).fate = Fate::Overwritten;
            self.recompute.tape.set_state(id, State::Gone);
        }
        match (self.recompute.replay_reads.remove(&block.serial), stream) {
            (Some(reader), Some(writer)) if !self.allocator.is_capturing() => {
                self.allocator.order_after(writer, reader)?
            }
            (Some(_), None) => _ = self.allocator.drain()?,
            _ => {}
        }
        Ok(None)
    }

    /// Comes before the backward pass, and before the last blocks are sealed for it.
    pub fn end_forward(&mut self) {
        self.recompute.pass.has_forward_ended = true;
    }

    /// Any block that is dropped.
    pub fn some_dropped(&self) -> Option<Dropped> {
        self.has_dropped().then(|| self.recompute.tape.in_state(State::Dropped).into_iter().max().map(Dropped))?
    }

    /// Forgets how the tensors so far were made. None may be dropped. `has_cost` says that some had to be restored.
    pub fn forget_operations(&mut self, has_cost: bool, stops_taping: bool) {
        self.release_held();
        self.recompute.disturb(has_cost);
        self.recompute.is_taping &= !stops_taping;
    }

    /// For tests: drops all that can be dropped, with or without pressure.
    pub fn force_recomputation(&mut self, is_forced: bool) {
        self.recompute.is_forced = is_forced;
    }

    /// The kinds of operation whose replay has not matched the original.
    pub fn inexact_kinds(&self) -> usize {
        self.recompute.kinds.inexact_count()
    }

    /// Whether recomputation can do little for this pass, as when its model is compiled.
    pub(super) fn has_little_to_drop(&self) -> bool {
        self.saved.taped_bytes < self.saved.saved_bytes / LITTLE_TO_DROP && !self.recompute.pass.has_gaps
    }

    pub fn has_dropped(&self) -> bool {
        self.allocator.counters().dropped.current > 0
    }

    /// For a block that the program is freeing. Returns its allocated size if it must be held, which this has done.
    pub(crate) fn hold_if_needed(&mut self, address: Address, serial: u64) -> Option<u64> {
        let held = self.recompute.tape.current(serial).and_then(|id| self.hold_or_forget(id, address));
        if held.is_none() {
            self.recompute.replay_reads.remove(&serial);
        }
        held
    }

    /// Frees the held blocks that no dropped value needs. Returns whether there were any.
    pub(crate) fn release_held(&mut self) -> bool {
        let before = self.recompute.held_bytes;
        if before > 0 {
            self.recompute.tape.in_state(State::Held).into_iter().for_each(|id| self.release_unless_pinned(id));
        }
        self.recompute.held_bytes < before
    }

    pub(super) fn release_unpinned(&mut self) {
        self.recompute.tape.take_unpinned().into_iter().for_each(|id| self.release_unless_pinned(id));
    }

    pub(crate) fn free_hidden(&mut self, address: Address) {
        self.residence.forget(address);
        self.allocator.free(address);
    }

    /// For a block that has been sealed.
    pub(super) fn consider_dropping(&mut self, serial: u64) {
        let is_in_forward = !self.recompute.pass.is_in_backward;
        let Some(value) = self.recompute.tape.current_mut(serial).filter(|_| is_in_forward) else { return };
        value.sealed_at.get_or_insert(usize::from(self.recompute.pass.has_forward_ended));
        let key = value.key;
        if self.recompute.is_unplanned() {
            return self.drop_if_cheap(serial);
        }
        self.recompute.pass.waiting.extend(self.recompute.rank_of(key).map(|rank| (rank, serial)));
        self.drop_due();
    }

    fn drop_if_cheap(&mut self, serial: u64) {
        let Some(id) = self.recompute.tape.current(serial) else { return };
        let relief = self.recompute.relief_in_backward(self.saved.bytes(Place::Dropped));
        // It is as well to drop a little too much, since a full heap has to stitch.
        let excess = self.saved.excess(self.saved.expected);
        let is_wanted = self.saved.is_open_ended || (excess > 0 && relief < (excess + self.saved.room / 8) as i64);
        if is_wanted && self.recompute.is_cheap(id, self.allocator, self.saved.room) {
            self.drop_saved(serial);
        }
    }

    pub(super) fn drop_due(&mut self) {
        while let Some(&(_, serial)) = self.recompute.pass.waiting.first().filter(|it| self.recompute.is_due(it.0)) {
            self.recompute.pass.waiting.pop_first();
            self.drop_saved(serial);
        }
    }

    /// Goes further along the plan than was foreseen, with what is needed after `urgency`. Returns whether it could.
    pub(super) fn drop_one(&mut self, urgency: i64) -> bool {
        while let Some((_, serial)) = self.recompute.pass.waiting.pop_first() {
            if self.saved.get(serial).is_some_and(|entry| entry.urgency < urgency) && self.drop_saved(serial) {
                return true;
            }
        }
        false
    }

    fn drop_saved(&mut self, serial: u64) -> bool {
        let (Some(id), Some(Entry { place: Place::Device | Place::Leaving, address, urgency, seal: Some(seal), .. })) =
            (self.recompute.tape.current(serial), self.saved.get(serial))
        else {
            return false;
        };
        let is_allowed = self.recompute.is_taping && self.allocator.may_spill(0) && !self.allocator.has_captured();
        let value = self.recompute.tape.get(id).filter(|value| value.state() == State::Present);
        let is_idle = value.is_some_and(|value| !(value.is_pinned() && self.recompute.replay.is_some()));
        let Some(script) = (is_allowed && is_idle).then(|| self.recompute.script(id)).flatten() else { return false };
        // What its replay reads is needed as soon as it is, however early that was saved.
        for &input in script.iter().flat_map(|operation| &operation.inputs) {
            let input = self.recompute.tape.at(input).serial;
            if self.saved.get(input).is_some_and(|entry| entry.urgency < urgency && entry.place != Place::Dropped) {
                self.saved.update(input, |entry| entry.urgency = urgency);
            }
        }
        self.saved.cancel_transfer(serial, self.allocator);
        #[expect(unsafe_code)]
        // SAFETY: the block has this seal, so it is restored before anything reads it.
        let Some(placeholder) = self.allocator.drop_block(address, |to| unsafe { seal.repoint(to) }) else {
            self.unseal(serial);
            return false;
        };
        self.residence.forget(address);
        self.saved.update(serial, |entry| (entry.place, entry.address) = (Place::Dropped, placeholder));
        self.recompute.tape.at(id).address = placeholder;
        self.recompute.tape.set_state(id, State::Dropped);
        let relief = self.saved.bytes(Place::Dropped).saturating_sub(self.recompute.held_bytes);
        self.recompute.pass.most_relief = self.recompute.pass.most_relief.max(relief);
        true
    }

    /// Whether no dropped value needs this one's block.
    fn may_go(&mut self, id: ValueId) -> bool {
        !self.recompute.tape.at(id).is_pinned()
            || (self.recompute.replay.is_none() && self.recompute.script(id).is_some())
    }

    fn hold_or_forget(&mut self, id: ValueId, address: Address) -> Option<u64> {
        let is_in_backward = self.recompute.pass.is_in_backward;
        let value = self.recompute.tape.at(id);
        value.fate = if is_in_backward { Fate::Lasts } else { Fate::Freed };
        let (serial, bytes, is_dropped) = (value.serial, value.bytes, value.state() == State::Dropped);
        // In the backward pass a pinned value is about to be read, and making it again is no part of the plan.
        let is_wanted = self.recompute.should_hold(id) || (is_in_backward && self.recompute.tape.at(id).is_pinned());
        if is_dropped || (!is_wanted && self.may_go(id)) {
            self.recompute.tape.set_state(id, State::Gone);
            self.release_unpinned();
            return None;
        }
        self.recompute.tape.set_state(id, State::Held);
        self.recompute.held_bytes += bytes;
        self.residence.note_arrival(address, self.allocator.spilled_at(address));
        let is_transient = self.allocator.live_block(address).is_some_and(|block| block.stream.transient);
        let may_move = bytes >= SMALLEST && !is_transient && self.allocator.exposure(address) == Exposure::Private;
        if may_move && self.recompute.replay.is_none() && !is_in_backward {
            let place = if self.allocator.spilled_at(address) > bytes / 2 { Place::Offloaded } else { Place::Device };
            self.saved.clock += 1;
            let (urgency, seal) = (self.saved.clock, Some(Seal::UNREACHABLE));
            self.saved.insert(serial, Entry { place, urgency, address, bytes, seal, has_moved: false });
        }
        Some(self.allocator.hide(address))
    }

    fn release_unless_pinned(&mut self, id: ValueId) {
        let value = self.recompute.tape.get(id).filter(|value| value.state() == State::Held && !value.is_pinned());
        let Some((serial, address, bytes)) = value.map(|value| (value.serial, value.address, value.bytes)) else {
            return;
        };
        self.recompute.tape.set_state(id, State::Gone);
        self.recompute.held_bytes -= bytes;
        self.recompute.replay_reads.remove(&serial);
        self.saved.remove(serial);
        self.free_hidden(address);
    }
}
