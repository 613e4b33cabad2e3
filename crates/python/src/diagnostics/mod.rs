//! Finds who holds memory in Python's heap, and which source line made it.

pub mod garbage;
pub mod heap_walk;
pub mod holders;
pub mod origins;
pub mod site_names;
