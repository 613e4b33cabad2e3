//! One row of the answer: a path, and the blocks that are put down to it.

use elbowroom_core::Device;
use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};

use crate::{Block, Origin, Shape};

/// Where tensors of several kinds share a block, it takes the last of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Other,
    Activations,
    Input,
    OptimizerState,
    Gradients,
    Parameters,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Other => "other",
            Self::Activations => "activations",
            Self::Input => "input",
            Self::OptimizerState => "optimizer state",
            Self::Gradients => "gradients",
            Self::Parameters => "parameters",
        }
    }

    pub fn is_of_a_model(self) -> bool {
        self >= Self::OptimizerState
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// What keeps a holder alive. Where a path passes several, it takes the last of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Cause {
    #[default]
    Variable,
    Container,
    /// No variable leads to it, so native code or an unfinished expression holds it.
    Native,
    Closure,
    View,
    Graph,
    Thread,
    Generator,
    Cache,
    /// IPython's `Out` and its aliases.
    Output,
    Hook,
    Traceback,
    Cycle,
    Autocast,
    Workspace,
    Unexplained,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Variable => "variable",
            Self::Container => "container",
            Self::Native | Self::Autocast | Self::Workspace => "native",
            Self::Closure => "closure",
            Self::View => "view",
            Self::Graph => "graph",
            Self::Thread => "thread",
            Self::Generator => "generator",
            Self::Cache | Self::Output => "cache",
            Self::Hook => "hook",
            Self::Traceback => "traceback",
            Self::Cycle => "cycle",
            Self::Unexplained => "unexplained",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Holder {
    pub path: String,
    /// The path with its numbers starred, which stays the same as containers grow.
    pub pattern: String,
    /// The start of the path, up to what a user would delete or clear.
    pub handle: String,
    pub device: Device,
    pub kind: Kind,
    pub cause: Cause,
    pub blocks: Vec<Block>,
    pub bytes: u64,
    /// The part of `bytes` that nothing else holds.
    pub frees: u64,
    /// How many entries of a container, or separate roots, the path stands for.
    pub entries: usize,
    /// That of its largest tensor.
    pub shape: Option<Shape>,
    /// Another path to some of its blocks.
    pub shared_with: Option<String>,
    /// The loop of references, if it is garbage.
    pub cycle: Option<String>,
    /// That loop passes through an autograd graph, where the collector may not see it.
    pub is_in_graph_cycle: bool,
    /// The part of `bytes` that the running code is working on.
    pub at_work: u64,
    /// It is a local variable inside a running model.
    pub is_inner: bool,
    /// It is a graph that ends in a long run of additions.
    pub is_running_sum: bool,
}

impl Holder {
    pub(crate) fn new(path: String, cause: Cause, kind: Kind, blocks: Vec<Block>) -> Self {
        Self {
            pattern: path.clone(),
            handle: path.clone(),
            path,
            device: blocks[0].device,
            kind,
            cause,
            bytes: blocks.iter().map(|block| block.bytes).sum(),
            blocks,
            frees: 0,
            entries: 1,
            shape: None,
            shared_with: None,
            cycle: None,
            is_in_graph_cycle: false,
            at_work: 0,
            is_inner: false,
            is_running_sum: false,
        }
    }

    pub fn is_counted(&self) -> bool {
        self.blocks[0].is_counted
    }

    pub fn origin(&self) -> Option<&'static Origin> {
        main_origin(self.blocks.iter().map(|block| (block.origin, block.bytes as i64)))
    }
}

/// The origin with the most bytes.
pub(crate) fn main_origin(sizes: impl Iterator<Item = (Option<&'static Origin>, i64)>) -> Option<&'static Origin> {
    let mut totals = FxHashMap::<&Origin, i64>::default();
    for (origin, bytes) in sizes {
        origin.into_iter().for_each(|origin| *totals.entry(origin).or_default() += bytes);
    }
    totals.into_iter().filter(|total| total.1 > 0).max_by_key(|&(origin, bytes)| (bytes, origin)).map(|total| total.0)
}
