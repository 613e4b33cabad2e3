//! Streams weights through the device when they do not all fit beside a pass's working memory.
//!
//! A fixed part of the weights stays on the device. The rest is spilled, evenly along the order of use, and stays valid
//! at its addresses. An operator that reads its operands many times gets a copy on the device instead, which is fetched
//! ahead once the order is known. A weight here is any large block that lasts, whatever the program calls it.

mod operator;
mod order;
mod placement;
mod plan;
mod ring;
mod staging;
mod state;
mod tracked;

pub use operator::{Operand, OperatorKind};
pub use placement::{SMALLEST_WEIGHT, Weights};
pub(crate) use state::Streaming;
