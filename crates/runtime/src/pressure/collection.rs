//! Has garbage collected for requests that did not fit. One collection serves all the threads that wait for one.

use std::time::Instant;

use elbowroom_core::{CollectionOutcome, Device, Manager, Shortfall};

use super::{spill_warning::SpillContext, users::MemoryUsers};
use crate::{DeviceFault, Runtime};

/// The right to run the collection that is wanted, which one thread has at a time.
pub struct CollectionTurn {
    runtime: &'static Runtime,
    start: Instant,
    live_before: Vec<(Device, u64)>,
}

impl Runtime {
    /// The number of the collection that requests are waiting for, if they are.
    pub fn wanted_collection(&self) -> Option<u64> {
        self.collection.wanted_round()
    }

    /// For a point where finalizers may run. `None` unless this thread should collect now.
    pub fn take_collection_turn(&'static self) -> Option<CollectionTurn> {
        // A finalizer could break a graph capture.
        let is_due = self.wanted_collection().is_some() && !self.is_exiting() && !self.devices.is_capturing();
        let live = || self.devices.all().map(|each| (each.device, each.lock().counters().all().live.current)).collect();
        let live_before = is_due.then(live)?;
        self.collection.start_running().then(|| CollectionTurn { runtime: self, start: Instant::now(), live_before })
    }

    /// Called inside an allocation.
    pub(crate) fn schedule_collection(&'static self, device: Device) {
        let (has_borrowed, may_spill, serial) = self.devices.get(device).map_or((false, false, 0), |managed| {
            let manager = managed.lock();
            (manager.has_borrowed_blocks(), manager.may_spill(0), manager.serial())
        });
        let is_first = || {
            let scans = &mut self.collection.lock().first_scans;
            !scans.contains_key(&device) && scans.insert(device, None).is_none()
        };
        if has_borrowed && may_spill && is_first() {
            let scan = self.embedder.quick_scan(device).map(|scan| (scan, serial));
            self.collection.lock().first_scans.entry(device).and_modify(|entry| *entry = scan);
        }
        let is_sure_to_come = self.embedder.request_collection(self.collection.want());
        if has_borrowed || !is_sure_to_come {
            self.start_reviews();
        }
    }
}

impl CollectionTurn {
    /// Follows the collection, and moves what was borrowed to the device. Returns the requests that may not spill and
    /// still do not fit.
    pub fn finish(&self, users: &MemoryUsers) -> Result<Vec<(Device, Shortfall)>, DeviceFault> {
        let runtime = self.runtime;
        for (device, _) in &self.live_before {
            if let Device::Cuda(index) = *device {
                runtime.framework.trim_stock(index);
            }
        }
        let (took, scans, mut outcomes) = (self.start.elapsed(), runtime.collection.end_round(), Vec::new());
        let needs_a_stop = |manager: &mut Manager| manager.has_borrowed_blocks() && !manager.can_return_unseen();
        runtime.move_automatically(users, needs_a_stop, |managed, manager, stopped| {
            let before = self.live_before.iter().find(|entry| entry.0 == managed.device).map_or(0, |entry| entry.1);
            let freed = before.saturating_sub(manager.counters().all().live.current);
            manager.settle(freed, took, stopped).map(|outcome| outcomes.push((managed, outcome)))
        })?;
        let mut refused = Vec::new();
        for (managed, outcome) in outcomes {
            match outcome {
                CollectionOutcome::Spilled if managed.lock().holds_spill_pages() => {
                    let scan = scans.get(&managed.device).and_then(Option::as_ref);
                    let context =
                        scan.map_or(SpillContext::NoScan, |scan| SpillContext::AfterCollection(&scan.0, scan.1));
                    runtime.note_spill(managed.device, context);
                }
                CollectionOutcome::Refused(shortfall) => refused.push((managed.device, shortfall)),
                _ => {}
            }
        }
        Ok(refused)
    }
}

impl Drop for CollectionTurn {
    fn drop(&mut self) {
        self.runtime.collection.stop_running();
    }
}
