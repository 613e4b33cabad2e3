//! Says why memory is full, from the holders at one moment.

mod logits;
mod need;
mod situation;

use std::{cmp::Reverse, collections::BTreeMap};

use elbowroom_core::Device;
use rustc_hash::FxHashSet;

pub use logits::find_logits;
use need::Made;
pub use need::Need;
pub use situation::{Activity, Framework, Intent, ModelFacts, OptimizerFacts, Situation};

use crate::{Block, Cause, Holder, Kind, Origin, Shape, holder::main_origin};

/// A part of the live bytes counts as a reason from this share.
const NOTABLE: f64 = 0.1;
/// Plain variables are often the data set, so they are blamed only from this share.
const DOMINANT: f64 = 0.3;
const MANY_STEPS: usize = 4;
const MANY_ENTRIES: usize = 5;

/// The holders at one moment. It refers to no object of the program's, so it stays true whatever happens later.
#[derive(Clone, Default)]
pub struct Moment {
    pub holders: Vec<Holder>,
    pub input: Vec<Shape>,
    pub situation: Situation,
    /// For each device, the serial numbers at which recent steps ended, and last the newest block's.
    pub steps: Vec<(Device, Vec<u64>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// The running step made it.
    Step,
    /// The model in use, with its gradients and optimizer.
    Model,
    /// Some other variable.
    Held,
    /// What CUDA graphs keep for their replays.
    Pools,
    /// A model that the step does not use, a traceback or garbage.
    Old,
    Growing,
}

#[derive(Clone)]
pub struct Row {
    pub verdict: Verdict,
    pub bytes: u64,
    pub origin: Option<&'static Origin>,
    /// `None` for what the running code has made, which has too many names to list.
    pub holder: Option<Holder>,
    /// What that is.
    pub part: Part,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    #[default]
    Activations,
    Logits,
    /// An optimizer's.
    Temporaries,
    /// The tensors of a checkpoint that is being read.
    Checkpoint,
    ModelBeingBuilt,
    /// What a trainer's evaluation has gathered.
    Predictions,
    /// What `generate` keeps from token to token.
    Cache,
    /// The results of one operation, outside any step.
    Results,
}

#[derive(Clone)]
pub struct Diagnosis {
    /// Largest first.
    pub rows: Vec<Row>,
    pub input: Vec<Shape>,
    pub live: u64,
    pub requested: u64,
    pub situation: Situation,
    /// The shape of the step's logits, made or to come.
    pub logits: Option<Shape>,
    /// The request is for those, or for a copy of them.
    pub is_for_logits: bool,
    pub need: Need,
}

impl Diagnosis {
    pub fn bytes(&self, verdict: Verdict) -> u64 {
        self.rows.iter().filter(|row| row.verdict == verdict).map(|row| row.bytes).sum()
    }

    pub fn bytes_of(&self, part: Part) -> u64 {
        self.rows.iter().filter(|row| row.holder.is_none() && row.part == part).map(|row| row.bytes).sum()
    }

    /// What takes room that the step could have had, largest first.
    pub fn culprits(&self) -> Vec<Verdict> {
        let shares = [
            (Verdict::Growing, NOTABLE),
            (Verdict::Old, NOTABLE),
            (Verdict::Pools, NOTABLE),
            (Verdict::Held, DOMINANT),
        ];
        let is_large = |&(verdict, share): &(Verdict, f64)| self.bytes(verdict) as f64 > share * self.live as f64;
        let mut culprits: Vec<_> = shares.into_iter().filter(is_large).map(|share| share.0).collect();
        culprits.sort_by_key(|&verdict| Reverse(self.bytes(verdict)));
        culprits
    }
}

impl Moment {
    /// The blocks that the scan did not reach.
    pub fn unexplained(&self) -> impl Iterator<Item = &Block> {
        self.holders.iter().filter(|holder| holder.cause == Cause::Unexplained).flat_map(|holder| &holder.blocks)
    }

    /// Whether walking the whole heap could change the diagnosis.
    pub fn needs_full_walk(&self) -> bool {
        self.is_worth_a_walk(self.unaccounted())
    }

    /// The unexplained blocks, without those made since a model's constructor began. They are that model's layers,
    /// which only an unfinished expression holds.
    pub fn unaccounted(&self) -> impl Iterator<Item = &Block> {
        let is_being_built = |holder: &&Holder| holder.kind == Kind::Parameters && holder.is_in_constructor;
        let first = self.holders.iter().filter(is_being_built).flat_map(|it| &it.blocks).map(|it| it.serial).min();
        self.unexplained().filter(move |block| first.is_none_or(|first| block.serial < first))
    }

    /// The serial number from which unexplained blocks are the running operation's own, so that no walk can name them.
    /// That is the `request`'s, or in a forward pass the first after the newest activation, unless those outweigh the pass.
    pub fn start_of_running_operation(&self, request: u64) -> u64 {
        let activations = || self.holders.iter().filter(|holder| holder.kind == Kind::Activations);
        let newest = activations().flat_map(|holder| &holder.blocks).map(|block| block.serial).max();
        let is_small = |&newest: &u64| {
            let since = self.unexplained().filter(|block| (newest..request).contains(&block.serial));
            since.map(|block| block.bytes).sum::<u64>() < activations().map(|holder| holder.bytes).sum()
        };
        let is_in_forward = self.situation.activity == Activity::Forward;
        newest.filter(|newest| is_in_forward && is_small(newest)).map_or(request, |newest| request.min(newest + 1))
    }

    /// The most that can be garbage. A scan that finds no path to a block may still name it, from its size alone.
    pub fn most_garbage(&self) -> u64 {
        let guesses = self.holders.iter().filter(|it| matches!(it.cause, Cause::Workspace | Cause::Autocast));
        guesses.flat_map(|holder| &holder.blocks).chain(self.unaccounted()).map(|block| block.bytes).sum()
    }

    /// As `needs_full_walk`, but ignoring what the running step has made, such as gradients during the backward pass.
    pub fn needs_full_walk_for_old_blocks(&self) -> bool {
        let has_steps = |block: &Block| self.step_ends(block.device).len() > 1;
        self.is_worth_a_walk(self.unaccounted().filter(|block| !(has_steps(block) && self.is_new(block))))
    }

    pub fn is_worth_a_walk<'a>(&self, blocks: impl IntoIterator<Item = &'a Block>) -> bool {
        let live: u64 = self.holders.iter().map(|holder| holder.bytes).sum();
        blocks.into_iter().map(|block| block.bytes).sum::<u64>() as f64 > NOTABLE / 2.0 * live as f64
    }

    /// Adds the holders that a later walk found for blocks that were unexplained.
    pub fn add_explained(&mut self, found: Vec<Holder>) {
        let found: Vec<_> = found.into_iter().filter(|holder| holder.cause != Cause::Unexplained).collect();
        let explained: FxHashSet<_> = found.iter().flat_map(|holder| &holder.blocks).map(Block::identity).collect();
        for holder in self.holders.iter_mut().filter(|holder| holder.cause == Cause::Unexplained) {
            holder.blocks.retain(|block| !explained.contains(&block.identity()));
            holder.bytes = holder.blocks.iter().map(|block| block.bytes).sum();
        }
        self.holders.retain(|holder| !holder.blocks.is_empty());
        self.holders.extend(found);
        self.holders.sort_by_key(|holder| Reverse(holder.bytes));
    }

    /// `requested` is the size of the allocation that did not fit, or 0 if it has been made.
    pub fn diagnosis(&self, requested: u64) -> Diagnosis {
        let (mut rows, mut parts) = (Vec::new(), BTreeMap::<Part, Vec<Block>>::new());
        let logits = self.logits();
        // The loss leaves out one position of each sequence, and may double the precision.
        let items = [if self.situation.has_half_precision { 2 } else { 4 }, 4];
        let is_like_logits = |bytes: u64| {
            let mut sizes = logits.iter().flat_map(|shape| items.map(|item| item * shape.elements()));
            sizes.any(|size| (size - size / 16..=size).contains(&bytes))
        };
        for holder in &self.holders {
            let (verdict, mut blocks) = (self.verdict(holder), holder.blocks.clone());
            let part = self.part_of(holder, verdict, requested);
            let is_split = part == Some(Part::Activations) && holder.cause == Cause::Unexplained;
            let old = Vec::from_iter(blocks.extract_if(.., |block| is_split && !self.is_new(block)));
            let mut add = |verdict, bytes| {
                let (origin, holder, part) = (holder.origin(), Some(holder.clone()), Part::default());
                rows.extend((bytes > 0).then_some(Row { verdict, bytes, origin, holder, part }));
            };
            add(Verdict::Held, old.iter().map(|block| block.bytes).sum());
            match (part, verdict) {
                (Some(part), _) => {
                    for block in blocks {
                        let is_logits =
                            part == Part::Activations && self.situation.logits.is_some() && is_like_logits(block.bytes);
                        parts.entry(if is_logits { Part::Logits } else { part }).or_default().push(block);
                    }
                }
                // It is about to be replaced by a slightly larger copy, as `torch.cat([all, new])` does.
                (_, Verdict::Held | Verdict::Step) if self.is_outgrown(holder, requested) => {
                    add(Verdict::Growing, holder.bytes)
                }
                (_, Verdict::Old) if holder.kind.is_of_a_model() && holder.cause < Cause::Traceback => {
                    add(Verdict::Model, holder.in_use);
                    add(Verdict::Old, holder.bytes - holder.in_use);
                }
                _ => add(verdict, holder.bytes),
            }
        }
        for (&part, blocks) in &parts {
            let verdict = match part {
                Part::ModelBeingBuilt | Part::Checkpoint | Part::Temporaries => Verdict::Model,
                Part::Predictions => Verdict::Growing,
                Part::Activations | Part::Logits | Part::Cache | Part::Results => Verdict::Step,
            };
            let origin = main_origin(blocks.iter().map(|block| (block.origin, block.bytes as i64)));
            rows.push(Row { verdict, bytes: blocks.iter().map(|block| block.bytes).sum(), origin, holder: None, part });
        }
        rows.sort_by_key(|row| Reverse(row.bytes));

        let is_at_the_head =
            self.situation.model.as_ref().and_then(|model| model.progress).is_none_or(|done| done > 0.9);
        let is_for_logits = is_at_the_head && is_like_logits(requested);
        let sizes = |part| parts.get(&part).into_iter().flatten().map(|block| block.bytes);
        let (live, of_logits) = (rows.iter().map(|row| row.bytes).sum::<u64>(), sizes(Part::Logits).sum::<u64>());
        let step: u64 = rows.iter().filter(|row| row.verdict == Verdict::Step).map(|row| row.bytes).sum();
        let other_request = if is_for_logits { 0 } else { requested };
        let made = Made {
            activations: step - of_logits + other_request,
            largest: sizes(Part::Activations).max().unwrap_or(0).max(other_request),
            logits: of_logits + requested - other_request,
        };
        let need = Need::new(&self.situation, live - step, made, (self.input.first(), logits.as_ref()));
        let (input, situation) = (self.input.clone(), self.situation.clone());
        Diagnosis { live, rows, input, requested, situation, logits, is_for_logits, need }
    }

    /// Those that the step has made, or else those that a language model will make from its input.
    fn logits(&self) -> Option<Shape> {
        let vocabulary = self.situation.model.as_ref()?.vocabulary? as i64;
        let tokens =
            self.input.first().filter(|shape| shape.0.len() == 2 && self.situation.activity == Activity::Forward);
        self.situation.logits.clone().or_else(|| Some(Shape([&tokens?.0[..], &[vocabulary]].concat())))
    }

    /// Which part of the running work the holder belongs to, if it has no name of its own that is worth showing.
    fn part_of(&self, holder: &Holder, verdict: Verdict, requested: u64) -> Option<Part> {
        let is_new = holder.blocks.iter().any(|block| self.is_new(block));
        // Only an unfinished expression holds it.
        let is_passing = is_new && matches!(holder.cause, Cause::Unexplained | Cause::Native);
        let is_in_a_trainer = holder.owner.as_ref().is_some_and(|owner| owner.library.is_trainer);
        let is_librarys = (holder.is_in_library_call || is_in_a_trainer) && !holder.kind.is_of_a_model();
        let is_torchs =
            holder.is_in_library_call && holder.owner.as_ref().is_some_and(|it| it.library.package == "torch");
        let has_step =
            !self.input.is_empty() || self.holders.iter().any(|h| h.in_use > 0 && h.kind == Kind::Parameters);
        let is_gathering = self.situation.is_evaluating;
        let is_last_batch = holder.is_inner
            || holder.kind == Kind::Input
            || (self.situation.activity == Activity::Forward && holder.in_use > 0 && holder.entries == 1);
        match self.situation.activity {
            Activity::Loading if is_passing || (holder.is_in_library_call && is_new && holder.model.is_none()) => {
                Some(Part::Checkpoint)
            }
            Activity::Building
                if is_passing || self.is_being_built(holder) || (is_librarys && is_new && !is_in_a_trainer) =>
            {
                Some(Part::ModelBeingBuilt)
            }
            Activity::Optimizing if is_passing || (holder.is_inner && !holder.kind.is_of_a_model()) => {
                Some(Part::Temporaries)
            }
            _ if self.situation.is_generating && is_librarys && holder.is_in_library_call && !holder.is_inner => {
                Some(Part::Cache)
            }
            // Checkpointing keeps what it has made again in its own variables.
            Activity::Backward if is_torchs && is_new && !holder.kind.is_of_a_model() => Some(Part::Activations),
            _ if is_gathering && is_librarys && is_new && !is_last_batch => Some(Part::Predictions),
            Activity::Other if is_gathering && is_passing => Some(Part::Predictions),
            _ if verdict != Verdict::Step => None,
            _ if !has_step => (holder.cause == Cause::Unexplained && self.is_newest(holder)).then_some(Part::Results),
            _ if self.is_outgrown(holder, requested) => None,
            _ => (holder.cause == Cause::Unexplained || holder.is_inner || holder.in_use > 0)
                .then_some(Part::Activations),
        }
    }

    /// Weights that no variable of the user's has yet, or that a model's running constructor has.
    fn is_being_built(&self, holder: &Holder) -> bool {
        let is_unnamed = holder.is_in_constructor || holder.is_in_library_call || holder.cause == Cause::Generator;
        holder.kind == Kind::Parameters && holder.cause < Cause::Traceback && is_unnamed
    }

    fn verdict(&self, holder: &Holder) -> Verdict {
        let is_in_use = holder.in_use == holder.bytes;
        match holder.cause {
            Cause::Workspace | Cause::Buckets => Verdict::Model,
            Cause::GraphPool => Verdict::Pools,
            Cause::Foreign => Verdict::Held,
            Cause::Unexplained if holder.blocks.iter().any(|block| self.is_new(block)) => Verdict::Step,
            Cause::Unexplained => Verdict::Held,
            Cause::Traceback | Cause::Cycle if !is_in_use => Verdict::Old,
            _ if holder.kind.is_of_a_model() && holder.cause != Cause::Autocast => {
                if is_in_use || self.is_only_model(holder) { Verdict::Model } else { Verdict::Old }
            }
            _ if self.is_growing(holder) => Verdict::Growing,
            Cause::Output => Verdict::Old,
            _ if holder.is_inner => Verdict::Step,
            _ => {
                let newest = holder.blocks.iter().max_by_key(|block| block.serial);
                let signs = [
                    holder.kind != Kind::Other || holder.cause == Cause::Autocast,
                    holder.in_use > 0,
                    newest.is_some_and(|block| self.is_new(block)),
                ];
                // No one of these is enough: an old graph, a model's cache and a new data set each have one.
                if signs.into_iter().filter(|&sign| sign).count() >= 2 { Verdict::Step } else { Verdict::Held }
            }
        }
    }

    /// A lone model is not old merely because the failure came between its calls.
    fn is_only_model(&self, holder: &Holder) -> bool {
        let models =
            self.holders.iter().filter(|other| other.kind == Kind::Parameters && other.cause < Cause::Traceback);
        let models: Vec<_> = models.filter(|model| model.in_use > 0 || 100 * model.bytes > holder.bytes).collect();
        self.situation.activity != Activity::Building
            && matches!(models[..], [model] if model.in_use == 0 && model.entries == 1)
    }

    fn is_outgrown(&self, holder: &Holder, requested: u64) -> bool {
        let is_recent = |block: &Block| {
            self.step_ends(block.device).iter().filter(|&&end| end >= block.serial).count() <= MANY_STEPS
        };
        let is_named = holder.cause != Cause::Unexplained && !holder.is_inner && holder.kind == Kind::Other;
        let is_slightly_smaller = |block: &Block| (block.bytes + 1..block.bytes + block.bytes / 4).contains(&requested);
        is_named && matches!(&holder.blocks[..], [block] if is_recent(block) && is_slightly_smaller(block))
    }

    fn is_growing(&self, holder: &Holder) -> bool {
        if holder.is_inner {
            return false;
        }
        let ends = self.step_ends(holder.device);
        let serials = || holder.blocks.iter().map(|block| block.serial);
        let (oldest, newest) = (serials().min().unwrap_or(0), serials().max().unwrap_or(0));
        let step_of = |serial: u64| ends.partition_point(|&end| end < serial);
        let steps = serials().map(step_of).collect::<FxHashSet<_>>().len();
        let is_recent = newest > 0 && step_of(newest) + MANY_STEPS >= ends.len();
        // Inference has no steps to count by. There, entries that keep coming at their usual pace show growth.
        let pace = (newest - oldest) / holder.entries as u64 + 1;
        let keeps_pace = newest > 0 && ends.last().is_some_and(|now| now.saturating_sub(newest) <= 4 * pace);
        (steps >= MANY_STEPS && is_recent)
            || (holder.entries >= MANY_ENTRIES && keeps_pace)
            || (holder.is_running_sum && holder.in_use < holder.bytes)
    }

    fn step_ends(&self, device: Device) -> &[u64] {
        self.steps.iter().find(|steps| steps.0 == device).map_or(&[], |steps| &steps.1)
    }

    /// Beside its result, an operation may hold small blocks, such as the 1 of `x + 1`.
    fn is_newest(&self, holder: &Holder) -> bool {
        let is_nearly_all = |block: &Block| 100 * block.bytes >= 99 * holder.bytes;
        holder
            .blocks
            .iter()
            .any(|block| self.step_ends(block.device).last() == Some(&block.serial) && is_nearly_all(block))
    }

    fn is_new(&self, block: &Block) -> bool {
        block.serial > self.step_ends(block.device).iter().rev().nth(1).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unexplained_block_is_old_unless_the_running_step_made_it() {
        let needs = |ends: &[u64]| {
            let block = Block { serial: 7, is_counted: true, ..Block::uncounted(Device::Cpu, 64, 64) };
            let holders = vec![Holder::new(String::new(), Cause::Unexplained, Kind::Other, vec![block])];
            let moment = Moment { holders, steps: vec![(Device::Cpu, ends.to_vec())], ..Moment::default() };
            (moment.needs_full_walk(), moment.needs_full_walk_for_old_blocks())
        };
        assert_eq!([needs(&[5, 9]), needs(&[8, 9]), needs(&[9])], [(true, false), (true, true), (true, true)]);
    }
}
