//! Reads allocation traces and replays them through the allocator.
#![forbid(unsafe_code)]

mod csv_trace;
mod event;
mod input;
mod recording;
mod replay;

pub use csv_trace::{Action, CsvTrace, Row, TraceError};
pub use event::{Change, Details, Event, Frame, Held, Phase, Site, SiteId, Skipped, Source};
pub use input::open;
pub use recording::{Header, RecordingWriter, SMALLEST_LIMIT, is_another_file};
pub use replay::{Failure, Replay, StepCost, replay};
