//! Gathers what the out-of-memory message says. Its words are in `elbowroom_report::out_of_memory`.

mod message;
mod other_processes;
mod recent;

pub(crate) use other_processes::other_processes;
pub(crate) use recent::RecentFailures;
