//! Which thread a replay runs on.

mod support;

use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread::{self, ThreadId},
};

use elbowroom_core::{Address, OperationStart, Recipe, Seal, Storages, Stream};
use elbowroom_runtime::settings::Spill;
use support::{GPU, Process};

const MAIN: Stream = Stream::new(0);

struct Storage(AtomicU64);

impl Storages for Storage {
    unsafe fn repoint(&self, _: u64, to: Address) -> bool {
        self.0.store(to, SeqCst);
        true
    }
}

struct Kernel(Process, &'static Mutex<Vec<ThreadId>>);

impl Recipe for Kernel {
    unsafe fn run(&self, _: &[Address]) -> Option<Vec<Address>> {
        self.1.lock().unwrap().push(thread::current().id());
        Some(vec![self.0.allocate(1)])
    }

    unsafe fn are_equal(&self, _: Address, _: Address, _: u64) -> bool {
        true
    }
}

/// Drops an operation's output and restores it. Returns whether the replay ran on this thread.
fn replays_here(has_cached_plan: bool, is_refused_meanwhile: bool) -> bool {
    let (process, threads) = (Process::new(Spill::Auto), &*Box::leak(Box::<Mutex<Vec<ThreadId>>>::default()));
    let (runtime, input) = (process.runtime, process.allocate(1));
    let managed = runtime.open(GPU).unwrap();
    runtime.force_recomputation(true);
    assert!(runtime.start_taping());
    let start = OperationStart { key: 1, kind: 1, inputs: &[input], target: None, stream: MAIN, has_cached_plan };
    // SAFETY: neither block is freed.
    let begun = unsafe { managed.lock().begin_operation(start) }.unwrap();
    let output = process.allocate(1);
    runtime.end_operation(managed, begun, (Box::new(Kernel(process, threads)), 0), &[output]);
    let serial = managed.lock().activations().note_saved(output, MAIN).unwrap();
    // SAFETY: the storage is only a number.
    let seal = unsafe { Seal::new(Box::leak(Box::new(Storage(output.into()))), 0) };
    assert!(managed.lock().activations().seal_saved(serial, seal));
    assert!(!is_refused_meanwhile || process.try_allocate(GPU, 1 << 20).is_err());

    let dropped = managed.lock().activations().dropped(serial).unwrap();
    runtime.restore(managed, dropped, true, || false, || ());
    assert_eq!(managed.lock().counters().recomputed_bytes, 1 << 20);
    threads.lock().unwrap().last() == Some(&thread::current().id())
}

#[test]
fn an_operation_whose_cached_plan_may_have_changed_replays_on_a_new_thread() {
    assert!(replays_here(true, false) && replays_here(false, true));
    assert!(!replays_here(true, true));
}
