//! A simple model that the allocator is checked against, operation by operation.
//!
//! Each block is filled with its own number. The simulated device panics if memory is written or read out of order, so
//! finding that number again shows that the block was neither shared, reused too soon nor lost in a move.
//!
//! The program that it plays is one that is correct on the stock allocator, and no more careful than that: it reads
//! blocks on other streams and tells nobody, and has only the block's own stream wait for such a read.

use std::{collections::HashMap, ops::Range, sync::Mutex};

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, BlockState, Exposure, Fault, Limits, MIB, Manager, Page, Refusal, Request, Roles, Seal, StockUsage,
    Stopped, Storages, Stream, Tier,
};

pub const CAPACITY: u64 = 256 * MIB;

/// The last is one that its owner may destroy.
pub const STREAMS: [Stream; 4] =
    [Stream::new(0), Stream::new(1), Stream::new(2), Stream { handle: 3, device: 0, transient: true }];

/// Another device's, which use blocks and make none.
pub const PEER_STREAMS: [Stream; 2] =
    [Stream { handle: 4, device: 1, transient: false }, Stream { handle: 5, device: 1, transient: true }];

/// The allocator never hears of it.
const UNKNOWN_STREAM: Stream = Stream::new(6);

const EXPOSURES: [Exposure; 4] = [Exposure::Address, Exposure::Exported, Exposure::Captured, Exposure::Registered];

/// A `usize` names a block by an index that wraps around the live ones, and a `u64` picks some by its bits.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Allocate {
        bytes: u64,
        stream: usize,
    },
    Free(usize),
    RecordStream {
        block: usize,
        stream: usize,
    },
    RecordPeerStream {
        block: usize,
        stream: usize,
    },
    /// On one of `STREAMS` or, with `None`, on one that never allocates.
    ReadUnannounced {
        block: usize,
        stream: Option<usize>,
    },
    Expose {
        block: usize,
        degree: usize,
    },
    /// Uses a saved block with no backward pass.
    Touch {
        block: usize,
        stream: usize,
    },
    ToggleOldDriver,
    Drain(usize),
    EmptyCache,
    ToggleCapture,
    StockHolds(u64),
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
    unsafe fn repoint(&self, number: u64, to: Address) -> bool {
        // The program reaches some saved tensors again after they were sealed.
        !number.is_multiple_of(7) && self.0.lock().unwrap().insert(number, to).is_some()
    }
}

fn seal(storages: &'static dyn Storages, ticket: u64) -> Seal {
    // SAFETY: these storages are only numbers in a table.
    unsafe { Seal::new(storages, ticket) }
}

#[derive(Clone, Copy)]
struct Block {
    number: u64,
    bytes: u64,
    stream: Stream,
    /// Its serial number, once it has been saved.
    saved: Option<u64>,
    is_sealed: bool,
    exposure: Exposure,
}

fn stopped(bits: u64) -> Stopped {
    [Stopped::Nobody, Stopped::Framework, Stopped::Everybody, Stopped::Everybody][(bits >> 62) as usize]
}

pub struct Model {
    pub backend: Simulated,
    pub allocator: Manager,
    live: Vec<Block>,
    pointers: &'static Pointers,
    /// Unannounced reads: the block's number, its own stream, and the reader.
    reads: Vec<(u64, Stream, Stream)>,
    stock: u64,
    others: u64,
    has_peer: bool,
}

impl Model {
    pub fn new(limits: Limits) -> Self {
        let backend = Simulated::new(CAPACITY);
        let allocator = Manager::new(Box::new(backend.clone()), limits).unwrap();
        Self {
            backend,
            allocator,
            live: Vec::new(),
            pointers: Box::leak(Box::default()),
            reads: Vec::new(),
            stock: 0,
            others: 0,
            has_peer: false,
        }
    }

    pub fn apply(&mut self, operation: Operation) {
        let fixed = (!self.is_broken()).then(|| self.fixed_blocks(operation));
        let result = self.perform(operation);
        let is_refused_move =
            matches!(operation, Operation::Park(_) | Operation::Resume(_)) && self.allocator.is_capturing();
        assert!(result.is_ok() || self.may_fail() || is_refused_move, "{result:?}");
        if !self.is_broken() {
            self.check();
            for (block, address, pages) in fixed.into_iter().flatten() {
                assert_eq!(self.range(block).start, address, "a block that the program holds changed its address");
                assert!(
                    pages.is_none_or(|pages| pages == self.backend.device().physical(self.range(block))),
                    "it moved"
                );
            }
        }
    }

    /// The blocks that must keep their address, with their pages if they must keep those too.
    #[expect(clippy::type_complexity)]
    fn fixed_blocks(&self, operation: Operation) -> Vec<(Block, Address, Option<Vec<(Page, Range<u64>)>>)> {
        let may_move = |exposure| match operation {
            Operation::Park(_) | Operation::Resume(_) => exposure <= Exposure::Exported,
            Operation::EndStep(bits) => match stopped(bits) {
                Stopped::Nobody => false,
                Stopped::Framework => exposure == Exposure::Private,
                Stopped::Everybody => exposure <= Exposure::Address,
            },
            _ => false,
        };
        let fixed = |&block: &Block| {
            let pages = (!may_move(block.exposure)).then(|| self.backend.device().physical(self.range(block)));
            (block, self.range(block).start, pages)
        };
        self.live
            .iter()
            .filter(|block| !block.is_sealed && !matches!(operation, Operation::Free(_)))
            .map(fixed)
            .collect()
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
        assert_eq!(self.allocator.counters().reserved.current, self.stock);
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
            | Operation::RecordStream { .. }
            | Operation::RecordPeerStream { .. }
            | Operation::ReadUnannounced { .. }
            | Operation::Expose { .. }
            | Operation::Touch { .. }
            | Operation::Save(_)
            | Operation::Recall { .. }
                if count == 0 => {}
            Operation::Free(index) => {
                let block = self.live.remove(index % count);
                self.read(block, block.stream);
                assert_eq!(self.allocator.free(self.range(block).start), Some(block.bytes.next_multiple_of(512)));
                assert_eq!(self.allocator.free(self.range(block).start), None, "freed twice");
            }
            Operation::RecordStream { block, stream } => {
                self.use_on_another_stream(self.live[block % count], STREAMS[stream])
            }
            Operation::RecordPeerStream { block, stream } => {
                if !self.has_peer {
                    self.allocator.add_peer(1)?;
                    self.has_peer = true;
                }
                self.use_on_another_stream(self.live[block % count], PEER_STREAMS[stream]);
            }
            Operation::OthersHold(wanted) => {
                let available = &mut self.backend.device().available[Tier::Device as usize];
                let unowned = *available + self.others;
                self.others = wanted.min(unowned);
                *available = unowned - self.others;
            }
            Operation::ReadUnannounced { block, stream } => {
                let (block, reader) =
                    (self.live[block % count], stream.map_or(UNKNOWN_STREAM, |stream| STREAMS[stream]));
                if !block.is_sealed {
                    self.backend.device().order_after(reader, block.stream);
                    self.read(block, reader);
                    self.reads.push((block.number, block.stream, reader));
                }
            }
            Operation::Expose { block, degree } => {
                let (address, block) = (self.range(self.live[block % count]).start, &mut self.live[block % count]);
                (block.exposure, block.is_sealed) = (block.exposure.max(EXPOSURES[degree]), false);
                self.allocator.expose(address, EXPOSURES[degree]);
            }
            Operation::ToggleOldDriver => self.backend.device().lacks_record_all ^= true,
            Operation::Save(index) => {
                let (address, block) = (self.range(self.live[index % count]).start, &mut self.live[index % count]);
                let seal = seal(self.pointers, block.number);
                if !block.is_sealed
                    && let Some(serial) = self.allocator.activations().note_saved(address, block.stream)
                {
                    (block.saved, block.is_sealed) =
                        (Some(serial), self.allocator.activations().seal_saved(serial, seal));
                }
            }
            Operation::Recall { block: index, stream } | Operation::Touch { block: index, stream } => {
                let (block, stream) = (self.live[index % count], STREAMS[stream]);
                self.backend.device().order_after(stream, block.stream);
                self.live[index % count].is_sealed = false;
                let address = self.range(block).start;
                match operation {
                    Operation::Recall { .. } => self.allocator.activations().recall_saved(block.saved, true, stream)?,
                    _ => _ = self.allocator.activations().touch(address, || stream)?,
                }
                self.read(block, stream);
                self.reads.push((block.number, block.stream, stream));
            }
            Operation::Drain(stream) => self.backend.device().drain(STREAMS[stream]),
            Operation::EmptyCache => self.allocator.empty_cache()?,
            Operation::ToggleCapture => self.set_capturing(!self.allocator.is_capturing()),
            Operation::StockHolds(wanted) => {
                let limit = self.allocator.limits().budget.unwrap_or(CAPACITY);
                self.stock = wanted.min(self.stock + limit.saturating_sub(self.allocator.counters().reserved.current));
                self.allocator.set_stock_usage(StockUsage { reserved: self.stock, ..StockUsage::default() });
            }
            Operation::EndPass => _ = self.allocator.end_pass()?,
            Operation::EndStep(bits) if self.allocator.end_step()? => {
                let roles = Roles {
                    hot: self.picked(!bits & bits >> 1),
                    cold: self.picked(bits),
                    fused: self.picked(bits & bits >> 2),
                    idle: self.picked(bits & bits >> 1 & bits >> 2),
                };
                self.allocator.long_lived().rebalance(&roles, stopped(bits))?;
            }
            Operation::EndStep(_) => {}
            Operation::Park(bits) => {
                let (blocks, limit) = (self.picked(bits), self.allocator.limits().spill);
                self.allocator.long_lived().park(Some(&blocks), limit, Exposure::Exported)?;
            }
            Operation::Resume(bits) => {
                let blocks = self.picked(bits);
                self.allocator.long_lived().resume(Some(&blocks), Exposure::Exported)?;
            }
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

    fn use_on_another_stream(&mut self, block: Block, stream: Stream) {
        if !block.is_sealed {
            self.backend.device().order_after(stream, block.stream);
            self.read(block, stream);
            let address = self.range(block).start;
            assert!(self.allocator.record_stream(address, stream));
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
        // The stock allocator may give this stream any block that it has freed.
        let is_due =
            |read: &mut (u64, Stream, Stream)| read.1 == stream && self.live.iter().all(|block| block.number != read.0);
        for (.., reader) in self.reads.extract_if(.., is_due) {
            self.backend.device().order_after(stream, reader);
        }
        let result = match self.allocator.allocate(Request::new(bytes, stream)) {
            Err(Refusal::Full(shortfall)) => {
                // Each live block can strand the rest of a page at each of its few ends.
                let stranded = (self.live.len() as u64 * 4 + 2) * 2 * MIB + CAPACITY / 32;
                let Limits { budget, spill, .. } = self.allocator.limits();
                let room = budget.unwrap_or(CAPACITY).min(CAPACITY - self.others);
                let is_honest = shortfall.live + self.stock + bytes + stranded > room;
                assert!(is_honest || spill > 0 || self.may_fail() || self.allocator.is_capturing(), "{shortfall:?}");
                self.allocator.allocate_spilled(Request::new(bytes, stream))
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
            self.live.push(Block { number, bytes, stream, saved: None, is_sealed: false, exposure: Exposure::Private });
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
            counters.reserved.current - self.stock,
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
