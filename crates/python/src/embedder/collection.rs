//! Collects garbage for requests that did not fit, where stock Python could have collected it.
//!
//! The main thread collects at its next bytecode. Another Python thread does so before its next operator, and any thread
//! at the end of its backward pass or in `stats`. If none of these comes for a second, the main thread takes over. One collection
//! serves all the threads that wait for one.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::{c_int, c_void},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use elbowroom_core::{Device, Settlement, Shortfall, Stopped};
use elbowroom_holders::Moment;
use pyo3::{ffi, prelude::*};

use crate::{
    abi::unless_panic,
    devices::{self, Managed},
    failure::{self, Place},
    garbage, hooks, interpreter,
    interruption::{call0_until_exit, with_the_gil},
    looking, moving, pressure, recovery, seam,
    walk::Asker,
};

const OVERDUE: Duration = Duration::from_secs(1);

static IS_WANTED: AtomicBool = AtomicBool::new(false);
static IS_QUEUED: AtomicBool = AtomicBool::new(false);
static IS_RUNNING: AtomicBool = AtomicBool::new(false);

pub struct State {
    wanted_since: Option<Instant>,
    /// Counts the collections.
    round: u64,
    /// For the warning that follows if collecting does not help: the holders at the first request, and its serial number.
    glances: BTreeMap<Device, Option<(Moment, u64)>>,
}

/// Nothing else is locked while this is held.
pub fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State { wanted_since: None, round: 0, glances: BTreeMap::new() });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A place in Python's code, if this Python's frames can be read.
type Site = Option<[i64; 4]>;

thread_local! {
    /// In which round this thread last asked for a collection, and where.
    static ASKED_AT: Cell<Option<(u64, Site)>> = const { Cell::new(None) };
    static IS_COLLECTING: Cell<bool> = const { Cell::new(false) };
}

fn current_site() -> Site {
    Some(interpreter::running_frames(interpreter::layout()?).next()?.site_key())
}

fn is_main_thread() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) == i64::from(libc::getpid()) }
}

/// Called inside an allocation.
pub fn schedule(device: Device) {
    let (has_borrowed, may_spill, serial) = devices::get(device).map_or((false, false, 0), |managed| {
        let allocator = managed.allocator.lock();
        (allocator.has_borrowed_blocks(), allocator.may_spill(0), allocator.serial())
    });
    let is_first = || {
        let glances = &mut state().glances;
        !glances.contains_key(&device) && glances.insert(device, None).is_none()
    };
    if has_borrowed && may_spill && is_first() {
        let glance = failure::glance_at(device).map(|moment| (moment, serial));
        state().glances.entry(device).and_modify(|entry| *entry = glance);
    }
    if has_borrowed || !is_main_thread() {
        pressure::activate();
    }
    {
        let mut state = state();
        state.wanted_since.get_or_insert_with(Instant::now);
        IS_WANTED.store(true, SeqCst);
        // SAFETY: it may be called from any thread.
        if unsafe { !ffi::PyGILState_GetThisThreadState().is_null() } {
            ASKED_AT.set(Some((state.round, current_site())));
        }
    }
    if is_main_thread() {
        queue_on_main_thread();
    }
}

/// Where this thread asked for the collection that is wanted now, if it did.
fn asked_at() -> Option<Site> {
    ASKED_AT.get().filter(|asked| IS_WANTED.load(SeqCst) && asked.0 == state().round).map(|asked| asked.1)
}

/// For the timer.
pub fn pass_on_if_overdue() {
    if state().wanted_since.is_some_and(|since| since.elapsed() > OVERDUE) {
        queue_on_main_thread();
    }
}

fn queue_on_main_thread() {
    extern "C" fn collect_now(_: *mut c_void) -> c_int {
        IS_QUEUED.store(false, SeqCst);
        let has_asked = asked_at().is_some();
        let collected = Python::attach(|py| {
            let collected = unless_panic(|| collect(py, has_asked));
            collected.unwrap_or_else(|| Err(pressure::poisoned())).map_err(|error| error.restore(py))
        });
        if collected.is_ok() { 0 } else { -1 }
    }
    // SAFETY: it may be called without the GIL.
    if !IS_QUEUED.swap(true, SeqCst) && unsafe { ffi::Py_AddPendingCall(Some(collect_now), std::ptr::null_mut()) } != 0
    {
        IS_QUEUED.store(false, SeqCst);
    }
}

/// Before an operator that no other on this thread is known to contain.
pub fn before_operator(is_above_kernels: bool) {
    let Some(asked_at) = asked_at() else { return };
    // The operator that asked may have begun before the seam did. It has ended if Python has moved on since.
    let has_ended = || is_above_kernels || asked_at.is_some_and(|asked_at| current_site() != Some(asked_at));
    if !is_main_thread()
        && !seam::is_in_backward()
        && has_ended()
        && let Some(turn) = Turn::take()
    {
        // Nothing can be raised from here. The next request that does not fit will fail by itself.
        with_the_gil(|py| turn.collect(py, false).unwrap_or_else(|error| error.write_unraisable(py, None)));
    }
}

/// So that the figures show what a waiting request has come to.
#[pyfunction]
pub fn finish_collecting(py: Python<'_>) -> PyResult<()> {
    collect(py, false)
}

pub fn reset_in_child() {
    IS_RUNNING.store(IS_COLLECTING.get(), SeqCst);
}

/// Collects if a request is waiting for that. `may_raise` says that the request was this thread's, so that it can be told if it still does not fit.
pub fn collect(py: Python<'_>, may_raise: bool) -> PyResult<()> {
    Turn::take().map_or(Ok(()), |turn| turn.collect(py, may_raise))
}

/// The right to run the collection that is wanted, which one thread has at a time.
struct Turn;

impl Drop for Turn {
    fn drop(&mut self) {
        IS_COLLECTING.set(false);
        IS_RUNNING.store(false, SeqCst);
    }
}

impl Turn {
    fn take() -> Option<Self> {
        // A finalizer could break a graph capture.
        let is_capturing = || devices::all().any(|managed| managed.allocator.lock().is_capturing());
        if !IS_WANTED.load(SeqCst) || pressure::is_exiting() || is_capturing() || IS_RUNNING.swap(true, SeqCst) {
            return None;
        }
        IS_COLLECTING.set(true);
        Some(Self)
    }

    fn collect(self, py: Python<'_>, may_raise: bool) -> PyResult<()> {
        let live = |managed: &Managed| managed.allocator.lock().counters().all().live.current;
        let (start, before) =
            (Instant::now(), devices::all().map(|managed| (managed.device, live(managed))).collect::<Vec<_>>());
        if !run_the_collector(py)? {
            return Ok(());
        }
        before.iter().filter(|entry| entry.0 != Device::Cpu).for_each(|entry| hooks::trim_foreign(entry.0.index()));
        let (took, mut settlements) = (start.elapsed(), Vec::new());
        let needs_a_stop =
            |allocator: &elbowroom_core::Allocator| allocator.has_borrowed_blocks() && !allocator.can_return_unseen();
        let glances = {
            let mut state = state();
            IS_WANTED.store(false, SeqCst);
            (state.wanted_since, state.round) = (None, state.round + 1);
            std::mem::take(&mut state.glances)
        };
        moving::automatically(py, needs_a_stop, |managed, allocator, stopped: Option<Stopped>| {
            let before = before.iter().find(|entry| entry.0 == managed.device).map_or(0, |entry| entry.1);
            let freed = before.saturating_sub(allocator.counters().all().live.current);
            allocator.settle(freed, took, stopped).map(|settlement| settlements.push((managed, settlement)))
        })?;
        let mut result = Ok(());
        for (managed, settlement) in settlements {
            match settlement {
                Settlement::Spilled if managed.allocator.lock().holds_spill_pages() => {
                    let glance = glances.get(&managed.device).and_then(Option::as_ref);
                    pressure::note_spill(
                        managed.device,
                        glance.map_or(Place::Blind, |glance| Place::Later(py, &glance.0, glance.1)),
                    );
                }
                Settlement::Refused(shortfall) => result = Err(refuse(py, managed, &shortfall)?),
                _ => {}
            }
        }
        result.or_else(|error| if may_raise { Err(error) } else { Ok(()) })
    }
}

/// Returns false if a collection was under way already, in which case Python starts no other.
fn run_the_collector(py: Python<'_>) -> PyResult<bool> {
    let gc = py.import("gc")?;
    let count = || gc.call_method0("get_stats")?.get_item(-1)?.get_item("collections")?.extract::<u64>();
    let before = count()?;
    recovery::release_for_room(py);
    // Through `gc`, since the C function does nothing while the collector is disabled.
    call0_until_exit(&gc.getattr("collect")?)?;
    Ok(count()? > before)
}

fn refuse(py: Python<'_>, managed: &Managed, shortfall: &Shortfall) -> PyResult<PyErr> {
    let (device, serial) = (managed.device, managed.allocator.lock().serial());
    garbage::note_survivors(py, device, serial);
    let moment = looking::glance(py, Asker::this_thread(), |block| block.device == device).ok();
    let message = failure::message(device, shortfall, moment);
    Ok(PyErr::from_value(py.import("torch")?.getattr("OutOfMemoryError")?.call1((message,))?))
}
