//! A simple model that the allocator is checked against, operation by operation.
//!
//! Each block is filled with its own number. The simulated device panics if memory is written or read out of order, so
//! finding that number again shows that the block was neither shared, reused too soon nor lost in a move.

use std::{collections::HashMap, ops::Range, sync::Mutex};

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, Allocator, BlockState, Fault, Foreign, Holder, Limits, MIB, Refusal, Roles, Storages, Stream, Tier,
};

pub const CAPACITY: u64 = 256 * MIB;
const HOLDER: Holder = Holder { object: 1, tensor: 1 };

/// The last is one that its owner may destroy.
pub const STREAMS: [Stream; 4] =
    [Stream::new(0), Stream::new(1), Stream::new(2), Stream { handle: 3, device: 0, transient: true }];

/// Another device's, which use blocks and make none.
pub const PEER_STREAMS: [Stream; 2] =
    [Stream { handle: 4, device: 1, transient: false }, Stream { handle: 5, device: 1, transient: true }];

/// A `usize` names a block by an index that wraps around the live ones, and a `u64` picks some by its bits.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Allocate {
        bytes: u64,
        stream: usize,
    },
    Free(usize),
    Lend {
        block: usize,
        stream: usize,
    },
    LendToPeer {
        block: usize,
        stream: usize,
    },
    Drain(usize),
    EmptyCache,
    ToggleCapture,
    ForeignHolds(u64),
    /// Other processes take this much of the card, as far as it is free.
    OthersHold(u64),
    /// Leaves the block to autograd alone.
    Save(usize),
    Recall {
        block: usize,
        stream: usize,
    },
    EndPass,
    EndStep(u64),
    Park(u64),
    Resume(u64),
}

/// The address of each block, by its number.
#[derive(Default)]
struct Pointers(Mutex<HashMap<u64, Address>>);

impl Storages for Pointers {
    fn exclusive_block(&self, storage: u64, _: &[Holder]) -> Option<Address> {
        // Some saved tensors are held by the program too.
        Some(self.0.lock().unwrap()[&storage]).filter(|_| !storage.is_multiple_of(7))
    }

    fn repoint(&self, storage: u64, to: Address) {
        assert!(!storage.is_multiple_of(7));
        self.0.lock().unwrap().insert(storage, to);
    }
}

#[derive(Clone, Copy)]
struct Block {
    number: u64,
    bytes: u64,
    stream: Stream,
    is_saved: bool,
}

pub struct Model {
    pub backend: Simulated,
    pub allocator: Allocator,
    live: Vec<Block>,
    pointers: &'static Pointers,
    foreign: u64,
    others: u64,
    has_peer: bool,
}

impl Model {
    pub fn new(limits: Limits) -> Self {
        let backend = Simulated::new(CAPACITY);
        let allocator = Allocator::new(Box::new(backend.clone()), limits).unwrap();
        Self {
            backend,
            allocator,
            live: Vec::new(),
            pointers: Box::leak(Box::default()),
            foreign: 0,
            others: 0,
            has_peer: false,
        }
    }

    pub fn apply(&mut self, operation: Operation) {
        let result = self.perform(operation);
        let is_refused_move =
            matches!(operation, Operation::Park(_) | Operation::Resume(_)) && self.allocator.is_capturing();
        assert!(result.is_ok() || self.may_fail() || is_refused_move, "{result:?}");
        if !self.is_broken() {
            self.check();
        }
    }

    /// Frees everything on a healthy device, which must then hold nothing.
    pub fn finish(mut self) {
        self.backend.device().failing = 0..0;
        self.set_capturing(false);
        self.apply(Operation::EmptyCache);
        while !self.live.is_empty() {
            self.apply(Operation::Free(0));
        }
        self.apply(Operation::EmptyCache);
        assert_eq!(self.backend.device().resources(), [0, 0, 0], "pages, mappings or events leaked");
        assert_eq!(self.allocator.counters().reserved.current, self.foreign);
        assert_eq!(self.allocator.counters().all().pending.bytes, 0);
    }

    fn perform(&mut self, operation: Operation) -> Result<(), Fault> {
        let count = self.live.len();
        // Whoever moves live pages must first wait for the other devices.
        if matches!(operation, Operation::Park(_) | Operation::Resume(_) | Operation::EndStep(_)) {
            PEER_STREAMS.into_iter().for_each(|stream| self.backend.device().drain(stream));
        }
        match operation {
            Operation::Allocate { bytes, stream } => self.allocate(bytes, STREAMS[stream])?,
            Operation::Free(_)
            | Operation::Lend { .. }
            | Operation::LendToPeer { .. }
            | Operation::Save(_)
            | Operation::Recall { .. }
                if count == 0 => {}
            Operation::Free(index) => {
                let block = self.live.remove(index % count);
                self.read(block, block.stream);
                self.allocator.forget_saved(block.number, HOLDER);
                assert_eq!(self.allocator.free(self.range(block).start), Some(block.bytes.next_multiple_of(512)));
                assert_eq!(self.allocator.free(self.range(block).start), None, "freed twice");
            }
            Operation::Lend { block, stream } => self.lend(self.live[block % count], STREAMS[stream]),
            Operation::LendToPeer { block, stream } => {
                if !self.has_peer {
                    self.allocator.add_peer(1)?;
                    self.has_peer = true;
                }
                self.lend(self.live[block % count], PEER_STREAMS[stream]);
            }
            Operation::OthersHold(wanted) => {
                let available = &mut self.backend.device().available[Tier::Device as usize];
                let unowned = *available + self.others;
                self.others = wanted.min(unowned);
                *available = unowned - self.others;
            }
            Operation::Save(index) => {
                let block = self.live[index % count];
                if !block.is_saved {
                    let saved = (block.number, HOLDER);
                    self.live[index % count].is_saved =
                        self.allocator.note_saved(self.pointers, saved, self.range(block).start, block.stream);
                }
            }
            Operation::Recall { block, stream } => {
                let (block, stream) = (self.live[block % count], STREAMS[stream]);
                self.backend.device().order_after(stream, block.stream);
                self.allocator.recall_saved(block.number, stream)?;
                if block.is_saved {
                    self.read(block, stream);
                    self.allocator.record_stream(self.range(block).start, stream);
                }
            }
            Operation::Drain(stream) => self.backend.device().drain(STREAMS[stream]),
            Operation::EmptyCache => self.allocator.empty_cache()?,
            Operation::ToggleCapture => self.set_capturing(!self.allocator.is_capturing()),
            Operation::ForeignHolds(wanted) => {
                let limit = self.allocator.limits().budget.unwrap_or(CAPACITY);
                self.foreign =
                    wanted.min(self.foreign + limit.saturating_sub(self.allocator.counters().reserved.current));
                self.allocator.set_foreign(Foreign { reserved: self.foreign, ..Foreign::default() });
            }
            Operation::EndPass => _ = self.allocator.end_pass()?,
            Operation::EndStep(bits) if self.allocator.end_step()? => {
                self.allocator.rebalance(&Roles {
                    hot: self.picked(!bits & bits >> 1),
                    cold: self.picked(bits),
                    idle: self.picked(bits & bits >> 1 & bits >> 2),
                })?;
            }
            Operation::EndStep(_) => {}
            Operation::Park(bits) => self.allocator.park(Some(&self.picked(bits)), self.allocator.limits().spill)?,
            Operation::Resume(bits) => self.allocator.resume(Some(&self.picked(bits)))?,
        }
        Ok(())
    }

    fn may_fail(&self) -> bool {
        !self.backend.device().failing.is_empty()
    }

    /// Every call fails from here on, even those that would put a page back.
    fn is_broken(&self) -> bool {
        let device = self.backend.device();
        device.failing.contains(&device.calls) && device.failing.end > u64::MAX / 4
    }

    fn range(&self, block: Block) -> Range<Address> {
        let address = self.pointers.0.lock().unwrap()[&block.number];
        address..address + block.bytes
    }

    fn picked(&self, bits: u64) -> Vec<Address> {
        self.live
            .iter()
            .filter(|block| bits >> (block.number % 64) & 1 == 1)
            .map(|&block| self.range(block).start)
            .collect()
    }

    fn read(&self, block: Block, stream: Stream) {
        assert!(
            self.is_broken() || self.backend.device().holds(stream, self.range(block), block.number),
            "contents lost"
        );
    }

    fn lend(&mut self, block: Block, stream: Stream) {
        if !block.is_saved {
            self.backend.device().order_after(stream, block.stream);
            self.read(block, stream);
            assert!(self.allocator.record_stream(self.range(block).start, stream));
        }
    }

    fn set_capturing(&mut self, capturing: bool) {
        if capturing {
            self.allocator.begin_capture()
        } else {
            self.allocator.end_capture()
        }
        self.backend.device().capturing = capturing;
    }

    fn allocate(&mut self, bytes: u64, stream: Stream) -> Result<(), Fault> {
        let result = match self.allocator.allocate(bytes, stream) {
            Err(Refusal::Full(shortfall)) => {
                // Each live block can strand the rest of a page at each of its few ends.
                let stranded = (self.live.len() as u64 * 4 + 2) * 2 * MIB + CAPACITY / 32;
                let Limits { budget, spill, .. } = self.allocator.limits();
                let room = budget.unwrap_or(CAPACITY).min(CAPACITY - self.others);
                let is_honest = shortfall.live + self.foreign + bytes + stranded > room;
                assert!(is_honest || spill > 0 || self.may_fail() || self.allocator.is_capturing(), "{shortfall:?}");
                self.allocator.allocate_spilled(bytes, stream)
            }
            result => result,
        };
        let address = match result {
            Ok(address) => address,
            Err(Refusal::Fault(fault)) => return Err(fault),
            Err(Refusal::Full(shortfall)) => {
                assert!(!self.is_broken(), "a broken device was called full");
                assert!(self.allocator.limits().spill < 2048 * MIB || shortfall.live > 1024 * MIB || self.may_fail());
                return Ok(());
            }
        };
        assert!(address.is_multiple_of(512));
        let mut pointers = self.pointers.0.lock().unwrap();
        let number = pointers.len() as u64;
        pointers.insert(number, address);
        if !self.is_broken() {
            self.backend.device().write(stream, address..address + bytes, number);
            self.live.push(Block { number, bytes, stream, is_saved: false });
        } else {
            self.allocator.free(address);
        }
        Ok(())
    }

    fn check(&self) {
        self.allocator.validate();
        let (counters, limits, device) = (self.allocator.counters(), self.allocator.limits(), self.backend.device());
        let sum = |bytes: fn(&Block) -> u64| self.live.iter().map(bytes).sum::<u64>();
        assert_eq!(counters.all().live.current, sum(|block| block.bytes));
        assert_eq!(counters.all().allocated.current, sum(|block| block.bytes.next_multiple_of(512)));
        assert_eq!(counters.all().blocks.current, sum(|_| 1));
        assert_eq!(
            counters.reserved.current - self.foreign,
            CAPACITY - self.others - device.available[Tier::Device as usize]
        );
        assert!(!self.has_peer || self.live.iter().all(|&block| device.is_open_to(1, self.range(block))));
        assert!(counters.reserved.peak <= limits.budget.unwrap_or(u64::MAX), "the budget was passed");
        assert!(u64::MAX / 2 - device.available[Tier::Spill as usize] <= limits.spill, "the spill limit was passed");
        let parts = self.live.iter().flat_map(|&block| device.physical(self.range(block)));
        let spilled = parts.filter(|(page, _)| page.tier == Tier::Spill).map(|(_, part)| part.end - part.start);
        assert_eq!(counters.spilled.current, spilled.sum());
        let listed = self.allocator.segments().into_iter().flat_map(|segment| segment.blocks);
        assert_eq!(listed.filter(|block| block.state == BlockState::Live).count(), self.live.len());
    }
}
