//! Makes the out-of-memory message.
//!
//! It is made at the moment of failure, from a quick scan. If that leaves much unexplained, a full scan follows only
//! when somebody reads the error.

use std::time::Instant;

use elbowroom_core::{Bound, Bytes, Device, Shortfall};
use elbowroom_holders::{Block, Holder, Moment};
use elbowroom_trace::Change;
use rustc_hash::FxHashSet;

use super::{other_processes::other_processes, recent::Failure};
use crate::{ManagedDevice, Runtime};

const MOST_FAILURES: usize = 8;
/// After a full scan that explained too little, the next waits for this multiple of what it took.
const PAUSE: u32 = 20;

impl Runtime {
    /// Also notes the failure in any recording.
    pub fn out_of_memory_message(&self, device: Device, shortfall: &Shortfall, scan: Option<Moment>) -> String {
        let managed = self.devices.get(device);
        let others = managed.filter(|_| matches!(shortfall.bound, Bound::Capacity(_))).and_then(other_processes);
        let failure = Failure { device, shortfall: *shortfall, others, scan, is_complete: false };
        let message = failure.message();
        if let Some(managed) = managed.filter(|_| self.recorder().is_recording()) {
            let event = Change::Failure { bytes: shortfall.requested, message: message.clone() };
            let holders = failure.scan.as_ref().map_or(&[][..], |scan| &scan.holders);
            self.recorder().note_failure(device, &managed.lock(), event, holders);
        }
        if failure.scan.as_ref().is_some_and(Moment::needs_full_walk) && !shortfall.is_absurd() {
            let recent = &mut self.failures.lock().recent;
            recent.truncate(MOST_FAILURES - 1);
            recent.push_front((message.clone(), failure));
        }
        message + &managed.and_then(note_on_addresses).unwrap_or_default()
    }

    /// `text`, with the diagnosis of the recent failure in it completed. `full_scan` is given what the quick scan
    /// found, adds to it, and returns what it added.
    pub fn complete_out_of_memory_message(
        &self,
        text: &str,
        full_scan: impl FnOnce(&mut Moment) -> Vec<Holder>,
    ) -> Option<String> {
        let mut failures = self.failures.lock();
        let at = failures.recent.iter().position(|(message, _)| text.contains(message))?;
        let ((message, mut failure), found) = (failures.recent.remove(at)?, failures.found.clone());
        let (start, next_full_scan) = (Instant::now(), failures.next_full_scan);
        drop(failures);
        if !std::mem::replace(&mut failure.is_complete, true)
            && let Some(scan) = &mut failure.scan
        {
            let unexplained: FxHashSet<_> = scan.unexplained().map(Block::identity).collect();
            let still_stands =
                |holder: &Holder| holder.blocks.iter().all(|block| unexplained.contains(&block.identity()));
            scan.add_explained(found.into_iter().filter(still_stands).collect());
            if scan.needs_full_walk() && next_full_scan.is_none_or(|next| start >= next) {
                let found = full_scan(scan);
                let mut failures = self.failures.lock();
                failures.next_full_scan = scan.needs_full_walk().then(|| Instant::now() + PAUSE * start.elapsed());
                failures.found = found;
            }
        }
        let completed = text.replacen(&message, &failure.message(), 1);
        self.failures.lock().recent.push_front((message, failure));
        Some(completed)
    }
}

fn note_on_addresses(managed: &ManagedDevice) -> Option<String> {
    let manager = managed.lock();
    let (room, wanted) = (Bytes(manager.addressable()), manager.limits().budget.unwrap_or(managed.capacity()));
    (room.0 < wanted).then(|| format!("\nThere are addresses for only {room}. Raise or remove `ulimit -v`."))
}
