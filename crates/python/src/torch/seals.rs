//! The proof that only autograd can reach a saved block, which lets the allocator give its storage a new address.

use std::{
    cell::RefCell,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use elbowroom_capi::{abi::Pointer, seam};
use elbowroom_core::{Address, Seal, Storages};
use pyo3::Python;

/// References to storages that were moved. Each may be the last, so none can be released under the allocator's lock.
static MOVED: Mutex<Vec<Pointer>> = Mutex::new(Vec::new());
static HAS_MOVED: AtomicBool = AtomicBool::new(false);

// The same for this thread's replay, each with whether it could not be restored.
thread_local!(static RESTORED: RefCell<Vec<(Pointer, bool)>> = const { RefCell::new(Vec::new()) });

pub struct Proof(Pointer);

impl Proof {
    pub fn new(address: Address) -> Self {
        Self((seam().new_seal)(address))
    }

    /// Counts the variable's references, if its tensor lies on this block.
    ///
    /// # Safety
    /// `variable` must be a live `SavedVariable` that nothing changes meanwhile.
    pub unsafe fn add(&mut self, variable: Pointer) {
        // SAFETY: passed on to the caller.
        unsafe { (seam().add_to_seal)(self.0, variable) }
    }

    /// The same for a tensor whose Python object the caller accounts for. Returns torch's own references to that object.
    ///
    /// # Safety
    /// `tensor` must be a live `TensorImpl` that has a Python object.
    pub unsafe fn add_object(&mut self, _: Python<'_>, tensor: Pointer) -> usize {
        // SAFETY: passed on to the caller.
        unsafe { (seam().add_object_to_seal)(self.0, tensor) }
    }

    /// `None` if anything but the variables added refers to the storage.
    ///
    /// # Safety
    /// The proof must be kept for as long as a block has the seal.
    pub unsafe fn close(&self, _: Python<'_>) -> Option<Seal> {
        // SAFETY: the GIL is held, so Python's reference counts hold still. The seam touches what an operator uses, and
        // the rest is passed on to the caller.
        unsafe { (seam().close_seal)(self.0).then(|| Seal::new(&Repointer, self.0)) }
    }
}

impl Drop for Proof {
    fn drop(&mut self) {
        // SAFETY: it came from `new_seal`.
        unsafe { (seam().drop_seal)(self.0) }
    }
}

struct Repointer;

impl Storages for Repointer {
    unsafe fn repoint(&self, ticket: u64, to: Address) -> bool {
        // Only in a forked child can it stay locked. Nothing moves then.
        let Some(mut moved) = (0..1000).find_map(|_| MOVED.try_lock().ok()) else { return false };
        let mut has_moved = false;
        // SAFETY: tickets come only from `Proof::close`, whose proof outlives the seal.
        let storage = unsafe { (seam().repoint)(ticket, to, &mut has_moved) };
        moved.extend((storage != 0).then_some(storage));
        HAS_MOVED.store(true, Relaxed);
        has_moved
    }

    unsafe fn restore(&self, ticket: u64, to: Address) -> bool {
        // SAFETY: as above.
        let storage = unsafe { (seam().restore)(ticket, to) };
        RESTORED.with_borrow_mut(|restored| restored.extend((storage != 0).then_some((storage, to == 0))));
        storage != 0
    }

    unsafe fn invalidate(&self, ticket: u64) {
        // SAFETY: passed on to the caller.
        unsafe { self.restore(ticket, 0) };
    }
}

/// Follows a replay. No allocator's lock may be held.
pub fn release_restored() {
    for (storage, is_lost) in RESTORED.take() {
        // SAFETY: `restore` gave this reference.
        unsafe {
            if is_lost {
                (seam().invalidate_storage)(storage);
            }
            (seam().release_storage)(storage);
        }
    }
}

/// No allocator's lock may be held.
pub fn release_moved() {
    if HAS_MOVED.load(Relaxed) {
        let take =
            |mut moved: std::sync::MutexGuard<Vec<_>>| (HAS_MOVED.store(false, Relaxed), std::mem::take(&mut *moved)).1;
        for storage in MOVED.try_lock().map(take).unwrap_or_default() {
            // SAFETY: `repoint` gave this reference.
            unsafe { (seam().release_storage)(storage) };
        }
    }
}
