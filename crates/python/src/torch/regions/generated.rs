//! Tells the functions that `torch.compile` has generated for training, and keeps what is learned of each.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{attached, schedule::Schedule};
use crate::{
    cpython::{
        frame_layout::{self, Running},
        interruption::twice,
    },
    torch::dynamo::without_compiling,
};

/// A program may generate code without end.
const MOST_FUNCTIONS: usize = 1 << 12;
/// The frames between an operator and the function that calls it, and between that and its autograd function. Python
/// 3.12 has one more for each call from native code, which under Dynamo can be every call.
const FRAMES_TO_CALLER: usize = 12;
const FRAMES_TO_AUTOGRAD: usize = 40;
const AUTOGRAD_FUNCTIONS: &str = "/_functorch/_aot_autograd/runtime_wrappers.py";

/// By the address of a code object, which is kept so that this stays true. `None` for any other function.
type Known = FxHashMap<usize, (Py<PyAny>, Option<Arc<Generated>>)>;

pub struct Generated {
    code: Py<PyAny>,
    /// Read once the function is worth following. `None` if it cannot be followed.
    schedule: OnceLock<Option<Schedule>>,
    lessons: Mutex<Lessons>,
}

/// What earlier calls of a forward function, and of its backward, have shown.
#[derive(Default)]
pub struct Lessons {
    /// The slots of the region's own outputs, which the program is about to use.
    pub outputs: FxHashSet<usize>,
    /// The places, among what the node saves, of the tensors that the backward can fetch while it runs.
    pub late: Option<FxHashSet<usize>>,
}

impl Generated {
    pub fn is_followed(&self) -> bool {
        self.schedule.get().is_some()
    }

    /// The first call runs Python code.
    pub fn schedule(&self, py: Python<'_>) -> Option<&Schedule> {
        if !self.is_followed() {
            let _ =
                self.schedule.set(twice(py, || without_compiling(py, || Schedule::read(self.code.bind(py)))).flatten());
        }
        self.schedule.get()?.as_ref()
    }

    pub fn lessons(&self) -> Option<MutexGuard<'_, Lessons>> {
        self.lessons.try_lock().ok()
    }
}

/// The generated function that has called the running operator. The GIL is taken only for code that is new.
pub fn caller() -> Option<(Running, Arc<Generated>)> {
    let frames = frame_layout::running_frames(frame_layout::layout()?).take(FRAMES_TO_CALLER);
    frames.enumerate().find_map(|(depth, frame)| {
        let known = with_known(|known| known.get(&frame.code_address()).map(|entry| entry.1.clone()))?;
        let generated = known.unwrap_or_else(|| attached(|py| learn(py, &frame, depth)))?;
        Some((frame, generated))
    })
}

fn with_known<T>(work: impl FnOnce(&mut Known) -> T) -> Option<T> {
    static KNOWN: Mutex<Option<Known>> = Mutex::new(None);
    KNOWN.try_lock().ok().map(|mut known| work(known.get_or_insert_default()))
}

fn learn(py: Python<'_>, frame: &Running, depth: usize) -> Option<Arc<Generated>> {
    let code = frame.code(py);
    // Inductor's cache can be in any directory, so its code is known by what it calls.
    let names: Vec<String> = code.getattr("co_names").ok()?.extract().ok()?;
    let is_inductors = frame.function() == "call"
        && names.iter().any(|name| name.starts_with("assert_size_stride") || name.starts_with("empty_strided_"));
    let mut callers = frame_layout::running_frames(frame_layout::layout()?).skip(depth).take(FRAMES_TO_AUTOGRAD);
    let is_generated = (is_inductors || frame.file().starts_with("<eval_with_key>"))
        && callers.any(|it| {
            ["forward", "backward"].contains(&it.function().as_str()) && it.file().ends_with(AUTOGRAD_FUNCTIONS)
        });
    let new = || Generated { code: code.clone().unbind(), schedule: OnceLock::new(), lessons: Mutex::default() };
    let generated = is_generated.then(|| Arc::new(new()));
    // What is forgotten is released after the lock.
    with_known(|known| {
        let forgotten = (known.len() >= MOST_FUNCTIONS).then(|| std::mem::take(known));
        known.insert(frame.code_address(), (code.unbind(), generated.clone()));
        forgotten
    });
    generated
}
