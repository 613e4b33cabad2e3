//! Reads allocation traces and replays them through the allocator.
#![forbid(unsafe_code)]

mod csv_trace;
mod replay;

pub use csv_trace::{Action, CsvTrace, Row, TraceError};
pub use replay::{Failure, Replay, StepCost, replay};
