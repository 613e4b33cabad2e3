//! The process's allocators, one for each device that it has used, and the settings that they share.

use std::{
    ops::Range,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use elbowroom_backend::{Cuda, Host};
use elbowroom_core::{Address, Allocator, Backend, Fault, Limits, Shared, Size};
use elbowroom_report::Device;

/// The CPU, then as many GPUs as torch can number.
const SLOTS: usize = 1 + 128;

pub struct Managed {
    pub device: Device,
    pub allocator: Shared,
    addresses: Range<Address>,
}

#[derive(Default)]
pub struct Policy {
    pub budget: Option<Size>,
}

static DEVICES: [OnceLock<Managed>; SLOTS] = [const { OnceLock::new() }; SLOTS];
/// One past the highest slot in use, so that a free searches no further.
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);
/// Also held while a device opens. It is taken before any allocator's lock.
static POLICY: Mutex<Policy> = Mutex::new(Policy { budget: None });

pub fn policy() -> MutexGuard<'static, Policy> {
    POLICY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Policy {
    fn limits(&self, capacity: u64, cap: Option<u64>) -> Limits {
        Limits { budget: self.budget.map(|size| size.of(capacity)), cap, spill: 0 }
    }

    /// Brings the open devices into line.
    pub fn apply(&self) -> Result<(), Fault> {
        all().try_for_each(|managed| {
            let mut allocator = managed.allocator.lock();
            let limits = self.limits(allocator.geometry().capacity, allocator.limits().cap);
            allocator.set_limits(limits)
        })
    }
}

fn slot(device: Device) -> usize {
    match device {
        Device::Cpu => 0,
        Device::Cuda(index) => 1 + index as usize,
    }
}

pub fn all() -> impl Iterator<Item = &'static Managed> {
    DEVICES[..SLOTS_USED.load(Ordering::Acquire)].iter().filter_map(OnceLock::get)
}

pub fn get(device: Device) -> Option<&'static Managed> {
    DEVICES.get(slot(device))?.get()
}

#[inline]
pub fn owner_of(address: Address) -> Option<&'static Managed> {
    all().find(|managed| managed.addresses.contains(&address))
}

#[inline]
pub fn open(device: Device) -> Result<&'static Managed, Fault> {
    get(device).map_or_else(|| open_first(device), Ok)
}

#[cold]
fn open_first(device: Device) -> Result<&'static Managed, Fault> {
    let policy = policy();
    if let Some(managed) = get(device) {
        return Ok(managed);
    }
    let backend: Box<dyn Backend> = match device {
        Device::Cpu => Box::new(Host::default()),
        Device::Cuda(index) => Box::new(Cuda::open(index)?),
    };
    let limits = policy.limits(backend.geometry().capacity, None);
    let allocator = Allocator::new(backend, limits).map_err(|fault| match fault {
        Fault::Exhausted => Fault::Failed("no address space is left to reserve. Raise or remove `ulimit -v`".into()),
        other => other,
    })?;
    let managed = Managed { device, addresses: allocator.addresses(), allocator: Shared::new(allocator) };
    SLOTS_USED.fetch_max(slot(device) + 1, Ordering::Release);
    Ok(DEVICES[slot(device)].get_or_init(|| managed))
}

/// The driver's figures as a program under the budget should see them.
pub fn within_budget(free: u64, total: u64, reserved: u64) -> (u64, u64) {
    let budget = policy().budget.map_or(u64::MAX, |size| size.of(total));
    (free.min(budget.saturating_sub(reserved)), total.min(budget))
}
