//! Stops every other thread that could touch a tensor, for a move that they would otherwise see.
//!
//! | Who | What stops them |
//! | --- | --- |
//! | The language's own code | Its global lock, which the caller keeps |
//! | The framework's operators and backward nodes, on any thread | The seam's gate |
//! | A launcher that took a pointer for one call | It is waited for, since the embedder sees its frame |
//! | A native extension of the framework | Nothing moves while a thread is inside one, even asleep |
//! | A thread that makes a spill page | Nothing. It touches no tensor |
//! | Other native code | It is waited for until its thread sleeps |
//! | Native code that was given an address | Nothing. Such blocks move only if no such thread has run for a while |

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use elbowroom_backend::PAGE_THREAD;
use elbowroom_core::{Stopped, Throttle};
use elbowroom_system::{ThreadId, other_threads, thread_cpu_time, thread_state};

use super::{
    extensions::Extensions,
    operators::{ClosedGate, Operators},
};
use crate::lock_order::{Rank, RankedGuard, RankedMutex};

const PATIENCE: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(200);
/// A thread is dormant if it has not run at all for this long.
const DORMANT: Duration = Duration::from_millis(200);
/// The driver's, torch's and elbowroom's own threads are never given an address by the program.
const TRUSTED: [&str; 3] = ["cuda", "pt_", "elbowroom"];

pub struct Stopper(RankedMutex<State>);

pub struct State {
    failed_attempts: Throttle,
    /// By thread, its processor time and since when it has had that.
    clocks: BTreeMap<ThreadId, (Duration, Instant)>,
}

/// While this lives, the thread must keep the language's global lock and run no operator.
pub struct StoppedThreads<'a> {
    _gate: ClosedGate<'a>,
    pub extent: Stopped,
}

impl Default for Stopper {
    fn default() -> Self {
        Self(RankedMutex::new(Rank::Stopper, State { failed_attempts: Throttle::FRESH, clocks: BTreeMap::new() }))
    }
}

impl Stopper {
    pub fn lock(&self) -> RankedGuard<'_, State> {
        self.0.lock()
    }

    /// Lets the next attempt go ahead at once, for a caller that spaces out its own.
    pub fn forget_failures(&self) {
        self.lock().failed_attempts = Throttle::FRESH;
    }

    pub fn attempt<'a>(
        &self,
        operators: &'a Operators,
        extensions: &Extensions,
        is_launching_elsewhere: &dyn Fn() -> bool,
    ) -> Option<StoppedThreads<'a>> {
        let start = Instant::now();
        if !self.lock().failed_attempts.is_due(start) {
            return None;
        }
        let gate = operators.close_gate();
        let Some(untrusted) = wait_until_asleep(&gate, start).filter(|threads| !extensions.may_contain_any(threads))
        else {
            self.lock().failed_attempts.note(start, Instant::now());
            return None;
        };
        // Such a frame cannot end while this thread has the global lock.
        if is_launching_elsewhere() {
            return None;
        }
        let extent = if self.lock().are_dormant(&untrusted) { Stopped::Everybody } else { Stopped::Framework };
        Some(StoppedThreads { _gate: gate, extent })
    }
}

impl State {
    fn are_dormant(&mut self, threads: &[ThreadId]) -> bool {
        let (now, earlier) = (Instant::now(), std::mem::take(&mut self.clocks));
        for &thread in threads {
            let time = thread_cpu_time(thread);
            let since = earlier.get(&thread).filter(|clock| Some(clock.0) == time).map_or(now, |clock| clock.1);
            self.clocks.insert(thread, (time.unwrap_or_default(), since));
        }
        self.clocks.values().all(|clock| now - clock.1 >= DORMANT)
    }
}

/// Returns the untrusted threads, once all others are asleep.
fn wait_until_asleep(gate: &ClosedGate, start: Instant) -> Option<Vec<ThreadId>> {
    while start.elapsed() <= PATIENCE {
        // Only once the others have left their operators can none enter one after it has been seen asleep.
        if gate.have_others_left()
            && let Some(untrusted) = untrusted_if_all_asleep(other_threads()?)
        {
            return Some(untrusted);
        }
        thread::sleep(NAP);
    }
    None
}

fn untrusted_if_all_asleep(threads: Vec<ThreadId>) -> Option<Vec<ThreadId>> {
    let mut untrusted = Vec::new();
    for thread in threads {
        match thread_state(thread) {
            Some(state) if state.name == PAGE_THREAD => {}
            Some(state) if state.is_asleep => {
                untrusted.extend((!TRUSTED.iter().any(|start| state.name.starts_with(start))).then_some(thread));
            }
            // It has ended, unless its clock shows that the state only could not be read.
            None if thread_cpu_time(thread).is_none() => {}
            _ => return None,
        }
    }
    Some(untrusted)
}
