//! Who hears of allocations: meters, recordings and `elbowroom status`. While nobody does, they cost two loads.

mod api;
mod event_queue;
mod listener;
mod meters;
mod recorder;
mod recording;
mod status;

pub(crate) use listener::Observers;
pub use meters::{MeterId, MeterLimit, MeterReadings, Reading};
pub use recorder::Recorder;
pub use recording::{Recording, RecordingOptions, SiteNames};
