//! Which addresses and pages a block gets. `docs/architecture.md` explains the design.

pub mod address_map;
mod free_index;
pub mod heap;
pub mod layout;
mod page_map;
pub mod scalar_slots;
pub mod slack;
pub mod spill_allowance;
pub mod stitch;
pub mod streams;
mod treaps;
pub mod views;
