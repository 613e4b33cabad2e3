//! What is done after each allocation while someone is watching. Otherwise it costs one load.

use std::sync::atomic::{AtomicU32, Ordering};

use elbowroom_core::Address;
use pyo3::prelude::*;

use crate::{devices::Managed, meters, origins};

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

/// Calls nest. The autograd shim must be loaded.
#[pyfunction]
pub fn set_origins(py: Python<'_>, is_on: bool) -> PyResult<()> {
    if is_on {
        crate::sources::learn_directories(py)?;
        origins::prepare(py)?;
    }
    count(&ORIGINS, is_on);
    set_watching(is_on);
    Ok(())
}

#[inline]
pub fn is_watching() -> bool {
    WATCHERS.load(Ordering::Relaxed) > 0
}

#[inline(never)]
pub fn allocated(managed: &Managed, address: Address, bytes: u64) {
    if ORIGINS.load(Ordering::Relaxed) > 0 {
        let origin = origins::current();
        managed.allocator.lock().set_origin(address, origin);
    }
    meters::sample(crate::relief::may_lend_the_gil(managed.device, bytes));
}
