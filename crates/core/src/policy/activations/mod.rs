//! Offloads the tensors that autograd saves for the backward pass.

mod forecast;
mod offload;
mod saved;
mod seal;
mod switch;

pub use offload::Activations;
pub(crate) use saved::Saved;
pub use seal::{Seal, Storages};
pub(crate) use switch::Switch;
