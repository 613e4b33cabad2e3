//! Finds the user's line behind an allocation, without the GIL.

use std::{
    collections::VecDeque,
    sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError},
};

use elbowroom_capi::inspector;
use elbowroom_holders::Origin;
use elbowroom_system::write_to_stderr;
use elbowroom_trace::Phase;
use pyo3::{prelude::*, types::PyString};
use rustc_hash::FxHashMap;

use crate::cpython::{
    frame_layout::{self, Running},
    source_files::{Source, source_of},
};

/// How many changes of line are remembered for the backward pass, for each of how many threads.
const MOST_RUNS: usize = 1 << 18;
const MOST_THREADS: usize = 64;
const MOST_STACKS: usize = 1 << 18;

/// A recording keeps this many of the user's frames.
const DEEPEST: usize = 16;

/// The hashes of the names of the functions through which torch starts a backward pass and calls a module, and of "step".
static FUNCTIONS: OnceLock<[i64; 3]> = OnceLock::new();

/// The numbers of the user's frames, innermost first, and the address of the running module.
type StackKey = (Vec<u32>, usize);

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
    /// For a recording, an origin gets a number of its own for each stack and module that it occurs under.
    stack_numbers: FxHashMap<StackKey, u32>,
    /// By the forward number. The text is the module's class.
    stacks: FxHashMap<u32, (StackKey, String)>,
    scratch: StackKey,
    is_retired: bool,
}

/// Nothing else is locked while this is held.
pub fn table() -> MutexGuard<'static, Table> {
    static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says once if there will be no origins.
pub fn prepare(py: Python<'_>) {
    if frame_layout::layout().is_none() && FUNCTIONS.get().is_none() {
        write_to_stderr(&format!(
            "elbowroom: warning: source lines are left out, as {}.\n",
            frame_layout::UNKNOWN_FRAMES
        ));
    }
    let hashes = ["_engine_run_backward", "_wrapped_call_impl", "step"]
        .map(|name| PyString::new(py, name).hash().unwrap_or(0) as i64);
    FUNCTIONS.get_or_init(|| hashes);
}

/// Waits for any thread that is reading its frames. The interpreter's shutdown frees them under daemon threads.
pub fn retire() {
    table().is_retired = true;
}

#[pyfunction]
pub fn name_file(file: String, name: String) {
    let mut table = table();
    // A cell that is run again has the same file, and a new number.
    if table.names.insert(file, name).is_some() {
        table.sites.clear();
    }
}

/// The origin of what this thread is allocating, or 0. With `is_deep` it stands for the whole stack, and the phase is found.
pub fn current(is_deep: bool) -> (u32, Option<Phase>) {
    let known = (frame_layout::layout(), inspector::autograd_position(), FUNCTIONS.get());
    let (Some(layout), Some(position), Some(&[backward, module_call, step])) = known else { return (0, None) };
    let mut table = table();
    if table.is_retired {
        return (0, None);
    }
    let mut stack = std::mem::take(&mut table.scratch.0);
    stack.clear();
    let (mut library, mut module, mut is_in_step) = (None, None, false);
    for frame in frame_layout::running_frames(layout) {
        match *table.sources.entry(frame.file_key()).or_insert_with(|| source_of(&frame.file())) {
            Source::User if !is_deep => {
                stack.push(table.number(&frame));
                break;
            }
            Source::User => stack.extend((stack.len() < DEEPEST).then(|| table.number(&frame))),
            Source::Platform if position.is_running && frame.function_key() == backward => break,
            Source::Platform if is_deep && module.is_none() && frame.function_key() == module_call => {
                module = Some(frame)
            }
            Source::Library => {
                // An optimizer that is not torch's has no hooks to tell of it.
                is_in_step |= is_deep
                    && stack.is_empty()
                    && frame.function_key() == step
                    && frame.file().ends_with("/optimizer.py");
                library = library.or(Some(frame));
            }
            _ => {}
        }
    }
    let signs =
        [(position.is_running, Phase::Backward), (module.is_some(), Phase::Forward), (is_in_step, Phase::Optimizer)];
    let phase = signs.into_iter().find(|sign| sign.0).map(|sign| sign.1);
    if stack.is_empty() && position.is_running {
        table.scratch.0 = stack;
        return (table.of_backward(position.running_thread, position.running_sequence), phase);
    }
    // A program that is itself installed has no user's line. Its own innermost one is the next best.
    stack.extend(library.filter(|_| stack.is_empty()).map(|frame| table.number(&frame)));
    let first = stack.first().copied().unwrap_or(0);
    table.scratch = (stack, module.as_ref().map_or(0, Running::first_argument));
    let origin = if is_deep && first != 0 { table.stack_number(module.as_ref()) } else { first };
    table.note_forward(position.thread, position.next_sequence, origin);
    (origin, phase)
}

impl Table {
    pub fn get(&self, number: u32) -> Option<&'static Origin> {
        self.origins.get((number as usize).checked_sub(1)?).copied()
    }

    /// The frames that a number stands for, and its module's address and class.
    pub fn stack(&self, number: u32) -> (Vec<&'static Origin>, Option<(usize, &str)>) {
        let forward = number - u32::from(self.get(number).is_some_and(|origin| origin.backward));
        let Some(((frames, module), class)) = self.stacks.get(&forward) else {
            return (Vec::from_iter(self.get(number)), None);
        };
        (frames.iter().filter_map(|&frame| self.get(frame)).collect(), (*module != 0).then_some((*module, class)))
    }

    /// For the stack in `scratch`.
    fn stack_number(&mut self, module: Option<&Running>) -> u32 {
        if let Some(&number) = self.stack_numbers.get(&self.scratch) {
            return number;
        }
        let (first, number) = (self.scratch.0[0], self.origins.len() as u32 + 1);
        // A program that makes new modules for ever must not fill memory with them.
        if self.stacks.len() >= MOST_STACKS {
            return first;
        }
        self.origins.extend_from_within(first as usize - 1..=first as usize);
        self.stack_numbers.insert(self.scratch.clone(), number);
        self.stacks
            .insert(number, (self.scratch.clone(), module.map_or(String::new(), Running::first_arguments_class)));
        number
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
