//! A seal is the framework's promise that only autograd can reach a block, so that its address may change.
#![expect(unsafe_code)]

use crate::Address;

/// The framework's side of a change of address.
pub trait Storages: Send + Sync {
    /// In one step, checks that nothing has reached the sealed storage and gives it a new address. Returns whether it
    /// did. It is called under the allocator's lock, so it must not block or run user code.
    ///
    /// # Safety
    /// `ticket` must be that of a seal which is still in force, and `to` must be a block with the storage's contents.
    unsafe fn repoint(&self, ticket: u64, to: Address) -> bool;

    /// As `repoint`, for a dropped storage, whoever has reached it. It fails only if the storage is being destroyed.
    ///
    /// # Safety
    /// As for `repoint`.
    unsafe fn restore(&self, ticket: u64, to: Address) -> bool {
        // SAFETY: passed on to the caller.
        unsafe { self.repoint(ticket, to) }
    }

    /// For a dropped storage that cannot be restored. Once the lock is released, its block must be freed, and any use of
    /// it must raise an error.
    ///
    /// # Safety
    /// `ticket` must be that of a seal which is still in force.
    unsafe fn invalidate(&self, _ticket: u64) {
        unreachable!("only a framework that reports its operations has dropped storages");
    }
}

/// For the blocks that the program has freed, whose address nobody has.
struct Nobody;

impl Storages for Nobody {
    unsafe fn repoint(&self, _: u64, _: Address) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
pub struct Seal {
    storages: &'static dyn Storages,
    ticket: u64,
}

impl Seal {
    pub(super) const UNREACHABLE: Self = Self { storages: &Nobody, ticket: 0 };

    /// # Safety
    /// `ticket` must name the block's storage to `storages` until the block is unsealed or forgotten. The caller must
    /// call `Activations::touch` before anything but autograd uses the block.
    pub unsafe fn new(storages: &'static dyn Storages, ticket: u64) -> Self {
        Self { storages, ticket }
    }

    /// # Safety
    /// The block must still have this seal, and `to` must be its finished copy, or its address while it is dropped.
    pub unsafe fn repoint(self, to: Address) -> bool {
        // SAFETY: passed on to the caller, and to the caller of `new`.
        unsafe { self.storages.repoint(self.ticket, to) }
    }

    /// # Safety
    /// The dropped block must still have this seal, and `to` must have its contents.
    pub(super) unsafe fn restore(self, to: Address) -> bool {
        // SAFETY: as above.
        unsafe { self.storages.restore(self.ticket, to) }
    }

    /// # Safety
    /// The dropped block must still have this seal.
    pub(super) unsafe fn invalidate(self) {
        // SAFETY: as above.
        unsafe { self.storages.invalidate(self.ticket) }
    }
}
