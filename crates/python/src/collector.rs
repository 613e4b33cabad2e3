//! Keeps Python's collector from starting by itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::{ffi, prelude::*};

use crate::helper;

/// Whether a pause has switched the collector off. Only a holder of the GIL touches it.
static IS_PAUSED: AtomicBool = AtomicBool::new(false);

/// Allocating could start a collection, and with it any finalizer.
pub struct CollectorPause {
    was_enabled: bool,
}

impl CollectorPause {
    pub fn new(_: Python<'_>) -> Self {
        // SAFETY: the GIL is held.
        let was_enabled = unsafe { ffi::PyGC_Disable() } != 0;
        IS_PAUSED.fetch_or(was_enabled, Relaxed);
        Self { was_enabled }
    }
}

impl Drop for CollectorPause {
    fn drop(&mut self) {
        if self.was_enabled {
            resume();
        }
    }
}

/// Also for a forked child, which lacks the thread that would have ended the pause.
pub fn resume() {
    if helper::holds_the_gil() && IS_PAUSED.swap(false, Relaxed) {
        // SAFETY: the GIL is held.
        unsafe { ffi::PyGC_Enable() };
    }
}
