//! Finds who holds each block. It works on a [`Scan`], a plain graph of numbers that knows nothing of Python, and asks
//! for names only along the paths that it reports. Nothing here recurses, so a graph may be of any depth.
#![forbid(unsafe_code)]

mod attribution;
mod best_paths;
mod cause;
mod deletions;
mod diagnosis;
mod dominators;
mod graph;
mod growth;
mod holder;
mod kind;
mod labels;
mod library;
mod path;
mod running_step;
mod scan;
mod unreachable;
mod why;

pub use attribution::attribute;
pub use best_paths::BestPaths;
pub use cause::Cause;
pub use deletions::Deletions;
pub use diagnosis::{
    Activity, Diagnosis, Framework, Intent, ModelFacts, Moment, Need, OptimizerFacts, Part, Row, Situation, Verdict,
    find_logits,
};
pub use graph::{Graph, Node, ROOT};
pub use growth::{
    GrowingHolder, GrowthAlarm, GrowthAlert, Level, RecentGrowth, Sample, growing_holders, growth_per_step,
    holders_that_grew, one_off, recent_growth, rises_to_the_end,
};
pub use holder::Holder;
pub use kind::Kind;
pub use library::{Library, Owner};
pub use path::{Key, Link, Names};
pub use running_step::{has_graph, step_input};
pub use scan::{Block, Class, Origin, Scan, Shape, Tensor};
pub use why::{why, why_besides};
