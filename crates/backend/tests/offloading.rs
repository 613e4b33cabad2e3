//! What a training loop that does not fit asks of the simulated device.
#![cfg(not(feature = "shuttle"))]

use std::{cell::Cell, sync::Mutex, time::Duration};

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, GIB, Limits, MIB, Manager, OutOfMemoryHandler, Request, Seal, SharedManager, Storages, Stream,
};

const MAIN: Stream = Stream::new(0);
const LAYERS: usize = 64;

/// Each layer's saved tensor.
#[derive(Default)]
struct Activations(Mutex<Vec<Address>>);

impl Storages for Activations {
    unsafe fn repoint(&self, layer: u64, to: Address) -> bool {
        self.0.lock().unwrap()[layer as usize] = to;
        true
    }
}

fn seal(storages: &'static dyn Storages, ticket: u64) -> Seal {
    // SAFETY: these storages are only numbers in a table.
    unsafe { Seal::new(storages, ticket) }
}

#[derive(Default)]
struct Collector {
    has_old_garbage: Cell<bool>,
    looks: Cell<u32>,
    is_scheduled: Cell<bool>,
}

impl OutOfMemoryHandler for Collector {
    fn may_collect(&self) -> bool {
        true
    }

    fn schedule_collection(&self) {
        self.is_scheduled.set(true);
    }

    fn may_have_garbage(&self, _: Option<u64>) -> bool {
        self.looks.set(self.looks.get() + 1);
        self.has_old_garbage.get()
    }
}

struct Job {
    backend: Simulated,
    allocator: SharedManager,
    activations: &'static Activations,
    collector: Collector,
    is_armed: bool,
    gradient_bytes: u64,
}

impl Job {
    /// Layers of 128 MiB fill its budget.
    fn new() -> Self {
        let (backend, limits) =
            (Simulated::new(64 * GIB), Limits { budget: Some(8 * GIB), cap: None, spill: 16 * GIB });
        let allocator = SharedManager::new(Manager::new(Box::new(backend.clone()), limits).unwrap());
        let (activations, collector) = (Box::leak(Box::default()), Collector::default());
        Self { backend, allocator, activations, collector, is_armed: false, gradient_bytes: 0 }
    }

    fn allocate(&self, bytes: u64) -> Address {
        let block = self.allocator.allocate(Request::new(bytes, MAIN), &self.collector).unwrap();
        if self.collector.is_scheduled.take() {
            self.allocator.lock().settle(0, Duration::from_millis(100), None).unwrap();
        }
        block
    }

    /// The sizes are of each layer's saved tensor and of a temporary at the peak.
    fn step(&mut self, layer_bytes: u64, surge: u64) {
        self.run_a_pass(layer_bytes, surge);
        let gradients = self.allocate(self.gradient_bytes);
        let mut allocator = self.allocator.lock();
        self.is_armed = allocator.end_pass().unwrap();
        allocator.free(gradients);
        allocator.validate();
    }

    /// Returns the serial number of each layer's block, if it is sealed.
    fn forward(&self, layer_bytes: u64) -> Vec<Option<u64>> {
        let mut serials = Vec::new();
        for layer in 0..LAYERS as u64 {
            let block = self.allocate(layer_bytes);
            self.activations.0.lock().unwrap().push(block);
            let mut allocator = self.allocator.lock();
            let serial = self.is_armed.then(|| allocator.activations().note_saved(block, MAIN)).flatten();
            serials.push(
                serial.filter(|&serial| allocator.activations().seal_saved(serial, seal(self.activations, layer))),
            );
        }
        serials
    }

    fn run_a_pass(&self, layer_bytes: u64, surge: u64) {
        let serials = self.forward(layer_bytes);
        let temporary = self.allocate(surge);
        self.allocator.lock().free(temporary);
        for serial in serials.into_iter().rev() {
            let mut allocator = self.allocator.lock();
            allocator.activations().recall_saved(serial, true, MAIN).unwrap();
            allocator.free(self.activations.0.lock().unwrap().pop().unwrap()).unwrap();
        }
    }

    fn collections(&self) -> u64 {
        self.allocator.lock().counters().collections
    }

    fn device_pages(&self) -> u64 {
        self.allocator.lock().counters().segments.current
    }
}

#[test]
fn copies_give_way_only_in_a_pass_with_a_new_shape() {
    let mut job = Job::new();
    let gave_way = [160, 160, 160, 160, 150, 150].map(|size| {
        job.step(size * MIB, MIB);
        std::mem::take(&mut job.backend.device().copies_giving_way) > 0
    });
    assert_eq!(gave_way, [false, false, false, false, true, false]);
}

#[test]
fn no_block_moves_once_all_are_unsealed() {
    let has_moved = [false, true].map(|unseals| {
        let mut job = Job::new();
        (0..3).for_each(|_| job.step(160 * MIB, MIB));
        job.forward(160 * MIB);
        if unseals {
            job.allocator.lock().activations().unseal_all();
        }
        let before = job.activations.0.lock().unwrap().clone();
        job.allocate(2 * GIB);
        job.allocator.lock().validate();
        *job.activations.0.lock().unwrap() != before
    });
    assert_eq!(has_moved, [true, false]);
}

#[test]
fn the_small_pages_under_the_first_gradients_go_once_shapes_change() {
    let mut job = Job::new();
    job.gradient_bytes = GIB;
    job.step(160 * MIB, MIB);
    job.gradient_bytes = MIB;
    job.step(160 * MIB + 512, MIB);
    job.step(170 * MIB, MIB);
    assert_eq!(job.device_pages(), GIB / (2 * MIB) + 7 * GIB / (16 * MIB));
    job.step(150 * MIB, MIB);
    assert!(job.device_pages() <= 8 * GIB / (16 * MIB) + 2, "{} pages", job.device_pages());
    assert_eq!(job.allocator.lock().counters().reserved.current, 8 * GIB);
}

#[test]
fn a_failure_while_pages_are_enlarged_costs_nothing() {
    for call in (1..1400).step_by(173) {
        let mut job = Job::new();
        job.gradient_bytes = GIB;
        job.step(160 * MIB, MIB);
        job.run_a_pass(150 * MIB, MIB);
        let failing = job.backend.device().calls + call;
        job.backend.device().failing = failing..failing + 1;
        let _ = job.allocator.lock().end_pass();
        job.backend.device().failing = 0..0;
        job.step(160 * MIB, MIB);
        job.allocator.lock().empty_cache().unwrap();
        assert_eq!(job.backend.device().resources()[..2], [0, 0], "after a failure at call {call}");
    }
}

#[test]
fn a_pass_that_offloads_too_little_collects_only_for_old_garbage() {
    let mut job = Job::new();
    job.backend.device().call_time = Duration::from_micros(1);
    (0..3).for_each(|_| job.step(160 * MIB, MIB));
    for (surge, has_old_garbage) in [(GIB, false), (2 * GIB, true)] {
        // Long enough for another collection to be due.
        job.backend.device().calls += 100_000_000;
        job.collector = Collector { has_old_garbage: has_old_garbage.into(), ..Collector::default() };
        let before = job.collections();
        job.step(160 * MIB, surge);
        assert_eq!((job.collector.looks.get(), job.collections() - before), (1, u64::from(has_old_garbage)));
    }
    job.collector = Collector::default();
    job.allocator.lock().garbage().expect();
    let before = job.collections();
    job.step(160 * MIB, 3 * GIB);
    assert_eq!((job.collector.looks.get(), job.collections() - before), (0, 1));
}

#[test]
fn offloading_with_varying_shapes_keeps_its_spill_pages_and_stays_within_their_allowance() {
    let (mut job, mut random) = (Job::new(), fastrand::Rng::with_seed(3));
    for _ in 0..100 {
        job.step(random.u64(130..200) * MIB, MIB);
        job.allocator.lock().end_step().unwrap();
    }
    let counters = *job.allocator.lock().counters();
    let (pinned, off_device) = (counters.spill_reserved, counters.spilled.peak);
    assert!(pinned.peak <= off_device + off_device / 10 + 512 * MIB, "{pinned:?} for {off_device}");
    assert!(pinned.added < pinned.peak + GIB, "{pinned:?}");
}
