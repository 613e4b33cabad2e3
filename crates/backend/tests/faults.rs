//! Garbage on a full device, many live blocks, and a panic under the lock.
#![cfg(not(feature = "shuttle"))]

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use elbowroom_backend::Simulated;
use elbowroom_core::{
    CollectionOutcome, Exposure, GIB, Limits, MIB, Manager, NoHandler, OutOfMemoryHandler, Refusal, Request, Roles,
    SharedManager, Stopped, Stream,
};

const MAIN: Stream = Stream::new(0);

fn gpu(spill: u64) -> (Simulated, SharedManager) {
    let backend = Simulated::new(64 * GIB);
    let limits = Limits { budget: Some(64 * MIB), cap: None, spill };
    (backend.clone(), SharedManager::new(Manager::new(Box::new(backend), limits).unwrap()))
}

#[derive(Default)]
struct Collector {
    garbage: u64,
    has_spilled: Cell<bool>,
}

impl OutOfMemoryHandler for Collector {
    fn may_collect(&self) -> bool {
        true
    }

    fn garbage(&self, _: u64) -> u64 {
        self.garbage
    }

    fn spilled(&self) {
        self.has_spilled.set(true);
    }
}

#[test]
fn a_request_that_garbage_keeps_out_borrows_and_moves_back_after_the_collection() {
    for spill in [0, 2 * MIB, GIB] {
        let ((backend, allocator), collector) = (gpu(spill), Collector { garbage: 40 * MIB, ..Collector::default() });
        let [garbage, block] = [(); 2].map(|()| allocator.allocate(Request::new(40 * MIB, MAIN), &collector).unwrap());
        backend.device().write(MAIN, block..block + 40 * MIB, 7);
        let mut allocator = allocator.lock();
        allocator.free(garbage);
        assert_eq!(allocator.settle(40 * MIB, Duration::ZERO, Some(Stopped::Framework)), Ok(CollectionOutcome::Fitted));
        let counters = *allocator.counters();
        assert_eq!((counters.spilled.peak, counters.reserved.peak, counters.collections), (0, 64 * MIB, 1));
        assert!(backend.device().holds(MAIN, block..block + 40 * MIB, 7) && !collector.has_spilled.get());
        assert!(!allocator.end_pass().unwrap() && !allocator.long_lived().is_under_pressure());
    }
}

#[test]
fn a_request_is_refused_if_there_is_too_little_garbage_or_it_survives() {
    for (garbage, may_borrow) in [(8 * MIB, false), (40 * MIB, true)] {
        let ((_, allocator), collector) = (gpu(0), Collector { garbage, ..Collector::default() });
        allocator.allocate(Request::new(40 * MIB, MAIN), &collector).unwrap();
        assert_eq!(
            matches!(allocator.allocate(Request::new(40 * MIB, MAIN), &collector), Err(Refusal::Full(_))),
            !may_borrow
        );
        let settlement = allocator.lock().settle(0, Duration::ZERO, Some(Stopped::Framework)).unwrap();
        assert_eq!(matches!(settlement, CollectionOutcome::Refused(_)), may_borrow);
    }
}

#[test]
fn moves_that_visit_many_live_blocks_are_spaced_out() {
    let (backend, allocator) = gpu(GIB);
    backend.device().call_time = Duration::from_micros(1);
    let blocks: Vec<_> =
        (0..200_000).map(|_| allocator.allocate(Request::new(512, MAIN), &NoHandler).unwrap()).collect();
    let mut allocator = allocator.lock();
    let mut reviews = 0;
    for freed in blocks.chunks(4096).take(20) {
        freed.iter().for_each(|&block| _ = allocator.free(block));
        if allocator.end_step().unwrap() {
            reviews += 1;
            allocator.long_lived().rebalance(&Roles::default(), Stopped::Everybody).unwrap();
        }
    }
    assert_eq!(reviews, 1);
    backend.device().calls += 10_000_000;
    assert!(allocator.end_step().unwrap());
}

#[test]
fn a_panic_in_the_middle_of_a_move_poisons_the_lock() {
    let (backend, allocator) = gpu(GIB);
    let block = allocator.allocate(Request::new(MIB, MAIN), &NoHandler).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| panic!("with no lock held"))).is_err() && !allocator.is_poisoned());
    // The simulated device panics at the move's first wait.
    backend.device().capturing = true;
    assert!(
        catch_unwind(AssertUnwindSafe(|| allocator.lock().long_lived().park(None, GIB, Exposure::Private))).is_err()
    );
    assert!(allocator.lock_unless_poisoned().is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| allocator.allocate(Request::new(MIB, MAIN), &NoHandler))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| allocator.lock().free(block))).is_err());
}
