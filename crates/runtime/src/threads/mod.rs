//! Knows what the program's other threads are doing, and stops them while live memory moves.

mod extensions;
mod operators;
mod stop;

pub(crate) use extensions::Extensions;
pub use operators::{Need, Operators};
pub use stop::StoppedThreads;
pub(crate) use stop::Stopper;
