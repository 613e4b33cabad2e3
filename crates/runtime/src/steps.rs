//! Where the program's steps end: after each backward pass, and after each optimizer step.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard, PoisonError},
};

use elbowroom_core::Device;
use pyo3::prelude::*;

use crate::devices;

const MOST_MARKS: usize = 1024;

/// For each device, the serial number of its newest block at each mark.
pub type Marks = BTreeMap<Device, VecDeque<u64>>;

/// Taken before the allocators' locks.
pub fn state() -> MutexGuard<'static, Marks> {
    static MARKS: Mutex<Marks> = Mutex::new(BTreeMap::new());
    MARKS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyfunction]
pub fn mark_step() {
    let mut state = state();
    for managed in devices::all() {
        let (marks, serial) = (state.entry(managed.device).or_default(), managed.allocator.lock().serial());
        if marks.back() != Some(&serial) {
            marks.drain(..marks.len().saturating_sub(MOST_MARKS));
            marks.push_back(serial);
        }
    }
}

/// The marks, and after them the present.
pub fn marks() -> Vec<(Device, Vec<u64>)> {
    let state = state();
    let of_device = |managed: &devices::Managed| {
        let marks = state.get(&managed.device).into_iter().flatten().copied();
        (managed.device, marks.chain([managed.allocator.lock().serial()]).collect())
    };
    devices::all().map(of_device).collect()
}
