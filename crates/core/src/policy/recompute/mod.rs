//! Records how tensors were made, and plans which saved ones to drop and make again. `activations` carries the plan out.
//!
//! | File | Its job |
//! | --- | --- |
//! | `operation` | What the framework reports of an operator, and how it is run again |
//! | `tape` | The pass's values, what made each, and which must stay for the dropped ones |
//! | `kinds` | Which kinds of operation have replayed exactly, and how long they take |
//! | `planning`, `plan` | The order in which to drop values, and how much room each part of that order makes |
//! | `bus_share` | How much is copied although it could be dropped |
//! | `unplanned` | What to drop until there is a plan |
//! | `state` | Which plan a pass follows, and how far |

mod bus_share;
mod kinds;
mod operation;
mod plan;
mod planning;
mod state;
mod tape;
mod unplanned;

pub(crate) use bus_share::Bus;
pub(crate) use kinds::Verdict;
pub(crate) use operation::{Operands, Operation, Slot, ValueId};
pub use operation::{OperationStart, Recipe};
pub(crate) use state::Recompute;
pub(crate) use tape::{Fate, State};
