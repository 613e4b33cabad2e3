//! A model that is one compiled region, on a simulated GPU that keeps time. With `-- --nocapture` it prints the times.
#![cfg(not(feature = "shuttle"))]

use std::{ops::Range, sync::Mutex, time::Duration};

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, GIB, Limits, MIB, Manager, NoHandler, Request, Roles, Seal, SharedManager, Stopped, Storages, Stream,
};

const MAIN: Stream = Stream::new(0);
const BUS: f64 = 50e9;
const LAYERS: usize = 24;
/// What a layer's operators save, in MiB.
const SAVED: [u64; 6] = [32, 48, 16, 32, 64, 64];
const TENSORS: usize = LAYERS * SAVED.len();
const OPERATOR_SECONDS: f64 = 150e-6;
/// The logits and their gradient, which make the peak.
const SURGE: u64 = GIB;
const PEAK: u64 = LAYERS as u64 * 256 * MIB + SURGE;

/// Each tensor's address, and whether the region is leaving it alone.
#[derive(Default)]
struct Variables(Mutex<Vec<(Address, bool)>>);

impl Storages for Variables {
    unsafe fn repoint(&self, tensor: u64, to: Address) -> bool {
        let (address, is_idle) = &mut self.0.lock().unwrap()[tensor as usize];
        *address = if *is_idle { to } else { *address };
        *is_idle
    }
}

struct Job {
    backend: Simulated,
    allocator: SharedManager,
    variables: &'static Variables,
    is_offloading: bool,
    /// The backward does not announce every so many of its uses, as when it calls no operator for a while.
    misses_every: usize,
    /// For each tensor, the backward also makes one that it reads only at its end.
    postpones: bool,
    /// What an operator takes the host.
    host_time: Duration,
    optimizer_state: Vec<Address>,
}

fn bytes(tensor: usize) -> u64 {
    SAVED[tensor % SAVED.len()] * MIB
}

impl Job {
    fn new(budget: u64) -> Self {
        let (backend, limits) = (Simulated::new(64 * GIB), Limits { budget: Some(budget), cap: None, spill: 16 * GIB });
        backend.device().bus_bytes_per_second = Some(BUS);
        let allocator = SharedManager::new(Manager::new(Box::new(backend.clone()), limits).unwrap());
        Self {
            backend,
            allocator,
            variables: Box::leak(Box::default()),
            is_offloading: false,
            misses_every: usize::MAX,
            postpones: false,
            host_time: Duration::ZERO,
            optimizer_state: Vec::new(),
        }
    }

    fn allocate(&self, bytes: u64) -> Address {
        self.allocator.allocate(Request::new(bytes, MAIN), &NoHandler).unwrap()
    }

    fn range(&self, tensor: usize) -> Range<Address> {
        let address = self.variables.0.lock().unwrap()[tensor].0;
        address..address + bytes(tensor)
    }

    fn set_idle(&self, tensor: usize, is_idle: bool) -> Seal {
        self.variables.0.lock().unwrap()[tensor].1 = is_idle;
        // SAFETY: these storages are only numbers in a table.
        unsafe { Seal::new(self.variables, tensor as u64) }
    }

    fn write(&self, range: Range<Address>, value: u64, seconds: f64) {
        let mut device = self.backend.device();
        device.work_on_host(self.host_time);
        device.next_kernel_time = Duration::from_secs_f64(seconds) + device.bus_time(range.clone());
        device.write(MAIN, range, value);
    }

    fn check(&self, tensor: usize, value: u64) {
        assert!(self.backend.device().holds(MAIN, self.range(tensor), value), "tensor {tensor} has changed");
    }

    /// Returns the blocks that were sealed, with their tensors. Each tensor is read by the next operator.
    fn forward(&self) -> Vec<(usize, u64)> {
        let mut sealed = Vec::new();
        for tensor in 0..TENSORS {
            let address = self.allocate(bytes(tensor));
            self.variables.0.lock().unwrap().push((address, false));
            if let Some(idle) = tensor.checked_sub(2).filter(|_| self.is_offloading) {
                let (address, seal) = (self.range(idle).start, self.set_idle(idle, true));
                let serial = self.allocator.lock().activations().save_sealed(address, MAIN, 0, seal);
                sealed.extend(serial.map(|serial| (idle, serial)));
            }
            tensor.checked_sub(1).into_iter().for_each(|input| self.check(input, input as u64));
            self.write(self.range(tensor), tensor as u64, OPERATOR_SECONDS);
        }
        for &(_, serial) in &sealed {
            let mut allocator = self.allocator.lock();
            allocator.activations().settle_saved(serial).unwrap();
            allocator.activations().unseal(serial);
        }
        sealed
    }

    /// Returns the block's serial number.
    fn seal_until(&self, tensor: usize, line: usize) -> u64 {
        let (address, seal) = (self.range(tensor).start, self.set_idle(tensor, true));
        self.allocator.lock().activations().seal_until_used(address, MAIN, line as u32, seal).unwrap()
    }

    fn recall(&self, serial: Option<u64>) {
        let mut allocator = self.allocator.lock();
        allocator.activations().recall_alone(serial, true, MAIN).unwrap();
        allocator.activations().fetch_ahead_in_region().unwrap();
    }

    fn free(&self, tensor: usize) {
        let address = self.range(tensor).start;
        self.allocator.lock().free(address).unwrap();
    }

    /// It overwrites each tensor once it has read it, as compiled code does to save memory.
    fn backward(&self, mut sealed: Vec<(usize, u64)>) {
        self.allocator.lock().activations().recall_alone(None, true, MAIN).unwrap();
        let surge = self.allocate(SURGE);
        self.write(surge..surge + SURGE, 0, 20.0 * OPERATOR_SECONDS);
        self.allocator.lock().activations().begin_backward_region();
        sealed.iter().for_each(|&(tensor, serial)| assert_eq!(self.seal_until(tensor, TENSORS - tensor), serial));
        self.allocator.lock().free(surge);
        let mut postponed = Vec::new();
        for tensor in (0..TENSORS).rev() {
            let due = sealed.pop_if(|next| next.0 + 1 >= tensor).filter(|_| (tensor + 1) % self.misses_every != 0);
            self.recall(due.map(|(_, serial)| serial));
            self.set_idle(tensor, false);
            if self.misses_every != usize::MAX {
                // The simulator refuses a write under a running copy, even one that will be thrown away.
                self.allocator.lock().drain().unwrap();
            }
            self.check(tensor, tensor as u64);
            self.write(self.range(tensor), u64::MAX, 2.0 * OPERATOR_SECONDS);
            self.recall(None);
            self.check(tensor, u64::MAX);
            self.free(tensor);
            if self.postpones && tensor % 2 == 0 {
                let address = self.allocate(bytes(tensor));
                self.variables.0.lock().unwrap()[tensor].0 = address;
                self.write(self.range(tensor), !(tensor as u64), OPERATOR_SECONDS);
                postponed.push((tensor, self.is_offloading.then(|| self.seal_until(tensor, 2 * TENSORS - tensor))));
            }
        }
        for (tensor, serial) in postponed {
            self.recall(serial);
            self.check(tensor, !(tensor as u64));
            self.free(tensor);
        }
        self.variables.0.lock().unwrap().clear();
    }

    /// Returns its seconds, and the bytes that overflowed.
    fn step(&mut self) -> (f64, u64) {
        let now = |job: &Self| {
            let seconds = job.backend.device().elapsed(MAIN).as_secs_f64();
            (seconds, job.allocator.lock().counters().overflow_bytes)
        };
        let before = now(self);
        self.backward(self.forward());
        let after = now(self);
        let mut allocator = self.allocator.lock();
        self.is_offloading = allocator.end_pass().unwrap();
        if allocator.end_step().unwrap() {
            let roles = Roles { cold: self.optimizer_state.clone(), ..Roles::default() };
            allocator.long_lived().rebalance(&roles, Stopped::Everybody).unwrap();
        }
        allocator.validate();
        (after.0 - before.0, after.1 - before.1)
    }
}

#[test]
fn copies_keep_the_bus_busy_and_nothing_overflows() {
    let with_room = Job::new(2 * PEAK).step().0;
    for share in [0.66, 0.5, 0.4] {
        let budget = (share * PEAK as f64) as u64;
        let mut job = Job::new(budget);
        let (seconds, overflow) = std::iter::repeat_with(|| job.step()).nth(3).unwrap();
        let floor = with_room.max(2.0 * (PEAK - budget) as f64 / BUS);
        println!("{share}: {:.2} x with room, {:.3} x the floor", seconds / with_room, seconds / floor);
        assert!(overflow == 0 && seconds <= 1.15 * floor, "{share}: {seconds} s for {floor}, and {overflow} bytes");
    }
}

#[test]
fn a_seal_that_runs_out_during_a_copy_loses_no_write() {
    for misses_every in [1, 2, 5] {
        let mut job = Job { misses_every, ..Job::new(PEAK / 2) };
        (0..4).for_each(|_| _ = job.step());
        let counters = *job.allocator.lock().counters();
        assert!(counters.spill_moved_bytes > PEAK && counters.spilled.current == 0);
    }
}

/// What its backward leaves to the end is 2688 MiB.
fn postponing_job(budget: u64) -> Job {
    let mut job = Job { postpones: true, ..Job::new(budget) };
    job.backend.device().map_time = Duration::from_micros(250);
    job.host_time = Duration::from_micros(100);
    job
}

#[test]
fn a_backward_swaps_its_own_results_in_the_same_way_at_any_speed() {
    let mut job = postponing_job(2 * GIB);
    (0..4).for_each(|_| _ = job.step());
    let before = *job.allocator.lock().counters();
    for micros in [0, 2000, 30, 400] {
        job.host_time = Duration::from_micros(micros);
        assert_eq!(job.step().1, 0);
    }
    let after = *job.allocator.lock().counters();
    assert_eq!(after.mapping_calls, before.mapping_calls);
    assert!(after.spill_moved_bytes - before.spill_moved_bytes > 4 * 2 * (PEAK - 2 * GIB + 640 * MIB));
}

#[test]
fn optimizer_state_leaves_to_spare_a_backward_its_swaps() {
    let mut job = postponing_job(4 * GIB);
    job.optimizer_state = Vec::from_iter((0..32).map(|_| job.allocate(64 * MIB)));
    (0..5).for_each(|_| _ = job.step());
    let before = job.allocator.lock().counters().spill_moved_bytes;
    assert_eq!(job.step().1, 0);
    let counters = *job.allocator.lock().counters();
    let excess = PEAK - 2 * GIB - counters.spilled.current;
    assert!(counters.spilled.current >= 640 * MIB && counters.spill_moved_bytes - before < 2 * (excess + 200 * MIB));
}
