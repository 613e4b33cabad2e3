//! Offloads the tensors that autograd saves for the backward pass, or drops them and makes them again.

mod bus_balance;
mod dropping;
mod fetching;
mod forecast;
mod lookout;
mod offload;
mod regions;
mod restoring;
mod saved;
mod saving;
mod seal;
mod sending;
mod slow_products;
mod steering;
mod switch;
mod taping;

pub use offload::{Activations, Dropped};
pub(crate) use saved::Saved;
pub use seal::{Seal, Storages};
pub use steering::SMALLEST_STEERED;
pub(crate) use switch::Switch;
pub use taping::Begun;
