//! How much of a GPU other processes hold.

use elbowroom_core::{Device, GIB, Tier};
use elbowroom_report::OtherProcesses;

use crate::ManagedDevice;

/// More than a CUDA context and its libraries take.
const OWN_OVERHEAD: u64 = 2 * GIB;

/// `None` unless others have 10% of the card.
pub fn other_processes(managed: &ManagedDevice) -> Option<OtherProcesses> {
    let (Device::Cuda(index), capacity) = (managed.device, managed.capacity()) else { return None };
    let mut manager = managed.lock();
    let reserved = manager.counters().reserved.current;
    let elsewhere = capacity.saturating_sub(reserved + manager.backend().available(Tier::Device).ok()?);
    drop(manager);
    let others = (elsewhere > capacity / 10).then(|| elbowroom_backend::other_processes(index, reserved))?;
    let processes: Vec<_> = others.iter().map(|process| (process.pid, process.bytes)).collect();
    let named = processes.iter().map(|process| process.1).sum::<u64>().min(elsewhere);
    let bytes = named.max(elsewhere.saturating_sub(OWN_OVERHEAD));
    (bytes > capacity / 10).then_some(OtherProcesses { processes, bytes })
}
