//! Which plan a pass follows and how far, and when to plan again.

use std::{
    collections::{BTreeSet, VecDeque},
    hash::BuildHasher,
    sync::Arc,
    time::Duration,
};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{
    bus_share::{Bus, BusShare},
    kinds::Kinds,
    operation::{Operation, ValueId},
    plan::{NEVER, Plan},
    planning::{MOST_OPERATIONS, plan},
    tape::Tape,
    unplanned,
};
use crate::{Address, Allocator, LiveBlock, Stream};

/// Passes may take turns, as a generator's and a discriminator's do.
const MOST_PLANS: usize = 8;
/// In bytes per second. The first is for a bus that could not be timed. The CPU's spill file cannot be: a copy to it is
/// fast until the disk has to take it.
const USUAL_BUS: f64 = 25e9;
const USUAL_DISK: f64 = 1e9;
/// The rest after planning, as a multiple of what it took.
const REST: u32 = 32;
const SHORTEST_PAUSE: u32 = 16;
const MOST_DOUBLINGS: u32 = 8;

/// A plan, with the pass that it was made from.
struct Made {
    plan: Plan,
    structure: u64,
    peak: u64,
    kinds: usize,
    has_unreplayable: bool,
}

/// The plan for a pass that follows one of some structure.
#[derive(Clone)]
struct Current {
    made: Arc<Made>,
    /// It is to be made again, so every operation must be taped.
    is_stale: bool,
}

/// What starts again with each pass.
#[derive(Default)]
pub struct Pass {
    first: ValueId,
    /// How often each signature has come, and a hash of them all in order.
    occurrences: FxHashMap<u64, u64>,
    structure: u64,
    /// The plan is followed below this rank.
    rank: u32,
    /// Operations are not taped if the plan replays them only from this rank on.
    untaped_from: Option<u32>,
    /// Some operation was left out for that reason, so no plan can be made from this pass.
    pub has_gaps: bool,
    /// The kind of some taped operation was not known to replay exactly.
    pub has_unreplayable: bool,
    /// The bytes of the advised values so far, and the bytes that they had in the plan's pass.
    sizes: (u64, u64),
    /// The serial numbers of sealed blocks that have not been dropped, by their ranks.
    pub waiting: BTreeSet<(u32, u64)>,
    pub has_forward_ended: bool,
    pub is_in_backward: bool,
    pub most_relief: u64,
    was_disturbed: bool,
    /// Its first operators were not seen, so no plan can be made from it or applied to it.
    pub is_partial: bool,
    /// With no plan, the most that one replay will bring back.
    largest_replay: u64,
}

#[derive(Default)]
pub struct Recompute {
    pub tape: Tape,
    pub kinds: Kinds,
    pub pass: Pass,
    pub is_taping: bool,
    /// For tests: drop all that can be dropped, with or without pressure.
    pub is_forced: bool,
    /// While a replay runs, the blocks that it has made.
    pub replay: Option<Vec<Address>>,
    /// That replay has been refused memory.
    pub has_refused_a_replay: bool,
    /// The stream of the last replay that read each block, by its serial number. The program cannot know of that read.
    pub replay_reads: FxHashMap<u64, Stream>,
    /// The bytes of held values.
    pub held_bytes: u64,
    /// Each goes with the structure of the pass that came before its own. The newest is last.
    plans: VecDeque<(u64, Current)>,
    current: Option<Current>,
    bus_share: BusShare,
    last_structure: u64,
    next_planning: Duration,
    pauses: u32,
    passes_to_wait: u32,
}

impl Recompute {
    #[inline]
    pub fn is_in_use(&self) -> bool {
        !self.tape.is_empty() || !self.replay_reads.is_empty()
    }

    /// The key of the next operation with that signature, if it is to be taped.
    pub fn key_to_tape(&mut self, signature: u64) -> Option<u64> {
        let count = self.is_taping.then(|| self.pass.occurrences.entry(signature).or_default())?;
        *count += 1;
        let key = FxBuildHasher.hash_one((signature, *count));
        self.pass.structure = FxBuildHasher.hash_one((self.pass.structure, signature));
        let is_unneeded =
            |from| self.plan().and_then(|plan| plan.replayed_from.get(&key)).is_some_and(|&it| it >= from);
        let is_left_out = self.pass.untaped_from.is_some_and(is_unneeded);
        self.pass.has_gaps |= is_left_out;
        (!is_left_out).then_some(key)
    }

    pub fn add_value(&mut self, block: LiveBlock, key: u64) -> ValueId {
        if let Some(advice) = self.plan().and_then(|plan| plan.advice.get(&key)).filter(|it| it.dropped_at < NEVER) {
            self.pass.sizes = (self.pass.sizes.0 + block.requested, self.pass.sizes.1 + advice.bytes);
        }
        self.tape.add(block, key)
    }

    /// The rank at which the value is dropped, if it ever is.
    pub fn rank_of(&self, key: u64) -> Option<u32> {
        let advised = || Some(self.plan()?.advice.get(&key)?.dropped_at).filter(|&rank| rank < NEVER);
        if self.is_forced { Some(0) } else { advised() }
    }

    /// Whether values are judged one at a time, for lack of a plan.
    pub fn is_unplanned(&self) -> bool {
        self.is_taping && self.plan().is_none() && !self.is_forced
    }

    /// For a pass with no plan: whether the value should be dropped.
    pub fn is_cheap(&mut self, id: ValueId, allocator: &Allocator, room: u64) -> bool {
        let size = unplanned::replay_if_cheap(&self.tape, id, bus_speed(allocator), room);
        size.inspect(|&size| self.pass.largest_replay = size.max(self.pass.largest_replay)).is_some()
    }

    pub fn is_due(&self, rank: u32) -> bool {
        rank < self.pass.rank || self.is_forced
    }

    /// Whether to keep the value's block when the program frees it.
    pub fn should_hold(&self, id: ValueId) -> bool {
        let Some(value) = self.tape.get(id).filter(|_| self.is_taping && !self.pass.is_in_backward) else {
            return false;
        };
        let advice = self.plan().and_then(|plan| plan.advice.get(&value.key));
        if self.is_forced { value.maker.is_none() } else { advice.is_some_and(|it| it.is_held_below(self.pass.rank)) }
    }

    /// How the value could be made again now. The limits matter only if the pass is unlike the plan's.
    pub fn script(&self, id: ValueId) -> Option<Vec<Arc<Operation>>> {
        self.tape.script(id, MOST_OPERATIONS + MOST_OPERATIONS / 2)
    }

    /// Follows the plan far enough for a pass that is `excess` bytes too large. Returns the relief to expect.
    ///
    /// Taping slows the launch of operators. So if `most_excess` is known, only what that would need is taped.
    pub fn aim(&mut self, excess: u64, most_excess: Option<u64>, bus: Bus) -> u64 {
        let (scale, is_planned) = (self.scale(), self.plan().is_some());
        let Some(Current { made, is_stale }) = self.current.as_ref().filter(|_| is_planned) else { return 0 };
        let relief = self.bus_share.choose(&made.plan, scale, excess, bus);
        let rank_for = |excess| bus.relief_with_its_pages(&made.plan, scale, excess).rank;
        self.pass.untaped_from = most_excess.filter(|_| !is_stale && !self.is_forced).map(rank_for);
        self.pass.rank = relief.rank;
        (relief.bytes as f64 * scale) as u64
    }

    /// The smallest value that is needed to copy `bytes` in good time, or 0 if that is not known. Starting a copy takes
    /// the CPU as long as launching several operators, so a few large ones are best.
    pub fn smallest_to_copy(&self, bytes: u64) -> u64 {
        let (Some(plan), scale) = (self.plan(), self.scale()) else { return 0 };
        let size = plan.size_to_gather(self.pass.rank, (bytes as f64 / scale) as u64);
        // Sizes do not all scale alike.
        (0.75 * scale * size as f64) as u64
    }

    /// How much less memory the backward pass needs than is live, with room for the next replay.
    pub fn relief_in_backward(&self, dropped: u64) -> i64 {
        let planned = self.plan().map(|plan| (plan.largest_replay as f64 * self.scale()) as u64);
        let next_replay = planned.unwrap_or(self.pass.largest_replay);
        dropped.saturating_sub(next_replay) as i64 - self.held_bytes as i64
    }

    /// For when dropped values have had to come back early, or the tape cannot be trusted.
    pub fn disturb(&mut self, has_cost: bool) {
        self.pass.was_disturbed |= has_cost;
        self.tape.clear();
        self.pass.first = self.tape.next_id();
    }

    /// `peaks` is as for `plan`, and `excess` is how much too large the pass was. Unpinned values must not be held.
    pub fn end_pass(&mut self, peaks: &[u64], excess: u64, has_little_to_drop: bool, allocator: &Allocator) {
        if !self.pass.is_partial {
            self.learn(peaks, excess, has_little_to_drop, allocator);
        }
        self.kinds.end_pass();
        self.bus_share.end_pass();
        self.tape.clear();
        (self.pass, self.is_taping) = (Pass { first: self.tape.next_id(), ..Pass::default() }, false);
    }

    pub fn is_resting(&self) -> bool {
        self.passes_to_wait > 0 && !self.is_forced
    }

    fn learn(&mut self, peaks: &[u64], excess: u64, has_little_to_drop: bool, allocator: &Allocator) {
        let Pass { first, structure, was_disturbed, has_gaps, has_unreplayable, .. } = self.pass;
        let (before, peak) = (self.last_structure, peaks.iter().copied().max().unwrap_or(0));
        let is_stale = self.current.as_ref().is_none_or(|Current { made, is_stale }| {
            let have_options_changed = made.kinds != self.kinds.count() && (made.has_unreplayable || has_unreplayable);
            let has_changed = made.structure != structure || have_options_changed;
            *is_stale || peak > made.peak + made.peak / 8 || (excess > 0 && has_changed)
        });
        let start = allocator.now();
        let may_plan = is_stale && self.tape.next_id() > first && !peaks.is_empty() && start >= self.next_planning;
        if may_plan && !has_gaps {
            let plan = plan(&self.tape, first, peaks, 1.0 / bus_speed(allocator));
            let made = Arc::new(Made { plan, structure, peak, kinds: self.kinds.count(), has_unreplayable });
            self.current = Some(Current { made, is_stale: false });
            self.next_planning = start + (allocator.now() - start) * REST;
        } else if may_plan {
            self.current.iter_mut().for_each(|current| current.is_stale = true);
        }
        // Taping slows a job that is bound by launching operators, so it rests while it does not help.
        let is_useless = self.plan().is_none_or(|plan| plan.most_relief() < excess / 8);
        self.passes_to_wait = self.passes_to_wait.saturating_sub(1);
        if self.is_taping && excess > 0 && (is_useless || was_disturbed) {
            let gets_another_try = self.pauses == 0 && !(is_useless && has_little_to_drop);
            self.passes_to_wait = (SHORTEST_PAUSE << self.pauses.min(MOST_DOUBLINGS)) * u32::from(!gets_another_try);
            self.pauses += 1;
        } else if self.is_taping && excess > 0 {
            self.pauses = 0;
        }
        if let Some(current) = self.current.take().filter(|_| self.is_taping) {
            self.plans.retain(|entry| entry.0 != before);
            self.plans.drain(..self.plans.len().saturating_sub(MOST_PLANS - 1));
            self.plans.push_back((before, current));
        }
        let next = self.plans.iter().find(|entry| entry.0 == structure).or(self.plans.back());
        (self.current, self.last_structure) = (next.map(|entry| entry.1.clone()), structure);
    }

    fn plan(&self) -> Option<&Plan> {
        Some(&self.current.as_ref().filter(|_| self.is_taping && !self.pass.is_partial)?.made.plan)
    }

    /// The size of this pass, as a multiple of the plan's.
    fn scale(&self) -> f64 {
        if self.pass.sizes.1 == 0 { 1.0 } else { self.pass.sizes.0 as f64 / self.pass.sizes.1 as f64 }
    }
}

/// In bytes per second.
fn bus_speed(allocator: &Allocator) -> f64 {
    let bus = Some(allocator.counters().bus_bytes_per_second as f64).filter(|&bus| bus > 0.0);
    if allocator.geometry().aliases { bus.unwrap_or(USUAL_BUS) } else { USUAL_DISK }
}
