//! A directed graph, stored compactly enough for tens of millions of nodes.

pub type Node = u32;

/// Stands for the program. Its edges lead to everything that is alive for its own sake.
pub const ROOT: Node = 0;
pub(crate) const NONE: Node = Node::MAX;

#[derive(Clone, Default)]
pub struct Graph {
    spans: Vec<(u32, u32)>,
    targets: Vec<Node>,
}

impl Graph {
    pub fn add_node(&mut self) -> Node {
        self.spans.push((0, 0));
        self.spans.len() as Node - 1
    }

    pub fn set_edges(&mut self, from: Node, to: &[Node]) {
        let start = self.targets.len() as u32;
        self.targets.extend(to);
        self.spans[from as usize] = (start, self.targets.len() as u32);
    }

    pub fn edges(&self, from: Node) -> &[Node] {
        let (start, end) = self.spans[from as usize];
        &self.targets[start as usize..end as usize]
    }

    pub fn nodes(&self) -> std::ops::Range<Node> {
        0..self.spans.len() as Node
    }

    pub(crate) fn reversed(&self) -> Self {
        let mut spans = vec![(0, 0); self.spans.len()];
        self.nodes().flat_map(|node| self.edges(node)).for_each(|&to| spans[to as usize].1 += 1);
        let mut total = 0;
        for span in &mut spans {
            (*span, total) = ((total, total), total + span.1);
        }
        let mut targets = vec![0; total as usize];
        for from in self.nodes() {
            for &to in self.edges(from) {
                let end = &mut spans[to as usize].1;
                targets[*end as usize] = from;
                *end += 1;
            }
        }
        Self { spans, targets }
    }

    /// Marks the seeds, and all that they reach through nodes that `admits`.
    pub(crate) fn flood(
        &self,
        marks: &mut [bool],
        seeds: impl IntoIterator<Item = Node>,
        admits: impl Fn(Node) -> bool,
    ) {
        let mut stack: Vec<_> = seeds.into_iter().collect();
        stack.iter().for_each(|&seed| marks[seed as usize] = true);
        while let Some(node) = stack.pop() {
            for &next in self.edges(node) {
                if !marks[next as usize] && admits(next) {
                    marks[next as usize] = true;
                    stack.push(next);
                }
            }
        }
    }
}
