//! What `elbowroom report` writes: memory over time, as text, JSON, a page or a Perfetto trace.

mod comparison;
mod device_findings;
mod html;
mod json;
mod perfetto;
mod phrases;
mod run_findings;
#[cfg(test)]
mod tests;
mod text;

use std::{
    error::Error,
    fmt,
    path::{Path, PathBuf},
};

use elbowroom_trace::{
    TraceError,
    analysis::{Analysis, DeviceAnalysis, Resolution, analyse_file},
};
pub(crate) use perfetto::PERFETTO_START;
pub use perfetto::Perfetto;

#[derive(Debug)]
pub struct InputError {
    pub path: PathBuf,
    pub cause: TraceError,
}

impl InputError {
    fn of(path: &Path) -> impl FnOnce(TraceError) -> Self {
        |cause| Self { path: path.to_owned(), cause }
    }
}

impl fmt::Display for InputError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.cause)
    }
}

impl Error for InputError {}

struct Input {
    name: String,
    analysis: Analysis,
}

/// One device of one input.
#[derive(Clone, Copy)]
struct Subject<'a> {
    input: &'a Input,
    device: &'a DeviceAnalysis,
}

impl Subject<'_> {
    fn label(self) -> String {
        match self.input.analysis.rank {
            Some(rank) => format!("rank {rank}, {}", self.device.device),
            None => format!("{}, {}", file_name(&self.input.name), self.device.device),
        }
    }

    fn is(self, other: Self) -> bool {
        std::ptr::eq(self.device, other.device)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The files of one job, such as one for each rank.
#[derive(Default)]
struct Run(Vec<Input>);

impl Run {
    fn subjects(&self) -> impl Iterator<Item = Subject<'_>> {
        self.0.iter().flat_map(|input| input.analysis.devices.iter().map(move |device| Subject { input, device }))
    }

    /// Each input's main device.
    fn mains(&self) -> impl Iterator<Item = Subject<'_>> {
        self.0.iter().filter_map(|input| Some(Subject { input, device: input.analysis.devices.first()? }))
    }

    /// The first of the fullest.
    fn main(&self) -> Option<Subject<'_>> {
        self.mains().min_by_key(|subject| std::cmp::Reverse(subject.device.peak_live_bytes))
    }

    fn peak_live_bytes(&self) -> u64 {
        self.main().map_or(0, |main| main.device.peak_live_bytes)
    }

    fn peak_reserved_bytes(&self) -> Option<u64> {
        self.mains().filter_map(|main| main.device.peak_reserved_bytes).max()
    }

    fn peak_spilled_bytes(&self) -> u64 {
        self.mains().map(|main| main.device.peak_spilled_bytes).max().unwrap_or(0)
    }
}

pub struct Report {
    run: Run,
    before: Run,
}

impl Report {
    /// `before` is a run to compare with, or empty. `progress` is told the share done.
    pub fn read(paths: &[PathBuf], before: &[PathBuf], progress: &mut dyn FnMut(f64)) -> Result<Self, InputError> {
        let count = paths.len() + before.len();
        let mut inputs = Vec::new();
        for (done, path) in paths.iter().chain(before).enumerate() {
            let mut progress = |share| progress((done as f64 + share) / count as f64);
            let analysis = analyse_file(path, Resolution::among(count), &mut progress).map_err(InputError::of(path))?;
            inputs.push(Input { name: path.display().to_string(), analysis });
        }
        let before = Run(inputs.split_off(paths.len()));
        // A shell lists rank 10 before rank 2.
        inputs.sort_by_key(|input| input.analysis.rank);
        Ok(Self { run: Run(inputs), before })
    }

    /// What the inputs lack or warn of. A sentence that holds for all of them is given once, with no name.
    fn notes(&self) -> Vec<String> {
        let inputs = self.run.0.iter().chain(&self.before.0);
        let all: Vec<_> = inputs.map(|input| (input, phrases::notes(&input.analysis))).collect();
        let mut notes = Vec::new();
        for (index, (input, own)) in all.iter().enumerate() {
            for note in own {
                if !all.iter().all(|(_, others)| others.contains(note)) {
                    notes.push(format!("{}: {note}", input.name));
                } else if index == 0 {
                    notes.push(note.clone());
                }
            }
        }
        notes
    }
}
