//! The native side of the snapshots with which `fit_batch` and `summary` undo their effects.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::cpython::{frame_layout, frames, gc::CollectorPause, objects::Object};

/// A temporary directory whose files are not memory.
#[pyfunction]
pub fn directory_on_disk() -> Option<PathBuf> {
    elbowroom_backend::directory_on_disk()
}

/// The running frames of a thread, each with the values of its variables. Reading `f_locals` would rewrite a dict that
/// the thread has kept from `locals()`.
#[pyfunction]
pub fn frames_of_thread(py: Python<'_>, thread: u64) -> PyResult<Vec<(Object<'_>, Vec<Object<'_>>)>> {
    let _pause = CollectorPause::new(py);
    let mut found = Vec::new();
    for frame in frames::current_frames(py)?.get_item(thread)?.into_iter().flat_map(frames::outwards) {
        // SAFETY: the frame refers to each, and its thread cannot run meanwhile.
        let owned = |(_, value)| unsafe { Bound::from_borrowed_ptr(py, value) };
        let values = frame_layout::locals(&frame)?.into_iter().map(owned).collect();
        found.push((frame, values));
    }
    Ok(found)
}
