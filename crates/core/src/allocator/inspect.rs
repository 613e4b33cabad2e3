//! Read-only accounts of the allocator's state.

use rustc_hash::FxHashMap;

use super::{Allocator, Block, Body, HIDDEN};
use crate::{Address, Stream, Tier, placement::heap::owner, placement::layout::Extent};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum BlockState {
    Free,
    Live,
    /// Freed, and waiting for another stream.
    Pending,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SegmentBlock {
    pub bytes: u64,
    pub requested: u64,
    pub state: BlockState,
}

/// Blocks of one stream that follow each other in memory.
#[derive(Clone, Debug)]
pub struct Segment {
    pub address: Address,
    pub stream: Stream,
    pub blocks: Vec<SegmentBlock>,
}

#[derive(Clone, Copy, Debug)]
pub struct LiveBlock {
    pub address: Address,
    pub requested: u64,
    pub stream: Stream,
    /// Counts the device's allocations from 1. Unlike the address, it is never reused and survives offloading.
    pub serial: u64,
    /// As in its `Request`.
    pub origin: u32,
}

impl Allocator {
    /// Those that the program has.
    pub fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        self.live
            .iter()
            .filter(|(_, block)| block.origin != HIDDEN)
            .map(|(address, block)| self.describe(address, block))
    }

    pub fn live_block(&self, address: Address) -> Option<LiveBlock> {
        Some(self.describe(address, self.live.get(address)?))
    }

    fn describe(&self, address: Address, &Block { requested, serial, origin, stream_id, .. }: &Block) -> LiveBlock {
        LiveBlock { address, requested, stream: self.stream_ids.stream(stream_id), serial, origin }
    }

    /// The serial number of the newest block.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// Every block at the address that its user sees, and all free device memory.
    pub fn segments(&self) -> Vec<Segment> {
        let taken = self.blocks().map(|(block, state)| {
            let entry = SegmentBlock { bytes: self.rounded(block.requested), requested: block.requested, state };
            (self.address_of(&block.body), block.stream_id, entry)
        });
        let free = self.heap.layout.walk().map(|id| self.heap.layout[id]).filter_map(|extent| {
            let (stream_id, tier) = owner(extent.pool?)?;
            let entry = SegmentBlock { bytes: extent.bytes, requested: 0, state: BlockState::Free };
            (tier == Tier::Device).then_some((extent.start, stream_id, entry))
        });
        let dividers = self.scalar_slots.dividers().map(|(id, stream_id)| {
            let Extent { start, bytes, .. } = self.heap.layout[id];
            (start, stream_id, SegmentBlock { bytes, requested: 0, state: BlockState::Free })
        });
        let mut entries: Vec<_> = taken.chain(free).chain(dividers).collect();
        entries.sort_unstable_by_key(|entry| entry.0);
        let runs = entries.chunk_by(|lower, upper| lower.0 + lower.2.bytes == upper.0 && lower.1 == upper.1);
        runs.map(|run| Segment {
            address: run[0].0,
            stream: self.stream_ids.stream(run[0].1),
            blocks: run.iter().map(|entry| entry.2).collect(),
        })
        .collect()
    }

    /// The allocated size of the live block at `address`.
    pub fn size_of(&self, address: Address) -> Option<u64> {
        self.live.get(address).map(|block| self.rounded(block.requested))
    }

    /// Free bytes on the device's pages.
    pub fn cached(&self) -> u64 {
        self.heap.free_bytes(Tier::Device)
    }

    pub fn holds_spill_pages(&self) -> bool {
        self.driver.held(Tier::Spill) > 0
    }

    /// Whether some spill pages should be replaced, as after `fork`.
    pub(crate) fn has_stale_pages(&self) -> bool {
        self.driver.backend.has_stale_pages()
    }

    /// The bytes of a live block that are off the device.
    pub(crate) fn spilled_at(&self, address: Address) -> u64 {
        self.live.get(address).map_or(0, |block| self.spilled_in(block))
    }

    /// Every live block's address, and its bytes off the device.
    pub(crate) fn spilled_by_address(&self) -> impl Iterator<Item = (Address, u64)> {
        self.live.iter().map(|(address, block)| (address, self.spilled_in(block)))
    }

    /// The bytes of these blocks (with `None`, of all) that are on the device, and off it.
    pub fn placement(&self, blocks: Option<&[Address]>) -> [u64; 2] {
        let blocks = self.live_among(blocks).into_iter().filter_map(|address| self.live.get(address));
        blocks.fold([0, 0], |[on, off], block| {
            let spilled = self.spilled_in(block);
            [on + block.requested - spilled, off + spilled]
        })
    }

    /// Those of these addresses (with `None`, of all) at which a block of the program's has memory, in order and each once.
    pub(crate) fn live_among(&self, blocks: Option<&[Address]>) -> Vec<Address> {
        let mut blocks = blocks.map_or_else(|| self.live.iter().map(|(address, _)| address).collect(), <[_]>::to_vec);
        let has_memory = |block: &Block| block.origin != HIDDEN && !matches!(block.body, Body::Dropped(_));
        blocks.retain(|&address| self.live.get(address).is_some_and(has_memory));
        blocks.sort_unstable();
        blocks.dedup();
        blocks
    }

    /// The live blocks that overlap `bytes` from `start`.
    pub(crate) fn blocks_overlapping(&self, start: Address, bytes: u64) -> Vec<Address> {
        if self.live.get(start).is_some_and(|block| bytes <= block.requested) {
            return vec![start];
        }
        let end = start.saturating_add(bytes);
        self.live.iter().filter(|(at, block)| *at < end && start < at + block.requested).map(|(at, _)| at).collect()
    }

    /// Panics unless the layout, the pages, the blocks and the counters all agree.
    pub(crate) fn validate(&self) {
        self.heap.validate();
        let layout = &self.heap.layout;
        let mut owners = FxHashMap::default();
        for block in self
            .blocks()
            .map(|(block, _)| block)
            .chain(self.pool_segments.values())
            .chain(self.staging.buffers.values())
        {
            let extents = block.body.extents();
            let bytes = if let Body::Dropped(_) = block.body { 0 } else { self.rounded(block.requested) };
            assert_eq!(extents.iter().map(|&id| layout[id].bytes).sum::<u64>(), bytes);
            assert!(extents.iter().all(|&id| layout[id].pool.is_none() && owners.insert(id, ()).is_none()));
            if let Body::Stitched(stitched) = &block.body {
                let pages = extents.iter().flat_map(|&id| self.heap.pages(layout[id].range()));
                assert!(self.views.aliases(&stitched.view).map(|(_, alias)| (alias.in_heap, alias.page)).eq(pages));
            }
        }
        assert!(
            self.scalar_slots.dividers().all(|(id, _)| layout[id].pool.is_none() && owners.insert(id, ()).is_none())
        );
        assert_eq!(layout.walk().filter(|&id| layout[id].pool.is_none()).count(), owners.len(), "a leaked extent");
        for tier in [Tier::Device, Tier::Spill] {
            let pages = self.heap.all_pages().filter(|(_, page)| page.tier == tier).map(|(_, page)| page.bytes);
            assert_eq!(
                pages.sum::<u64>() + self.driver.outside_the_heap(tier),
                self.driver.held(tier),
                "a leaked page"
            );
        }
        let counters = &self.driver.counters;
        assert_eq!(
            counters.reserved.current,
            self.driver.held(Tier::Device) + self.stock.reserved + self.mapped.reserved
        );
        let by_class = counters.segments_by_class.iter().map(|class| class.bytes.current).sum::<u64>();
        assert_eq!(
            by_class + self.driver.outside_the_heap(Tier::Device) + self.mapped.reserved,
            counters.reserved.current
        );
        assert_eq!(self.own_live, self.live_blocks().map(|block| block.requested).sum());
        let dropped = self.live.values().filter(|block| matches!(block.body, Body::Dropped(_)));
        assert_eq!(counters.dropped.current, dropped.map(|block| block.requested).sum());
        assert_eq!(
            counters.all().live.current,
            self.own_live + self.stock.live() + self.mapped.reserved + self.mapped.spilled
        );
        assert_eq!(
            counters.spilled.current - self.mapped.spilled,
            self.spilled_by_blocks() + self.pool_segments.values().map(|block| block.requested).sum::<u64>()
        );
    }

    fn blocks(&self) -> impl Iterator<Item = (&Block, BlockState)> {
        let state = |block: &Block| if block.origin == HIDDEN { BlockState::Pending } else { BlockState::Live };
        let live = self.live.values().map(move |block| (block, state(block)));
        let copies = self.transfers.values().map(|transfer| &transfer.copy);
        live.chain(self.pending.blocks().chain(copies).map(|block| (block, BlockState::Pending)))
    }
}
