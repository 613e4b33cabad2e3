//! Finds the moments between steps at which spilling is reviewed: the end of a backward pass, or a timer in a program
//! that has none. Until something spills, all that happens is that each pass's peak is noted.

use std::{
    ffi::{c_int, c_void},
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use elbowroom_core::{Device, Pace, Poisoned};
use elbowroom_report::{SpillWarning, SpillWarnings};
use pyo3::{
    exceptions::{PyException, PyRuntimeError},
    ffi,
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    abi::unless_panic,
    collecting, devices,
    failure::{self, Place},
    helper,
    interruption::call_until_exit,
    origins,
    seam::{self, Need, offloading},
    stderr, steps,
};

const TICK: Duration = Duration::from_millis(50);
/// The timer takes over when the last backward is this long ago, and three times as long as its pass took.
const QUIET: Duration = Duration::from_secs(2);
/// Unused spill pages are kept this long after the last backward, in case training resumes.
const LINGER: Duration = Duration::from_secs(20);

static IS_ACTIVE: AtomicBool = AtomicBool::new(false);
static HAS_RUN_BACKWARD: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);
static IS_TICK_QUEUED: AtomicBool = AtomicBool::new(false);
/// Python's `review(after_backward)`.
static REVIEW: OnceLock<Py<PyAny>> = OnceLock::new();
static STATE: Mutex<State> = Mutex::new(State {
    warnings: Vec::new(),
    timer_process: 0,
    last_event: None,
    last_pass: Duration::ZERO,
    tick: TICK,
    pace: Pace::FRESH,
});

pub struct State {
    warnings: Vec<SpillWarnings>,
    /// The process in which the timer runs, or 0. Threads do not survive `fork`.
    timer_process: u32,
    /// When the last backward ended, or else when spilling began.
    last_event: Option<Instant>,
    last_pass: Duration,
    tick: Duration,
    /// Of the timer's reviews. Each visits every live block, which can take longer than a tick.
    pace: Pace,
}

/// Taken before the policy's and the allocators' locks.
pub fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn note_spill(device: Device, place: Place) {
    let mut state = state();
    if !state.warnings.iter().any(|warnings| warnings.device() == device) {
        state.warnings.push(SpillWarnings::new(device));
    }
    drop(state);
    warn(false, place);
    activate();
}

/// Starts the reviews. They stop by themselves once there is nothing to look after.
pub fn activate() {
    let mut state = state();
    IS_ACTIVE.store(true, Ordering::Release);
    state.last_event.get_or_insert_with(Instant::now);
    if state.timer_process != std::process::id()
        && thread::Builder::new().name("elbowroom timer".into()).spawn(run_timer).is_ok()
    {
        state.timer_process = std::process::id();
    }
    seam::need(Need::Reviews, true);
}

/// Spaces the timer's reviews out, so that a slow cycle in the program does not move the same blocks to and fro.
pub fn slow_the_timer() {
    let mut state = state();
    state.tick = (state.tick * 2).min(LINGER);
}

fn warn(after_backward: bool, place: Place) {
    let due = |warnings: &mut SpillWarnings| {
        let allocator = devices::get(warnings.device())?.allocator.lock();
        let (counters, limits, is_spilling) =
            (*allocator.counters(), allocator.limits(), allocator.is_under_pressure());
        drop(allocator);
        is_spilling.then(|| warnings.due(Instant::now(), &counters, limits, after_backward)).flatten()
    };
    let warnings: Vec<SpillWarning> = state().warnings.iter_mut().filter_map(due).collect();
    for warning in warnings {
        let explanation = failure::explain_spilling(warning.device, warning.is_first, place);
        stderr::say(&warning.text(explanation));
    }
}

fn run_timer() {
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        IS_TICK_QUEUED.store(false, Ordering::Release);
        let start = Instant::now();
        // A child may inherit the call, and cannot use its parent's GPU.
        if state().timer_process != std::process::id() || !state().pace.is_due(start) {
            return 0;
        }
        let reviewed = Python::attach(|py| {
            // A live address may have been left with no page, so the program must hear of it.
            let reviewed = unless_panic(|| review(py, false)).unwrap_or_else(|| Err(poisoned()));
            reviewed.map_err(|error| error.restore(py))
        });
        state().pace.note(start, Instant::now());
        if reviewed.is_ok() { 0 } else { -1 }
    }
    loop {
        let tick = state().tick;
        thread::sleep(tick);
        let mut state = state();
        let has_work = |managed: &devices::Managed| {
            let allocator = managed.allocator.lock_unless_poisoned();
            allocator.is_ok_and(|allocator| allocator.holds_spill_pages() || allocator.is_borrowing())
        };
        if !devices::all().any(has_work) {
            seam::need(Need::Reviews, false);
            (state.timer_process, state.last_event, state.last_pass, state.tick) = (0, None, Duration::ZERO, TICK);
            state.pace = Pace::FRESH;
            return;
        }
        if !IS_EXITING.load(Ordering::Acquire) {
            collecting::pass_on_if_overdue();
        }
        let quiet =
            if HAS_RUN_BACKWARD.load(Ordering::Relaxed) { QUIET.max(3 * state.last_pass) } else { Duration::ZERO };
        let is_due =
            state.last_event.is_some_and(|event| event.elapsed() >= quiet) && !IS_EXITING.load(Ordering::Acquire);
        if is_due && !IS_TICK_QUEUED.swap(true, Ordering::AcqRel) {
            // SAFETY: it may be called without the GIL, and `prepare_for_exit` waits for the state's lock.
            if unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), std::ptr::null_mut()) } != 0 {
                IS_TICK_QUEUED.store(false, Ordering::Release);
            }
        }
    }
}

#[pyfunction]
pub fn prepare_for_exit(py: Python<'_>) {
    let state = state();
    IS_EXITING.store(true, Ordering::Release);
    drop(state);
    helper::retire(py);
    origins::retire();
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::Acquire)
}

pub fn poisoned() -> PyErr {
    PyRuntimeError::new_err(Poisoned.to_string())
}

/// Only an interrupt or a panic gets through: a review is never worth the job.
fn review(py: Python<'_>, after_backward: bool) -> PyResult<()> {
    let Some(review) = REVIEW.get().filter(|_| !IS_EXITING.load(Ordering::Acquire)) else { return Ok(()) };
    // Inside a compiled function, dynamo would try to compile the review's own frames.
    let set_eval_frame = py.import("torch._C")?.getattr("_dynamo")?.getattr("eval_frame")?.getattr("set_eval_frame")?;
    let compiler = set_eval_frame.call1((py.None(),))?;
    let result = call_until_exit(review.bind(py), &PyTuple::new(py, [after_backward])?, None);
    set_eval_frame.call1((compiler,))?;
    match result {
        Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
        // On a broken device every review fails, twenty times a second.
        Err(error) if !HAS_FAILED.swap(true, Ordering::Relaxed) => error.write_unraisable(py, Some(review.bind(py))),
        _ => {}
    }
    // Between steps the activations are gone, and a diagnosis would blame the model.
    warn(after_backward, Place::Blind);
    Ok(())
}

/// Ends a forward and backward pass on every device, and readies the next for offloading if it will need that.
#[pyfunction]
pub fn end_pass(py: Python<'_>) -> PyResult<()> {
    let is_armed = end_pass_on_devices()?;
    offloading::end_pass(py, is_armed);
    let (mut state, now) = (state(), Instant::now());
    state.last_pass = state.last_event.replace(now).map_or(Duration::ZERO, |previous| (now - previous).min(LINGER));
    IS_ACTIVE.store(is_armed || state.timer_process == std::process::id(), Ordering::Release);
    Ok(())
}

fn end_pass_on_devices() -> PyResult<bool> {
    devices::all().try_fold(false, |any, managed| {
        let is_armed = managed.allocator.lock().end_pass();
        Ok(is_armed.map_err(|fault| devices::python_error(managed, &fault))? || any)
    })
}

/// Ends a step on every device. Returns whether `rebalance` has anything to do.
#[pyfunction]
pub fn end_step() -> PyResult<bool> {
    let has_lingered = state().last_event.is_some_and(|event| event.elapsed() > LINGER);
    let mut is_needed = false;
    for managed in devices::all() {
        let mut allocator = managed.allocator.lock();
        let mut result = allocator.end_step().map(|needed| is_needed |= needed);
        if has_lingered && allocator.is_idle_off_device() {
            result = result.and(allocator.release_spill_pages());
        }
        drop(allocator);
        result.map_err(|fault| devices::python_error(managed, &fault))?;
    }
    Ok(is_needed)
}

/// Stands in for the function that runs a backward pass, and reviews spilling after it.
#[pyclass(frozen)]
pub struct ReviewedBackward {
    #[pyo3(get, name = "__wrapped__")]
    run: Py<PyAny>,
    current_task: Py<PyAny>,
}

#[pymethods]
impl ReviewedBackward {
    #[new]
    fn new(run: Py<PyAny>, review: Py<PyAny>, current_task: Py<PyAny>) -> Self {
        REVIEW.get_or_init(|| review);
        Self { run, current_task }
    }

    #[pyo3(signature = (*arguments, **options))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
        HAS_RUN_BACKWARD.store(true, Ordering::Relaxed);
        let result = call_until_exit(self.run.bind(arguments.py()), arguments, options)?.unbind();
        if self.current_task.bind(arguments.py()).call0()?.eq(-1)? {
            collecting::collect(arguments.py(), true)?;
            steps::mark_step();
            crate::recorder::backward_ended();
        }
        if IS_ACTIVE.load(Ordering::Acquire) {
            review(arguments.py(), true)?;
        } else {
            end_pass_on_devices()?;
        }
        Ok(result)
    }
}
