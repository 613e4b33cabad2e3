//! `measure`: the exact rise and peak of live bytes, over all devices at once. The allocators' own peaks are untouched.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use elbowroom_core::{Address, Device};
use elbowroom_holders::Moment;
use pyo3::prelude::*;

use crate::{
    devices, frames, helper, hooks,
    interruption::unless_failed,
    looking, mapped,
    results::Shown,
    walk::{self, Asker},
    watch,
};

/// Past the limit, the holders are looked at again whenever the peak has risen by this part of itself.
const NEXT_LOOK: i64 = 16;

#[derive(Clone, Copy, Default)]
struct Reading {
    net: i64,
    peak: i64,
}

#[derive(Default)]
struct Dial {
    id: u64,
    start: BTreeMap<Device, u64>,
    devices: BTreeMap<Device, Reading>,
    total: Reading,
    /// The rise past which to look at the holders.
    alarm: Option<i64>,
    excess: Arc<Mutex<Excess>>,
}

/// What was live when the limit was passed.
#[derive(Default)]
struct Excess {
    serials: BTreeMap<Device, u64>,
    /// The body's code and its frame. The frame is kept, so that what it makes next can still be named afterwards.
    code: Option<Py<PyAny>>,
    frame: Option<Py<PyAny>>,
    moment: Option<Moment>,
}

pub struct Meters {
    dials: Vec<Dial>,
    opened: u64,
    /// CPU tensors from before the install, whose frees count too.
    adopted: BTreeMap<Address, u64>,
    adopted_bytes: u64,
}

static HAS_DIALS: AtomicBool = AtomicBool::new(false);
static HAS_ADOPTED: AtomicBool = AtomicBool::new(false);

/// Taken before the allocators' locks.
pub fn meters() -> MutexGuard<'static, Meters> {
    static METERS: Mutex<Meters> =
        Mutex::new(Meters { dials: Vec::new(), opened: 0, adopted: BTreeMap::new(), adopted_bytes: 0 });
    METERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Meters {
    pub fn live(&self) -> impl Iterator<Item = (Device, u64)> + use<> {
        let adopted = self.adopted_bytes;
        devices::all().map(move |managed| {
            let live = managed.allocator.lock().counters().all().live.current;
            (managed.device, live + if managed.device == Device::Cpu { adopted } else { 0 })
        })
    }
}

/// `may_look` says that the GIL may be lent, to look at the holders.
pub fn sample(may_look: bool) {
    if !HAS_DIALS.load(Ordering::Relaxed) {
        return;
    }
    let mut meters = meters();
    meters.dials.iter_mut().for_each(|dial| dial.total.net = 0);
    for (device, live) in meters.live() {
        for dial in &mut meters.dials {
            let net = live as i64 - dial.start.get(&device).copied().unwrap_or(0) as i64;
            let reading = dial.devices.entry(device).or_default();
            *reading = Reading { net, peak: reading.peak.max(net) };
            dial.total.net += net;
        }
    }
    let mut exceeded = Vec::new();
    for dial in &mut meters.dials {
        let net = dial.total.net;
        dial.total.peak = dial.total.peak.max(net);
        if may_look && dial.alarm.is_some_and(|alarm| net > alarm) {
            dial.alarm = Some(net + net / NEXT_LOOK);
            exceeded.push(dial.excess.clone());
        }
    }
    drop(meters);
    for excess in exceeded {
        let asker = Asker::this_thread();
        // Only in a forked child can the lock be held, by a look that will never end.
        helper::ask(move |py| excess.try_lock().map(|mut excess| excess.look(py, asker)).is_ok());
    }
}

impl Excess {
    fn look(&mut self, py: Python<'_>, asker: Asker) {
        let is_new =
            |block: &elbowroom_holders::Block| block.serial > self.serials.get(&block.device).copied().unwrap_or(0);
        self.moment = looking::glance(py, asker, is_new).ok().or(self.moment.take());
        self.frame = self.frame.take().or_else(|| frames::running(self.code.as_ref()?.bind(py)).map(Bound::unbind));
    }
}

/// Has the frees of the CPU's older tensors counted from now on.
#[pyfunction]
pub fn adopt_cpu_tensors(py: Python<'_>) -> PyResult<()> {
    devices::open(Device::Cpu).map_err(|fault| pyo3::exceptions::PyRuntimeError::new_err(fault.to_string()))?;
    HAS_ADOPTED.store(true, Ordering::Relaxed);
    walk::with_tensors_and_storages(py, |tensors, storages| {
        let mut meters = meters();
        // SAFETY: the tensors and the storages are alive.
        let adopted = unsafe {
            let allocated = tensors.iter().filter_map(|&tensor| hooks::adopt(tensor));
            allocated.chain(mapped::adopt(tensors, storages))
        };
        for storage in adopted {
            // Two storages may be the same slice of a file.
            if meters.adopted.insert(storage.address, storage.bytes).is_none() {
                meters.adopted_bytes += storage.bytes;
            }
        }
    })
}

pub fn freed_elsewhere(address: Address) {
    if HAS_ADOPTED.load(Ordering::Relaxed) {
        let mut meters = meters();
        meters.adopted_bytes -= meters.adopted.remove(&address).unwrap_or(0);
    }
}

#[pyclass]
pub struct Meter {
    id: u64,
    stopped: Option<Dial>,
}

#[pymethods]
impl Meter {
    #[new]
    #[pyo3(signature = (limit=None, code=None))]
    fn new(limit: Option<i64>, code: Option<Py<PyAny>>) -> Self {
        let serials = devices::all().map(|managed| (managed.device, managed.allocator.lock().serial())).collect();
        let excess = Arc::new(Mutex::new(Excess { serials, code, ..Excess::default() }));
        let mut meters = meters();
        meters.opened += 1;
        let dial = Dial { id: meters.opened, start: meters.live().collect(), alarm: limit, excess, ..Dial::default() };
        meters.dials.push(dial);
        HAS_DIALS.store(true, Ordering::Relaxed);
        watch::set_watching(true);
        Self { id: meters.opened, stopped: None }
    }

    fn stop(&mut self) {
        sample(false);
        let mut meters = meters();
        if let Some(at) = meters.dials.iter().position(|dial| dial.id == self.id) {
            self.stopped = Some(meters.dials.remove(at));
            HAS_DIALS.store(!meters.dials.is_empty(), Ordering::Relaxed);
            watch::set_watching(false);
        }
    }

    /// The net and the peak bytes: of all devices together under the name "", and of each.
    fn read(&self) -> BTreeMap<String, (i64, i64)> {
        sample(false);
        let meters = meters();
        let dials = self.stopped.iter().chain(meters.dials.iter().filter(|dial| dial.id == self.id));
        let readings = dials.flat_map(|dial| {
            dial.devices
                .iter()
                .map(|(device, reading)| (device.to_string(), *reading))
                .chain([(String::new(), dial.total)])
        });
        readings.map(|(name, reading)| (name, (reading.net, reading.peak))).collect()
    }

    /// What was live near the peak, if that passed the limit. The meter must be stopped.
    fn holders(&mut self, py: Python<'_>) -> Option<Shown> {
        let Excess { moment, frame, .. } = std::mem::take(&mut *self.stopped.as_ref()?.excess.try_lock().ok()?);
        let mut moment = moment?;
        unless_failed(py, looking::fill_gaps(py, Asker::this_thread(), frame.into_iter().collect(), &mut moment));
        Some(Shown::of(&elbowroom_report::peak_holders(&moment.holders)))
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.stop();
    }
}
