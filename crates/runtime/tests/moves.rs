//! When live memory may move. It is one test, since every other thread of the process counts.

mod support;

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use elbowroom_core::{Address, Exposure, MIB, Roles};
use elbowroom_runtime::{MemoryUsers, settings::Spill};
use support::{GPU, Process, soon, users};

/// A process with a block off the device, and room for it.
fn with_a_spilled_block() -> (Process, Address) {
    let process = Process::new(Spill::Auto);
    let (ballast, block) = (process.allocate(64), process.allocate(16));
    process.runtime.free(ballast);
    (process, block)
}

/// Whether a step moves everything back.
fn step(process: Process, users: &MemoryUsers) -> bool {
    process.runtime.end_step().unwrap();
    process.runtime.rebalance(&Roles::default(), users).unwrap();
    process.spilled() == 0
}

fn stays(process: Process, users: &MemoryUsers) -> bool {
    !(0..6).any(|_| step(process, users))
}

#[test]
fn a_block_moves_only_when_all_who_can_reach_it_are_stopped() {
    let (process, _) = with_a_spilled_block();
    assert!(stays(process, &users(&["gloo"])) && stays(process, &users(&["nccl", "mpi"])));
    assert!(stays(process, &MemoryUsers { are_exports_watched: false, ..users(&[]) }));
    assert!(stays(process, &MemoryUsers { is_launching_elsewhere: &|| true, ..users(&[]) }));

    // A thread that is asleep, but inside an operator.
    let (operators, is_inside, is_done) = (process.runtime.operators(), AtomicBool::new(false), AtomicBool::new(false));
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            operators.enter(|| false);
            is_inside.store(true, SeqCst);
            while !is_done.load(SeqCst) {
                thread::park();
            }
            operators.leave();
        });
        let has_stayed = soon(|| is_inside.load(SeqCst)) && stays(process, &users(&[]));
        is_done.store(true, SeqCst);
        worker.thread().unpark();
        assert!(has_stayed);
    });
    assert!(soon(|| step(process, &users(&["nccl"]))));

    // An export blocks only automatic moves, and an unknown library blocks even those that are asked for.
    let (process, block) = with_a_spilled_block();
    process.runtime.open(GPU).unwrap().lock().expose(block, Exposure::Exported);
    assert!(stays(process, &users(&[])));
    assert_eq!(process.runtime.resume(None, &users(&["mpi"])).unwrap().left, 16 * MIB);
    assert_eq!(process.runtime.resume(None, &users(&["gloo"])).unwrap().moved, 16 * MIB);

    // NCCL may have registered what a graph captured.
    process.runtime.open(GPU).unwrap().lock().expose(block, Exposure::Captured);
    assert_eq!(process.runtime.park(None, &users(&["nccl"])).unwrap().moved, 0);
    assert_eq!(process.runtime.park(None, &users(&[])).unwrap().moved, 16 * MIB);
}
