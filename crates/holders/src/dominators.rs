//! Which nodes every path from the root must pass: Lengauer and Tarjan's semidominators, then nearest common ancestors.

use crate::{Graph, Node, ROOT, graph::NONE};

/// Answers "is this an ancestor of that" for a tree in constant time.
pub(crate) struct Ancestry {
    /// Each node's place in a preorder, and the size of its subtree.
    spans: Vec<(u32, u32)>,
}

impl Ancestry {
    /// `order` starts with the root and has every parent before its children.
    pub(crate) fn new(count: usize, order: &[Node], parent: impl Fn(Node) -> Node) -> Self {
        let mut spans = vec![(NONE, 0); count];
        order.iter().for_each(|&node| spans[node as usize] = (0, 1));
        for &node in order[1..].iter().rev() {
            spans[parent(node) as usize].1 += spans[node as usize].1;
        }
        let mut taken = vec![1; count];
        for &node in &order[1..] {
            let parent = parent(node) as usize;
            spans[node as usize].0 = spans[parent].0 + taken[parent];
            taken[parent] += spans[node as usize].1;
        }
        Self { spans }
    }

    /// A node covers itself.
    pub(crate) fn covers(&self, ancestor: Node, node: Node) -> bool {
        let ((start, size), (place, _)) = (self.spans[ancestor as usize], self.spans[node as usize]);
        place != NONE && place.wrapping_sub(start) < size
    }
}

/// The dominator tree of what the root reaches through nodes marked in `admitted`.
pub(crate) fn dominators(graph: &Graph, referrers: &Graph, admitted: &[bool]) -> Ancestry {
    // From here on nodes go by their number in depth-first order.
    let mut numbers = vec![NONE; admitted.len()];
    let (mut order, mut parents, mut stack) = (vec![ROOT], vec![0], vec![(ROOT, 0)]);
    numbers[ROOT as usize] = 0;
    while let Some((node, position)) = stack.last_mut() {
        let Some(&next) = graph.edges(*node).get(*position) else {
            stack.pop();
            continue;
        };
        *position += 1;
        if admitted[next as usize] && numbers[next as usize] == NONE {
            numbers[next as usize] = order.len() as u32;
            parents.push(numbers[*node as usize]);
            order.push(next);
            stack.push((next, 0));
        }
    }

    let mut semi: Vec<u32> = (0..order.len() as u32).collect();
    let (mut least, mut ancestors, mut chain) = (semi.clone(), parents.clone(), Vec::new());
    for node in (1..order.len()).rev() {
        for &referrer in referrers.edges(order[node]) {
            let start = numbers[referrer as usize];
            if start == NONE {
                continue;
            }
            // Nodes after `node` are linked into the forest. Compress the way up through them.
            let mut top = start as usize;
            while top > node && ancestors[top] as usize > node {
                chain.push(top);
                top = ancestors[top] as usize;
            }
            while let Some(below) = chain.pop() {
                (least[below], ancestors[below]) = (least[below].min(least[top]), ancestors[top]);
                top = below;
            }
            semi[node] = semi[node].min(least[start as usize]);
        }
        least[node] = semi[node];
    }

    // With jump pointers, since climbing one dominator at a time is quadratic on a long chain with shared leaves.
    let (mut immediate, mut jumps, mut depths) = (parents, vec![0; order.len()], vec![0u32; order.len()]);
    for node in 1..order.len() {
        let mut above = immediate[node] as usize;
        while above as u32 > semi[node] {
            above = if jumps[above] > semi[node] { jumps[above] } else { immediate[above] } as usize;
        }
        let (jump, further) = (jumps[above] as usize, jumps[jumps[above] as usize] as usize);
        let is_even = depths[above] - depths[jump] == depths[jump] - depths[further];
        (immediate[node], depths[node]) = (above as u32, depths[above] + 1);
        jumps[node] = if is_even { further } else { above } as u32;
    }
    Ancestry::new(admitted.len(), &order, |node| order[immediate[numbers[node as usize] as usize] as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graph_of(count: u32, mut edges: impl FnMut(Node) -> Vec<Node>) -> Graph {
        let mut graph = Graph::default();
        for _ in 0..count {
            let node = graph.add_node();
            graph.set_edges(node, &edges(node));
        }
        graph
    }

    #[test]
    fn a_node_dominates_exactly_what_is_lost_without_it() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let count = random.u32(2..40);
            let graph = graph_of(count, |_| (0..random.u32(1..4)).map(|_| random.u32(1..count)).collect());
            let tree = dominators(&graph, &graph.reversed(), &vec![true; count as usize]);
            let reached = |without| {
                let mut marks = vec![false; count as usize];
                graph.flood(&mut marks, [ROOT], |node| node != without);
                marks
            };
            for removed in 1..count {
                for (node, (with, without)) in reached(NONE).into_iter().zip(reached(removed)).enumerate() {
                    assert_eq!(tree.covers(removed, node as Node), with && !without);
                }
            }
        }
    }

    #[test]
    fn a_long_chain_with_shared_leaves_needs_neither_stack_nor_square_time() {
        const LENGTH: u32 = 300_000;
        let graph = graph_of(2 * LENGTH + 1, |node| match node {
            ROOT => [1].into_iter().chain(LENGTH + 1..=2 * LENGTH).collect(),
            _ if node < LENGTH => vec![node + 1],
            LENGTH => (LENGTH + 1..=2 * LENGTH).collect(),
            _ => Vec::new(),
        });
        let tree = dominators(&graph, &graph.reversed(), &vec![true; graph.nodes().len()]);
        assert!(tree.covers(1, LENGTH) && !tree.covers(1, LENGTH + 1));
    }
}
