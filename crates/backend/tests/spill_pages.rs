//! When spill pages are made and given back, on the simulated device.
#![cfg(not(feature = "shuttle"))]

use std::time::Duration;

use elbowroom_backend::Simulated;
use elbowroom_core::{Address, Counters, Exposure, GIB, Limits, MIB, Manager, Refusal, Request, Stream, Tier};

const BUDGET: u64 = GIB;
const AHEAD: u64 = 256 * MIB;

struct Job {
    backend: Simulated,
    manager: Manager,
    stream: Stream,
}

impl Job {
    /// Its budget is full, so every further block is spilled.
    fn new(spill: u64) -> Self {
        let (backend, limits) = (Simulated::new(8 * GIB), Limits { budget: Some(BUDGET), cap: None, spill });
        let mut manager = Manager::new(Box::new(backend.clone()), limits).unwrap();
        manager.allocate(Request::new(BUDGET, Stream::new(0))).unwrap();
        Self { backend, manager, stream: Stream::new(7) }
    }

    fn try_spill(&mut self, bytes: u64) -> Result<Address, Refusal> {
        self.manager.allocate_spilled(Request::new(bytes, self.stream))
    }

    fn spill(&mut self, bytes: u64) -> Address {
        self.try_spill(bytes).unwrap()
    }

    /// Spills that many blocks of 64 MiB, and frees them.
    fn step(&mut self, blocks: u64) {
        let blocks: Vec<_> = (0..blocks).map(|_| self.spill(64 * MIB)).collect();
        blocks.into_iter().for_each(|block| _ = self.manager.free(block));
        self.manager.end_step().unwrap();
    }

    fn counters(&self) -> Counters {
        *self.manager.counters()
    }

    /// By the device's own count, with which the summary's figure must agree.
    fn pinned(&self) -> u64 {
        let pinned = u64::MAX / 2 - self.backend.device().available[Tier::Spill as usize];
        assert_eq!(pinned, self.counters().spill_reserved.current);
        self.manager.validate();
        pinned
    }
}

fn allowance(off_device: u64) -> u64 {
    off_device + off_device / 10 + 512 * MIB
}

#[test]
fn the_end_of_the_first_pass_that_does_not_fit_makes_no_spill_pages() {
    let mut job = Job::new(16 * GIB);
    job.spill(64 * MIB);
    assert!(job.manager.end_pass().unwrap());
    assert_eq!(job.pinned(), 64 * MIB + AHEAD);
}

#[test]
fn a_job_that_computes_between_requests_waits_only_for_its_first_spill_pages() {
    let mut job = Job::new(16 * GIB);
    job.backend.device().spill_time_per_mib = Duration::from_micros(250);
    for _ in 0..32 {
        job.spill(128 * MIB);
        job.backend.device().other_time += Duration::from_millis(40);
    }
    assert_eq!(Duration::from_nanos(job.counters().spill_nanos), Duration::from_millis(32));
    assert_eq!(job.pinned(), 4 * GIB + AHEAD);
}

#[test]
fn pages_made_ahead_count_towards_the_limit_and_can_all_be_used() {
    let mut job = Job::new(8 * GIB);
    while job.try_spill(96 * MIB).is_ok() {
        assert!(job.pinned() <= 8 * GIB);
    }
    assert_eq!(job.counters().spilled.current, 8 * GIB / (96 * MIB) * 96 * MIB);
}

#[test]
fn pages_made_ahead_are_released_with_the_others_whichever_call_fails() {
    for (call, empties_the_cache) in (0..60).flat_map(|call| [(call, false), (call, true)]) {
        let mut job = Job::new(16 * GIB);
        let failing = job.backend.device().calls + call;
        job.backend.device().failing = failing..failing + 1;
        let blocks = [(); 3].map(|()| job.try_spill(64 * MIB));
        job.backend.device().failing = 0..0;
        blocks.into_iter().flatten().for_each(|block| _ = job.manager.free(block));
        if empties_the_cache { job.manager.empty_cache() } else { job.manager.release_spill_pages() }.unwrap();
        assert_eq!(job.pinned(), 0, "after a failure at call {call}");
    }
}

#[test]
fn the_pages_of_one_large_step_are_given_back_and_steady_steps_cost_nothing() {
    let mut job = Job::new(16 * GIB);
    job.step(96);
    (0..32).for_each(|_| job.step(16));
    assert!((GIB..=allowance(GIB)).contains(&job.pinned()), "{}", job.pinned());
    let before = job.counters();
    (0..100).for_each(|_| job.step(16));
    let after = job.counters();
    assert_eq!((after.spill_reserved, after.synchronizations), (before.spill_reserved, before.synchronizations));
}

#[test]
fn a_large_step_that_keeps_coming_back_soon_keeps_its_pages() {
    let mut job = Job::new(16 * GIB);
    let made = [(); 6].map(|()| {
        let before = job.counters().spill_reserved.added;
        job.step(48);
        (0..100).for_each(|step| job.step(1 + step % 7));
        job.counters().spill_reserved.added - before
    });
    assert!(made[1] > 0 && made[2..] == [0; 4], "{made:?}");
}

#[test]
fn gaps_between_spilled_blocks_are_used_before_the_allowance_is_passed() {
    let mut job = Job::new(16 * GIB);
    job.spill(MIB);
    for size in 8..24 {
        let block = job.spill(size * 64 * MIB);
        job.spill(size * 64 * MIB / 8);
        job.manager.free(block);
        assert!(job.pinned() <= allowance(job.counters().spilled.peak), "at {size}");
    }
}

#[test]
fn pages_that_cannot_be_given_back_cost_no_wait() {
    let mut job = Job::new(16 * GIB);
    for _ in 0..64 {
        job.spill(2 * MIB);
        job.spill(30 * MIB);
    }
    let large: Vec<_> = job.manager.live_blocks().filter(|block| block.requested == 30 * MIB).collect();
    large.into_iter().for_each(|block| _ = job.manager.free(block.address));
    let before = job.counters().synchronizations;
    (0..64).for_each(|_| job.step(0));
    assert_eq!((job.pinned(), job.counters().synchronizations), (2 * GIB, before));
}

#[test]
fn the_pages_of_a_park_stay_after_resume_while_the_job_is_under_pressure() {
    let mut job = Job::new(16 * GIB);
    job.manager.set_limits(Limits { budget: Some(BUDGET + 2 * GIB), cap: None, spill: 16 * GIB }).unwrap();
    let model = [job.manager.allocate(Request::new(2 * GIB, job.stream)).unwrap()];
    job.manager.long_lived().park(Some(&model), 16 * GIB, Exposure::Captured).unwrap();
    job.manager.long_lived().resume(Some(&model), Exposure::Captured).unwrap();
    (0..64).for_each(|_| job.step(1));
    // The steps' own pages have taken the place of a few.
    assert!(job.pinned() >= 2 * GIB - 64 * MIB, "{}", job.pinned());
    job.manager.empty_cache().unwrap();
    assert_eq!(job.pinned(), 0);
}
