//! Stops a job from spilling once it has leaked as much as the device holds, long before it would fill the RAM.
//!
//! A leak is memory that is still live from step after step. Each step counts for no more than a few times what recent
//! steps have usually left. So a model, gradients and optimizer state count for little, as each comes in one step, and
//! so does a cache that each step replaces with a larger one.
//!
//! A step ends with a backward pass, or when products have gone round the same blocks again, as in an inference loop.
//! One long forward pass is one step, because it keeps coming to weights that it has not read yet.

use rustc_hash::FxHashMap;

use super::weights::{Operand, OperatorKind};
use crate::{Address, Allocator, Refusal};

/// A leak takes at least this many steps, and most of the last this many have left something.
const FEWEST_STEPS: usize = 8;
/// A step counts for at most this multiple of what the last steps have usually left.
const MOST_OVER_USUAL: u64 = 4;
/// At this many spans, the older half are joined in pairs.
const MOST_SPANS: usize = 1024;
/// A block is old once it has outlived this many products, or at most twice as many.
const PRODUCTS_TO_AGE: u64 = 64;
/// Rounds to a step under autograd, where they may be one forward pass through layers that share their weights.
const ROUNDS_WITH_A_GRAPH: usize = 4;
/// Looking for a leak visits every live block, so it waits until live memory has risen by 3% of the device.
const RISE_DIVISOR: u64 = 32;

/// What the policy remembers.
#[derive(Default)]
pub struct Growth {
    is_enabled: bool,
    /// `None` while nothing is spilled.
    steps: Option<Box<Steps>>,
}

/// The steps since spilling began.
struct Steps {
    /// Oldest first. The first is all that came before, and counts as no step.
    spans: Vec<Span>,
    rounds: Rounds,
    /// The fewest live bytes at the end of a step, since the last look for a leak.
    floor: u64,
    is_leaking: bool,
}

/// One step, or several in a row.
#[derive(Clone, Copy)]
struct Span {
    /// That of the newest block at its end.
    serial: u64,
    steps: u64,
}

/// Finds the steps of a program that runs no backward pass.
struct Rounds {
    products: u64,
    /// Blocks up to the first serial number are old. The second is the next to count.
    horizon: [u64; 2],
    /// The old blocks that products have read since the last backward pass, by serial number.
    read: FxHashMap<u64, Address>,
    /// The products that have read such a block again since any read a new one, weighted by `ROUNDS_WITH_A_GRAPH`.
    repeats: usize,
}

/// The policy's state with what it works on, for the length of a call.
pub struct LeakStop<'a> {
    pub(crate) growth: &'a mut Growth,
    pub(crate) allocator: &'a mut Allocator,
}

impl LeakStop<'_> {
    pub fn set_enabled(&mut self, is_enabled: bool) {
        self.growth.is_enabled = is_enabled;
        self.growth.steps.take_if(|_| !is_enabled);
    }

    /// Comes before an operator that no other contains. `has_graph` says that autograd records it.
    pub fn note_outermost(&mut self, kind: OperatorKind, operands: &[Operand], has_graph: bool) {
        if kind == OperatorKind::Product
            && let Some(steps) = self.growth.follow(self.allocator)
            && steps.rounds.note_product(self.allocator, operands, has_graph)
        {
            steps.end_step(self.allocator);
        }
    }

    pub(crate) fn end_pass(&mut self) {
        if let Some(steps) = self.growth.follow(self.allocator) {
            steps.rounds = Rounds::new(self.allocator);
            steps.end_step(self.allocator);
        }
    }

    /// Refuses a request that does not fit on the device, for as long as the leaked memory is live.
    pub(crate) fn check(&mut self, requested: u64) -> Result<(), Refusal> {
        let Some(steps) = self.growth.steps.as_mut().filter(|steps| steps.is_leaking) else { return Ok(()) };
        steps.look_for_a_leak(self.allocator);
        if !steps.is_leaking {
            return Ok(());
        }
        let mut refusal = self.allocator.shortfall(requested, Some(self.allocator.limits().spill));
        if let Refusal::Full(shortfall) = &mut refusal {
            shortfall.is_leak = true;
        }
        Err(refusal)
    }
}

impl Growth {
    /// Starts or ends the record of steps, as spill pages come and go.
    fn follow(&mut self, allocator: &Allocator) -> Option<&mut Steps> {
        if !self.is_enabled || !allocator.holds_spill_pages() {
            self.steps = None;
            return None;
        }
        Some(self.steps.get_or_insert_with(|| {
            let spans = vec![Span { serial: allocator.serial(), steps: 0 }];
            Box::new(Steps { spans, rounds: Rounds::new(allocator), floor: 0, is_leaking: false })
        }))
    }
}

impl Steps {
    fn end_step(&mut self, allocator: &Allocator) {
        if self.spans.len() == MOST_SPANS {
            let join = |pair: &[Span]| Span { serial: pair[1].serial, steps: pair[0].steps + pair[1].steps };
            let older = 1..=MOST_SPANS / 2;
            let joined: Vec<_> = self.spans[older.clone()].chunks(2).map(join).collect();
            self.spans.splice(older, joined);
        }
        self.spans.push(Span { serial: allocator.serial(), steps: 1 });
        let (live, capacity) = (allocator.own_live(), allocator.geometry().capacity);
        self.floor = self.floor.min(live);
        if live >= capacity.max(self.floor + capacity / RISE_DIVISOR) {
            self.floor = live;
            self.look_for_a_leak(allocator);
        }
    }

    fn look_for_a_leak(&mut self, allocator: &Allocator) {
        let Some(first_recent) = self.spans.len().checked_sub(FEWEST_STEPS) else { return };
        // One more, for the step under way.
        let mut left = vec![0; self.spans.len() + 1];
        for block in allocator.live_blocks() {
            left[self.spans.partition_point(|span| span.serial < block.serial)] += block.requested;
        }
        let mut recent = left[first_recent..self.spans.len()].to_vec();
        recent.sort_unstable();
        let (usual, capacity) = (recent[(FEWEST_STEPS - 1) / 2], allocator.geometry().capacity);
        let most = (usual * MOST_OVER_USUAL).min(capacity.div_ceil(FEWEST_STEPS as u64));
        let leaked: u64 = self.spans.iter().zip(left).map(|(span, left)| left.min(span.steps * most)).sum();
        self.is_leaking = leaked >= capacity;
    }
}

impl Rounds {
    fn new(allocator: &Allocator) -> Self {
        Self { products: 0, horizon: [allocator.serial(); 2], read: FxHashMap::default(), repeats: 0 }
    }

    /// Returns whether this product ends a step.
    fn note_product(&mut self, allocator: &Allocator, operands: &[Operand], has_graph: bool) -> bool {
        self.products += 1;
        if self.products.is_multiple_of(PRODUCTS_TO_AGE) {
            self.horizon = [self.horizon[1], allocator.serial()];
        }
        let blocks = operands.iter().filter_map(|operand| allocator.live_block(operand.storage));
        let (known, mut reads_an_old_block) = (self.read.len(), false);
        for block in blocks.filter(|block| block.serial <= self.horizon[0]) {
            self.read.insert(block.serial, block.address);
            reads_an_old_block = true;
        }
        if self.read.len() > known {
            self.repeats = 0;
        } else if reads_an_old_block {
            self.repeats += if has_graph { 1 } else { ROUNDS_WITH_A_GRAPH };
        }
        let ends_a_step = reads_an_old_block && self.repeats >= ROUNDS_WITH_A_GRAPH * self.read.len();
        // The second case keeps freed blocks from piling up while no step ends.
        if ends_a_step || self.read.len() as u64 > 2 * allocator.counters().all().blocks.current {
            self.read.retain(|&serial, at| allocator.live_block(*at).is_some_and(|block| block.serial == serial));
            self.repeats = 0;
        }
        ends_a_step
    }
}
