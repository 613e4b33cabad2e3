//! Turns the allocator's figures into text and JSON.
#![forbid(unsafe_code)]

mod out_of_memory;
mod replay;
mod spilling;
mod summary;

pub use out_of_memory::out_of_memory;
pub use replay::{replay_failure, replay_json, replay_text};
pub use spilling::SpillWarnings;
pub use summary::{Device, DeviceSummary, Summary, SummaryFile};
