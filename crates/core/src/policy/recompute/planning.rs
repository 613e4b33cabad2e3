//! Makes a plan from a pass's tape.
//!
//! Memory gets a price in seconds for each byte, which rises step by step. At each price a value is dropped if making it
//! again costs less than its bytes are worth. An input that the program has freed is held or made again too, whichever is
//! cheaper. A replay also brings back the dropped values that it reads, so the size of one replay is limited.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    operation::{Operation, Slot, ValueId},
    plan::{Advice, NEVER, Plan, Relief},
    tape::{Fate, Tape, Value},
};

/// Prices, as multiples of the time that a byte takes on the bus. An offloaded byte crosses it twice.
const LOWEST_PRICE: f64 = 1.0 / 64.0;
const CHEAP_PRICE: f64 = 1.0 / 12.0;
const HIGHEST_PRICE: f64 = 1.5;
const PRICE_STEP: f64 = 1.25;
/// A replay may bring back this part of the saved bytes, or this many times the largest value that could be dropped.
const REPLAYS_PER_PASS: u64 = 12;
const VALUES_PER_REPLAY: u64 = 3;
pub const MOST_OPERATIONS: usize = 96;
/// The values that one search for a way to make a value may visit.
const MOST_VISITS: u32 = 64;
/// A value from this first part of the forward pass can cross the bus before the pass ends, even behind others.
const EARLY_SHARE: f64 = 0.45;
/// The relief is worked out each time that this part of the saved bytes has been dropped.
const RELIEFS_PER_PASS: u64 = 256;

/// `peaks` has the peak of live bytes in the forward pass, and then after each point of the backward pass.
pub fn plan(tape: &Tape, first: ValueId, peaks: &[u64], bus_seconds_per_byte: f64) -> Plan {
    let mut planner = Planner::new(tape, first, peaks);
    let (mut plan, mut price, mut unmeasured) = (Plan::default(), LOWEST_PRICE, 0);
    while price <= HIGHEST_PRICE {
        // The second sweep finds what the first has made cheaper.
        for _ in 0..2 {
            for at in 0..planner.candidates.len() {
                unmeasured += planner.consider(planner.candidates[at], price * bus_seconds_per_byte);
                if unmeasured > planner.saved_bytes / RELIEFS_PER_PASS {
                    unmeasured = 0;
                    planner.measure(&mut plan);
                }
            }
        }
        if std::mem::take(&mut unmeasured) > 0 {
            planner.measure(&mut plan);
        }
        if price <= CHEAP_PRICE {
            plan.cheap_relief = plan.most_relief();
        }
        price *= PRICE_STEP;
    }
    plan.advice = planner.advice_by_key(first);
    plan.replayed_from = planner.calls.iter().map(|call| (call.operation.key, call.replayed_from)).collect();
    plan.movable = planner.movable();
    plan.largest_replay = planner.calls.iter().map(|call| call.size.bytes).max().unwrap_or(0).min(planner.most.bytes);
    plan.forward_seconds = planner.forward_seconds();
    plan
}

struct Node<'a> {
    value: &'a Value,
    maker: Option<usize>,
    advice: Advice,
    /// The replayed operations that read it.
    readers: Vec<usize>,
    /// Dropping it would make a replay too large or too early, at any price.
    is_refused: bool,
}

impl Node<'_> {
    fn takes_memory(&self) -> bool {
        self.advice.dropped_at == NEVER && (self.value.fate == Fate::Lasts || self.advice.held_at < NEVER)
    }
}

/// What one replay brings back and runs.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: u64,
    operations: usize,
}

/// An operation, and what the plan does with it.
struct Call<'a> {
    operation: &'a Operation,
    /// As indexes of nodes. Values from before this pass are left out, as they take no more memory.
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// The first point at which it is replayed, if it is.
    replayed_at: Option<usize>,
    /// The rank at which it first was.
    replayed_from: u32,
    /// At least that of a replay that ends with it.
    size: Size,
}

/// What it takes to drop one more value.
#[derive(Default)]
struct Way {
    new_calls: Vec<usize>,
    held: Vec<usize>,
    visits: u32,
}

struct Planner<'a> {
    peaks: &'a [u64],
    peak_at: usize,
    nodes: Vec<Node<'a>>,
    calls: Vec<Call<'a>>,
    candidates: Vec<usize>,
    saved_bytes: u64,
    most: Size,
    rank: u32,
}

impl<'a> Planner<'a> {
    fn new(tape: &'a Tape, first: ValueId, peaks: &'a [u64]) -> Self {
        let (mut calls, mut by_order) = (Vec::new(), FxHashMap::default());
        let indexes =
            |ids: &[ValueId]| Vec::from_iter(ids.iter().filter_map(|id| Some(id.checked_sub(first)? as usize)));
        let node = |value: &'a Value| {
            let maker = value.maker.as_deref().map(|operation| {
                *by_order.entry(operation.order).or_insert_with(|| {
                    let (inputs, outputs) = (indexes(&operation.inputs), indexes(&operation.outputs));
                    let (replayed_at, size) = Default::default();
                    calls.push(Call { operation, inputs, outputs, replayed_at, replayed_from: NEVER, size });
                    calls.len() - 1
                })
            });
            let advice = Advice { dropped_at: NEVER, held_at: NEVER, bytes: value.bytes };
            Node { value, maker, advice, readers: Vec::new(), is_refused: false }
        };
        let nodes = Vec::from_iter((first..tape.next_id()).map_while(|id| tape.get(id)).map(node));
        let may_go = |node: &Node| match node.value.fate {
            Fate::Lasts => node.value.sealed_at.is_some(),
            fate => fate == Fate::Freed,
        };
        let candidates = Vec::from_iter((0..nodes.len()).filter(|&at| nodes[at].maker.is_some() && may_go(&nodes[at])));
        let saved = |node: &Node| if node.value.sealed_at.is_some() { node.value.bytes } else { 0 };
        let saved_bytes: u64 = nodes.iter().map(saved).sum();
        let peak_at = (0..peaks.len()).rev().max_by_key(|&at| peaks[at]).unwrap_or(0);
        let is_of_use = |node: &&Node| node.value.needed_at.is_none_or(|at| at > peak_at);
        let largest = candidates.iter().map(|&at| &nodes[at]).filter(is_of_use).map(saved).max().unwrap_or(0);
        let bytes = (saved_bytes / REPLAYS_PER_PASS).max(VALUES_PER_REPLAY * largest);
        let most = Size { bytes, operations: MOST_OPERATIONS };
        Self { peaks, peak_at, nodes, calls, candidates, saved_bytes, most, rank: 0 }
    }

    /// Drops the value if that is worth it at this price. Returns the bytes dropped.
    fn consider(&mut self, at: usize, price: f64) -> u64 {
        let (node, mut way) = (&self.nodes[at], Way::default());
        let Some(maker) = node.maker.filter(|_| node.takes_memory() && !node.is_refused) else { return 0 };
        let bytes = node.value.bytes;
        if self.cost_to_run(maker, price, price * bytes as f64, &mut way).is_none() {
            return 0;
        }
        let read_at = node.readers.iter().filter_map(|&reader| self.calls[reader].replayed_at);
        let needed_at = read_at.chain(node.value.needed_at).min().unwrap_or(usize::MAX).min(self.peaks.len());
        self.advise(at, &way, self.rank);
        let Some(sizes) = (needed_at > self.peak_at).then(|| self.sizes_from(maker)).flatten() else {
            self.advise(at, &way, NEVER);
            self.nodes[at].is_refused = true;
            return 0;
        };
        sizes.into_iter().for_each(|(call, size)| self.calls[call].size = size);
        for call in way.new_calls {
            self.calls[call].inputs.iter().for_each(|&input| self.nodes[input].readers.push(call));
        }
        for call in self.replay_of(maker) {
            let Call { replayed_at, replayed_from, .. } = &mut self.calls[call];
            *replayed_from = self.rank.min(*replayed_from);
            *replayed_at = Some(replayed_at.map_or(needed_at, |earlier| earlier.min(needed_at)));
        }
        self.rank += 1;
        bytes
    }

    fn advise(&mut self, dropped: usize, way: &Way, rank: u32) {
        way.held.iter().for_each(|&held| self.nodes[held].advice.held_at = rank);
        self.nodes[dropped].advice.dropped_at = rank;
    }

    /// What replaying the operation adds to the plan's cost, if that is under `most`. It may leave `way` half changed.
    fn cost_to_run(&self, at: usize, price: f64, most: f64, way: &mut Way) -> Option<f64> {
        let call = &self.calls[at];
        if call.replayed_at.is_some() || way.new_calls.contains(&at) {
            return Some(0.0);
        }
        way.new_calls.push(at);
        let own = Some(call.operation.seconds).filter(|&own| own < most)?;
        call.inputs.iter().try_fold(own, |sum, &input| Some(sum + self.cost_to_have(input, price, most - sum, way)?))
    }

    fn cost_to_have(&self, at: usize, price: f64, most: f64, way: &mut Way) -> Option<f64> {
        let node = &self.nodes[at];
        if node.takes_memory() || way.held.contains(&at) {
            return Some(0.0);
        }
        way.visits += 1;
        let to_hold = Some(price * node.value.bytes as f64).filter(|&it| node.value.fate == Fate::Freed && it < most);
        let before = (way.new_calls.len(), way.held.len());
        let maker = node.maker.filter(|_| way.visits <= MOST_VISITS || node.advice.dropped_at < NEVER);
        maker.and_then(|maker| self.cost_to_run(maker, price, to_hold.unwrap_or(most), way)).or_else(|| {
            way.new_calls.truncate(before.0);
            way.held.truncate(before.1);
            to_hold.inspect(|_| way.held.push(at))
        })
    }

    /// The operations of a replay that ends with this one, if nothing has been restored before it.
    fn replay_of(&self, last: usize) -> Vec<usize> {
        reachable(last, |call| {
            let inputs = self.calls[call].inputs.iter().map(|&input| &self.nodes[input]);
            inputs.filter(|input| !input.takes_memory()).filter_map(|input| input.maker)
        })
    }

    fn size_of(&self, last: usize) -> Size {
        let calls = self.replay_of(last);
        let outputs = calls.iter().flat_map(|&call| &self.calls[call].outputs).map(|&output| &self.nodes[output]);
        let dropped = outputs.filter(|node| node.value.fate == Fate::Lasts && !node.takes_memory());
        Size { bytes: dropped.map(|node| node.value.bytes).sum(), operations: calls.len() }
    }

    /// The new sizes of the replays that include an operation, one of whose outputs has just been dropped. `None` if one
    /// is too large.
    fn sizes_from(&self, first: usize) -> Option<Vec<(usize, Size)>> {
        let later = reachable(first, |call| {
            let outputs = self.calls[call].outputs.iter().map(|&output| &self.nodes[output]);
            outputs.filter(|output| !output.takes_memory()).flat_map(|output| output.readers.iter().copied())
        });
        let (added, fits) = (self.size_of(first), |size: &Size| {
            size.bytes <= self.most.bytes && size.operations <= self.most.operations
        });
        let size = |call: usize| {
            let Size { bytes, operations } = self.calls[call].size;
            // The sum counts shared operations twice, and is much quicker to find.
            let sum = Size { bytes: bytes + added.bytes, operations: operations + added.operations };
            let known = if call == first { Some(added) } else { Some(sum).filter(|sum| operations > 0 && fits(sum)) };
            Some((call, known.unwrap_or_else(|| self.size_of(call)))).filter(|(_, size)| fits(size))
        };
        later.into_iter().map(size).collect()
    }

    /// A held value's own operation may not be taped. It is then known by the operation that reads it.
    fn advice_by_key(&self, first: ValueId) -> FxHashMap<u64, Advice> {
        let advised = self.nodes.iter().filter(|node| node.advice.dropped_at.min(node.advice.held_at) < NEVER);
        let mut advice = FxHashMap::from_iter(advised.map(|node| (node.value.key, node.advice)));
        for Call { operation, .. } in &self.calls {
            for (slot, input) in operation.inputs.iter().enumerate() {
                let node = input.checked_sub(first).and_then(|at| self.nodes.get(at as usize));
                let held = node.filter(|node| node.advice.held_at < NEVER);
                advice.extend(held.map(|node| (Slot::Input(slot).key_in(operation.key), node.advice)));
            }
        }
        advice
    }

    fn forward_seconds(&self) -> f64 {
        self.calls.iter().map(|call| call.operation.seconds).sum()
    }

    fn movable(&self) -> Vec<Advice> {
        let advice = |node: &Node| match node.value {
            Value { fate: Fate::Freed, .. } => Some(node.advice).filter(|advice| advice.held_at < NEVER),
            Value { fate: Fate::Lasts, sealed_at: Some(0), needed_at, .. } => {
                needed_at.is_none_or(|at| at > self.peak_at).then_some(Advice { held_at: 0, ..node.advice })
            }
            _ => None,
        };
        let (forward, mut elapsed) = (self.forward_seconds(), 0.0);
        let is_early = |node: &&Node| {
            let maker = node.maker.map(|maker| &self.calls[maker]);
            elapsed += maker.map_or(0.0, |maker| maker.operation.seconds / maker.outputs.len() as f64);
            elapsed <= EARLY_SHARE * forward
        };
        let mut movable = Vec::from_iter(self.nodes.iter().take_while(is_early).filter_map(advice));
        movable.sort_unstable_by_key(|advice| std::cmp::Reverse(advice.bytes));
        movable
    }

    /// Adds the relief at the current rank to the plan, if it is the best so far.
    fn measure(&self, plan: &mut Plan) {
        // For each point, the bytes that are saved at all the points before it.
        let mut saved_before = vec![0i64; self.peaks.len() + 1];
        let replayed_at = |call: usize| self.calls[call].replayed_at.unwrap_or(0);
        for node in &self.nodes {
            match (node.value.fate, node.takes_memory(), node.maker) {
                (Fate::Lasts, false, Some(maker)) => {
                    saved_before[replayed_at(maker)] += node.value.bytes as i64;
                    saved_before[node.value.sealed_at.unwrap_or(0)] -= node.value.bytes as i64;
                }
                (Fate::Freed, true, _) => {
                    let last = node.readers.iter().map(|&reader| replayed_at(reader)).max();
                    saved_before[last.unwrap_or(0)] -= node.value.bytes as i64;
                }
                _ => {}
            }
        }
        let (mut saved, mut lowered) = (0, 0);
        for (at, &peak) in self.peaks.iter().enumerate().rev() {
            saved += saved_before[at + 1];
            lowered = lowered.max(peak as i64 - saved);
        }
        let relief = self.peaks[self.peak_at].saturating_sub(lowered as u64);
        if relief > plan.most_relief() {
            let replayed = self.calls.iter().filter(|call| call.replayed_at.is_some());
            let seconds = replayed.map(|call| call.operation.seconds).sum();
            plan.reliefs.push(Relief { rank: self.rank, bytes: relief, seconds });
        }
    }
}

/// `start` comes first.
fn reachable<Next: Iterator<Item = usize>>(start: usize, next: impl Fn(usize) -> Next) -> Vec<usize> {
    let (mut found, mut seen, mut done) = (vec![start], FxHashSet::from_iter([start]), 0);
    while let Some(&at) = found.get(done) {
        found.extend(next(at).filter(|&each| seen.insert(each)));
        done += 1;
    }
    found
}
