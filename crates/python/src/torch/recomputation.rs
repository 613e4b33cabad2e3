//! Passes recorded operators on to the runtime, and restores every dropped tensor before a call that needs that.

use std::{cell::Cell, sync::OnceLock};

use elbowroom_capi::{
    abi::{Pointer, TapedOperator},
    current_stream, devices, runtime, seam,
};
use elbowroom_core::{Address, Begun, Device, OperationStart, Recipe};
use elbowroom_runtime::{ManagedDevice, Need};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::seals;
use crate::cpython::{
    c_methods::{Observer, observe},
    helper_thread::holds_the_gil,
};

static ARE_CALLS_OBSERVED: OnceLock<bool> = OnceLock::new();

// Nothing inside a recorded operator is recorded, so there is one at most.
thread_local!(static RUNNING: Cell<Option<(&'static ManagedDevice, Begun)>> = const { Cell::new(None) });

struct SeamRecipe {
    recipe: Pointer,
    outputs: usize,
}

impl Recipe for SeamRecipe {
    unsafe fn run(&self, inputs: &[Address]) -> Option<Vec<Address>> {
        let mut outputs = vec![0; self.outputs];
        // SAFETY: there is room for the outputs, and the rest is passed on to the caller.
        unsafe { (seam().run_recipe)(self.recipe, inputs.as_ptr(), outputs.as_mut_ptr()) }.then_some(outputs)
    }

    unsafe fn are_equal(&self, one: Address, other: Address, bytes: u64) -> bool {
        // SAFETY: passed on to the caller.
        unsafe { (seam().are_equal)(self.recipe, one, other, bytes) }
    }
}

impl Drop for SeamRecipe {
    fn drop(&mut self) {
        // SAFETY: it came from the seam, which gave it up.
        unsafe { (seam().drop_recipe)(self.recipe) }
    }
}

/// Returns whether the operator is recorded.
///
/// # Safety
/// The operator's storages must be alive, and have been touched.
pub unsafe fn begin(taped: &TapedOperator) -> bool {
    let &TapedOperator { key, kind, has_cached_plan, .. } = taped;
    let Some(managed) = devices().get(Device::at(taped.device)) else { return false };
    // SAFETY: passed on to the caller. The list may be empty, but is never null.
    let (inputs, target) = unsafe {
        let storages = std::slice::from_raw_parts(taped.inputs, taped.input_count);
        let address = |&storage: &Pointer| (seam().address_of)(storage);
        (
            SmallVec::<[_; 4]>::from_iter(storages.iter().map(address)),
            (taped.target != 0).then(|| address(&taped.target)),
        )
    };
    let stream = current_stream(managed.device);
    let start = OperationStart { key, kind, inputs: &inputs, target, stream, has_cached_plan };
    // SAFETY: the operator's call keeps its tensors alive.
    let begun = unsafe { managed.lock().begin_operation(start) };
    begun.map(|begun| RUNNING.set(Some((managed, begun)))).is_some()
}

/// # Safety
/// As for `Listener::end_taping`.
pub unsafe fn end(recipe: Pointer, draws: u64, outputs: &[Address]) {
    let recipe = (recipe != 0).then(|| Box::new(SeamRecipe { recipe, outputs: outputs.len() }));
    let Some((managed, begun)) = RUNNING.take() else { return };
    match recipe {
        Some(recipe) => runtime().end_operation(managed, begun, (recipe, draws), outputs),
        None => managed.lock().activations().abandon_operation(begun),
    }
}

/// Follows the end of a pass. The GIL keeps calls from overlapping.
pub fn start_pass(_: Python<'_>, offloads: bool) {
    let records = offloads && ARE_CALLS_OBSERVED.get() == Some(&true) && runtime().start_taping();
    // SAFETY: as above.
    unsafe { (seam().tape)(records) };
}

pub fn end_forward(_: Python<'_>) {
    devices().all().for_each(|managed| managed.lock().activations().end_forward());
    // SAFETY: as above.
    unsafe { (seam().tape)(false) };
}

/// `setters` change what kernels compute, and `loaders` load a library. After one of `intruders`, memory may be used with
/// no operator to show it.
/// Returns whether all are observed, without which nothing is dropped.
#[pyfunction]
pub fn restore_before(
    setters: Vec<Bound<'_, PyAny>>,
    loaders: Vec<Bound<'_, PyAny>>,
    intruders: Vec<Bound<'_, PyAny>>,
) -> bool {
    *ARE_CALLS_OBSERVED.get_or_init(|| {
        setters.iter().all(|setter| observe(setter, Observer::Around(around_setter)))
            && loaders.iter().all(|loader| observe(loader, Observer::Result(after_loader)))
            && intruders.iter().all(|intruder| observe(intruder, Observer::Around(|| restore_all(true))))
    })
}

/// For tests: from the next pass on, drops all that can be dropped. Returns how many kinds of operator have replayed
/// with other bits.
#[pyfunction]
pub fn force_recomputation(is_forced: bool) -> usize {
    runtime().force_recomputation(is_forced);
    devices().all().map(|managed| managed.lock().activations().inexact_kinds()).sum()
}

/// Another thread may record an operator while the setter runs, so this follows it too.
fn around_setter() {
    (seam().note_settings)();
    restore_all(false);
}

fn after_loader(library: &Bound<'_, PyAny>) {
    super::dependent_launch::follow_inductors_config(library.py());
    if runtime().operators().has(Need::Offloading) && runtime().may_miss_writes() {
        restore_all(true);
    }
}

fn restore_all(stops_taping: bool) {
    if runtime().operators().has(Need::Offloading) {
        runtime().restore_all(stops_taping, holds_the_gil, seals::release_restored);
    }
}
