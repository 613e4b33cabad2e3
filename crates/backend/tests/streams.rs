//! Which streams wait for which, and that no wait can outlast a collective.
#![cfg(not(feature = "shuttle"))]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, GIB, Limits, MIB, Manager, NoHandler, Request, Roles, Seal, SharedManager, Stopped, Storages, Stream,
};

const MAIN: Stream = Stream::new(0);
const SIDE: Stream = Stream::new(1);
/// The allocator never hears of it.
const UNKNOWN: Stream = Stream::new(2);

fn gpu(budget: Option<u64>, spill: u64, lacks_record_all: bool) -> (Simulated, SharedManager) {
    let backend = Simulated::new(64 * GIB);
    backend.device().lacks_record_all = lacks_record_all;
    let allocator = Manager::new(Box::new(backend.clone()), Limits { budget, cap: None, spill }).unwrap();
    (backend, SharedManager::new(allocator))
}

fn allocate(allocator: &SharedManager, mib: u64, stream: Stream) -> Address {
    allocator.allocate(Request::new(mib * MIB, stream), &NoHandler).unwrap()
}

struct Activation(AtomicU64);

impl Storages for Activation {
    unsafe fn repoint(&self, _: u64, to: Address) -> bool {
        self.0.store(to, Relaxed);
        true
    }
}

fn seal(storages: &'static dyn Storages, ticket: u64) -> Seal {
    // SAFETY: these storages are only numbers in a table.
    unsafe { Seal::new(storages, ticket) }
}

fn save(allocator: &SharedManager, block: Address) -> (u64, &'static Activation) {
    let (activation, mut allocator) = (&*Box::leak(Box::new(Activation(block.into()))), allocator.lock());
    let serial = allocator.activations().note_saved(block, MAIN).unwrap();
    assert!(allocator.activations().seal_saved(serial, seal(activation, 0)));
    (serial, activation)
}

#[test]
fn a_busy_second_stream_is_waited_on_only_when_memory_is_out() {
    for (budget, waits) in [(None, false), (Some(100 * MIB), true)] {
        let (backend, allocator) = gpu(budget, 0, false);
        let block = allocate(&allocator, 100, MAIN);
        let kernel = backend.device().launch(SIDE, block..block + 1);
        allocator.lock().record_stream(block, SIDE);
        allocator.lock().free(block);
        assert_eq!(allocate(&allocator, 100, MAIN) == block, waits);
        assert_eq!(backend.device().follows(MAIN, kernel), waits);
        assert_eq!(allocator.lock().counters().synchronizations, 0, "the caller was blocked");
    }
}

#[test]
fn another_stream_gets_a_block_only_after_readers_that_announced_nothing() {
    for (spill, lacks_record_all) in [(0, false), (0, true), (GIB, false), (GIB, true)] {
        for (budget, is_reused) in [(None, false), (Some(100 * MIB), true)] {
            let (backend, allocator) = gpu(budget, spill, lacks_record_all);
            let block = allocate(&allocator, 100, MAIN);
            let kernel = backend.device().launch(UNKNOWN, block..block + 1);
            allocator.lock().free(block);
            assert_eq!(allocate(&allocator, 100, SIDE) == block, is_reused);
            assert_eq!(backend.device().follows(SIDE, kernel), is_reused);
        }
    }
}

#[test]
fn an_offload_comes_after_every_reader_and_writer() {
    let external = Stream { handle: 7, device: 1, transient: true };
    for (user, lacks_record_all) in [(UNKNOWN, false), (UNKNOWN, true), (external, false)] {
        let (backend, allocator) = gpu(Some(64 * MIB), GIB, lacks_record_all);
        let block = allocate(&allocator, 64, MAIN);
        backend.device().write(user, block..block + 64 * MIB, 7);
        if user == external {
            allocator.lock().record_stream(block, user);
        }
        let (serial, activation) = save(&allocator, block);
        assert_eq!(allocate(&allocator, 64, MAIN), block);
        backend.device().write(MAIN, block..block + 64 * MIB, 8);
        allocator.lock().free(block);
        allocator.lock().activations().recall_saved(Some(serial), true, SIDE).unwrap();
        let back = activation.0.load(Relaxed);
        assert!(backend.device().holds(SIDE, back..back + 64 * MIB, 7));
    }
}

#[test]
fn a_fetch_comes_after_the_readers_of_the_memory_that_it_takes() {
    for lacks_record_all in [false, true] {
        let (backend, allocator) = gpu(Some(64 * MIB), GIB, lacks_record_all);
        let (serial, _) = save(&allocator, allocate(&allocator, 64, MAIN));
        let block = allocate(&allocator, 64, MAIN);
        backend.device().write(UNKNOWN, block..block + 64 * MIB, 7);
        allocator.lock().free(block);
        allocator.lock().activations().recall_saved(Some(serial), true, MAIN).unwrap();
        assert_eq!(allocator.lock().activations().saved_address(serial), Some(block));
    }
}

/// The simulated device panics if the caller blocks behind the collective.
#[test]
fn nothing_waits_behind_a_pending_collective_while_it_can_spill() {
    for lacks_record_all in [false, true] {
        let (backend, allocator) = gpu(Some(128 * MIB), GIB, lacks_record_all);
        let [buffer, recorded] = [32, 16].map(|mib| allocate(&allocator, mib, MAIN));
        let (other, saved) = (allocate(&allocator, 16, SIDE), allocate(&allocator, 64, MAIN));
        backend.device().write(MAIN, saved..saved + 64 * MIB, 7);
        let collective = backend.device().launch(UNKNOWN, buffer..buffer + 1);
        backend.device().stalled = Some(collective);
        allocator.lock().record_stream(recorded, UNKNOWN);
        [recorded, other].into_iter().for_each(|block| _ = allocator.lock().free(block));
        for _ in 0..6 {
            let (serial, activation) = save(&allocator, saved);
            let temporaries = [16, 64].map(|mib| allocate(&allocator, mib, MAIN));
            let mut allocator = allocator.lock();
            allocator.free(temporaries[1]);
            allocator.activations().recall_saved(Some(serial), true, MAIN).unwrap();
            assert!(activation.0.load(Relaxed) == saved && backend.device().holds(MAIN, saved..saved + 64 * MIB, 7));
            allocator.end_pass().unwrap();
            if allocator.end_step().unwrap() {
                allocator.long_lived().rebalance(&Roles::default(), Stopped::Everybody).unwrap();
            }
            assert!(!backend.device().follows(MAIN, collective), "the stream that the peer waits for is stuck");
        }
        backend.device().stalled = None;
        let spilled = allocator.lock().counters().spilled.current;
        allocate(&allocator, 32, MAIN);
        assert_eq!(allocator.lock().counters().spilled.current, spilled);
    }
}

#[test]
fn a_view_is_unmapped_only_after_readers_that_announced_nothing() {
    for lacks_record_all in [false, true] {
        let (backend, allocator) = gpu(Some(2 * GIB), 0, lacks_record_all);
        let blocks: Vec<_> = (0..64).map(|_| allocate(&allocator, 32, MAIN)).collect();
        blocks.into_iter().step_by(2).for_each(|block| _ = allocator.lock().free(block));
        for pages in 100..300 {
            let block = allocate(&allocator, 2 * pages, MAIN);
            backend.device().launch(UNKNOWN, block..block + pages * 2 * MIB);
            allocator.lock().free(block);
            if pages % 2 == 0 {
                backend.device().drain(if pages % 8 == 0 { UNKNOWN } else { MAIN });
            }
        }
        let [pages, mappings, _] = backend.device().resources();
        assert!(allocator.lock().counters().moved_bytes > 70 * GIB && mappings < 12 * pages, "{mappings} of {pages}");
    }
}

#[test]
fn a_prefetcher_on_a_full_device_soon_stops_waiting() {
    let (_, allocator) = gpu(Some(1100 * MIB), GIB, false);
    let block = allocate(&allocator, 1100, MAIN);
    allocator.lock().free(block);
    let waits = (0..8).map(|_| {
        let blocks = [allocate(&allocator, 100, SIDE), allocate(&allocator, 1000, MAIN)];
        let mut allocator = allocator.lock();
        blocks.into_iter().for_each(|block| _ = allocator.free(block));
        allocator.counters().synchronizations
    });
    assert_eq!(waits.collect::<Vec<_>>(), [1; 8]);
}

#[test]
fn the_driver_calls_for_each_stream_do_not_grow_with_their_number() {
    for budget in [None, Some(64 * MIB)] {
        let (backend, allocator) = gpu(budget, 0, false);
        for handle in 0..20_000 {
            let block = allocator.allocate(Request::new(512, Stream::new(handle)), &NoHandler).unwrap();
            allocator.lock().free(block);
        }
        assert!(backend.device().calls < 20_000 * 12);
        allocator.lock().empty_cache().unwrap();
        assert_eq!(backend.device().resources(), [0, 0, 0]);
    }
}
