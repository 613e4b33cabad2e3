//! One open device.

use std::ops::{Deref, DerefMut, Range};

use elbowroom_core::{
    Address, Device, Fault, Limits, Manager, ManagerGuard, OutOfMemoryHandler, Refusal, Request, SharedManager,
    SlabRanges,
};

use super::backends::OpenedBackend;
use crate::{
    DeviceFault,
    lock_order::{HeldRank, Rank},
    settings::Spill,
};

pub struct ManagedDevice {
    pub device: Device,
    pub(crate) uuid: Option<u128>,
    pub(super) manager: SharedManager,
    pub(super) addresses: Range<Address>,
    dropped_addresses: Range<Address>,
    pub(super) slabs: Option<SlabRanges>,
    auto_spill: u64,
    capacity: u64,
}

/// The lock on a device's manager. Nothing that can run user code may be called while it is held.
pub struct DeviceGuard<'a> {
    manager: ManagerGuard<'a>,
    _rank: HeldRank,
}

impl ManagedDevice {
    pub(super) fn new(device: Device, opened: OpenedBackend) -> Result<Self, Fault> {
        let OpenedBackend { backend, auto_spill, uuid } = opened;
        let manager = Manager::new(backend, Limits::default()).map_err(|fault| match fault {
            Fault::Exhausted => {
                Fault::Failed("no address space is left to reserve. Raise or remove `ulimit -v`".into())
            }
            other => other,
        })?;
        let (addresses, slabs, capacity) = (manager.addresses(), manager.slab_ranges(), manager.geometry().capacity);
        let (dropped_addresses, manager) = (manager.dropped_addresses(), SharedManager::new(manager));
        Ok(Self { device, uuid, manager, addresses, dropped_addresses, slabs, auto_spill, capacity })
    }

    /// False if the block there is certainly not dropped. It takes no lock.
    #[inline]
    pub fn may_be_dropped(&self, address: Address) -> bool {
        self.dropped_addresses.contains(&address)
    }

    /// Unwinds if a panic has poisoned the lock.
    #[inline]
    pub fn lock(&self) -> DeviceGuard<'_> {
        let _rank = HeldRank::new(Rank::Device);
        DeviceGuard { manager: self.manager.lock(), _rank }
    }

    pub fn lock_unless_poisoned(&self) -> Option<DeviceGuard<'_>> {
        let _rank = HeldRank::new(Rank::Device);
        Some(DeviceGuard { manager: self.manager.lock_unless_poisoned().ok()?, _rank })
    }

    /// Makes one call under the lock.
    pub fn with<T>(&self, call: impl FnOnce(&mut Manager) -> Result<T, Fault>) -> Result<T, DeviceFault> {
        call(&mut self.lock()).map_err(|fault| DeviceFault { device: self.device, fault })
    }

    /// For calls that take the lock several times.
    pub(crate) fn shared(&self) -> &SharedManager {
        drop(HeldRank::new(Rank::Device));
        &self.manager
    }

    /// Whether its blocks change address when they move between the device and host memory.
    pub fn has_slabs(&self) -> bool {
        self.slabs.is_some()
    }

    /// The device's total memory.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    #[inline]
    pub(crate) fn allocate(&self, request: Request, handler: &impl OutOfMemoryHandler) -> Result<Address, Refusal> {
        // The handler may take any lock, so the caller must hold none.
        drop(HeldRank::new(Rank::Stopper));
        self.manager.allocate(request, handler)
    }

    /// `off` stops only what is automatic, so for `park` it counts as `auto`.
    pub(crate) fn spill_limit(&self, spill: Spill) -> u64 {
        match spill {
            Spill::Auto | Spill::Off => self.auto_spill,
            Spill::UpTo(size) => size.of(self.capacity),
        }
    }
}

impl Deref for DeviceGuard<'_> {
    type Target = Manager;

    #[inline]
    fn deref(&self) -> &Manager {
        &self.manager
    }
}

impl DerefMut for DeviceGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Manager {
        &mut self.manager
    }
}
