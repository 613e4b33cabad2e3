//! `measure`, and the pytest plugin's limit.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use elbowroom_capi::{devices, runtime};
use elbowroom_core::Device;
use elbowroom_holders::{Block, Moment};
use elbowroom_runtime::{MeterId, MeterLimit, MeterReadings};
use pyo3::prelude::*;

use super::shown::Shown;
use crate::{
    cpython::{frames, helper_thread, interruption::unless_failed},
    diagnostics::{heap_walk::Requester, holders},
};

/// What was live when the limit was passed.
#[derive(Default)]
struct Excess {
    /// Of each device's newest block when the meter started.
    serials: BTreeMap<Device, u64>,
    /// The body's code and its frame. The frame is kept, so that what it makes next can still be named afterwards.
    code: Option<Py<PyAny>>,
    frame: Option<Py<PyAny>>,
    scan: Option<Moment>,
}

impl Excess {
    fn scan(&mut self, py: Python<'_>, requester: Requester) {
        let is_new = |block: &Block| block.serial > self.serials.get(&block.device).copied().unwrap_or(0);
        self.scan = holders::quick_scan(py, requester, is_new).ok().or(self.scan.take());
        self.frame = self.frame.take().or_else(|| frames::running(self.code.as_ref()?.bind(py)).map(Bound::unbind));
    }
}

#[pyclass]
pub struct Meter {
    id: MeterId,
    excess: Arc<Mutex<Excess>>,
    stopped: Option<MeterReadings>,
}

#[pymethods]
impl Meter {
    #[new]
    #[pyo3(signature = (limit=None, code=None))]
    fn new(limit: Option<i64>, code: Option<Py<PyAny>>) -> Self {
        let serials = devices().all().map(|managed| (managed.device, managed.lock().serial())).collect();
        let excess = Arc::new(Mutex::new(Excess { serials, code, ..Excess::default() }));
        let shared = excess.clone();
        let on_exceeded = Arc::new(move || {
            let (excess, requester) = (shared.clone(), Requester::this_thread());
            // Only in a forked child can the lock be held, by a scan that will never end.
            helper_thread::ask(move |py| excess.try_lock().map(|mut excess| excess.scan(py, requester)).is_ok());
        });
        Self { id: runtime().start_meter(limit.map(|bytes| MeterLimit { bytes, on_exceeded })), excess, stopped: None }
    }

    fn stop(&mut self) {
        self.stopped = self.stopped.take().or_else(|| runtime().stop_meter(self.id));
    }

    /// The net and the peak bytes: of all devices together under the name "", and of each.
    fn read(&self) -> BTreeMap<String, (i64, i64)> {
        let readings = self.stopped.clone().or_else(|| runtime().read_meter(self.id)).unwrap_or_default();
        let by_device = readings.devices.into_iter().map(|(device, reading)| (device.to_string(), reading));
        by_device.chain([(String::new(), readings.total)]).map(|(name, each)| (name, (each.net, each.peak))).collect()
    }

    /// What was live near the peak, if that passed the limit. The meter must be stopped.
    fn holders(&mut self, py: Python<'_>) -> Option<Shown> {
        self.stopped.as_ref()?;
        let Excess { scan, frame, .. } = std::mem::take(&mut *self.excess.try_lock().ok()?);
        let mut scan = scan?;
        unless_failed(py, holders::complete_scan(py, Requester::this_thread(), frame.into_iter().collect(), &mut scan));
        Some(Shown::of(&elbowroom_report::peak_holders(&scan.holders)))
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.stop();
    }
}
