//! Runs recorded operations again: to check each new kind against the original, and to restore dropped blocks.
//!
//! The caller runs one of these at a time, and sends the requests of their operators to `allocate_for_replay`.
#![expect(unsafe_code)]

use std::time::Duration;

use crate::{
    Address, Fault, LiveBlock, Manager, Recipe, SharedManager, Stream,
    policy::{
        activations::{Begun, Dropped},
        recompute::{OperationStart, Verdict},
    },
};

/// The first replay may have to wait for memory, so the quicker of two counts.
const REPLAYS_PER_CHECK: usize = 2;

impl Manager {
    /// Comes after `touch` for each input, and before `before_write` for the target. `None` if it is not recorded.
    ///
    /// # Safety
    /// The operator's inputs, and the outputs that it is later said to have, must stay alive until it is ended.
    pub unsafe fn begin_operation(&mut self, start: OperationStart) -> Option<Begun> {
        let mut begun = self.activations().begin(start)?;
        if let Some(request) = self.activations().request_for_original(&begun)
            // The stock allocator would reuse no memory at this point, so any stream may still be reading it.
            && self.drain() == Ok(true)
            && let Ok(copy) = self.allocate(request).or_else(|_| self.allocate_spilled(request))
        {
            begun.original = Some(copy);
            // SAFETY: both blocks have that size, and the copy is freed on the stream that fills it.
            if unsafe { self.backend().copy(begun.stream, begun.addresses[0], copy, request.bytes) }.is_err() {
                self.activations().abandon_operation(begun);
                return None;
            }
        }
        Some(begun)
    }

    /// The outputs to compare, if `SharedManager::check` should come before `end_operation`.
    pub fn outputs_to_check(&mut self, begun: &Begun, outputs: &[Address]) -> Option<Vec<LiveBlock>> {
        let mut activations = self.activations();
        let is_possible = begun.is_in_place() == begun.original.is_some();
        let blocks =
            (is_possible && !activations.is_checked(begun.kind)).then(|| activations.outputs_of(begun, outputs))??;
        activations.wants_check(begun, blocks.iter().map(|block| block.requested).sum()).then(|| blocks.to_vec())
    }

    /// `draws` is how far the operator has advanced its random generator.
    pub fn end_operation(&mut self, begun: Begun, recipe: Box<dyn Recipe>, outputs: &[Address], draws: u64) {
        self.activations().finish(begun, recipe, outputs, draws);
    }

    /// Returns the time once the stream's work is done.
    fn finish_stream(&mut self, stream: Stream) -> Result<Duration, Fault> {
        let backend = self.backend();
        let event = backend.record(stream)?;
        let finished = backend.finish(event);
        backend.recycle(event);
        finished.map(|()| backend.now())
    }
}

impl SharedManager {
    /// Replays an operation that has just run, compares the bits, and times it.
    pub fn check(&self, begun: &Begun, recipe: &dyn Recipe, outputs: &[LiveBlock], draws: u64) {
        let before = |&input: &Address| begun.original.filter(|_| input == begun.addresses[0]).unwrap_or(input);
        let inputs = Vec::from_iter(begun.addresses.iter().map(before));
        let bytes = self.lock().activations().bytes_of(begun, outputs);
        let (mut verdict, mut least) = (None, Duration::MAX);
        let mark = {
            let mut manager = self.lock();
            manager.recompute.replay = Some(Vec::new());
            manager.history.mark(&manager)
        };
        for _ in 0..if begun.is_in_place() { 1 } else { REPLAYS_PER_CHECK } {
            let overflow = self.lock().counters().overflow_bytes;
            let Some((is_exact, took)) = self.compare(begun, recipe, &inputs, outputs) else { break };
            let has_overflowed = self.lock().counters().overflow_bytes != overflow;
            least = least.min(took);
            let exact = Verdict::Exact { seconds_per_byte: least.as_secs_f64() / bytes as f64, draws };
            verdict = Some(match (is_exact, has_overflowed) {
                (false, _) => Verdict::Inexact,
                (true, true) => Verdict::Overflowed(1),
                (true, false) => exact,
            });
            if verdict != Some(exact) {
                break;
            }
        }
        let manager = &mut *self.lock();
        manager.activations().end_hidden_allocations();
        // A check does not come again, so nothing else should leave the device for it.
        manager.history.forget_overflow_since(mark, &mut manager.allocator);
        verdict.into_iter().for_each(|verdict| manager.recompute.kinds.note_check(begun.kind, verdict));
        if manager.recompute.pass.is_partial && matches!(verdict, Some(Verdict::Exact { .. })) {
            manager.recompute.kinds.note_rough_time(begun.kind);
        }
    }

    /// Returns whether one replay gives the outputs' bits, and its time. `None` if the device's work has stalled.
    fn compare(
        &self,
        begun: &Begun,
        recipe: &dyn Recipe,
        inputs: &[Address],
        outputs: &[LiveBlock],
    ) -> Option<(bool, Duration)> {
        self.lock().finish_making_spill_pages();
        // The comparison may have to load its kernels, and that waits for every stream, however long it takes.
        self.lock().drain().ok().filter(|&is_done| is_done)?;
        let start = self.lock().finish_stream(begun.stream).ok()?;
        // SAFETY: the caller of `begin_operation` keeps them alive. They have been touched, so they do not move.
        let made = unsafe { recipe.run(inputs) };
        let end = self.lock().finish_stream(begun.stream).ok();
        let is_same = |(&made, original): (&Address, &LiveBlock)| {
            let is_as_large = self.lock().live_block(made).is_some_and(|it| it.requested == original.requested);
            // SAFETY: as above, and the other block is ours.
            is_as_large && unsafe { recipe.are_equal(made, original.address, original.requested) }
        };
        let is_exact = made.as_ref().is_some_and(|made| made.iter().zip(outputs).all(is_same));
        let own = made.into_iter().flatten().filter(|_| !begun.is_in_place());
        own.for_each(|address| self.lock().activations().free_hidden(address));
        Some((is_exact, end? - start))
    }

    /// Gives a dropped block its contents again, and those of the dropped blocks that it is made from.
    ///
    /// `is_for_node` says that a backward node is about to allocate on the block's stream. At any other point the stock
    /// allocator might reuse no memory, so any stream may still be reading the free blocks.
    pub fn restore(&self, dropped: Dropped, is_for_node: bool) {
        if !is_for_node {
            // A broken device fails the replay's operators.
            let _ = self.lock().drain();
        }
        let Some(mut replay) = self.lock().activations().begin_replay(dropped) else { return };
        for at in 0..replay.script.len() {
            let inputs = self.lock().activations().replay_inputs(&replay, at);
            // SAFETY: the replay has pinned its inputs, and no block is sealed while it runs.
            let outputs = unsafe { replay.script[at].recipe.run(&inputs) };
            if !outputs.is_some_and(|outputs| self.lock().activations().take_outputs(&mut replay, at, &outputs)) {
                break;
            }
        }
        self.lock().activations().end_replay(replay, dropped);
    }
}
