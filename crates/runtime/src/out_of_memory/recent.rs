//! The last few failures whose diagnosis can still be completed.

use std::{collections::VecDeque, time::Instant};

use elbowroom_core::{Device, Shortfall};
use elbowroom_holders::{Holder, Moment};
use elbowroom_report::{OtherProcesses, out_of_memory};

use crate::lock_order::{Rank, RankedGuard, RankedMutex};

pub(super) struct Failure {
    pub device: Device,
    pub shortfall: Shortfall,
    pub others: Option<OtherProcesses>,
    pub scan: Option<Moment>,
    pub is_complete: bool,
}

impl Failure {
    pub fn message(&self) -> String {
        let diagnosis = self.scan.as_ref().map(|scan| scan.diagnosis(self.shortfall.requested));
        out_of_memory(self.device, &self.shortfall, diagnosis.as_ref(), self.others.as_ref())
    }
}

#[derive(Default)]
pub struct Failures {
    /// The newest first, each with the message that it was raised with.
    pub(super) recent: VecDeque<(String, Failure)>,
    /// What the last full scan found. A loop that retries meets the same old blocks again.
    pub(super) found: Vec<Holder>,
    pub(super) next_full_scan: Option<Instant>,
}

pub struct RecentFailures(RankedMutex<Failures>);

impl Default for RecentFailures {
    fn default() -> Self {
        Self(RankedMutex::new(Rank::Failures, Failures::default()))
    }
}

impl RecentFailures {
    pub fn lock(&self) -> RankedGuard<'_, Failures> {
        self.0.lock()
    }
}
