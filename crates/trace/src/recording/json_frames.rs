//! The contents of the header and gap frames, which are stored as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Skipped;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub rank: Option<u64>,
    /// How many ranks the job had.
    pub world_size: Option<u64>,
    pub command: Option<String>,
    pub budget_bytes: Option<u64>,
}

/// Stands for a stretch whose detail was dropped. Devices go by the shim's numbers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Gap {
    pub nanos: u64,
    pub devices: BTreeMap<i32, Skipped>,
}
