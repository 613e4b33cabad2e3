//! Turns what the allocators do into events. An allocation only queues them; a thread of each recording writes them.

mod naming;
mod queue;
mod writing;

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use elbowroom_core::{Allocator, Device, LiveBlock};
use elbowroom_holders::Holder;
use elbowroom_trace::{Change, Event, HolderRecord, Phase};
use pyo3::prelude::*;

use queue::{Queue, allocation};
pub use writing::Recorder;

use crate::{devices, origins, watch};

const MOST_HOLDERS: usize = 20;

pub struct Queues {
    all: Vec<Queue>,
    opened: u64,
    /// That of the latest allocation, which events that concern every device are put down to.
    device: Device,
    training: Training,
}

#[derive(Default)]
struct Training {
    phase: Phase,
    /// One of torch's optimizers has stepped, so steps need not be guessed.
    has_optimizer: bool,
    is_optimizing: bool,
    /// The address of the optimizer that ended the last step, until the next pass starts.
    ended_by: Option<usize>,
}

static IS_RECORDING: AtomicBool = AtomicBool::new(false);

/// Taken after an allocator's lock, which keeps each device's events in their true order.
pub fn queues() -> MutexGuard<'static, Queues> {
    static QUEUES: Mutex<Queues> = Mutex::new(Queues {
        all: Vec::new(),
        opened: 0,
        device: Device::Cpu,
        training: Training { phase: Phase::Other, has_optimizer: false, is_optimizing: false, ended_by: None },
    });
    QUEUES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn is_recording() -> bool {
    IS_RECORDING.load(Ordering::Relaxed)
}

impl Queues {
    fn push(&mut self, device: Device, change: &Change) {
        self.all.iter_mut().for_each(|queue| queue.push(device, change.clone()));
    }

    fn enter(&mut self, phase: Phase) {
        if std::mem::replace(&mut self.training.phase, phase) != phase {
            self.push(self.device, &Change::Phase(phase));
        }
    }

    pub fn follow(&mut self, device: Device, allocator: &Allocator) {
        self.all.iter_mut().for_each(|queue| queue.follow(device, allocator));
    }

    /// `phase` is what the stack of a request shows, if anything.
    fn requested(&mut self, device: Device, allocator: &Allocator, phase: Option<Phase>) {
        self.device = device;
        // With none the phase stays: a loss belongs to the forward pass, though no module is running.
        if let Some(phase) = phase {
            let training = &mut self.training;
            let has_step_ended = phase == Phase::Forward
                && !training.has_optimizer
                && matches!(training.phase, Phase::Backward | Phase::Optimizer);
            training.ended_by.take_if(|_| phase != Phase::Optimizer);
            if has_step_ended {
                self.push(device, &Change::Step);
            }
            self.enter(phase);
        }
        self.follow(device, allocator);
    }

    pub fn allocated(&mut self, device: Device, allocator: &Allocator, block: LiveBlock, phase: Option<Phase>) {
        self.requested(device, allocator, phase);
        self.push(device, &allocation(block));
    }

    pub fn freed(&mut self, device: Device, allocator: &Allocator, serial: u64) {
        self.push(device, &Change::Free { id: serial });
        self.follow(device, allocator);
    }

    /// The threads that write do not survive `fork`.
    pub fn forget_in_child(&mut self) {
        self.all.drain(..).for_each(|_| watch::set_watching(false));
        IS_RECORDING.store(false, Ordering::Relaxed);
    }
}

/// Starts a queue with what is live already.
fn open_queue() -> u64 {
    let allocators: Vec<_> = devices::all().map(|managed| (managed.device, managed.allocator.lock())).collect();
    let mut queues = queues();
    queues.opened += 1;
    let mut queue = Queue::new(queues.opened);
    allocators.iter().for_each(|(device, allocator)| queue.begin(*device, allocator));
    // What an earlier recording last saw is out of date.
    if queues.all.is_empty() {
        queues.training = Training::default();
    } else if queues.training.phase != Phase::Other {
        queue.push(queues.device, Change::Phase(queues.training.phase));
    }
    queues.all.push(queue);
    IS_RECORDING.store(true, Ordering::Relaxed);
    watch::set_watching(true);
    queues.opened
}

fn close_queue(id: u64) {
    let mut queues = queues();
    queues.all.extract_if(.., |queue| queue.id == id).for_each(|_| watch::set_watching(false));
    IS_RECORDING.store(!queues.all.is_empty(), Ordering::Relaxed);
}

/// As [`Queue::take`].
fn take_events(id: u64, events: &mut Vec<Event>) -> bool {
    // Emptying the cache, or parking, changes the levels with no allocation to show it.
    for managed in devices::all() {
        let allocator = managed.allocator.lock();
        queues().follow(managed.device, &allocator);
    }
    queues().all.iter_mut().find(|queue| queue.id == id).is_some_and(|queue| queue.take(events))
}

fn holders_change(device: Device, holders: &[Holder]) -> Change {
    let held = |holder: &Holder| HolderRecord {
        path: holder.path.clone(),
        kind: holder.kind.name().into(),
        live_bytes: holder.bytes,
        origin: holder.origin().map(ToString::to_string),
        fix: elbowroom_report::fix(holder),
    };
    Change::Holders(holders.iter().filter(|holder| holder.device == device).take(MOST_HOLDERS).map(held).collect())
}

pub fn failed(device: Device, bytes: u64, message: &str, holders: &[Holder]) {
    if let Some(managed) = devices::get(device).filter(|_| is_recording()) {
        let (_, phase) = origins::current(true);
        let allocator = managed.allocator.lock();
        let mut queues = queues();
        queues.requested(device, &allocator, phase);
        queues.push(device, &Change::Failure { bytes, message: message.into() });
        queues.push(device, &holders_change(device, holders));
    }
}

pub fn backward_ended() {
    if is_recording() {
        let mut queues = queues();
        // Lightning runs the whole pass inside the optimizer's step.
        if queues.training.is_optimizing {
            queues.enter(Phase::Optimizer);
        }
    }
}

#[pyfunction]
pub fn note_optimizer(address: usize, is_starting: bool) {
    if is_recording() {
        let mut queues = queues();
        let training = &mut queues.training;
        (training.has_optimizer, training.is_optimizing) = (true, is_starting);
        // Optimizers that share out a model, or wrap one another, make one step between them.
        if !is_starting && *training.ended_by.get_or_insert(address) == address {
            let device = queues.device;
            queues.push(device, &Change::Step);
        }
        queues.enter(if is_starting { Phase::Optimizer } else { Phase::Other });
    }
}

#[pyfunction]
pub fn mark(name: String) {
    let mut queues = queues();
    let device = queues.device;
    queues.push(device, &Change::Mark(name));
}
