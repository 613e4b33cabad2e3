//! Random operations across threads and streams, under pressure. `SOAK_OPERATIONS` says how many.
//!
//! Every block is filled when it is made and checked when it is freed. The bounds on what the allocator may hold do not
//! depend on the number of operations, so a long run finds any drift.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, RwLock},
    thread,
    time::Instant,
};

use elbowroom_core::{
    Address, Backend, Bytes, Exposure, Limits, MIB, Manager, NoHandler, Refusal, Request, Roles, Seal, SharedManager,
    Stopped, Storages, Stream,
};
use fastrand::Rng;

use crate::{
    ledger::{self, Audited, Ledger},
    rigs::Rig,
};

const THREADS: u64 = 4;
const ROUNDS: u64 = 20;
/// The allocator is emptied after this round and after the last, and must then hold the same.
const FIRST_REST: u64 = 4;
/// Upheavals stop the device and make pages, which takes milliseconds, so a long run has no more than this.
const MOST_UPHEAVALS: u64 = 2000;

const LARGEST_BUDGET: u64 = 64 * MIB;
const SPILL_LIMIT: u64 = 96 * MIB;
const PAGES: u64 = (LARGEST_BUDGET + SPILL_LIMIT) / (2 * MIB);
/// What a thread keeps at most. Small blocks are nearly all of the operations, and large ones nearly all of the bytes.
const KEPT: [usize; 2] = [96, 8];
const MOST_SAVED: usize = 4;
const MOST_EXCHANGED: usize = 16;

#[derive(Clone, Copy)]
struct Block {
    address: Address,
    bytes: u64,
    /// Unique, so it also names the storage of a saved block.
    number: u64,
    stream: Stream,
}

impl Block {
    fn pattern(self) -> u8 {
        (self.number % 251) as u8 + 1
    }
}

/// Where each saved block is now.
struct Saved(Mutex<BTreeMap<u64, Address>>);

static SAVED: Saved = Saved(Mutex::new(BTreeMap::new()));

impl Storages for Saved {
    unsafe fn repoint(&self, number: u64, to: Address) -> bool {
        self.0.lock().unwrap().insert(number, to);
        true
    }
}

fn seal(storages: &'static dyn Storages, ticket: u64) -> Seal {
    // SAFETY: these storages are only numbers in a table.
    unsafe { Seal::new(storages, ticket) }
}

struct Soak<R> {
    rig: R,
    allocator: SharedManager,
    /// Orders streams, as a program would with events of its own.
    events: Mutex<Box<dyn Backend>>,
    /// ManagerGuard for writing while live addresses change pages, and for reading by whoever queues work.
    device: RwLock<()>,
    exchange: Mutex<Vec<Block>>,
    upheaval_odds: u64,
}

struct Worker<'a, R> {
    soak: &'a Soak<R>,
    random: Rng,
    /// The last is one that its owner might destroy.
    streams: [Stream; 3],
    /// Small, then large.
    kept: [Vec<Block>; 2],
    /// With their serial numbers, if they may move.
    saved: Vec<(Block, Option<u64>)>,
    last_number: u64,
}

impl<'a, R: Rig> Worker<'a, R> {
    fn new(soak: &'a Soak<R>, seed: u64) -> Self {
        let mut streams = [(); 3].map(|()| soak.rig.new_stream());
        streams[2].transient = true;
        let (random, kept) = (Rng::with_seed(seed), KEPT.map(Vec::with_capacity));
        Self { soak, random, streams, kept, saved: Vec::new(), last_number: seed }
    }

    fn operate(&mut self) {
        if self.random.u64(..self.soak.upheaval_odds) == 0 {
            return self.upheave();
        }
        let _working = self.soak.device.read().unwrap();
        let class = usize::from(self.random.u32(..100) == 0);
        match self.random.u32(..1000) {
            0..2 => self.save(),
            2..4 => self.recall(),
            4..80 => self.use_on_another_stream(class),
            80..110 => self.exchange(class),
            _ if self.random.usize(..KEPT[class]) >= self.kept[class].len() => self.allocate(class),
            _ => self.take(class).into_iter().for_each(|block| self.free(block, block.stream)),
        }
    }

    fn stream(&mut self) -> Stream {
        self.streams[match self.random.u32(..1000) {
            0 => 2,
            1..200 => 1,
            _ => 0,
        }]
    }

    fn take(&mut self, class: usize) -> Option<Block> {
        let index = self.random.choice(0..self.kept[class].len())?;
        Some(self.kept[class].swap_remove(index))
    }

    fn allocate(&mut self, class: usize) {
        let largest = if class == 0 { 1 << self.random.u32(6..15) } else { 6 * MIB };
        let (bytes, stream) = (self.random.u64(1..largest), self.stream());
        let address = match self.soak.allocator.allocate(Request::new(bytes, stream), &NoHandler) {
            Err(Refusal::Full(_)) => return,
            allocated => allocated.unwrap(),
        };
        self.last_number += THREADS;
        let block = Block { address, bytes, number: self.last_number, stream };
        self.soak.rig.fill(stream, address..address + bytes, block.pattern());
        self.kept[class].push(block);
    }

    fn order(&self, stream: Stream, earlier: Stream) {
        if stream != earlier {
            let mut events = self.soak.events.lock().unwrap();
            let event = events.record(earlier).unwrap();
            events.hold(stream, event).unwrap();
            events.recycle(event);
        }
    }

    /// The read is still queued when this returns, so reuse that came too soon would spoil it.
    fn read(&self, block: Block, stream: Stream) {
        self.order(stream, block.stream);
        self.soak.rig.expect(stream, block.address..block.address + block.bytes, block.pattern());
    }

    fn check(&self, block: Block, stream: Stream) {
        self.read(block, stream);
        assert!(self.soak.allocator.lock().record_stream(block.address, stream));
    }

    fn free(&self, block: Block, last_user: Stream) {
        self.check(block, last_user);
        assert!(self.soak.allocator.lock().free(block.address).is_some());
    }

    fn use_on_another_stream(&mut self, class: usize) {
        if let Some(&block) = self.random.choice(&self.kept[class]) {
            let other = self.streams[self.random.usize(..2)];
            self.check(block, other);
        }
    }

    /// Hands a block to another thread, and frees one of theirs.
    fn exchange(&mut self, class: usize) {
        let (given, mut exchange) = (self.take(class), self.soak.exchange.lock().unwrap());
        exchange.extend(given);
        if exchange.len() > MOST_EXCHANGED {
            let block = exchange.swap_remove(self.random.usize(..MOST_EXCHANGED));
            drop(exchange);
            self.free(block, self.streams[0]);
        }
    }

    /// Leaves a large block to the allocator, which may offload it.
    fn save(&mut self) {
        let Some(block) = (self.saved.len() < MOST_SAVED).then(|| self.take(1)).flatten() else { return };
        SAVED.0.lock().unwrap().insert(block.number, block.address);
        // A read that nobody announces, which the move must wait for all the same.
        self.read(block, self.streams[1]);
        let mut allocator = self.soak.allocator.lock();
        let serial = allocator.activations().note_saved(block.address, block.stream);
        serial
            .into_iter()
            .for_each(|serial| _ = allocator.activations().seal_saved(serial, seal(&SAVED, block.number)));
        self.saved.push((block, serial));
    }

    fn recall(&mut self) {
        let Some((block, serial)) = self.saved.pop() else { return };
        // As a program must, before the block can be freed.
        self.order(block.stream, self.streams[1]);
        let mut allocator = self.soak.allocator.lock();
        allocator.activations().recall_saved(serial, true, block.stream).unwrap();
        serial.into_iter().for_each(|serial| _ = allocator.activations().forget_saved(serial));
        allocator.activations().take_changed_saved();
        drop(allocator);
        let address = SAVED.0.lock().unwrap().remove(&block.number).unwrap();
        self.kept[1].push(Block { address, ..block });
    }

    fn some_blocks(&mut self) -> Vec<Address> {
        self.kept.iter().flatten().filter(|_| self.random.bool()).map(|block| block.address).collect()
    }

    fn upheave(&mut self) {
        let Soak { allocator, device, .. } = self.soak;
        let choice = self.random.u32(..16);
        let _alone = (choice >= 9).then(|| device.write().unwrap());
        let mut allocator = allocator.lock();
        match choice {
            0..4 => {
                let spill = if self.random.u32(..5) == 0 { 0 } else { SPILL_LIMIT };
                let budget = Some(self.random.u64(LARGEST_BUDGET / 3..=LARGEST_BUDGET));
                allocator.set_limits(Limits { budget, cap: None, spill })
            }
            4..7 => allocator.end_pass().map(drop),
            7..9 => allocator.empty_cache(),
            9..11 => allocator.end_step().and_then(|_| {
                let [hot, cold, fused, idle] = [(); 4].map(|()| self.some_blocks());
                let roles = Roles { hot, cold, fused, idle };
                allocator.long_lived().rebalance(&roles, Stopped::Everybody).map(drop)
            }),
            11 => allocator.backend().prepare_for_fork(),
            12 => allocator.long_lived().park(None, SPILL_LIMIT, Exposure::Captured),
            13 => allocator.long_lived().park(Some(&self.some_blocks()), SPILL_LIMIT, Exposure::Captured),
            14 => allocator.long_lived().resume(Some(&self.some_blocks()), Exposure::Captured),
            _ => allocator.long_lived().resume(None, Exposure::Captured),
        }
        .unwrap();
    }

    fn free_everything(&mut self) {
        while !self.saved.is_empty() {
            self.recall();
        }
        let exchanged = std::mem::take(&mut *self.soak.exchange.lock().unwrap());
        let blocks: Vec<_> = self.kept.iter_mut().flat_map(|kept| kept.drain(..)).chain(exchanged).collect();
        blocks.into_iter().for_each(|block| self.free(block, block.stream));
    }
}

/// What the process holds once the allocator is empty.
#[derive(Debug)]
struct Rest {
    heap_bytes: usize,
    descriptors: usize,
}

fn rest<R: Rig>(soak: &Soak<R>, workers: &mut [Worker<R>], ledger: &Mutex<Ledger>) -> Rest {
    workers.iter_mut().for_each(Worker::free_everything);
    soak.rig.settle();
    let mut allocator = soak.allocator.lock();
    allocator.empty_cache().unwrap();
    allocator.validate();
    let counters = allocator.counters();
    assert_eq!((counters.reserved.current, counters.spilled.current, counters.all().pending.bytes), (0, 0, 0));
    assert_eq!(ledger.lock().unwrap().held, [0; 3], "pages, mappings or events leaked");
    Rest { heap_bytes: ledger::heap_bytes(), descriptors: ledger::descriptors() }
}

pub fn nothing_drifts_in_a_soak<R: Rig>() {
    let operations: u64 = std::env::var("SOAK_OPERATIONS").map_or(40_000, |text| text.parse().expect("a whole number"));
    let (rig, ledger, start) = (R::default(), Arc::<Mutex<Ledger>>::default(), Instant::now());
    let limits = Limits { budget: Some(LARGEST_BUDGET / 2), cap: None, spill: SPILL_LIMIT };
    let soak = Soak {
        allocator: SharedManager::new(Manager::new(Box::new(Audited(rig.backend(), ledger.clone())), limits).unwrap()),
        events: Mutex::new(rig.backend()),
        rig,
        device: RwLock::default(),
        exchange: Mutex::default(),
        upheaval_odds: (operations / MOST_UPHEAVALS).max(400),
    };
    let mut workers: Vec<_> = (0..THREADS).map(|seed| Worker::new(&soak, seed)).collect();
    let (heap_at_start, mut rests) = (ledger::heap_bytes(), Vec::new());
    for round in 1..=ROUNDS {
        thread::scope(|scope| {
            for worker in &mut workers {
                scope.spawn(|| (0..operations / ROUNDS / THREADS).for_each(|_| worker.operate()));
            }
        });
        soak.rig.settle();
        let allocator = soak.allocator.lock();
        allocator.validate();
        let (heap_bytes, mappings) = (ledger::heap_bytes(), ledger::kernel_mappings(&allocator.addresses()));
        assert!(heap_bytes < heap_at_start + (4 << 20), "the heap has grown from {heap_at_start} to {heap_bytes}");
        assert!(mappings as u64 <= 8 * PAGES, "the kernel has {mappings} mappings");
        drop(allocator);
        if round == FIRST_REST || round == ROUNDS {
            rests.push(rest(&soak, &mut workers, &ledger));
        }
    }

    let counters = *soak.allocator.lock().counters();
    let Ledger { most_held: [pages, mappings, events], reach, spill_pages_made, .. } = ledger.lock().unwrap().clone();
    let [stitched, overflowed, offloaded, relocated] = [
        counters.moved_bytes,
        counters.overflow_bytes,
        counters.streamed_bytes,
        counters.spill_moved_bytes - counters.streamed_bytes,
    ]
    .map(Bytes);
    println!(
        "{operations} operations in {:.1?}: {stitched} stitched, {overflowed} spilled, {offloaded} offloaded and \
         fetched, {relocated} relocated, {} refusals, {} mapping calls, {spill_pages_made} spill pages made\n\
         at most {pages} pages, {mappings} mappings, {events} events and {} of addresses; {rests:?}",
        start.elapsed(),
        counters.failures,
        counters.mapping_calls,
        Bytes(reach),
    );
    assert!([stitched, overflowed, offloaded, relocated].iter().all(|bytes| bytes.0 > 0), "the run was too tame");
    assert!(counters.reserved.peak <= LARGEST_BUDGET, "the budget was passed");
    // On the host, relocating takes one page as a buffer.
    assert!(pages <= PAGES + 1 && mappings <= 8 * PAGES && events <= 4096 && reach <= 8 * PAGES * 2 * MIB);
    // Tables keep the capacity that their fullest moment needed.
    assert!(rests[1].heap_bytes <= rests[0].heap_bytes + (256 << 10), "the heap has drifted");
    // The host keeps its spill file, unless a fork has retired it.
    assert!(rests[1].descriptors <= rests[0].descriptors + 1, "descriptors have drifted");
}
