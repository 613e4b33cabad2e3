//! What the policy is told of an operator.

use crate::Address;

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
