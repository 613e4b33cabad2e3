//! Holders inside torch that offer no way to list what they hold. Their blocks are known by their sizes.

use elbowroom_capi::workspace_sizes;
use elbowroom_core::Device;
use elbowroom_holders::{Cause, Class, Link, Node, ROOT};
use rustc_hash::FxHashMap;

use super::Walker;

/// Any variable is a better name.
const TOLL: u32 = 100_000;

impl Walker<'_> {
    pub(super) fn add_native_holders(&mut self) {
        let graph = &self.scan.graph;
        let mut is_held = vec![false; graph.nodes().len()];
        graph.nodes().flat_map(|node| graph.edges(node)).for_each(|&node| is_held[node as usize] = true);
        let mut unheld = FxHashMap::<(Device, u64), Vec<Node>>::default();
        for (node, block) in self.scan.blocks.iter().filter(|block| !is_held[block.0 as usize]) {
            unheld.entry((block.device, block.bytes)).or_default().push(*node);
        }

        // Each weight that autocast has cast leaves a block of half its size, whose graph holds the weight.
        let (blocks, mut casts) = (self.scan.blocks.iter().copied().collect::<FxHashMap<_, _>>(), Vec::new());
        for &weight in &self.cast_sources {
            let device = graph.edges(weight).iter().find_map(|node| blocks.get(node)).map(|block| block.device);
            let cast = device.and_then(|device| unheld.get_mut(&(device, self.scan.tensors[&weight].bytes / 2))?.pop());
            casts.extend(cast.into_iter().flat_map(|cast| [weight, cast]));
        }
        self.add_native_holder("autocast's cache of casts", Cause::Autocast, &casts);

        unheld.retain(|(device, _), _| *device != Device::Cpu);
        if !unheld.is_empty() {
            let sizes = workspace_sizes();
            let workspaces: Vec<_> =
                unheld.into_iter().filter(|entry| sizes.contains(&entry.0.1)).flat_map(|entry| entry.1).collect();
            self.add_native_holder("cuBLAS workspaces", Cause::Workspace, &workspaces);
        }
    }

    fn add_native_holder(&mut self, name: &str, cause: Cause, held: &[Node]) {
        if !held.is_empty() {
            let node = self.add(None, Class::Native);
            self.scan.graph.set_edges(node, held);
            self.scan.graph.set_edges(ROOT, &[self.scan.graph.edges(ROOT), &[node]].concat());
            self.scan.penalties.insert((ROOT, node), TOLL);
            self.entrances.insert(node, Link::Arrow(name.into(), cause));
        }
    }
}
