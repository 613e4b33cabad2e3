//! Finds the user's line behind an allocation, without the GIL.

use std::{
    collections::VecDeque,
    sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError},
};

use elbowroom_holders::Origin;
use pyo3::{exceptions::PyRuntimeError, prelude::*};
use rustc_hash::FxHashMap;

use crate::{
    inspector,
    interpreter::{self, Running},
    sources::{Source, source_of},
};

/// How many changes of line are remembered for the backward pass, for each of how many threads.
const MOST_RUNS: usize = 1 << 18;
const MOST_THREADS: usize = 64;

/// The hash of the name of the function through which torch starts a backward pass.
static BACKWARD: OnceLock<i64> = OnceLock::new();

/// An origin's number is one more than its index. Numbers come in pairs: forward, then backward.
#[derive(Default)]
pub struct Table {
    origins: Vec<&'static Origin>,
    numbers: FxHashMap<&'static Origin, u32>,
    sites: FxHashMap<[i64; 4], u32>,
    /// By file, where that would tell the user nothing.
    names: FxHashMap<String, String>,
    sources: FxHashMap<i64, Source>,
    /// For each thread, runs of autograd nodes that one line made: one past the last sequence number, and the origin.
    runs: FxHashMap<u64, VecDeque<(u64, u32)>>,
    last_backward: u32,
}

/// Nothing else is locked while this is held.
pub fn table() -> MutexGuard<'static, Table> {
    static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Checks that this Python's frames read as expected.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let frame = py.import("sys")?.call_method0("_getframe")?;
    let expected = (frame.getattr("f_code")?.getattr("co_name")?.extract()?, frame.getattr("f_lineno")?.extract()?);
    let found = interpreter::layout().and_then(|layout| interpreter::running_frames(layout).next());
    if found.map(|frame| (frame.function(), frame.line())) != Some(expected) {
        return Err(PyRuntimeError::new_err(
            "origins cannot be read from this Python's frames. Use CPython 3.10 to 3.15, or upgrade elbowroom",
        ));
    }
    let hash = pyo3::intern!(py, "_engine_run_backward").hash()?;
    BACKWARD.get_or_init(|| hash as i64);
    Ok(())
}

#[pyfunction]
pub fn name_file(file: String, name: String) {
    let mut table = table();
    // A cell that is run again has the same file, and a new number.
    if table.names.insert(file, name).is_some() {
        table.sites.clear();
    }
}

/// The origin of what this thread is allocating, or 0.
pub fn current() -> u32 {
    let (Some(layout), Some(position)) = (interpreter::layout(), inspector::autograd_position()) else { return 0 };
    let mut table = table();
    // A program that is itself installed has no user's line. Its own innermost one is the next best.
    let (mut user, mut library) = (None, None);
    for frame in interpreter::running_frames(layout) {
        match *table.sources.entry(frame.file_key()).or_insert_with(|| source_of(&frame.file())) {
            Source::User => {
                user = Some(frame);
                break;
            }
            Source::Library if library.is_none() => library = Some(frame),
            Source::Platform if position.is_running && BACKWARD.get() == Some(&frame.function_key()) => break,
            _ => {}
        }
    }
    let origin = match user {
        None if position.is_running => return table.of_backward(position.running_thread, position.running_sequence),
        user => user.or(library).map_or(0, |frame| table.number(&frame)),
    };
    table.note_forward(position.thread, position.next_sequence, origin);
    origin
}

impl Table {
    pub fn get(&self, number: u32) -> Option<&'static Origin> {
        self.origins.get((number as usize).checked_sub(1)?).copied()
    }

    fn number(&mut self, frame: &Running) -> u32 {
        *self.sites.entry(frame.site_key()).or_insert_with(|| {
            let file = frame.file();
            let name =
                self.names.get(&file).map_or(file.rsplit('/').next().unwrap_or_default(), String::as_str).to_owned();
            let origin = Origin { file, name, line: frame.line(), function: frame.function(), backward: false };
            self.numbers.get(&origin).copied().unwrap_or_else(|| {
                let number = self.origins.len() as u32 + 1;
                let pair = Box::leak(Box::new([origin.clone(), Origin { backward: true, ..origin }]));
                self.origins.extend(pair.iter());
                self.numbers.insert(&pair[0], number);
                number
            })
        })
    }

    /// An operation makes its node before its output, so the first allocation after a node is that node's.
    fn note_forward(&mut self, thread: u64, next_sequence: u64, origin: u32) {
        if next_sequence == 0 {
            return;
        }
        if self.runs.len() >= MOST_THREADS && !self.runs.contains_key(&thread) {
            // Threads are numbered as they start, and the first is most likely the main one.
            let mut threads: Vec<_> = self.runs.keys().copied().collect();
            self.runs.remove(threads.select_nth_unstable(1).1);
        }
        let runs = self.runs.entry(thread).or_default();
        match runs.back_mut() {
            Some(last) if last.0 >= next_sequence => {}
            Some(last) if last.1 == origin => last.0 = next_sequence,
            _ => {
                if runs.len() == MOST_RUNS {
                    runs.pop_front();
                }
                runs.push_back((next_sequence, origin));
            }
        }
    }

    /// The node that stores a gradient has no number, and follows the one that computed it.
    fn of_backward(&mut self, thread: u64, sequence: u64) -> u32 {
        let run = self.runs.get(&thread).and_then(|runs| runs.get(runs.partition_point(|run| run.0 <= sequence)));
        if let Some(&(_, forward)) = run.filter(|run| run.1 != 0) {
            self.last_backward = forward + 1;
        }
        self.last_backward
    }
}
