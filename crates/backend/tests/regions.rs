//! A model that is one compiled region, on a simulated GPU that keeps time. With `-- --nocapture` it prints the times.
#![cfg(not(feature = "shuttle"))]

use std::{ops::Range, sync::Mutex, time::Duration};

use elbowroom_backend::Simulated;
use elbowroom_core::{Address, GIB, Limits, MIB, Manager, NoHandler, Request, Seal, SharedManager, Storages, Stream};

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

    /// It overwrites each tensor once it has read it, as compiled code does to save memory.
    fn backward(&self, mut sealed: Vec<(usize, u64)>) {
        self.allocator.lock().activations().recall_saved(None, true, MAIN).unwrap();
        let surge = self.allocate(SURGE);
        self.write(surge..surge + SURGE, 0, 20.0 * OPERATOR_SECONDS);
        for &(tensor, serial) in &sealed {
            assert!(self.allocator.lock().activations().seal_until_used(serial, self.set_idle(tensor, true), MAIN));
        }
        self.allocator.lock().free(surge);
        for tensor in (0..TENSORS).rev() {
            let due = sealed.pop_if(|next| next.0 + 1 >= tensor).filter(|_| (tensor + 1) % self.misses_every != 0);
            let mut allocator = self.allocator.lock();
            due.into_iter().for_each(|(_, serial)| allocator.activations().fetch_for_use(serial, true, MAIN).unwrap());
            allocator.activations().fetch_ahead().unwrap();
            drop(allocator);
            self.set_idle(tensor, false);
            if self.misses_every != usize::MAX {
                // The simulator refuses a write under a running copy, even one that will be thrown away.
                self.allocator.lock().drain().unwrap();
            }
            self.check(tensor, tensor as u64);
            self.write(self.range(tensor), u64::MAX, 2.0 * OPERATOR_SECONDS);
            self.allocator.lock().activations().fetch_ahead().unwrap();
            self.check(tensor, u64::MAX);
            let address = self.range(tensor).start;
            self.allocator.lock().free(address).unwrap();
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
