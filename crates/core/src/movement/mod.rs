//! The driver calls that make, map and replace pages.

pub mod driver;
pub mod remap;
pub mod slab_ranges;
pub mod stopwatch;
