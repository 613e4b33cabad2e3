//! Writes recordings, reads them and other traces as events, analyses those, and replays them through the allocator.
#![forbid(unsafe_code)]

pub mod analysis;
mod byte_reader;
mod csv_source;
mod csv_trace;
mod error;
mod event;
mod input;
mod levels;
mod recording;
mod replay;
mod snapshot;
mod wrong_format;

pub use csv_trace::{Action, CsvTrace, Row};
pub use error::TraceError;
pub use event::{Change, Details, Event, Frame, Held, Phase, Site, SiteId, Skipped, Source};
pub use input::{is_input, open};
pub use levels::{Gauges, Levels};
pub use recording::{
    Header, RecordingWriter, SMALLEST_LIMIT, check_recording_path, first_header, remove_finished_recording,
};
pub use replay::{Failure, Replay, StepCost, replay, replay_file};

/// Sources refuse more, so that their readers can add sizes up without overflow.
const MOST_LIVE_BYTES: u64 = 1 << 60;
/// How many events pass between two reports of progress.
const PROGRESS_EVENTS: usize = 1 << 14;
