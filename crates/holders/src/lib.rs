//! Finds who holds each block. It works on a [`Scan`], a plain graph of numbers that knows nothing of Python, and asks
//! for names only along the paths that it reports. Nothing here recurses, so a graph may be of any depth.
#![forbid(unsafe_code)]

mod attribution;
mod diagnosis;
mod dominators;
mod graph;
mod growth;
mod holder;
mod path;
mod routes;
mod scan;
mod strays;
mod trail;
mod trend;
mod usage;
mod vigil;
mod why;

pub use attribution::attribute;
pub use diagnosis::{Diagnosis, Moment, Row, Verdict};
pub use graph::{Graph, Node, ROOT};
pub use growth::{Grower, growers};
pub use holder::{Cause, Holder, Kind};
pub use path::{Key, Names, Step};
pub use routes::Routes;
pub use scan::{Block, Class, Origin, Scan, Shape, Tensor};
pub use trend::{Sample, growth_per_step};
pub use usage::step_input;
pub use vigil::{Suspicion, Vigil};
pub use why::why;
