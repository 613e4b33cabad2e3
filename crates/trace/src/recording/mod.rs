//! elbowroom's own recordings. `docs/recording.md` describes the format.

mod columns;
mod frames;
mod guessed_steps;
mod locking;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::{fs::File, io::Read, path::Path};

use serde::{Deserialize, Serialize};

pub use frames::MAGIC;
pub use locking::{check_recording_path, remove_finished_recording};
pub use reader::{Recording, first_header};
pub use writer::{RecordingWriter, SMALLEST_LIMIT};

fn is_recording(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == MAGIC
}

/// Whether recording to this path would destroy something else.
fn is_another_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) && !is_recording(path)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub rank: Option<u64>,
    /// How many ranks the job had.
    pub world_size: Option<u64>,
    pub command: Option<String>,
    pub budget_bytes: Option<u64>,
}

/// Stands for a stretch whose detail was dropped. Devices go by the shim's numbers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Gap {
    nanos: u64,
    devices: std::collections::BTreeMap<i32, crate::Skipped>,
}
