//! Finds who holds each block. It works on a [`Scan`], a plain graph of numbers that knows nothing of Python, and asks
//! for names only along the paths that it reports. Nothing here recurses, so a graph may be of any depth.
#![forbid(unsafe_code)]

mod attribution;
mod best_paths;
mod cause;
mod diagnosis;
mod dominators;
mod graph;
mod growth;
mod growth_alarm;
mod holder;
mod kind;
mod labels;
mod path;
mod running_step;
mod scan;
mod trend;
mod unreachable;
mod why;

pub use attribution::attribute;
pub use best_paths::BestPaths;
pub use cause::Cause;
pub use diagnosis::{Diagnosis, Moment, Row, Verdict};
pub use graph::{Graph, Node, ROOT};
pub use growth::{GrowingHolder, growing_holders};
pub use growth_alarm::{GrowthAlarm, GrowthAlert};
pub use holder::Holder;
pub use kind::Kind;
pub use path::{Key, Link, Names};
pub use running_step::step_input;
pub use scan::{Block, Class, Origin, Scan, Shape, Tensor};
pub use trend::{Sample, growth_per_step, one_off};
pub use why::why;
