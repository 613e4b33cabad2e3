//! Finds the storages of the program's tensors, so that the allocator can give them new addresses.

use elbowroom_capi::{abi::Pointer, devices, seam};
use elbowroom_core::{Address, Device, LiveStorages};
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{operator_bounds::are_all_threads_outside, wrappers};

/// A reference to each storage, by its address. It must be dropped with the GIL, and with no lock held.
struct HeldStorages(FxHashMap<Address, Pointer>);

/// As `MemoryUsers::find_storages`. It finds the tensors that have a Python object, and their gradients.
pub fn find(py: Python<'_>, device: Device, are_others_idle: bool) -> Option<Box<dyn LiveStorages>> {
    if !are_all_threads_outside(py, are_others_idle) {
        return None;
    }
    let objects = wrappers::tensor_objects(py)?;
    let mut tensors_by_storage = FxHashMap::<Pointer, FxHashSet<Pointer>>::default();
    // SAFETY: the objects keep their tensors alive, and those their gradients and storages. No other thread runs.
    unsafe {
        let with_gradients = objects.iter().flat_map(|&(_, tensor)| [tensor, (seam().gradient_of)(tensor)]);
        for tensor in with_gradients.filter(|&tensor| tensor != 0) {
            tensors_by_storage.entry((seam().storage_of)(tensor)).or_default().insert(tensor);
        }
        let mut held = HeldStorages(FxHashMap::default());
        for (storage, tensors) in tensors_by_storage.into_iter().filter(|&(storage, _)| storage != 0) {
            let address = (seam().address_of)(storage);
            let is_here = devices().owner_of(address).is_some_and(|managed| managed.device == device);
            if is_here && (seam().hold_storage)(storage, tensors.len()) {
                held.0.insert(address, storage);
            }
        }
        Some(Box::new(held))
    }
}

// SAFETY: `find` has seen every thread outside torch's calls, and the runtime keeps them there.
unsafe impl LiveStorages for HeldStorages {
    fn contains(&self, address: Address) -> bool {
        self.0.contains_key(&address)
    }

    unsafe fn readdress(&mut self, from: Address, to: Address) {
        let storage = self.0.remove(&from).expect("the storage is held");
        // SAFETY: the storage is held, and the rest is passed on to the caller.
        unsafe { (seam().readdress)(storage, to) };
        self.0.insert(to, storage);
    }
}

impl Drop for HeldStorages {
    fn drop(&mut self) {
        // SAFETY: `hold_storage` gave each reference.
        self.0.values().for_each(|&storage| unsafe { (seam().release_storage)(storage) });
    }
}
