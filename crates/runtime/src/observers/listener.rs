//! Passes the allocators' events on to the observers that want them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use elbowroom_core::{Allocator, AllocatorEvent, Device};

use super::{meters::Meters, recorder::Recorder, status::Publisher};
use crate::{
    Embedder,
    devices::{AllLocked, DeviceListener, DeviceRegistry},
};

#[derive(Default)]
pub struct Observers {
    pub meters: Meters,
    pub recorder: Recorder,
    pub status: Publisher,
    /// How many callers want each block's source line noted.
    origin_users: AtomicU32,
}

impl Observers {
    /// Calls nest.
    pub fn set_origins(&self, is_on: bool) {
        let step = |count: u32| Some(count.saturating_add_signed(if is_on { 1 } else { -1 }));
        let _ = self.origin_users.fetch_update(Relaxed, Relaxed, step);
    }

    /// Returns the origin of the request that this thread is about to make.
    #[inline]
    pub fn before_request(&self, device: Device, embedder: &dyn Embedder) -> u32 {
        if self.origin_users.load(Relaxed) == 0 { 0 } else { self.find_origin(device, embedder) }
    }

    /// Starts or ends an observer with every device locked, so that it misses no event and hears none twice.
    pub fn change<T>(&'static self, devices: &DeviceRegistry, change: impl FnOnce(&AllLocked) -> T) -> T {
        let mut result = None;
        devices.change_listener(|locked| {
            result = Some(change(locked));
            (self.meters.is_measuring() || self.recorder.is_recording()).then_some(self as _)
        });
        result.expect("it was called")
    }

    #[inline(never)]
    fn find_origin(&self, device: Device, embedder: &dyn Embedder) -> u32 {
        let (origin, phase) = embedder.origin(self.recorder.is_recording());
        phase.into_iter().for_each(|phase| self.recorder.note_request(device, phase));
        origin
    }
}

impl DeviceListener for Observers {
    fn on_event(&self, device: Device, event: AllocatorEvent, allocator: &Allocator) {
        if self.meters.is_measuring() {
            self.meters.note_live(device, allocator.counters().all().live.current);
        }
        if self.recorder.is_recording() {
            self.recorder.on_event(device, event, allocator);
        }
    }
}
