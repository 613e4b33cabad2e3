//! What is done after each allocation while someone is watching. Otherwise it costs one load.

use std::sync::atomic::{AtomicU32, Ordering};

use elbowroom_core::Address;
use pyo3::prelude::*;

use crate::{devices::Managed, meters, origins, recorder};

static WATCHERS: AtomicU32 = AtomicU32::new(0);
static ORIGINS: AtomicU32 = AtomicU32::new(0);

/// Calls nest.
pub fn set_watching(is_on: bool) {
    count(&WATCHERS, is_on);
}

fn count(counter: &AtomicU32, is_up: bool) {
    let step = |count: u32| Some(count.saturating_add_signed(if is_up { 1 } else { -1 }));
    let _ = counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, step);
}

/// Calls nest.
#[pyfunction]
pub fn set_origins(py: Python<'_>, is_on: bool) -> PyResult<()> {
    if is_on {
        crate::sources::learn_directories(py)?;
        origins::prepare(py);
    }
    count(&ORIGINS, is_on);
    set_watching(is_on);
    Ok(())
}

pub fn notes_origins() -> bool {
    ORIGINS.load(Ordering::Relaxed) > 0
}

#[inline]
pub fn is_watching() -> bool {
    WATCHERS.load(Ordering::Relaxed) > 0
}

#[inline(never)]
pub fn allocated(managed: &Managed, address: Address) {
    if notes_origins() {
        let (origin, phase) = origins::current(recorder::is_recording());
        let mut allocator = managed.allocator.lock();
        allocator.set_origin(address, origin);
        if let Some(block) = recorder::is_recording().then(|| allocator.live_block(address)).flatten() {
            recorder::queues().allocated(managed.device, &allocator, block, phase);
        }
    }
    meters::sample(true);
}

/// `free`, for a process that is recording.
#[inline(never)]
pub fn free(managed: &Managed, address: Address) -> Option<u64> {
    let mut allocator = managed.allocator.lock();
    let (serial, bytes) = (allocator.live_block(address)?.serial, allocator.free(address));
    recorder::queues().freed(managed.device, &allocator, serial);
    bytes
}
