//! Explores thread schedules. Run with `--features shuttle`.
#![cfg(feature = "shuttle")]

use std::time::Duration;

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, CollectionOutcome, GIB, Limits, MIB, Manager, NoHandler, OutOfMemoryHandler, Request, SharedManager,
    Stopped, Stream,
};
use shuttle::{
    Runner,
    scheduler::{PctScheduler, RandomScheduler},
    sync::{Arc, Mutex},
    thread,
};

const BUDGET: u64 = 16 * MIB;
const GARBAGE: u64 = 12 * MIB;

struct Process {
    allocator: SharedManager,
    /// Blocks that only a collection frees, under a lock that stands for the GIL.
    garbage: Mutex<Vec<Address>>,
}

impl OutOfMemoryHandler for Process {
    fn trim_stock(&self) {
        self.allocator.lock().set_stock_usage(Default::default());
    }

    fn may_collect(&self) -> bool {
        true
    }

    fn garbage(&self, _: u64) -> u64 {
        self.garbage.lock().unwrap().len() as u64 * GARBAGE
    }
}

impl Process {
    /// Between operators. Finalizers free and allocate with the GIL held.
    fn collect(&self) {
        let mut garbage = self.garbage.lock().unwrap();
        let freed = garbage.len() as u64 * GARBAGE;
        for block in garbage.drain(..) {
            self.allocator.lock().free(block).unwrap();
            if let Ok(scratch) = self.allocator.allocate(Request::new(512, Stream::new(9)), &NoHandler) {
                self.allocator.lock().free(scratch).unwrap();
            }
        }
        let settlement = self.allocator.lock().settle(freed, Duration::ZERO, Some(Stopped::Framework)).unwrap();
        assert!(!matches!(settlement, CollectionOutcome::Refused(_)));
    }
}

fn scenario(spill: u64) {
    let limits = Limits { budget: Some(BUDGET), cap: None, spill };
    let mut allocator = Manager::new(Box::new(Simulated::new(GIB)), limits).unwrap();
    allocator.set_stock_usage(elbowroom_core::StockUsage { reserved: 2 * MIB, ..Default::default() });
    let garbage = Mutex::new(vec![allocator.allocate(Request::new(GARBAGE, Stream::new(0))).unwrap()]);
    let process = Arc::new(Process { allocator: SharedManager::new(allocator), garbage });
    let worker = |handle| {
        let process = process.clone();
        thread::spawn(move || {
            // The live blocks always fit, so garbage must never cause a failure.
            let first = process.allocator.allocate(Request::new(4 * MIB, Stream::new(handle)), &*process).unwrap();
            let is_borrowing = process.allocator.lock().garbage().is_borrowing();
            if is_borrowing {
                process.collect();
            }
            process.allocator.lock().record_stream(first, Stream::new(handle + 1));
            let _gil = process.garbage.lock().unwrap();
            process.allocator.lock().free(first).unwrap();
        })
    };
    let workers = [0, 1, 2].map(worker);
    process.allocator.lock().empty_cache().unwrap();
    workers.into_iter().for_each(|worker| worker.join().unwrap());
    let allocator = process.allocator.lock();
    allocator.validate();
    assert!(allocator.counters().reserved.peak <= BUDGET && allocator.counters().failures == 0);
}

#[test]
fn no_schedule_deadlocks_fails_or_passes_the_budget() {
    for spill in [0, 64 * MIB] {
        Runner::new(RandomScheduler::new_from_seed(1, 3000), Default::default()).run(move || scenario(spill));
        Runner::new(PctScheduler::new_from_seed(1, 4, 3000), Default::default()).run(move || scenario(spill));
    }
}
