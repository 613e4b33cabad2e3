//! The allocator: placement, pages, streams, the budget and counters. It handles integers only, and reaches memory
//! through a [`Backend`]. `docs/architecture.md` explains the design.
#![forbid(unsafe_code)]

mod allocator;
mod backend;
mod counters;
mod device;
mod ladder;
mod limits;
mod lock;
mod movement;
mod placement;
mod policy;
mod shared;
mod size;
mod throttle;

pub use allocator::{
    Allocator, BlockState, Exposure, LiveBlock, Roles, Seal, Segment, SegmentBlock, Settlement, Share, Stopped,
    Storages,
};
pub use backend::{Address, Backend, Event, Fault, Geometry, Loan, Page, Stream, Tier};
pub use counters::{Class, Counters, Foreign, ForeignClass, Gauge, Peaks, Tally};
pub use device::Device;
pub use ladder::{NoRelief, Relief};
pub use limits::{Bound, Limits, Refusal, Shortfall};
pub use policy::batch_search::BatchSearch;
pub use shared::{Locked, Poisoned, Shared};
pub use size::{Budget, Bytes, GIB, MIB, Size, SizeError};
pub use throttle::Pace;
