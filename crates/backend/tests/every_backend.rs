//! One suite, run against each backend.
#![cfg(not(feature = "shuttle"))]

#[path = "support/ledger.rs"]
mod ledger;
#[path = "support/rigs.rs"]
mod rigs;
#[path = "support/soak.rs"]
mod soak;

use std::{
    ops::Range,
    sync::{Mutex, RwLock},
    thread,
};

use elbowroom_core::{
    Address, Bound, Exposure, Limits, MIB, Manager, NoHandler, Refusal, Request, SharedManager, Stream,
};
use rigs::{CudaRig, HostRig, OldCudaRig, Rig, SimulatedRig};
use soak::nothing_drifts_in_a_soak;

struct Bench<R> {
    rig: R,
    allocator: SharedManager,
    stream: Stream,
}

/// A block with a pattern in it.
struct Filled {
    range: Range<Address>,
    pattern: u8,
    stream: Stream,
}

impl<R: Rig> Bench<R> {
    fn new(budget: Option<u64>, spill: u64) -> Self {
        let rig = R::default();
        let allocator = SharedManager::new(Manager::new(rig.backend(), Limits { budget, cap: None, spill }).unwrap());
        Self { stream: rig.new_stream(), rig, allocator }
    }

    fn try_fill(&self, bytes: u64, stream: Stream) -> Result<Filled, Refusal> {
        let address = self.allocator.allocate(Request::new(bytes, stream), &NoHandler)?;
        assert!(address.is_multiple_of(self.allocator.lock().geometry().alignment));
        let block = Filled { range: address..address + bytes, pattern: (address / 64 % 251 + bytes % 5) as u8, stream };
        self.rig.fill(stream, block.range.clone(), block.pattern);
        Ok(block)
    }

    fn fill(&self, bytes: u64) -> Filled {
        self.try_fill(bytes, self.stream).unwrap()
    }

    fn check(&self, block: &Filled) {
        assert!(self.rig.holds(block.stream, block.range.clone(), block.pattern), "a block lost its contents");
    }

    fn free(&self, block: Filled) {
        self.check(&block);
        assert!(self.allocator.lock().free(block.range.start).is_some());
    }

    /// Fills 60 MiB, and frees every other block. Returns the rest.
    fn fragment(&self) -> Vec<Filled> {
        let blocks: Vec<_> = (0..6).map(|_| (self.fill(5 * MIB + 512), self.fill(5 * MIB - 512))).collect();
        blocks.into_iter().map(|(dropped, kept)| (self.free(dropped), kept).1).collect()
    }

    fn finish(self, blocks: impl IntoIterator<Item = Filled>) {
        blocks.into_iter().for_each(|block| self.free(block));
        let mut allocator = self.allocator.lock();
        allocator.empty_cache().unwrap();
        allocator.validate();
        let counters = allocator.counters();
        assert_eq!((counters.reserved.current, counters.spilled.current, counters.all().pending.bytes), (0, 0, 0));
    }
}

fn scattered_pages_serve_one_large_block<R: Rig>() {
    let bench = Bench::<R>::new(Some(60 * MIB), 0);
    let kept = bench.fragment();
    for _ in 0..3 {
        bench.free(bench.fill(22 * MIB + 100));
    }
    let large = bench.fill(23 * MIB);
    let counters = *bench.allocator.lock().counters();
    assert!(counters.moved_bytes > 0 && counters.reserved.peak == 60 * MIB);
    bench.finish(kept.into_iter().chain([large]));
}

fn a_refusal_gives_the_figures_and_leaves_the_allocator_usable<R: Rig>() {
    let bench = Bench::<R>::new(Some(32 * MIB), 0);
    let first = bench.fill(20 * MIB);
    for bytes in [13 * MIB, 1 << 50, u64::MAX] {
        let Err(Refusal::Full(shortfall)) = bench.try_fill(bytes, bench.stream) else { panic!("{bytes} fitted") };
        assert_eq!((shortfall.requested, shortfall.live, shortfall.bound), (bytes, 20 * MIB, Bound::Budget(32 * MIB)));
    }
    let second = bench.fill(12 * MIB);
    bench.finish([first, second]);
}

fn an_absurd_request_reserves_nothing<R: Rig>() {
    let bench = Bench::<R>::new(None, 64 * MIB);
    assert!(matches!(bench.try_fill(1 << 45, bench.stream), Err(Refusal::Full(_))));
    assert_eq!(bench.allocator.lock().counters().reserved.peak, 0);
}

fn emptying_the_cache_keeps_live_blocks_and_the_gaps_fill_again<R: Rig>() {
    let bench = Bench::<R>::new(None, 0);
    let mut kept = bench.fragment();
    bench.allocator.lock().empty_cache().unwrap();
    assert!(bench.allocator.lock().counters().reserved.current <= 36 * MIB);
    kept.extend([3 * MIB, 30 * MIB, 100].map(|bytes| bench.fill(bytes)));
    bench.finish(kept);
}

fn a_stream_takes_over_the_memory_of_another_only_when_the_heap_cannot_grow<R: Rig>() {
    for (budget, spill, peak) in [(None, 0, 400), (Some(150 * MIB), 0, 150), (Some(150 * MIB), 256 * MIB, 150)] {
        let bench = Bench::<R>::new(budget, spill);
        for _ in 0..4 {
            bench.free(bench.try_fill(100 * MIB, bench.rig.new_stream()).unwrap());
        }
        let counters = *bench.allocator.lock().counters();
        assert!((100 * MIB..=peak * MIB).contains(&counters.reserved.peak) && counters.spilled.peak == 0);
        assert!(budget.is_some() || (counters.reserved.peak, counters.synchronizations) == (peak * MIB, 0));
        bench.finish([]);
    }
}

fn a_reader_that_announces_nothing_is_waited_for_before_another_stream_gets_the_block<R: Rig>() {
    for spill in [0, 256 * MIB] {
        let bench = Bench::<R>::new(Some(32 * MIB), spill);
        let (reader, loader) = (bench.rig.new_stream(), bench.rig.new_stream());
        for _ in 0..8 {
            let block = bench.try_fill(32 * MIB, bench.rig.new_stream()).unwrap();
            bench.check(&block);
            (0..2).for_each(|_| bench.rig.expect(reader, block.range.clone(), block.pattern));
            bench.allocator.lock().free(block.range.start).unwrap();
            let batch = bench.allocator.allocate(Request::new(32 * MIB, loader), &NoHandler).unwrap();
            bench.rig.fill(loader, batch..batch + 32 * MIB, !block.pattern);
            bench.allocator.lock().free(batch).unwrap();
        }
        bench.rig.settle();
        bench.finish([]);
    }
}

fn what_passes_the_budget_spills_up_to_the_limit<R: Rig>() {
    let bench = Bench::<R>::new(Some(16 * MIB), 32 * MIB);
    let blocks = [10 * MIB, 16 * MIB, 1000, 20 * MIB].map(|bytes| bench.fill(bytes));
    let counters = *bench.allocator.lock().counters();
    assert_eq!((counters.reserved.peak, counters.spilled.current), (16 * MIB, 30 * MIB + 1000));
    let Err(Refusal::Full(shortfall)) = bench.try_fill(4 * MIB, bench.stream) else { panic!("the limit was passed") };
    assert_eq!(shortfall.spill_limit, Some(32 * MIB));
    bench.finish(blocks);
}

fn parked_blocks_keep_their_addresses_and_contents<R: Rig>() {
    let bench = Bench::<R>::new(Some(60 * MIB), 0);
    let mut blocks = bench.fragment();
    blocks.extend([21 * MIB + 100, 3000].map(|bytes| bench.fill(bytes)));
    let live = bench.allocator.lock().counters().all().live.current;
    for chosen in [Some(&[blocks[6].range.start][..]), None, None] {
        bench.allocator.lock().long_lived().park(chosen, 128 * MIB, Exposure::Captured).unwrap();
        let counters = *bench.allocator.lock().counters();
        match chosen {
            Some(_) => assert!((10 * MIB..=21 * MIB + 100).contains(&counters.spilled.current)),
            None => assert_eq!((counters.spilled.current, counters.reserved.current), (live, 0)),
        }
        for block in &mut blocks {
            bench.check(block);
            block.pattern = block.pattern.wrapping_add(1);
            bench.rig.fill(block.stream, block.range.clone(), block.pattern);
        }
        bench.allocator.lock().long_lived().resume(chosen, Exposure::Captured).unwrap();
        assert_eq!(bench.allocator.lock().counters().spilled.current, 0);
        bench.allocator.lock().validate();
    }
    bench.finish(blocks);
}

fn blocks_keep_their_patterns_between_threads_and_streams<R: Rig>() {
    for (budget, spill) in [(None, 0), (Some(48 * MIB), 0), (Some(24 * MIB), 256 * MIB)] {
        let bench = Bench::<R>::new(budget, spill);
        let exchange = Mutex::new(Vec::<Filled>::new());
        let work = |seed| {
            let (mut random, stream) = (fastrand::Rng::with_seed(seed), bench.rig.new_stream());
            for round in 0..400 {
                let largest = 1 << random.u32(8..24);
                let filled = bench.try_fill(random.u64(1..largest), stream);
                assert!(filled.is_ok() || (budget.is_some() && spill == 0));
                let mut exchange = exchange.lock().unwrap();
                exchange.extend(filled);
                let Some(index) = (exchange.len() > 30).then(|| random.usize(..exchange.len())) else { continue };
                let block = exchange.swap_remove(index);
                drop(exchange);
                bench.check(&block);
                // Still queued when the block is freed, so reuse that came too soon would be overwritten.
                bench.rig.fill(stream, block.range.clone(), !block.pattern);
                let mut allocator = bench.allocator.lock();
                assert!(
                    allocator.record_stream(block.range.start, stream) && allocator.free(block.range.start).is_some()
                );
                if round % 150 == 149 {
                    allocator.empty_cache().unwrap();
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert!(bench.allocator.lock().counters().reserved.peak <= budget.unwrap_or(u64::MAX));
        bench.finish(exchange.into_inner().unwrap());
    }
}

/// The soak measures the whole process, so it locks this for writing.
static PROCESS: RwLock<()> = RwLock::new(());

macro_rules! on_every_backend {
    ($($lock:ident: [$($test:ident),* $(,)?]),* $(,)?) => {
        on_every_backend!(simulated, SimulatedRig, $($(#[test] $lock $test)*)*);
        on_every_backend!(host, HostRig, $($(#[test] $lock $test)*)*);
        on_every_backend!(cuda, CudaRig, $($(#[test] #[ignore = "needs an NVIDIA GPU"] $lock $test)*)*);
        on_every_backend!(old_cuda, OldCudaRig, $($(#[test] #[ignore = "needs an NVIDIA GPU"] $lock $test)*)*);
    };
    ($backend:ident, $rig:ident, $($(#[$attribute:meta])+ $lock:ident $test:ident)*) => {
        mod $backend {$(
            $(#[$attribute])+
            fn $test() {
                let _process = super::PROCESS.$lock();
                super::$test::<super::$rig>()
            }
        )*}
    };
}

on_every_backend!(
    read: [
        scattered_pages_serve_one_large_block,
        a_refusal_gives_the_figures_and_leaves_the_allocator_usable,
        an_absurd_request_reserves_nothing,
        emptying_the_cache_keeps_live_blocks_and_the_gaps_fill_again,
        a_stream_takes_over_the_memory_of_another_only_when_the_heap_cannot_grow,
        a_reader_that_announces_nothing_is_waited_for_before_another_stream_gets_the_block,
        what_passes_the_budget_spills_up_to_the_limit,
        parked_blocks_keep_their_addresses_and_contents,
        blocks_keep_their_patterns_between_threads_and_streams,
    ],
    write: [nothing_drifts_in_a_soak],
);
