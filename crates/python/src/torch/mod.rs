//! Torch's native side: its shims, tensors, autograd nodes and exceptions.

pub mod accessors;
pub mod dependent_launch;
pub mod dynamo;
pub mod errors;
pub mod exports;
pub mod fallback;
pub mod live_storages;
mod node_search;
pub mod nodes;
pub mod offloading;
pub mod operator_bounds;
pub mod recomputation;
pub mod regions;
pub mod seals;
pub mod shims;
pub mod storages;
mod wrappers;
