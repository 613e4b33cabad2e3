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
}

#[derive(Clone, Copy)]
pub struct Seal {
    storages: &'static dyn Storages,
    ticket: u64,
}

impl Seal {
    /// # Safety
    /// `ticket` must name the block's storage to `storages` until the block is unsealed or forgotten. The caller must
    /// call `Activations::touch` before anything but autograd uses the block.
    pub unsafe fn new(storages: &'static dyn Storages, ticket: u64) -> Self {
        Self { storages, ticket }
    }

    /// # Safety
    /// The block must still have this seal, and `to` must be its finished copy.
    pub(super) unsafe fn repoint(self, to: Address) -> bool {
        // SAFETY: passed on to the caller, and to the caller of `new`.
        unsafe { self.storages.repoint(self.ticket, to) }
    }
}
