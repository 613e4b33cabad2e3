//! Looks at the Python heap on behalf of an allocation.
//!
//! Torch may hold its own locks while it allocates, and the GIL's holder may want them. So an allocating thread neither
//! takes the GIL nor gives it up. If it lacks the GIL, a helper thread looks, and is waited for until it is stuck.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use elbowroom_system::{ThreadId, current_thread, thread_cpu_time, thread_state};
use pyo3::{ffi, prelude::*};

/// The helper is stuck if it uses under 5% of this in processor time, and is asleep. A large heap, or a busy
/// machine, is merely slow.
const PATIENCE: Duration = Duration::from_millis(500);
const DEADLINE: Duration = Duration::from_secs(60);

type Job = Box<dyn FnOnce() + Send>;

pub struct Helper {
    /// Threads do not survive `fork`.
    process: u32,
    jobs: Sender<Job>,
    /// The kernel's number for the thread, once it runs.
    task: Arc<OnceLock<ThreadId>>,
    is_stuck: AtomicBool,
}

pub fn slot() -> MutexGuard<'static, Option<Arc<Helper>>> {
    static HELPER: Mutex<Option<Arc<Helper>>> = Mutex::new(None);
    HELPER.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

static IS_RETIRED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
    static IS_LOOKING_INLINE: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C" {
    /// Exported by every CPython, though the stable ABI leaves it out.
    fn PyGILState_Check() -> i32;
}

pub fn holds_the_gil() -> bool {
    // SAFETY: both may be called from any thread at any time.
    unsafe { ffi::Py_IsInitialized() != 0 && PyGILState_Check() != 0 }
}

/// Whether Python has a state for this thread, with or without the GIL.
pub fn is_python_thread() -> bool {
    // SAFETY: it may be called from any thread.
    unsafe { !ffi::PyGILState_GetThisThreadState().is_null() }
}

/// False inside an allocation, where Python's interpreter could give up the GIL or run a signal handler.
pub fn may_run_python() -> bool {
    !IS_LOOKING_INLINE.get()
}

/// The job's result, or `None` if it could not be had in time. The job must run no finalizer.
pub fn ask<T: Send + 'static>(job: impl FnOnce(Python<'_>) -> T + Send + 'static) -> Option<T> {
    if IS_HELPER.get() || IS_LOOKING_INLINE.get() || IS_RETIRED.load(Ordering::Acquire) {
        return None;
    }
    if holds_the_gil() {
        IS_LOOKING_INLINE.set(true);
        let answer = catch_unwind(AssertUnwindSafe(|| Python::try_attach(job)));
        IS_LOOKING_INLINE.set(false);
        return answer.ok().flatten();
    }
    let helper = helper()?;
    if helper.is_stuck.load(Ordering::Acquire) {
        return None;
    }
    run_on(&helper, job)
}

/// Lets a job in progress end. The interpreter's shutdown would kill the thread inside it, and abort.
pub fn retire(py: Python<'_>) {
    IS_RETIRED.store(true, Ordering::Release);
    let running = slot().clone().filter(|helper| helper.process == std::process::id());
    if let Some(helper) = running {
        py.detach(|| run_on(&helper, |_| true));
    }
}

fn run_on<T: Send + 'static>(helper: &Arc<Helper>, job: impl FnOnce(Python<'_>) -> T + Send + 'static) -> Option<T> {
    let ((reply, answer), own) = (mpsc::channel(), helper.clone());
    let run = move || {
        let answer =
            catch_unwind(AssertUnwindSafe(|| Python::try_attach(|py| job(with_lasting_state(py))))).ok().flatten();
        own.is_stuck.store(false, Ordering::Release);
        let _ = answer.map(|answer| reply.send(answer));
    };
    helper.jobs.send(Box::new(run)).ok()?;
    helper.wait(&answer)
}

/// Keeps this thread's Python state from job to job. Making one takes a lock outside the GIL, and under Python 3.10 a
/// child that another thread forks meanwhile waits for that lock for ever.
fn with_lasting_state(py: Python<'_>) -> Python<'_> {
    thread_local!(static IS_KEPT: Cell<bool> = const { Cell::new(false) });
    if !IS_KEPT.replace(true) {
        // SAFETY: the GIL is held, so this only counts one more use of the state.
        unsafe { ffi::PyGILState_Ensure() };
    }
    py
}

fn helper() -> Option<Arc<Helper>> {
    let mut slot = self::slot();
    if slot.as_ref().is_none_or(|helper| helper.process != std::process::id()) {
        let (jobs, queue) = mpsc::channel::<Job>();
        let task = Arc::new(OnceLock::new());
        let own_task = task.clone();
        let serve = move || {
            own_task.get_or_init(current_thread);
            IS_HELPER.set(true);
            queue.into_iter().for_each(|job| job());
        };
        thread::Builder::new().name("elbowroom scan".into()).stack_size(16 << 20).spawn(serve).ok()?;
        let helper = Helper { process: std::process::id(), jobs, task, is_stuck: AtomicBool::new(false) };
        // The parent's helper must not be dropped here: its thread does not exist.
        std::mem::forget(slot.replace(Arc::new(helper)));
    }
    slot.clone()
}

impl Helper {
    fn wait<T>(&self, answer: &mpsc::Receiver<T>) -> Option<T> {
        let start = Instant::now();
        loop {
            let before = self.processor_time();
            match answer.recv_timeout(PATIENCE) {
                Err(RecvTimeoutError::Timeout) => {}
                answered => return answered.ok(),
            }
            let has_worked = self.processor_time().saturating_sub(before) >= PATIENCE / 20;
            if !(has_worked || self.is_runnable()) || start.elapsed() > DEADLINE {
                self.is_stuck.store(true, Ordering::Release);
                // It may have finished just now, and would then never clear the flag.
                return answer
                    .recv_timeout(Duration::from_millis(1))
                    .inspect(|_| self.is_stuck.store(false, Ordering::Release))
                    .ok();
            }
        }
    }

    /// Whether it waits only for a processor, or for its pages to be swapped in.
    fn is_runnable(&self) -> bool {
        self.task.get().is_none_or(|&task| thread_state(task).is_some_and(|state| !state.is_asleep))
    }

    fn processor_time(&self) -> Duration {
        self.task.get().and_then(|&task| thread_cpu_time(task)).unwrap_or_default()
    }
}
