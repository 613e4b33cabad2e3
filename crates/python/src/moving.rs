//! Moves live tensors between tiers under their own addresses. Each move keeps the GIL throughout.

use std::{collections::BTreeSet, fs};

use elbowroom_core::{Address, Allocator, Device, Exposure, Fault, Roles, Stopped};
use pyo3::prelude::*;

use crate::{
    devices::{self, Managed},
    pressure,
    seam::exports,
    stopping::Stop,
};

/// The files through which memory is registered with a network card or a disk.
const DIRECT_ACCESS: [&str; 3] = ["/dev/infiniband/", "/dev/nvidia-fs", "/dev/gdrdrv"];

/// What the process's communication libraries may do with one device's memory.
#[derive(Clone, Copy)]
struct Peers {
    /// Gloo reads and writes tensors on threads that sleep in between.
    has_workers: bool,
    /// NCCL registers the buffers of a captured collective.
    registers_captures: bool,
    /// MPI and others may keep any buffer registered that they have ever been given.
    registers_anything: bool,
    has_network_card: bool,
}

impl Peers {
    /// This runs Python code, so it comes before other threads are stopped.
    fn of_each_device(py: Python<'_>) -> PyResult<Vec<(&'static Managed, Self)>> {
        let backends = py.import("elbowroom._callbacks")?.getattr("backends")?;
        let files = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let mut targets = files.flat_map(|file| fs::read_link(file.path()));
        let has_network_card =
            targets.any(|target| DIRECT_ACCESS.iter().any(|start| target.to_string_lossy().starts_with(start)));
        let of = |managed: &'static Managed| {
            let kind = if managed.device == Device::Cpu { "cpu" } else { "cuda" };
            let mut names: BTreeSet<String> = backends.call1((kind,))?.extract()?;
            let [has_workers, registers_captures, _] = ["gloo", "nccl", "fake"].map(|name| names.remove(name));
            Ok((
                managed,
                Self { has_workers, registers_captures, registers_anything: !names.is_empty(), has_network_card },
            ))
        };
        devices::claimed().collect::<Vec<_>>().into_iter().map(of).collect()
    }

    /// The device's allocator, unless nothing on it may move.
    fn lock(self, managed: &Managed) -> Option<elbowroom_core::Locked<'_>> {
        let mut allocator = managed.allocator.lock();
        if self.has_network_card {
            allocator.note_network_card();
        }
        (!self.registers_anything).then_some(allocator)
    }
}

/// Calls `call` for each device, with as many threads stopped as `needs_a_stop` calls for and can be. It gets `None`
/// for a device on which nothing may move.
pub fn automatically(
    py: Python<'_>,
    needs_a_stop: impl Fn(&Allocator) -> bool,
    mut call: impl FnMut(&'static Managed, &mut Allocator, Option<Stopped>) -> Result<(), Fault>,
) -> PyResult<()> {
    let devices = Peers::of_each_device(py)?;
    let could_use_a_stop = |(managed, peers): &(&Managed, Peers)| {
        !peers.has_workers && peers.lock(managed).is_some_and(|allocator| needs_a_stop(&allocator))
    };
    let stop = (exports::are_watched() && devices.iter().any(could_use_a_stop)).then(|| Stop::attempt(py)).flatten();
    let mut stopped = stop.as_ref().map_or(Stopped::Nobody, Stop::extent);
    // A peer's kernels may be using this device's memory.
    if stop.is_some()
        && devices.len() > 1
        && !devices.iter().all(|(managed, _)| managed.allocator.lock().drain() == Ok(true))
    {
        stopped = Stopped::Nobody;
    }
    let result = devices.iter().try_for_each(|&(managed, peers)| {
        let stopped = if peers.has_workers { Stopped::Nobody } else { stopped };
        let result = match peers.lock(managed) {
            Some(mut allocator) => call(managed, &mut allocator, Some(stopped)),
            None => call(managed, &mut managed.allocator.lock(), None),
        };
        result.map_err(|fault| (managed, fault))
    });
    drop(stop);
    result.map_err(|(managed, fault)| devices::python_error(managed, &fault))
}

#[pyfunction]
pub fn rebalance(py: Python<'_>, hot: Vec<Address>, cold: Vec<Address>, idle: Vec<Address>) -> PyResult<()> {
    let (roles, mut has_sent) = (Roles { hot, cold, idle }, false);
    automatically(
        py,
        |allocator| allocator.needs_a_stop(&roles),
        |_, allocator, stopped| {
            stopped.map_or(Ok(false), |stopped| allocator.rebalance(&roles, stopped)).map(|sent| has_sent |= sent)
        },
    )?;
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

/// For a move that the program asks for, and so promises that no other thread uses the device.
fn on_request(
    py: Python<'_>,
    blocks: Option<&[Address]>,
    parking: bool,
    call: impl Fn(&Managed, &mut Allocator, Exposure) -> Result<(), Fault>,
) -> PyResult<Outcome> {
    let devices = Peers::of_each_device(py)?;
    // A peer's kernels may be using this device's memory.
    for (managed, _) in devices.iter().filter(|_| devices.len() > 1) {
        let mut allocator = managed.allocator.lock();
        let waited = if allocator.is_capturing() { Ok(()) } else { allocator.backend().synchronize() };
        drop(allocator);
        waited.map_err(|fault| devices::python_error(managed, &fault))?;
    }
    let (mut moved, mut left) = (0, 0);
    for (managed, peers) in devices {
        let to_move = || managed.allocator.lock().placement(blocks)[usize::from(!parking)];
        let (before, up_to) =
            (to_move(), if peers.registers_captures { Exposure::Exported } else { Exposure::Captured });
        let result = peers.lock(managed).map_or(Ok(()), |mut allocator| call(managed, &mut allocator, up_to));
        result.map_err(|fault| devices::python_error(managed, &fault))?;
        let after = to_move();
        (moved, left) = (moved + before.saturating_sub(after), left + after);
    }
    Ok((moved, left))
}

#[pyfunction]
pub fn park(py: Python<'_>, blocks: Option<Vec<Address>>) -> PyResult<Outcome> {
    let (spill, blocks) = (devices::policy().spill, blocks.as_deref());
    on_request(py, blocks, true, |managed, allocator, up_to| {
        allocator.park(blocks, managed.spill_limit(spill, allocator), up_to)
    })
}

#[pyfunction]
pub fn resume(py: Python<'_>, blocks: Option<Vec<Address>>) -> PyResult<Outcome> {
    let blocks = blocks.as_deref();
    let outcome = on_request(py, blocks, false, |_, allocator, up_to| allocator.resume(blocks, up_to))?;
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
