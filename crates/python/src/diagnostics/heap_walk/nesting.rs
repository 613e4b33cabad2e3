//! Counts memory once where storages that no allocator lists lie inside one another, as a mapped file's slices do.

use elbowroom_holders::{Class, Node};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Walker;

impl Walker<'_> {
    /// An outer storage that only its slices keep alive is left out. Any other stands for those inside it.
    pub(super) fn count_nested_storages_once(&mut self) {
        let groups = self.nested_blocks();
        if groups.is_empty() {
            return;
        }
        let used = self.used_by_the_program(&groups.keys().copied().collect());
        let mut replacements = FxHashMap::<Node, Option<Node>>::default();
        for (outer, inner) in groups {
            if used.contains(&outer) {
                let others = inner.into_iter().filter(|&node| !self.blocks.is_listed(node));
                replacements.extend(others.map(|node| (node, Some(outer))));
            } else {
                replacements.insert(outer, None);
            }
        }
        self.scan.blocks.retain(|block| !replacements.contains_key(&block.0));
        let graph = &mut self.scan.graph;
        for node in graph.nodes() {
            if graph.edges(node).iter().any(|next| replacements.contains_key(next)) {
                let replaced = |next: &Node| replacements.get(next).copied().unwrap_or(Some(*next));
                let mut edges: Vec<_> = graph.edges(node).iter().filter_map(replaced).collect();
                edges.sort_unstable();
                edges.dedup();
                graph.set_edges(node, &edges);
            }
        }
    }

    /// Each unlisted block that has others inside it, with those.
    fn nested_blocks(&self) -> FxHashMap<Node, Vec<Node>> {
        let mut groups = FxHashMap::<Node, Vec<Node>>::default();
        if self.scan.blocks.last().is_none_or(|block| self.blocks.is_listed(block.0)) {
            return groups;
        }
        let mut blocks: Vec<_> = self.scan.blocks.iter().collect();
        blocks.sort_unstable_by_key(|(_, block)| (block.device, block.address, std::cmp::Reverse(block.bytes)));
        let mut outer = None;
        for &(node, block) in blocks {
            let end = block.address + block.bytes;
            match outer {
                Some((around, device, last)) if device == block.device && end <= last => {
                    groups.entry(around).or_default().push(node)
                }
                _ if self.blocks.is_listed(node) => {}
                _ => outer = Some((node, block.device, end)),
            }
        }
        groups
    }

    /// Those of `blocks` that have a tensor on them, or a storage object that another object refers to.
    fn used_by_the_program(&self, blocks: &FxHashSet<Node>) -> FxHashSet<Node> {
        let graph = &self.scan.graph;
        let mut is_held = vec![false; graph.nodes().len()];
        graph.nodes().flat_map(|node| graph.edges(node)).for_each(|&node| is_held[node as usize] = true);
        let users = graph.nodes().filter(|&node| self.scan.class(node) != Class::Storage || is_held[node as usize]);
        users.flat_map(|node| graph.edges(node)).copied().filter(|node| blocks.contains(node)).collect()
    }
}
