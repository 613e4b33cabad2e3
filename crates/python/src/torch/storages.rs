//! Tells the runtime that a storage is about to be used.

use elbowroom_capi::{abi::Pointer, current_stream, devices, seam};
use elbowroom_core::{Address, Manager};

/// The storage keeps its address from now on. `also` gets its block.
///
/// # Safety
/// `storage` must be null or a live `StorageImpl`.
pub unsafe fn touch(storage: Pointer, also: impl FnOnce(&mut Manager, Address)) {
    // SAFETY: passed on to the caller.
    let address = || if storage == 0 { 0 } else { unsafe { (seam().address_of)(storage) } };
    let Some(managed) = devices().owner_of(address()) else { return };
    let mut manager = managed.lock();
    // Read again, since another thread may have moved it before the lock was taken.
    let address = address();
    // A device that fails here is broken, and fails the operator too.
    let _ = manager.activations().touch(address, || current_stream(managed.device));
    also(&mut manager, address);
}
