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
const STATE: u64 = 2 * GIB;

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
    saved: [u64; 6],
    surge: u64,
    /// Each operator is a region of its own.
    is_split: bool,
    /// What a forward operator takes the device.
    operator_seconds: f64,
    /// The host stops for this long in the middle of the backward.
    host_pause: Duration,
    optimizer_state: Vec<Address>,
    is_fused: bool,
    /// How far the host was ahead of the device when the last forward returned.
    lead: Duration,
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
            saved: SAVED,
            surge: SURGE,
            is_split: false,
            operator_seconds: OPERATOR_SECONDS,
            host_pause: Duration::ZERO,
            optimizer_state: Vec::new(),
            is_fused: false,
            lead: Duration::ZERO,
        }
    }

    /// It is `excess` bytes too large, with a fused optimizer.
    fn with_state(excess: u64) -> Self {
        let mut job = Self { is_fused: true, ..Self::new(PEAK + STATE - excess) };
        job.optimizer_state = Vec::from_iter((0..STATE / (64 * MIB)).map(|_| job.allocate(64 * MIB)));
        job
    }

    fn state_off_device(&self) -> u64 {
        self.allocator.lock().placement(Some(&self.optimizer_state))[1]
    }

    /// Reading and writing at once takes a third longer than one of them.
    fn run_optimizer(&self) {
        for range in self.optimizer_state.iter().map(|&address| address..address + 64 * MIB) {
            let seconds = self.backend.device().bus_time(range.clone()).as_secs_f64() / 3.0;
            self.write(range, 0, seconds);
        }
    }

    fn bytes(&self, tensor: usize) -> u64 {
        self.saved[tensor % SAVED.len()] * MIB
    }

    fn allocate(&self, bytes: u64) -> Address {
        self.allocator.allocate(Request::new(bytes, MAIN), &NoHandler).unwrap()
    }

    fn range(&self, tensor: usize) -> Range<Address> {
        let address = self.variables.0.lock().unwrap()[tensor].0;
        address..address + self.bytes(tensor)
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
            let address = self.allocate(self.bytes(tensor));
            self.variables.0.lock().unwrap().push((address, false));
            if let Some(idle) = tensor.checked_sub(2).filter(|_| self.is_offloading) {
                let (address, seal) = (self.range(idle).start, self.set_idle(idle, true));
                let serial = self.allocator.lock().activations().save_sealed(address, MAIN, 0, seal);
                sealed.extend(serial.map(|serial| (idle, serial)));
            }
            tensor.checked_sub(1).into_iter().for_each(|input| self.check(input, input as u64));
            self.write(self.range(tensor), tensor as u64, self.operator_seconds);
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

    fn start_surge(&self) -> Address {
        let surge = self.allocate(self.surge);
        self.write(surge..surge + self.surge, 0, 20.0 * OPERATOR_SECONDS);
        surge
    }

    /// Autograd saves and recalls each tensor by itself.
    fn pass_of_many_regions(&self) {
        let save = |tensor| {
            let address = self.allocate(self.bytes(tensor));
            self.variables.0.lock().unwrap().push((address, false));
            self.write(self.range(tensor), tensor as u64, self.operator_seconds);
            let (seal, mut allocator) = (self.set_idle(tensor, true), self.allocator.lock());
            let serial = self.is_offloading.then(|| allocator.activations().note_saved(address, MAIN))?;
            serial.filter(|&serial| allocator.activations().seal_saved(serial, seal))
        };
        let serials = Vec::from_iter((0..TENSORS).map(save));
        let surge = self.start_surge();
        self.allocator.lock().free(surge);
        for (tensor, serial) in serials.into_iter().enumerate().rev() {
            self.allocator.lock().activations().recall_saved(serial, true, MAIN).unwrap();
            self.check(tensor, tensor as u64);
            self.write(self.range(tensor), u64::MAX, 2.0 * self.operator_seconds);
            self.free(tensor);
        }
        self.variables.0.lock().unwrap().clear();
    }

    fn pass_of_one_region(&mut self) {
        let sealed = self.forward();
        let device = self.backend.device();
        self.lead = device.elapsed(MAIN) - device.host_elapsed();
        drop(device);
        self.backward(sealed);
    }

    fn review(&self) {
        let mut allocator = self.allocator.lock();
        if allocator.end_step().unwrap() {
            let fused = if self.is_fused { self.optimizer_state.clone() } else { Vec::new() };
            let roles = Roles { cold: self.optimizer_state.clone(), fused, ..Roles::default() };
            allocator.long_lived().rebalance(&roles, Stopped::Everybody).unwrap();
        }
        allocator.validate();
    }

    /// It overwrites each tensor once it has read it, as compiled code does to save memory.
    fn backward(&self, mut sealed: Vec<(usize, u64)>) {
        self.allocator.lock().activations().recall_alone(None, true, MAIN).unwrap();
        let surge = self.start_surge();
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
            self.write(self.range(tensor), u64::MAX, 2.0 * self.operator_seconds);
            if tensor == TENSORS / 2 {
                self.backend.device().work_on_host(self.host_pause);
            }
            self.recall(None);
            self.check(tensor, u64::MAX);
            self.free(tensor);
            if self.postpones && tensor % 2 == 0 {
                let address = self.allocate(self.bytes(tensor));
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

    /// Returns the seconds of the last.
    fn steps(&mut self, count: usize) -> f64 {
        std::iter::repeat_with(|| self.step().0).nth(count - 1).unwrap()
    }

    /// Returns its seconds, and the bytes that overflowed.
    fn step(&mut self) -> (f64, u64) {
        let now = |job: &Self| {
            let seconds = job.backend.device().elapsed(MAIN).as_secs_f64();
            (seconds, job.allocator.lock().counters().overflow_bytes)
        };
        let before = now(self);
        if self.is_split {
            self.pass_of_many_regions()
        } else {
            self.pass_of_one_region()
        }
        self.run_optimizer();
        let after = now(self);
        self.is_offloading = self.allocator.lock().end_pass().unwrap();
        self.review();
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

#[test]
fn the_host_reaches_the_backward_while_the_last_copies_run() {
    let mut job = Job::new(PEAK / 2);
    job.steps(4);
    assert!(job.lead.as_secs_f64() > (PEAK / 2 / 16) as f64 / BUS, "{:?}", job.lead);
}

#[test]
fn a_fused_optimizers_state_leaves_once_if_the_backward_waits_for_the_bus() {
    let excess = 4 * GIB;
    let without_fusing = Job { is_fused: false, ..Job::with_state(excess) }.steps(4);
    for host_pause in [0, 500].map(Duration::from_millis) {
        let mut job = Job { host_pause, ..Job::with_state(excess) };
        job.steps(2);
        let left = job.state_off_device();
        job.host_pause = Duration::ZERO;
        let seconds = job.steps(2);
        println!("{} MiB: {:.3} x the floor", left / MIB, seconds * BUS / (2 * excess) as f64);
        assert!(seconds < 0.9 * without_fusing, "{seconds} s for {without_fusing}");
        job.steps(24);
        assert_eq!(job.state_off_device(), left);
    }
}

#[test]
fn optimizer_state_stays_if_it_is_not_fused_or_the_copies_are_hidden() {
    let hidden = || Job { operator_seconds: 4.0 * OPERATOR_SECONDS, ..Job::with_state(3 * GIB) };
    let first_measured_on_a_busy_bus = hidden();
    first_measured_on_a_busy_bus.backend.device().others_on_the_bus = 7;
    for mut job in [Job { is_fused: false, ..Job::with_state(3 * GIB) }, hidden(), first_measured_on_a_busy_bus] {
        job.step();
        job.backend.device().others_on_the_bus = 0;
        job.steps(24);
        assert_eq!(job.state_off_device(), 0);
    }
}

#[test]
fn later_pressure_moves_optimizer_state_only_once_it_has_lasted() {
    let mut job = Job::with_state(0);
    let set_excess = |job: &Job, excess: u64| {
        let limits = Limits { budget: Some(PEAK + STATE + GIB - excess), cap: None, spill: 16 * GIB };
        job.allocator.lock().set_limits(limits).unwrap();
    };
    for _ in 0..4 {
        set_excess(&job, 0);
        job.steps(4);
        set_excess(&job, 5 * GIB);
        job.steps(8);
        assert_eq!(job.state_off_device(), 0);
    }
    job.steps(40);
    assert!(job.state_off_device() > GIB);
}

#[test]
fn the_last_copies_start_although_no_tensor_has_the_size_that_is_missing() {
    for excess in [1500, 2000, 2500].map(|mib| mib * MIB) {
        let mut job =
            Job { saved: [128; 6], surge: 2 * GIB, ..Job::new(128 * TENSORS as u64 * MIB + 2 * GIB - excess) };
        job.steps(3);
        assert_eq!(job.step().1, 0);
    }
}

#[test]
fn copies_that_arrive_early_are_no_reason_to_move_optimizer_state() {
    let host_time = Duration::from_micros(1300);
    let mut job =
        Job { is_split: true, surge: 2 * GIB, operator_seconds: 600e-6, host_time, ..Job::with_state(200 * MIB) };
    job.steps(24);
    assert!(job.allocator.lock().counters().spill_moved_bytes > 40 * GIB && job.state_off_device() == 0);
}

#[test]
fn optimizer_state_that_came_back_in_a_pause_leaves_again_in_one_move() {
    let mut job = Job::with_state(4 * GIB);
    job.steps(30);
    (0..8).for_each(|_| job.review());
    assert_eq!(job.state_off_device(), 0);
    job.steps(21);
    assert_eq!(job.state_off_device(), STATE);
}

#[test]
fn looking_for_fused_state_in_vain_does_not_delay_the_answer_to_an_overflow() {
    let mut job = Job { is_fused: false, ..Job::with_state(3 * GIB) };
    job.steps(146);
    job.surge = 4 * GIB;
    job.steps(3);
    assert!(job.state_off_device() > 0);
}
