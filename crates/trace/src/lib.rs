//! Reads allocation traces and replays them through the allocator.
#![forbid(unsafe_code)]

pub mod analysis;
mod csv_trace;
mod event;
mod input;
mod replay;

pub use csv_trace::{Action, CsvTrace, Row, TraceError};
pub use event::{Change, Details, Event, Frame, Held, Phase, Site, SiteId, Skipped, Source};
pub use input::open;
pub use replay::{Failure, Replay, StepCost, replay};
