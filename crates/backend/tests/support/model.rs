//! A simple model that the allocator is checked against on the simulated device, operation by operation.

use std::ops::Range;

use elbowroom_backend::{Moment, Simulated};
use elbowroom_core::{Address, Allocator, BlockState, Foreign, Limits, MIB, Page, Refusal, Stream, Tier};

pub const CAPACITY: u64 = 256 * MIB;

/// The last is one that its owner may destroy.
pub const STREAMS: [Stream; 4] =
    [Stream::new(0), Stream::new(1), Stream::new(2), Stream { handle: 3, device: 0, transient: true }];

/// Blocks are named by an index that wraps around the live ones.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Allocate { bytes: u64, stream: usize },
    Free(usize),
    Lend { block: usize, stream: usize },
    Drain(usize),
    EmptyCache,
    ToggleCapture,
    ForeignHolds(u64),
}

#[derive(Clone)]
struct Block {
    address: Address,
    bytes: u64,
    physical: Vec<(Page, Range<u64>)>,
    uses: Vec<Moment>,
}

impl Block {
    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: &Range<u64>, b: &Range<u64>| a.start < b.end && b.start < a.end;
        self.physical.iter().any(|(page, a)| other.physical.iter().any(|(same, b)| page == same && meet(a, b)))
    }
}

pub struct Model {
    pub backend: Simulated,
    pub allocator: Allocator,
    live: Vec<Block>,
    freed: Vec<Block>,
    foreign: u64,
}

impl Model {
    pub fn new(limits: Limits) -> Self {
        let backend = Simulated::new(CAPACITY);
        let allocator = Allocator::new(Box::new(backend.clone()), limits).unwrap();
        Self { backend, allocator, live: Vec::new(), freed: Vec::new(), foreign: 0 }
    }

    pub fn apply(&mut self, operation: Operation) {
        let may_fail = !self.backend.device().failing.is_empty();
        match operation {
            Operation::Allocate { bytes, stream } => self.allocate(bytes, STREAMS[stream], may_fail),
            Operation::Free(_) | Operation::Lend { .. } if self.live.is_empty() => {}
            Operation::Free(index) => {
                let block = self.live.remove(index % self.live.len());
                assert_eq!(self.allocator.free(block.address), Some(block.bytes.next_multiple_of(512)));
                assert_eq!(self.allocator.free(block.address), None, "freed twice");
                self.freed.push(block);
            }
            Operation::Lend { block, stream } => {
                let index = block % self.live.len();
                let block = &mut self.live[index];
                block
                    .uses
                    .push(self.backend.device().launch(STREAMS[stream], block.address..block.address + block.bytes));
                assert!(self.allocator.record_stream(block.address, STREAMS[stream]));
            }
            Operation::Drain(stream) => self.backend.device().drain(STREAMS[stream]),
            Operation::EmptyCache => assert!(self.allocator.empty_cache().is_ok() || may_fail),
            Operation::ToggleCapture => self.set_capturing(!self.allocator.is_capturing()),
            Operation::ForeignHolds(wanted) => {
                let room = self
                    .allocator
                    .limits()
                    .budget
                    .unwrap_or(CAPACITY)
                    .saturating_sub(self.allocator.counters().reserved.current);
                self.foreign = wanted.min(self.foreign + room);
                self.allocator.set_foreign(Foreign { reserved: self.foreign, ..Foreign::default() });
            }
        }
        self.check();
    }

    /// Frees everything on a healthy device, which must then hold nothing.
    pub fn finish(mut self) {
        self.backend.device().failing = 0..0;
        self.set_capturing(false);
        while !self.live.is_empty() {
            self.apply(Operation::Free(0));
        }
        self.apply(Operation::EmptyCache);
        assert_eq!(self.backend.device().resources(), [0, 0, 0], "pages, mappings or events leaked");
        assert_eq!(self.allocator.counters().reserved.current, self.foreign);
        assert_eq!(self.allocator.counters().all().pending.bytes, 0);
    }

    fn set_capturing(&mut self, capturing: bool) {
        if capturing {
            self.allocator.begin_capture()
        } else {
            self.allocator.end_capture()
        }
        self.backend.device().capturing = capturing;
    }

    fn allocate(&mut self, bytes: u64, stream: Stream, may_fail: bool) {
        let address = match self.allocator.allocate(bytes, stream) {
            Err(Refusal::Full(shortfall)) => {
                // Each live block can strand the rest of a page at each of its few ends.
                let stranded = (self.live.len() as u64 * 4 + 2) * 2 * MIB + CAPACITY / 32;
                let limit = self.allocator.limits().budget.unwrap_or(CAPACITY);
                let is_honest = shortfall.live + self.foreign + bytes + stranded > limit;
                assert!(is_honest || may_fail || self.allocator.is_capturing(), "refused with room: {shortfall:?}");
                self.allocator.allocate_spilled(bytes, stream)
            }
            result => result,
        };
        let address = match address {
            Ok(address) => address,
            Err(refusal) => return assert!(may_fail || matches!(refusal, Refusal::Full(_))),
        };
        assert!(address.is_multiple_of(512));
        let mut device = self.backend.device();
        let mut block = Block { address, bytes, physical: device.physical(address..address + bytes), uses: Vec::new() };
        assert!(!self.live.iter().any(|other| other.overlaps(&block)), "two live blocks share memory");
        for earlier in self.freed.iter().filter(|earlier| earlier.overlaps(&block)) {
            assert!(earlier.uses.iter().all(|&moment| device.follows(stream, moment)), "reused under a running kernel");
        }
        block.uses.push(device.launch(stream, address..address + bytes));
        self.live.push(block);
    }

    fn check(&self) {
        self.allocator.validate();
        let (counters, limits, device) = (self.allocator.counters(), self.allocator.limits(), self.backend.device());
        assert_eq!(counters.all().live.current, self.live.iter().map(|block| block.bytes).sum());
        assert_eq!(
            counters.all().allocated.current,
            self.live.iter().map(|block| block.bytes.next_multiple_of(512)).sum()
        );
        assert_eq!(counters.all().blocks.current, self.live.len() as u64);
        assert_eq!(counters.reserved.current - self.foreign, CAPACITY - device.available[Tier::Device as usize]);
        assert!(counters.reserved.peak <= limits.budget.unwrap_or(u64::MAX), "the budget was passed");
        assert!(u64::MAX / 2 - device.available[Tier::Spill as usize] <= limits.spill, "the spill limit was passed");
        let parts = self.live.iter().flat_map(|block| &block.physical);
        let spilled = parts.filter(|(page, _)| page.tier == Tier::Spill).map(|(_, part)| part.end - part.start);
        assert_eq!(counters.spilled.current, spilled.sum());
        for block in &self.live {
            assert_eq!(device.physical(block.address..block.address + block.bytes), block.physical, "a block moved");
        }
        let listed = self.allocator.segments().into_iter().flat_map(|segment| segment.blocks);
        assert_eq!(listed.filter(|block| block.state == BlockState::Live).count(), self.live.len());
    }
}
