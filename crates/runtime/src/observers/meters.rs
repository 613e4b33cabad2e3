//! The exact rise and peak of live bytes over all devices at once, for `measure` and the pytest limit.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use elbowroom_core::{Address, Device};

use crate::{
    devices::AllLocked,
    lock_order::{Rank, RankedGuard, RankedMutex},
};

/// Past its limit, a meter calls again whenever the rise has grown by 6%.
const NEXT_CALL_DIVISOR: i64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MeterId(u64);

/// Bytes above the start: now, and at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub net: i64,
    pub peak: i64,
}

#[derive(Clone, Debug, Default)]
pub struct MeterReadings {
    pub devices: BTreeMap<Device, Reading>,
    pub total: Reading,
}

pub struct MeterLimit {
    pub bytes: i64,
    /// Called inside the allocation that passes the limit, with no lock of ours held.
    pub on_exceeded: Arc<dyn Fn() + Send + Sync>,
}

pub struct Meter {
    id: MeterId,
    start: BTreeMap<Device, u64>,
    readings: MeterReadings,
    limit: Option<MeterLimit>,
}

#[derive(Default)]
pub struct State {
    running: Vec<Meter>,
    started: u64,
    /// Kept up to date while any meter runs.
    live: BTreeMap<Device, u64>,
    /// CPU memory from before the install.
    adopted: BTreeMap<Address, u64>,
    adopted_bytes: u64,
}

pub struct Meters {
    state: RankedMutex<State>,
    is_measuring: AtomicBool,
    has_limits: AtomicBool,
    has_adopted: AtomicBool,
}

impl Default for Meters {
    fn default() -> Self {
        let [is_measuring, has_limits, has_adopted] = Default::default();
        Self { state: RankedMutex::new(Rank::Meters, State::default()), is_measuring, has_limits, has_adopted }
    }
}

impl Meters {
    pub fn lock(&self) -> RankedGuard<'_, State> {
        self.state.lock()
    }

    pub fn is_measuring(&self) -> bool {
        self.is_measuring.load(Relaxed)
    }

    pub fn start(&self, devices: &AllLocked, limit: Option<MeterLimit>) -> MeterId {
        let mut state = self.lock();
        state.live =
            devices.managers.iter().map(|(device, each)| (*device, each.counters().all().live.current)).collect();
        state.started += 1;
        let (id, start) = (MeterId(state.started), state.live_with_adopted().collect());
        state.running.push(Meter { id, start, readings: MeterReadings::default(), limit });
        self.set_flags(&state);
        id
    }

    pub fn stop(&self, id: MeterId) -> Option<Meter> {
        let mut state = self.lock();
        let meter = state.running.extract_if(.., |meter| meter.id == id).next();
        self.set_flags(&state);
        meter
    }

    pub fn read(&self, id: MeterId) -> Option<MeterReadings> {
        let mut state = self.lock();
        state.update_readings();
        state.running.iter().find(|meter| meter.id == id).map(|meter| meter.readings.clone())
    }

    pub fn note_live(&self, device: Device, bytes: u64) {
        let mut state = self.lock();
        if state.live.insert(device, bytes) < Some(bytes) {
            state.update_readings();
        }
    }

    /// Follows each allocation.
    #[inline]
    pub fn check_limits(&self) {
        if self.has_limits.load(Relaxed) {
            self.exceeded().iter().for_each(|call| call());
        }
    }

    pub fn adopt(&self, address: Address, bytes: u64) {
        self.has_adopted.store(true, Relaxed);
        let mut state = self.lock();
        // Two storages may be the same slice of a file.
        if state.adopted.insert(address, bytes).is_none() {
            state.adopted_bytes += bytes;
        }
    }

    pub fn forget_adopted(&self, address: Address) {
        if self.has_adopted.load(Relaxed) {
            let mut state = self.lock();
            state.adopted_bytes -= state.adopted.remove(&address).unwrap_or(0);
        }
    }

    pub fn adopted_bytes(&self) -> u64 {
        self.lock().adopted_bytes
    }

    #[cold]
    fn exceeded(&self) -> Vec<Arc<dyn Fn() + Send + Sync>> {
        let exceeded = |meter: &mut Meter| {
            let net = meter.readings.total.net;
            let limit = meter.limit.as_mut().filter(|limit| net > limit.bytes)?;
            limit.bytes = net + net / NEXT_CALL_DIVISOR;
            Some(limit.on_exceeded.clone())
        };
        self.lock().running.iter_mut().filter_map(exceeded).collect()
    }

    fn set_flags(&self, state: &State) {
        self.is_measuring.store(!state.running.is_empty(), Relaxed);
        self.has_limits.store(state.running.iter().any(|meter| meter.limit.is_some()), Relaxed);
    }
}

impl State {
    fn live_with_adopted(&self) -> impl Iterator<Item = (Device, u64)> {
        let adopted = |device| if device == Device::Cpu { self.adopted_bytes } else { 0 };
        self.live.iter().map(move |(&device, &live)| (device, live + adopted(device)))
    }

    fn update_readings(&mut self) {
        let mut running = std::mem::take(&mut self.running);
        for Meter { start, readings, .. } in &mut running {
            let mut total = 0;
            for (device, live) in self.live_with_adopted() {
                let net = live as i64 - start.get(&device).copied().unwrap_or(0) as i64;
                readings.devices.entry(device).or_default().note(net);
                total += net;
            }
            readings.total.note(total);
        }
        self.running = running;
    }
}

impl Reading {
    fn note(&mut self, net: i64) {
        *self = Self { net, peak: self.peak.max(net) };
    }
}
