//! The blocks that a walk has to account for.

use elbowroom_capi::{DeviceType, abi::StorageFacts, devices, is_installed};
use elbowroom_core::Device;
use elbowroom_holders::{Block, Class, Node, ROOT};
use pyo3::{prelude::*, types::PyDict};
use rustc_hash::FxHashMap;

use super::{Walker, require_memory};
use crate::{cpython::interruption::call0_until_exit, diagnostics::origins};

pub struct Blocks {
    /// By device, address and size.
    nodes: FxHashMap<(Device, u64, u64), Node>,
    takes_others: bool,
    /// A storage may be a slice of another, as after DLPack or NumPy. These are the ends of the listed blocks.
    ends: Vec<((Device, u64), u64, Node)>,
    /// The listed blocks are the first nodes after the root.
    last_listed: Node,
}

impl Blocks {
    pub fn new(takes_others: bool) -> Self {
        Self { nodes: FxHashMap::default(), takes_others, ends: Vec::new(), last_listed: ROOT }
    }

    /// Whether the plan had the block, or else the walk added it.
    pub fn is_listed(&self, block: Node) -> bool {
        block <= self.last_listed
    }
}

/// Every live block: elbowroom's own, mapped weights, and those of the stock CUDA allocator.
pub fn live_blocks(py: Python<'_>) -> PyResult<Vec<Block>> {
    require_memory(0)?;
    let (mut own, mut has_stock) = (Vec::new(), false);
    for managed in devices().all() {
        let allocator = managed.lock();
        own.extend(allocator.live_blocks().chain(allocator.mapped_blocks()).map(|block| (managed.device, block)));
        has_stock |= allocator.stock_usage().live() > 0;
    }
    let origins = origins::table();
    let describe = |(device, block): (Device, elbowroom_core::LiveBlock)| {
        let (address, bytes, serial) = (block.address, block.requested, block.serial);
        Block { device, address, bytes, serial, origin: origins.get(block.origin), is_counted: true }
    };
    let mut blocks: Vec<_> = own.into_iter().map(describe).collect();
    drop(origins);
    let cuda = py.import("torch.cuda")?;
    if (has_stock || !is_installed(DeviceType::Cuda)) && cuda.getattr("_initialized")?.is_truthy()? {
        for segment in call0_until_exit(&cuda.getattr("memory_snapshot")?)?.try_iter()? {
            add_stock_blocks(&segment?.cast_into()?, &mut blocks)?;
        }
    }
    Ok(blocks)
}

fn add_stock_blocks(segment: &Bound<'_, PyDict>, blocks: &mut Vec<Block>) -> PyResult<()> {
    let device = Device::Cuda(segment.as_any().get_item("device")?.extract()?);
    let mut address: u64 = segment.as_any().get_item("address")?.extract()?;
    for block in segment.as_any().get_item("blocks")?.try_iter()? {
        let block = block?;
        if block.get_item("state")?.eq("active_allocated")? && !devices().has_block_at(address) {
            let bytes = block.get_item("requested_size")?.extract()?;
            blocks.push(Block { device, address, bytes, serial: 0, origin: None, is_counted: true });
        }
        address += block.get_item("size")?.extract::<u64>()?;
    }
    Ok(())
}

impl Walker<'_> {
    pub(super) fn add_blocks(&mut self, blocks: &[Block]) {
        for &block in blocks {
            let node = self.add_block(block);
            self.blocks.ends.push(((block.device, block.address), block.address + block.bytes, node));
            self.blocks.last_listed = node;
        }
        self.blocks.ends.sort_unstable();
    }

    fn add_block(&mut self, block: Block) -> Node {
        let node = self.add(None, Class::Block);
        self.scan.blocks.push((node, block));
        self.blocks.nodes.insert((block.device, block.address, block.bytes), node);
        node
    }

    pub(super) fn block_under(&mut self, storage: StorageFacts) -> Option<Node> {
        let StorageFacts { address, bytes, .. } =
            Some(storage).filter(|storage| storage.address != 0 && storage.bytes > 0)?;
        let (device, ends) = (Device::at(storage.device), &self.blocks.ends);
        let around = || {
            let ((owner, _), end, node) =
                ends[ends.partition_point(|entry| entry.0 <= (device, address)).checked_sub(1)?];
            (owner == device && address < end).then_some(node)
        };
        let known = self.blocks.nodes.get(&(device, address, bytes)).copied().or_else(around);
        // One of elbowroom's that is not listed was left out, or made by another thread just now.
        if known.is_some() || !self.blocks.takes_others || devices().owner_of(address).is_some() {
            return known;
        }
        // With no allocator to give a count, what the walk finds is the count.
        let is_counted = self.blocks.ends.is_empty() && device == Device::Cpu && devices().all().next().is_none();
        Some(self.add_block(Block { device, address, bytes, serial: 0, origin: None, is_counted }))
    }
}
