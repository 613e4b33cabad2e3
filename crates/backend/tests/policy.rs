//! Choices that only the simulated device can show: when streams wait, what is mapped, and several devices.
#![cfg(not(feature = "shuttle"))]

use std::time::Duration;

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, Bound, Exposure, Fault, GIB, Limits, MIB, Manager, NoHandler, Refusal, Request, Roles, SharedManager,
    Stopped, Stream,
};

const MAIN: Stream = Stream::new(0);
const SIDE: Stream = Stream::new(1);

fn gpu(budget: Option<u64>) -> (Simulated, Manager) {
    let backend = Simulated::new(64 * GIB);
    (backend.clone(), Manager::new(Box::new(backend), Limits { budget, ..Limits::default() }).unwrap())
}

fn spilling_gpu(budget: Option<u64>) -> (Simulated, Manager) {
    let (backend, mut allocator) = gpu(budget);
    let limits = Limits { spill: GIB, ..allocator.limits() };
    allocator.set_limits(limits).unwrap();
    (backend, allocator)
}

/// Leaves 32 holes of 32 MiB in a heap of 2 GiB.
fn fragment(allocator: &mut Manager) -> Vec<Address> {
    let blocks: Vec<_> = (0..64).map(|_| allocator.allocate(Request::new(32 * MIB, MAIN)).unwrap()).collect();
    blocks.chunks(2).map(|pair| (allocator.free(pair[0]), pair[1]).1).collect()
}

#[test]
fn a_view_is_reused_with_no_driver_call() {
    let (_, mut allocator) = gpu(None);
    fragment(&mut allocator);
    let first = allocator.allocate(Request::new(500 * MIB, MAIN)).unwrap();
    allocator.free(first);
    let calls = allocator.counters().mapping_calls;
    assert_eq!(allocator.allocate(Request::new(500 * MIB, MAIN)), Ok(first));
    assert_eq!((allocator.counters().mapping_calls, allocator.counters().reserved.peak), (calls, 2 * GIB));
}

#[test]
fn idle_views_are_bounded() {
    let (backend, mut allocator) = gpu(Some(2 * GIB));
    fragment(&mut allocator);
    for pages in 100..300 {
        let block = allocator.allocate(Request::new(pages * 2 * MIB, MAIN)).unwrap();
        backend.device().launch(MAIN, block..block + pages * 2 * MIB);
        allocator.free(block);
        if pages % 2 == 0 {
            backend.device().drain(MAIN);
        }
    }
    let [pages, mappings, _] = backend.device().resources();
    assert!(
        allocator.counters().moved_bytes > 70 * GIB && mappings < 7 * pages,
        "{mappings} mappings of {pages} pages"
    );
}

#[test]
fn the_heap_grows_when_mapping_would_dominate_the_run() {
    let calls_after_warm_up = |call_time| {
        let (backend, mut allocator) = gpu(None);
        backend.device().call_time = call_time;
        let mut random = fastrand::Rng::with_seed(1);
        let mut live: Vec<_> =
            (0..512).map(|_| allocator.allocate(Request::new(random.u64(1..16 * MIB), MAIN)).unwrap()).collect();
        let mut churn = |allocator: &mut Manager| {
            for _ in 0..10_000 {
                allocator.free(live.swap_remove(random.usize(..512)));
                live.push(allocator.allocate(Request::new(random.u64(1..16 * MIB), MAIN)).unwrap());
            }
            allocator.counters().mapping_calls
        };
        let warm = churn(&mut allocator);
        churn(&mut allocator) - warm
    };
    assert!(calls_after_warm_up(Duration::from_micros(30)) * 10 < calls_after_warm_up(Duration::ZERO));
}

#[test]
fn a_card_filled_by_another_process_is_named_as_the_limit() {
    let (backend, mut allocator) = gpu(Some(8 * GIB));
    backend.device().available[0] = GIB;
    let Err(Refusal::Full(shortfall)) = allocator.allocate(Request::new(2 * GIB, MAIN)) else { panic!("it fitted") };
    assert_eq!((shortfall.bound, shortfall.available), (Bound::Capacity(64 * GIB), GIB));
    assert!(allocator.allocate(Request::new(GIB, MAIN)).is_ok());
}

#[test]
fn a_lower_budget_gives_idle_pages_back() {
    let (_, mut allocator) = gpu(None);
    fragment(&mut allocator);
    allocator.set_limits(Limits { budget: Some(1500 * MIB), ..Limits::default() }).unwrap();
    assert_eq!(allocator.counters().reserved.current, 1500 * MIB);
    allocator.validate();
}

#[test]
fn each_device_has_its_own_budget_and_may_record_anothers_stream() {
    let [(backend, mut first), (_, mut second)] = [gpu(Some(64 * MIB)), gpu(Some(64 * MIB))];
    let block = first.allocate(Request::new(64 * MIB, MAIN)).unwrap();
    assert!(first.allocate(Request::new(1, MAIN)).is_err() && second.allocate(Request::new(64 * MIB, MAIN)).is_ok());
    first.add_peer(1).unwrap();
    let theirs = Stream { handle: 7, device: 1, transient: false };
    let copy = backend.device().launch(theirs, block..block + 1);
    first.record_stream(block, theirs);
    first.free(block);
    first.allocate(Request::new(MIB, MAIN)).unwrap();
    assert!(backend.device().follows(MAIN, copy));
}

#[test]
fn a_job_spills_while_another_process_has_the_card_and_moves_back_afterwards() {
    let (backend, allocator) = spilling_gpu(None);
    let allocator = SharedManager::new(allocator);
    let taken = std::mem::take(&mut backend.device().available[0]);
    let block = allocator.allocate(Request::new(100 * MIB, MAIN), &NoHandler).unwrap();
    backend.device().write(MAIN, block..block + 100 * MIB, 7);
    let spilled_after_some_steps = || {
        let mut allocator = allocator.lock();
        for _ in 0..4 {
            if allocator.end_step().unwrap() {
                allocator.long_lived().rebalance(&Roles::default(), Stopped::Framework).unwrap();
            }
        }
        allocator.counters().spilled.current
    };
    assert_eq!(spilled_after_some_steps(), 100 * MIB);
    backend.device().available[0] = taken;
    assert_eq!(spilled_after_some_steps(), 0);
    assert!(backend.device().holds(MAIN, block..block + 100 * MIB, 7));
}

#[test]
fn after_a_sticky_error_requests_report_it_and_frees_go_on() {
    for (backend, allocator) in [gpu(Some(64 * MIB)), spilling_gpu(Some(64 * MIB))] {
        let allocator = SharedManager::new(allocator);
        let blocks: Vec<_> =
            (0..2048).map(|_| allocator.allocate(Request::new(32 << 10, MAIN), &NoHandler).unwrap()).collect();
        backend.device().failing = 0..u64::MAX;
        let is_broken = |bytes| {
            matches!(allocator.allocate(Request::new(bytes, MAIN), &NoHandler), Err(Refusal::Fault(Fault::Failed(_))))
        };
        assert!(is_broken(MIB) && is_broken(1 << 50));
        for block in blocks {
            let mut allocator = allocator.lock();
            assert!(allocator.record_stream(block, SIDE) && allocator.free(block).is_some());
        }
        assert!(is_broken(MIB) && allocator.lock().empty_cache().is_err());
        assert_eq!(allocator.lock().counters().failures, 0);
        allocator.lock().validate();
    }
}

#[test]
fn a_shared_block_stays_on_its_pages_until_it_is_freed() {
    let (_, mut allocator) = gpu(Some(2 * GIB));
    fragment(&mut allocator);
    let (neighbour, block) = (
        allocator.allocate(Request::new(512, MAIN)).unwrap(),
        allocator.allocate(Request::new(100 * MIB, MAIN)).unwrap(),
    );
    let (share, offset) = allocator.share(block).unwrap();
    let pages = allocator.shared_pages(share).unwrap();
    assert!(pages.iter().map(|page| page.bytes).sum::<u64>() >= offset + 100 * MIB && allocator.share(1).is_none());
    allocator.long_lived().park(None, 4 * GIB, Exposure::Captured).unwrap();
    assert_eq!((allocator.placement(Some(&[block])), allocator.shared_pages(share)), ([100 * MIB, 0], Ok(pages)));

    allocator.free(block);
    allocator.free(neighbour);
    let later = allocator.allocate(Request::new(100 * MIB, MAIN)).unwrap();
    assert!(allocator.shared_pages(share).is_err());
    allocator.long_lived().park(None, 4 * GIB, Exposure::Captured).unwrap();
    assert_eq!(allocator.placement(Some(&[later])), [0, 100 * MIB]);
    allocator.share(later).unwrap();
    allocator.long_lived().resume(None, Exposure::Captured).unwrap();
    assert_eq!(allocator.placement(Some(&[later])), [0, 100 * MIB]);
}

#[test]
fn a_park_of_several_waves_keeps_the_contents_wherever_it_fails() {
    for call in (1..3000).step_by(97) {
        let (backend, mut allocator) = gpu(None);
        let blocks: Vec<_> = (0..5).map(|_| allocator.allocate(Request::new(GIB, MAIN)).unwrap()).collect();
        blocks.iter().for_each(|&block| backend.device().write(MAIN, block..block + GIB, block));
        // It comes back on the largest pages, so the calls to be tried are few.
        allocator
            .long_lived()
            .park(None, 8 * GIB, Exposure::Captured)
            .and_then(|()| allocator.long_lived().resume(None, Exposure::Captured))
            .unwrap();
        let failing = backend.device().calls + call;
        backend.device().failing = failing..failing + 1;
        let is_parked = allocator.long_lived().park(None, 8 * GIB, Exposure::Captured).is_ok();
        backend.device().failing = 0..0;
        allocator.validate();
        assert!(!is_parked || allocator.placement(None) == [0, 5 * GIB]);
        assert!(blocks.iter().all(|&block| backend.device().holds(MAIN, block..block + GIB, block)), "call {call}");
    }
}

#[test]
fn a_park_goes_on_when_page_tables_run_out_within_a_wave() {
    let (backend, mut allocator) = gpu(None);
    let block = allocator.allocate(Request::new(2 * GIB, MAIN)).unwrap();
    backend.device().write(MAIN, block..block + 2 * GIB, 7);
    allocator
        .long_lived()
        .park(None, 4 * GIB, Exposure::Captured)
        .and_then(|()| allocator.long_lived().resume(None, Exposure::Captured))
        .unwrap();
    let failing = backend.device().calls + 40;
    backend.device().failing = failing..failing + 1;
    backend.device().fail_as_exhausted = true;
    allocator.long_lived().park(None, 4 * GIB, Exposure::Captured).unwrap();
    allocator.validate();
    assert!(allocator.placement(None) == [0, 2 * GIB] && backend.device().holds(MAIN, block..block + 2 * GIB, 7));
}

#[test]
fn only_a_large_move_makes_pages_of_twice_the_largest_size() {
    for (bytes, page_bytes) in [(GIB / 2, 32 * MIB), (GIB, 64 * MIB), (6 * GIB, 64 * MIB)] {
        let (backend, mut allocator) = gpu(None);
        let block = allocator.allocate(Request::new(bytes, MAIN)).unwrap();
        backend.device().write(MAIN, block..block + bytes, 7);
        for _ in 0..2 {
            allocator
                .long_lived()
                .park(None, 8 * GIB, Exposure::Captured)
                .and_then(|()| allocator.long_lived().resume(None, Exposure::Captured))
                .unwrap();
            assert!(backend.device().physical(block..block + bytes).iter().all(|(page, _)| page.bytes == page_bytes));
        }
        assert!(backend.device().holds(MAIN, block..block + bytes, 7));
    }
}

#[test]
fn chunks_of_mixed_sizes_go_round_the_scratch_addresses() {
    let (backend, mut allocator) = gpu(Some(16 * GIB));
    let mut random = fastrand::Rng::with_seed(4);
    let sizes: Vec<_> = (0..800).map(|_| random.u64(1..=16) * 2 * MIB).collect();
    let blocks: Vec<_> =
        sizes.iter().map(|&bytes| (allocator.allocate(Request::new(bytes, MAIN)).unwrap(), bytes)).collect();
    blocks.iter().for_each(|&(at, bytes)| backend.device().write(MAIN, at..at + bytes, at));
    let every_other: Vec<_> = blocks.iter().step_by(2).map(|block| block.0).collect();
    allocator.long_lived().park(Some(&every_other), 16 * GIB, Exposure::Captured).unwrap();
    assert_eq!(allocator.placement(Some(&every_other))[0], 0);
    allocator.long_lived().resume(None, Exposure::Captured).unwrap();
    assert_eq!(allocator.placement(None)[1], 0);
    assert!(blocks.iter().all(|&(at, bytes)| backend.device().holds(MAIN, at..at + bytes, at)));
}
