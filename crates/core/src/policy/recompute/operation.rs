//! One run of an operator that can be replayed.
#![expect(unsafe_code)]

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::{Address, Stream};

/// Counts up, and is never used again.
pub type ValueId = u64;

/// One item for each input or output of an operation. Most have few, which then need no allocation.
pub type Operands<T> = SmallVec<[T; 4]>;

/// The framework's record of an operator and its arguments. It refers to no tensor, and may be dropped under a lock.
pub trait Recipe: Send + Sync {
    /// Runs the operator on its own stream, and returns the blocks of its outputs, which then belong to the caller. An
    /// operator that works in place returns its first input.
    ///
    /// # Safety
    /// `inputs` must be blocks of the original sizes, which stay where they are during the call.
    unsafe fn run(&self, inputs: &[Address]) -> Option<Vec<Address>>;

    /// Compares two blocks, after the work on the operator's stream.
    ///
    /// # Safety
    /// Both must have that many bytes, and stay where they are during the call.
    unsafe fn are_equal(&self, one: Address, other: Address, bytes: u64) -> bool;
}

/// What is known of an operator before it runs.
#[derive(Clone, Copy, Debug)]
pub struct OperationStart<'a> {
    /// From `Activations::key_to_tape`.
    pub key: u64,
    /// The same for calls that run the same kernel at about the same speed.
    pub kind: u64,
    pub inputs: &'a [Address],
    /// The block that it writes to, if it makes no new one. If that is not its first input, it fills the whole block.
    pub target: Option<Address>,
    pub stream: Stream,
    /// A library chooses the kernel, and remembers another choice if it has run out of memory.
    pub has_cached_plan: bool,
}

pub struct Operation {
    /// Operations are replayed in this order.
    pub order: u64,
    /// Names the same operation in another pass.
    pub key: u64,
    pub recipe: Box<dyn Recipe>,
    pub inputs: Operands<ValueId>,
    pub outputs: Operands<ValueId>,
    /// It overwrites its first input.
    pub is_in_place: bool,
    pub is_product: bool,
    pub has_cached_plan: bool,
    pub stream: Stream,
    pub seconds: f64,
}

/// The place of a value among an operation's inputs or outputs.
#[derive(Clone, Copy, Hash)]
pub enum Slot {
    Input(usize),
    Output(usize),
}

impl Slot {
    /// The key of a value that the tape first meets in this place.
    pub fn key_in(self, operation_key: u64) -> u64 {
        FxBuildHasher.hash_one((operation_key, self))
    }
}
