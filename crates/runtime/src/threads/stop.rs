//! Stops every other thread that could touch a tensor, for a move that they would otherwise see.
//!
//! | Who | What stops them |
//! | --- | --- |
//! | Python code | The GIL, which the caller keeps |
//! | Torch's operators and backward nodes, on any thread | The seam's gate |
//! | A launcher that took a pointer for one call | It is waited for, since its frame shows |
//! | Other native code | It is waited for until its thread sleeps |
//! | Native code that may have kept an address | Nothing. Such blocks move only if no such thread has run for a while |

use std::{
    collections::BTreeMap,
    fs,
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use elbowroom_core::{Pace, Stopped};
use pyo3::prelude::*;

use crate::seam::{self, exports, gate::ClosedGate};

const PATIENCE: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(200);
/// A thread is dormant if it has not run at all for this long.
const DORMANT: Duration = Duration::from_millis(200);
/// The driver's, torch's and elbowroom's own threads are never given an address by the program.
const TRUSTED: [&str; 3] = ["cuda", "pt_", "elbowroom"];

struct State {
    /// Of the attempts that failed.
    pace: Pace,
    /// By thread, its processor time and since when it has had that.
    clocks: BTreeMap<i32, (Duration, Instant)>,
}

/// Only a holder of the GIL takes it.
static STATE: Mutex<State> = Mutex::new(State { pace: Pace::FRESH, clocks: BTreeMap::new() });

/// While this lives, the thread must keep the GIL and run no operator.
pub struct Stop {
    _gate: ClosedGate,
    extent: Stopped,
}

impl Stop {
    pub fn attempt(py: Python<'_>) -> Option<Self> {
        let (mut state, start) = (STATE.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        if !state.pace.is_due(start) || seam::is_in_backward() {
            return None;
        }
        let gate = ClosedGate::new();
        let is_asleep = |&thread: &i32| Task::read(thread).is_none_or(|task| task.is_asleep);
        let threads = loop {
            // Only once the gate has drained can no thread enter an operator after it has been seen asleep.
            let threads = other_threads()?;
            if gate.has_drained() && threads.iter().all(is_asleep) {
                break threads;
            }
            if start.elapsed() > PATIENCE {
                state.pace.note(start, Instant::now());
                return None;
            }
            thread::sleep(NAP);
        };
        // Such a frame cannot end while this thread has the GIL.
        if exports::is_launching_elsewhere(py) {
            return None;
        }
        let extent = if state.are_dormant(&threads) { Stopped::Everybody } else { Stopped::Framework };
        Some(Self { _gate: gate, extent })
    }

    pub fn extent(&self) -> Stopped {
        self.extent
    }
}

/// `function` must be native, keep the GIL and run no operator. Returns whether it was called.
#[pyfunction]
pub fn call_with_threads_stopped(function: &Bound<'_, PyAny>) -> PyResult<bool> {
    Stop::attempt(function.py()).map_or(Ok(false), |_stop| function.call0().map(|_| true))
}

impl State {
    fn are_dormant(&mut self, threads: &[i32]) -> bool {
        let (now, earlier) = (Instant::now(), std::mem::take(&mut self.clocks));
        let is_untrusted = |&&thread: &&i32| Task::read(thread).is_some_and(|task| !task.is_trusted);
        for &thread in threads.iter().filter(is_untrusted) {
            let time = processor_time(thread);
            let since = earlier.get(&thread).filter(|clock| Some(clock.0) == time).map_or(now, |clock| clock.1);
            self.clocks.insert(thread, (time.unwrap_or_default(), since));
        }
        self.clocks.values().all(|clock| now - clock.1 >= DORMANT)
    }
}

fn other_threads() -> Option<Vec<i32>> {
    // SAFETY: it has no preconditions.
    let own = unsafe { libc::syscall(libc::SYS_gettid) } as i32;
    let names = fs::read_dir("/proc/self/task").ok()?.flatten().map(|entry| entry.file_name());
    Some(names.filter_map(|name| name.to_str()?.parse().ok()).filter(|&thread| thread != own).collect())
}

struct Task {
    is_asleep: bool,
    is_trusted: bool,
}

impl Task {
    /// `None` if the thread has ended.
    fn read(thread: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/self/task/{thread}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once(" (")?.1.rsplit_once(") ")?;
        let is_trusted = TRUSTED.iter().any(|start| name.starts_with(start));
        Some(Self { is_asleep: !fields.starts_with(['R', 'D']), is_trusted })
    }
}

fn processor_time(thread: i32) -> Option<Duration> {
    /// Linux names a thread's clock by its number, as `pthread_getcpuclockid` does.
    const THREAD_SCHEDULER_CLOCK: i32 = 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    let status = unsafe { libc::clock_gettime(!thread << 3 | THREAD_SCHEDULER_CLOCK, &mut time) };
    (status == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
