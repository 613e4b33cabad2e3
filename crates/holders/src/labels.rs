//! Follows the best paths down from the root, and gives those that should read alike the same label.

use rustc_hash::FxHashMap;

use crate::{Cause, Class, Key, Names, Node, ROOT, Routes, Step, graph::NONE};

/// A container is grouped from this many entries, or from `MANY_NAMES` if its keys are strings.
const MANY_ENTRIES: usize = 3;
const MANY_NAMES: usize = 9;
const DEEPEST_LABEL: u32 = 40;
const LONG_RUN: u32 = 16;

pub(crate) type Label = u32;

/// A tree of steps. Label 0 is the empty path.
pub(crate) struct Labels {
    entries: Vec<(Label, Step, u32)>,
    known: FxHashMap<(Label, Step), Label>,
}

impl Labels {
    pub(crate) fn steps(&self, label: Label) -> Vec<Step> {
        let mut steps: Vec<_> = self.chain(label).map(|label| self.entries[label as usize].1.clone()).collect();
        steps.reverse();
        steps
    }

    fn chain(&self, label: Label) -> impl Iterator<Item = Label> {
        std::iter::successors(Some(label), |&label| Some(self.entries[label as usize].0))
            .take_while(|&label| label != 0)
    }

    fn child(&mut self, parent: Label, step: Step) -> Label {
        let depth = self.entries[parent as usize].2 + 1;
        *self.known.entry((parent, step)).or_insert_with_key(|(_, step)| {
            self.entries.push((parent, step.clone(), depth));
            self.entries.len() as Label - 1
        })
    }

    /// A name that is already in the path, as in a linked list, leads back to it. So the links share one label.
    fn extend(&mut self, label: Label, step: Step) -> Label {
        let earlier = self.chain(label).filter(|&earlier| self.entries[earlier as usize].1 == step).last();
        match (earlier, &step) {
            (Some(earlier), Step::Attribute(_) | Step::Key(Key::Text(_)) | Step::Arrow(..)) => {
                self.child(earlier, Step::Repeat)
            }
            _ if self.entries[label as usize].2 < DEEPEST_LABEL => self.child(label, step),
            _ if self.entries[label as usize].1 == Step::Repeat => label,
            _ => self.child(label, Step::Repeat),
        }
    }
}

/// What a user would do to let go of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// Delete the reference that leads to this node.
    Delete(Node),
    /// Empty this node.
    Clear(Node),
}

#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub label: Label,
    pub cause: Cause,
    pub cut: Cut,
    /// The label of the cut.
    pub handle: Label,
    /// The entry of the grouped container, or else the root, that this lies under.
    pub entry: Node,
}

#[derive(Clone, Copy)]
pub(crate) struct Trail {
    pub place: Place,
    pub root: Node,
    /// The node past which the label stays the same: the way into a graph, a cache or an optimizer's table.
    pub end: Node,
    /// The outermost model that this is part of, and its place.
    pub model: Option<(Node, Place)>,
    /// This is one of that model's parameters or buffers, or the gradient of one.
    pub is_member: bool,
}

pub(crate) struct Trails {
    pub labels: Labels,
    /// Only for blocks.
    pub ends: FxHashMap<Node, Trail>,
}

impl Trails {
    pub(crate) fn new(routes: &Routes, names: &mut dyn Names) -> Self {
        let mut weights = vec![0u64; routes.matters.len()];
        routes.blocks().iter().for_each(|(node, block)| weights[*node as usize] = block.bytes.max(1));
        // For each node: how many links lie below it before a branch or a block, and the first of them.
        let mut runs = vec![(0u32, NONE); weights.len()];
        for &node in routes.order[1..].iter().rev() {
            let (weight, parent) = (weights[node as usize], routes.parent(node) as usize);
            if weight > 0 {
                let is_plain = matches!(routes.scan.class(node), Class::Plain | Class::Instance);
                runs[parent] = (if weights[parent] == 0 && is_plain { runs[node as usize].0 + 1 } else { 0 }, node);
                weights[parent] += weight;
            }
        }

        let labels = Labels { entries: vec![(0, Step::Silent, 0)], known: FxHashMap::default() };
        let mut trails = Self { labels, ends: FxHashMap::default() };
        let place = Place { label: 0, cause: Cause::Variable, cut: Cut::Clear(ROOT), handle: 0, entry: NONE };
        let mut stack = vec![(ROOT, Trail { place, root: ROOT, end: NONE, model: None, is_member: false })];
        while let Some((mut node, trail)) = stack.pop() {
            // The middle of a long chain is shown as "…", and naming each link would be most of the work.
            while trails.labels.entries[trail.place.label as usize].1 == Step::Repeat
                && runs[node as usize].0 > LONG_RUN
            {
                node = runs[node as usize].1;
            }
            let is_child = |&next: &Node| routes.parent(next) == node && weights[next as usize] > 0;
            let mut children: Vec<_> = routes.scan.graph.edges(node).iter().copied().filter(is_child).collect();
            children.sort_unstable();
            children.dedup();
            let needs_names =
                trail.end == NONE && children.iter().any(|&child| routes.scan.class(child) != Class::Block);
            let mut steps = match needs_names {
                true => routes.steps(names, if node == ROOT { ROOT } else { routes.parent(node) }, node, &children),
                false => vec![Step::Silent; children.len()],
            };
            // A user looks for the cell's number.
            let many = if trail.place.cause == Cause::Output { MANY_NAMES } else { MANY_ENTRIES };
            group_entries(&mut steps, many, |at| 2 * weights[children[at] as usize] > weights[node as usize]);
            for (child, step) in children.into_iter().zip(steps) {
                let next = trails.follow(routes, trail, (node, child), step);
                if routes.scan.class(child) == Class::Block {
                    trails.ends.insert(child, next);
                } else {
                    stack.push((child, next));
                }
            }
        }
        trails
    }

    fn follow(&mut self, routes: &Routes, mut trail: Trail, (from, to): (Node, Node), step: Step) -> Trail {
        let (source, target) = (routes.scan.class(from), routes.scan.class(to));
        if trail.end != NONE || target == Class::Block {
            return trail;
        }
        trail.is_member = match target {
            Class::Tensor => source == Class::Members || (trail.is_member && routes.scan.homes.get(&to) == Some(&from)),
            _ => false,
        };
        let place = &mut trail.place;
        place.cause = place.cause.max(step.cause()).max(match target {
            Class::Error => Cause::Traceback,
            Class::Generator => Cause::Generator,
            Class::Cache => Cause::Cache,
            Class::Operation => Cause::Graph,
            _ => Cause::Variable,
        });
        let (before, is_grouped, is_named) = (place.label, step == Step::Key(Key::Any), step != Step::Silent);
        let is_opaque = matches!(&step, Step::Arrow(text, cause) if text.starts_with('<') || *cause == Cause::Closure);
        if is_named {
            place.label = self.labels.extend(before, step);
        }
        if from == ROOT {
            (trail.root, place.entry, place.handle) = (to, to, place.label);
            place.cut = if routes.strays.contains_key(&to) { Cut::Clear(to) } else { Cut::Delete(to) };
        } else if let Cut::Delete(_) = place.cut {
            if is_grouped {
                (place.cut, place.handle, place.entry) = (Cut::Clear(from), before, to);
            } else if is_opaque {
                place.cut = Cut::Clear(from);
            } else if matches!(target, Class::Cache | Class::Table | Class::Error | Class::Generator) {
                (place.cut, place.handle) = (Cut::Clear(to), place.label);
            } else if is_named && target != Class::Operation {
                (place.cut, place.handle) = (Cut::Delete(to), place.label);
            }
        }
        match target {
            Class::Operation | Class::Cache | Class::Table => trail.end = to,
            Class::Model if source != Class::Members || trail.model.is_none() => trail.model = Some((to, trail.place)),
            _ => {}
        }
        trail
    }
}

/// Stars the keys of a large container, except for an entry that holds most of it.
fn group_entries(steps: &mut [Step], many: usize, stands_out: impl Fn(usize) -> bool) {
    let is_text = |step: &Step| matches!(step, Step::Key(Key::Text(_)));
    let texts = steps.iter().filter(|step| is_text(step)).count();
    let others = steps.iter().filter(|step| matches!(step, Step::Key(_))).count() - texts;
    let numbered =
        |step: &Step| Some(step.starred()).filter(|starred| starred != step && step.cause() != Cause::Output);
    let mut families = FxHashMap::<Step, usize>::default();
    steps.iter().filter_map(numbered).for_each(|family| *families.entry(family).or_default() += 1);
    for (at, step) in steps.iter_mut().enumerate() {
        if let Some(family) = numbered(step).filter(|family| families[family] >= MANY_NAMES) {
            *step = family;
        }
        let is_many = if is_text(step) { texts >= MANY_NAMES } else { others >= many };
        if matches!(step, Step::Key(_)) && is_many && !stands_out(at) {
            *step = Step::Key(Key::Any);
        }
    }
}
