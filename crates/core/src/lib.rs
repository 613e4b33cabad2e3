//! The allocator: placement, pages, streams, the budget and counters. It handles integers only, and reaches memory
//! through a [`Backend`]. `docs/architecture.md` explains the design.
#![forbid(unsafe_code)]

mod address_map;
mod allocator;
mod backend;
mod batch_search;
mod counters;
mod device;
mod driver;
mod forecast;
mod free_index;
mod heap;
mod ladder;
mod layout;
mod limits;
mod lock;
mod pace;
mod remap;
mod shared;
mod size;
mod slack;
mod stitch;
mod streams;
mod treaps;
mod views;

pub use allocator::{
    Allocator, BlockState, Exposure, LiveBlock, Roles, Seal, Segment, SegmentBlock, Settlement, Share, Stopped,
    Storages,
};
pub use backend::{Address, Backend, Event, Fault, Geometry, Loan, Page, Stream, Tier};
pub use batch_search::BatchSearch;
pub use counters::{Class, Counters, Foreign, ForeignClass, Gauge, Peaks, Tally};
pub use device::Device;
pub use ladder::{NoRelief, Relief};
pub use limits::{Bound, Limits, Refusal, Shortfall};
pub use pace::Pace;
pub use shared::{Locked, Poisoned, Shared};
pub use size::{Budget, Bytes, GIB, MIB, Size, SizeError};
