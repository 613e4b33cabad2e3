//! Moves live tensors between tiers under their own addresses. Each call keeps the GIL throughout, which is what
//! stops waiting threads from reaching a tensor while it has no page.

use elbowroom_core::{Address, Allocator, Fault, Roles};
use pyo3::prelude::*;

use crate::{
    devices::{self, Managed},
    frames, pressure,
};

fn on_every_device(mut call: impl FnMut(&Managed, &mut Allocator) -> Result<(), Fault>) -> PyResult<()> {
    let each = |call: &mut dyn FnMut(&Managed, &mut Allocator) -> Result<(), Fault>| {
        devices::claimed().try_for_each(|managed| {
            let result = call(managed, &mut managed.allocator.lock());
            result.map_err(|fault| devices::python_error(managed, &fault))
        })
    };
    // A peer's kernels may be using this device's memory.
    if devices::claimed().count() > 1 {
        each(&mut |_, allocator| if allocator.is_capturing() { Ok(()) } else { allocator.backend().synchronize() })?;
    }
    each(&mut call)
}

#[pyfunction]
pub fn others_are_waiting(py: Python<'_>) -> bool {
    frames::others_are_waiting(py)
}

/// Does nothing unless every other thread is known to be waiting.
#[pyfunction]
pub fn rebalance(py: Python<'_>, hot: Vec<Address>, cold: Vec<Address>, idle: Vec<Address>) -> PyResult<()> {
    let (roles, mut has_sent) = (Roles { hot, cold, idle }, false);
    if frames::others_are_waiting(py) {
        on_every_device(|_, allocator| allocator.rebalance(&roles).map(|sent| has_sent |= sent))?;
    }
    if has_sent {
        pressure::slow_the_timer();
    }
    Ok(())
}

/// Whether the last pass did not fit.
#[pyfunction]
pub fn is_strained() -> bool {
    devices::all().any(|managed| managed.allocator.lock().is_strained())
}

#[pyfunction]
pub fn has_captured() -> bool {
    devices::all().any(|managed| managed.allocator.lock().has_captured())
}

/// Bytes moved, then bytes that are still in the old place.
type Outcome = (u64, u64);

fn measured(
    blocks: Option<&[Address]>,
    parking: bool,
    call: impl Fn(&Managed, &mut Allocator) -> Result<(), Fault>,
) -> PyResult<Outcome> {
    let (mut moved, mut left) = (0, 0);
    on_every_device(|managed, allocator| {
        let to_move = |allocator: &Allocator| allocator.placement(blocks)[usize::from(!parking)];
        let before = to_move(allocator);
        let result = call(managed, allocator);
        (moved, left) = (moved + before.saturating_sub(to_move(allocator)), left + to_move(allocator));
        result
    })?;
    Ok((moved, left))
}

#[pyfunction]
pub fn park(blocks: Option<Vec<Address>>) -> PyResult<Outcome> {
    let spill = devices::policy().spill;
    let blocks = blocks.as_deref();
    measured(blocks, true, |managed, allocator| allocator.park(blocks, managed.spill_limit(spill, allocator)))
}

#[pyfunction]
pub fn resume(blocks: Option<Vec<Address>>) -> PyResult<Outcome> {
    let blocks = blocks.as_deref();
    let outcome = measured(blocks, false, |_, allocator| allocator.resume(blocks))?;
    if outcome.1 > 0 {
        pressure::activate();
    }
    Ok(outcome)
}

#[pyfunction]
pub fn is_managed(address: Address) -> bool {
    devices::owner_of(address).is_some_and(|managed| managed.allocator.lock().size_of(address).is_some())
}

/// The live bytes that the stock allocator holds on devices that elbowroom manages.
#[pyfunction]
pub fn foreign_bytes() -> u64 {
    devices::all().map(|managed| managed.allocator.lock().foreign().live()).sum()
}
