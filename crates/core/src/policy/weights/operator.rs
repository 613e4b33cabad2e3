//! What the policy is told of an operator.

use crate::{Address, Stream};

/// What an operator does with the tensors that it does not write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum OperatorKind {
    /// It reads none of their memory, or only a few rows, as a view or an embedding does.
    ReadsLittle,
    ReadsOnce,
    /// A matrix product, convolution or attention, which reads each byte many times.
    Product,
    /// It is not torch's own, and may do anything with them, also later.
    Unknown,
}

/// A tensor that an operator is given.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Operand {
    /// Where its storage starts.
    pub storage: Address,
    /// The range of the storage that its elements lie in.
    pub offset: u64,
    pub bytes: u64,
    pub is_written: bool,
}

#[derive(Clone, Copy)]
pub struct OperatorCall<'a> {
    pub kind: OperatorKind,
    pub operands: &'a [Operand],
    /// About how large a product's output will be.
    pub output_bytes: u64,
    /// It is a product, or may be one: a library's own operator with a large operand, as for quantised weights.
    pub may_multiply: bool,
    /// Autograd records it.
    pub has_graph: bool,
    /// Autograd may record something that contains it, so it tells nothing about whether the program trains.
    pub may_have_graph: bool,
}

/// Who queues an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    /// Any number that tells the running threads apart.
    pub thread: u64,
    pub stream: Stream,
}

/// An operator's request for a copy of its operand.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    pub operand: Operand,
    pub caller: Caller,
    /// It reads each byte once, as a cast does, so only a copy that is made ahead saves time.
    pub is_once: bool,
    /// Every write to a tensor is being reported, and no operator around this one is writing to the operand.
    pub sees_writes: bool,
}
