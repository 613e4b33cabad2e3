//! Collects garbage for requests that did not fit, where stock Python could have collected it.
//!
//! The main thread collects at its next bytecode. Another Python thread does so before its next operator, and any
//! thread at the end of its backward pass or in `stats`. If none of these comes for a second, the main thread does it.

use std::{
    cell::Cell,
    sync::{Mutex, PoisonError},
};

use elbowroom_capi::{devices, runtime, seam};
use elbowroom_core::{Device, Shortfall};
use elbowroom_runtime::CollectionTurn;
use pyo3::prelude::*;

use super::users::with_memory_users;
use crate::{
    cpython::{
        frame_layout,
        helper_thread::is_python_thread,
        interruption::{call0_until_exit, unless_failed, with_the_gil},
        pending_call::PendingCall,
    },
    diagnostics::{garbage, heap_walk::Requester, holders},
    torch::errors::out_of_memory_error,
};

/// A place in Python's code, if this Python's frames can be read.
type Site = Option<[i64; 4]>;

pub static ON_MAIN_THREAD: PendingCall = PendingCall::new(|py| collect(py, asked_at().is_some()));

/// Only a holder of the GIL takes the lock.
static RELEASER: Mutex<Option<Py<PyAny>>> = Mutex::new(None);

// In which round this thread last asked for a collection, and where.
thread_local!(static ASKED_AT: Cell<Option<(u64, Site)>> = const { Cell::new(None) });

/// As `Embedder::request_collection`.
pub fn request(round: u64) -> bool {
    if is_python_thread() {
        ASKED_AT.set(Some((round, current_site())));
    }
    is_main_thread().then(|| ON_MAIN_THREAD.queue()).is_some()
}

/// Collects if a request is waiting for that. `may_raise` says that the request was this thread's, so that it can be
/// told if it still does not fit.
pub fn collect(py: Python<'_>, may_raise: bool) -> PyResult<()> {
    runtime().take_collection_turn().map_or(Ok(()), |turn| take_turn(py, &turn, may_raise))
}

/// Before an operator that no other on this thread is known to contain.
pub fn before_operator(is_above_kernels: bool) {
    let Some(asked_at) = asked_at() else { return };
    // The operator that asked may have begun before the seam did. It has ended if Python has moved on since.
    let has_ended = || is_above_kernels || asked_at.is_some_and(|asked_at| current_site() != Some(asked_at));
    if !is_main_thread()
        && !(seam().is_in_backward)()
        && has_ended()
        && let Some(turn) = runtime().take_collection_turn()
    {
        // Nothing can be raised from here. The next request that does not fit will fail by itself.
        with_the_gil(|py| take_turn(py, &turn, false).unwrap_or_else(|error| error.write_unraisable(py, None)));
    }
}

/// Has `release()` called before each collection that a full device causes, until it is replaced.
#[pyfunction]
pub fn release_when_needed(release: Option<Py<PyAny>>) {
    let is_set = release.is_some();
    let earlier = std::mem::replace(&mut *RELEASER.lock().unwrap_or_else(PoisonError::into_inner), release);
    drop(earlier);
    if is_set {
        devices().all().for_each(|managed| managed.lock().garbage().expect());
    }
}

/// Returns false if a collection was under way already, in which case Python starts no other.
pub fn run_the_collector(py: Python<'_>) -> PyResult<bool> {
    let gc = py.import("gc")?;
    let count = || gc.call_method0("get_stats")?.get_item(-1)?.get_item("collections")?.extract::<u64>();
    let before = count()?;
    let releaser = RELEASER.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|call| call.clone_ref(py));
    if let Some(Err(error)) = releaser.map(|releaser| call0_until_exit(releaser.bind(py))) {
        error.write_unraisable(py, None);
    }
    // Through `gc`, since the C function does nothing while the collector is disabled.
    call0_until_exit(&gc.getattr("collect")?)?;
    Ok(count()? > before)
}

/// The error for a request that does not fit even after a collection. Python code may run here.
pub fn refusal(py: Python<'_>, device: Device, shortfall: &Shortfall) -> PyErr {
    let scan = holders::quick_scan(py, Requester::this_thread(), |block| block.device == device);
    out_of_memory_error(py, runtime().out_of_memory_message(device, shortfall, unless_failed(py, scan)))
}

fn take_turn(py: Python<'_>, turn: &CollectionTurn, may_raise: bool) -> PyResult<()> {
    if !run_the_collector(py)? {
        return Ok(());
    }
    let mut last_error = None;
    for (device, shortfall) in with_memory_users(py, |users| turn.finish(users))? {
        garbage::note_survivors(py, device, devices().get(device).map_or(0, |managed| managed.lock().serial()));
        last_error = Some(refusal(py, device, &shortfall));
    }
    last_error.filter(|_| may_raise).map_or(Ok(()), Err)
}

/// Where this thread asked for the collection that is wanted now, if it did.
fn asked_at() -> Option<Site> {
    ASKED_AT.get().filter(|asked| runtime().wanted_collection() == Some(asked.0)).map(|asked| asked.1)
}

fn current_site() -> Site {
    Some(frame_layout::running_frames(frame_layout::layout()?).next()?.site_key())
}

fn is_main_thread() -> bool {
    elbowroom_system::current_thread() as u32 == std::process::id()
}
