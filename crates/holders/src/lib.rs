//! Finds who holds each block. It works on a [`Scan`], a plain graph of numbers that knows nothing of Python, and asks
//! for names only along the paths that it reports. Nothing here recurses, so a graph may be of any depth.
#![forbid(unsafe_code)]

mod attribution;
mod best_paths;
mod diagnosis;
mod dominators;
mod graph;
mod growth;
mod growth_alarm;
mod holder;
mod labels;
mod path;
mod running_step;
mod scan;
mod trend;
mod unreachable;
mod why;

pub use attribution::attribute;
pub use best_paths::Routes;
pub use diagnosis::{Diagnosis, Moment, Row, Verdict};
pub use graph::{Graph, Node, ROOT};
pub use growth::{Grower, growers};
pub use growth_alarm::{Suspicion, Vigil};
pub use holder::{Cause, Holder, Kind};
pub use path::{Key, Names, Step};
pub use running_step::step_input;
pub use scan::{Block, Class, Origin, Scan, Shape, Tensor};
pub use trend::{Sample, growth_per_step};
pub use why::why;
