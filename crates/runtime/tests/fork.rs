//! Forks while other threads use every lock. This build also checks each lock's rank, so any wrong order panics.

mod support;

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use elbowroom_core::{Device, MIB, Roles};
use elbowroom_runtime::{Need, settings::Spill, unless_panic};
use support::{BUDGET, GPU, Process, recording_to, users};

const CHORES: [fn(Process); 5] = [
    |process| {
        let blocks = [40, 40, 4000].map(|mib| process.try_allocate(GPU, mib));
        process.collect();
        blocks.into_iter().flatten().for_each(|block| _ = process.runtime.free(block));
    },
    |Process { runtime, .. }| {
        runtime.end_pass().and_then(|_| runtime.end_step()).unwrap();
        runtime.mark_step();
        runtime.warn_between_steps(true);
        runtime.rebalance(&Roles::default(), &users(&["gloo"])).unwrap();
    },
    |Process { runtime, .. }| {
        let meter = runtime.start_meter(None);
        runtime.recorder().mark("here".into());
        runtime.stop_meter(meter).unwrap();
    },
    |Process { runtime, .. }| {
        runtime.devices().configure(|_| ()).unwrap();
        runtime.operators().follow_captures(runtime.devices());
        runtime.operators().set(Need::Offloading, false);
    },
    |Process { runtime, .. }| {
        runtime.operators().enter(|| false);
        runtime.complete_out_of_memory_message("CUDA out of memory", |_| Vec::new());
        runtime.operators().leave();
    },
];

/// Returns whether `child` returned true there.
fn fork(process: Process, child: impl FnOnce() -> bool) -> bool {
    let guard = process.runtime.before_fork();
    // SAFETY: the child ends with `_exit`, and the alarm ends it if it hangs.
    unsafe {
        let (pid, mut status) = (libc::fork(), 0);
        if pid == 0 {
            libc::alarm(20);
            libc::_exit(i32::from(unless_panic(|| guard.in_child() && child()) != Some(true)));
        }
        drop(guard);
        libc::waitpid(pid, &mut status, 0) == pid && status == 0
    }
}

#[test]
fn a_child_finds_every_lock_free_and_nothing_of_its_parents_threads() {
    let (process, directory, is_done) =
        (Process::new(Spill::Auto), tempfile::tempdir().unwrap(), AtomicBool::new(false));
    process.language.takes_no_notes.store(true, SeqCst);
    process.language.has_collector.store(true, SeqCst);
    let _recording = process.runtime.start_recording(recording_to(directory.path().join("run.elbow"))).unwrap();
    let child = || {
        CHORES.iter().for_each(|chore| chore(process));
        let can_stop = support::soon(|| process.runtime.stop_threads(&|| false).is_some());
        can_stop && !process.runtime.recorder().is_recording()
    };
    let survivors = thread::scope(|scope| {
        for chore in CHORES {
            let is_done = &is_done;
            scope.spawn(move || {
                while !is_done.load(SeqCst) {
                    chore(process);
                    thread::yield_now();
                }
            });
        }
        let survivors = (0..100).take_while(|_| fork(process, child)).count();
        is_done.store(true, SeqCst);
        survivors
    });
    assert_eq!(survivors, 100);
}

#[test]
fn the_pages_that_a_child_shares_with_its_parent_come_on_top_of_its_budget() {
    let process = Process::new(Spill::Off);
    process.runtime.devices().configure(|config| config.manages_cpu = true).unwrap();
    process.try_allocate(Device::Cpu, 40).unwrap();
    let budget = || process.runtime.open(Device::Cpu).unwrap().lock().limits().budget;
    assert!(fork(process, || budget() == Some(BUDGET + 40 * MIB)) && budget() == Some(BUDGET));
}
