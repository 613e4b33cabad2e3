//! What the shims can tell about tensors, storages and autograd.

use std::ffi::c_void;

use crate::{
    abi::{AutogradPosition, Inspector, Mapping, Pointer, Released, SavedFacts, StorageFacts, TensorFacts},
    tables::{DeviceType, TABLES, hooks},
};

/// `None` until an allocator's shim is loaded.
pub fn get() -> Option<&'static Inspector> {
    TABLES.inspector.get()
}

/// `None` until the seam is loaded.
pub fn autograd_position() -> Option<AutogradPosition> {
    let mut position = AutogradPosition::default();
    (TABLES.seam.get()?.0.autograd_position)(&mut position);
    Some(position)
}

/// A tensor's `StorageImpl`, once the CPU's shim is loaded.
///
/// # Safety
/// `tensor` must point to a live `TensorImpl`.
pub unsafe fn storage_of(tensor: Pointer) -> Option<Pointer> {
    // SAFETY: passed on to the caller.
    Some(unsafe { (TABLES.mappings.get()?.storage_of)(tensor) }).filter(|&storage| storage != 0)
}

/// # Safety
/// `storage` must point to a live `StorageImpl`.
pub unsafe fn mapping_of(storage: Pointer) -> Mapping {
    // SAFETY: passed on to the caller.
    TABLES.mappings.get().map_or(Mapping::None, |mappings| unsafe { (mappings.mapping_of)(storage) })
}

/// Has `released` called when the storage releases its memory. Returns whether it will be.
///
/// # Safety
/// `storage` must point to a live `StorageImpl` on the CPU, whose memory no other thread is replacing.
pub unsafe fn watch_storage(storage: Pointer, bytes: u64, released: Released) -> bool {
    // SAFETY: passed on to the caller.
    TABLES.mappings.get().is_some_and(|mappings| unsafe { (mappings.watch_storage)(storage, bytes, released) })
}

/// Has the free of a CPU tensor from before the install reported. Returns its storage, the first time.
///
/// # Safety
/// `tensor` must point to a live `TensorImpl`.
pub unsafe fn adopt(tensor: Pointer) -> Option<StorageFacts> {
    let (adopt, inspector) = (hooks(DeviceType::Cpu)?.adopt?, get()?);
    // SAFETY: passed on to the caller.
    unsafe { adopt(tensor).then(|| inspector.tensor(tensor).0.storage) }.filter(|storage| storage.address != 0)
}

impl StorageFacts {
    pub fn contains(&self, other: &Self) -> bool {
        self.device == other.device
            && self.address <= other.address
            && other.address + other.bytes <= self.address + self.bytes
    }
}

impl Inspector {
    /// With the tensor's shape.
    ///
    /// # Safety
    /// `tensor` must point to a live `TensorImpl`.
    pub unsafe fn tensor(&self, tensor: Pointer) -> (TensorFacts, Vec<i64>) {
        let mut facts = TensorFacts::default();
        // SAFETY: passed on to the caller. The sizes are part of the tensor.
        unsafe {
            (self.tensor)(tensor, &mut facts);
            (facts, (0..facts.dimensions).map(|at| *facts.sizes.add(at)).collect())
        }
    }

    /// # Safety
    /// `storage` must point to a live `StorageImpl`.
    pub unsafe fn storage(&self, storage: Pointer) -> StorageFacts {
        let mut facts = StorageFacts::default();
        // SAFETY: passed on to the caller.
        unsafe { (self.storage)(storage, &mut facts) };
        facts
    }

    /// The storages of a sparse tensor's indices and values.
    ///
    /// # Safety
    /// `tensor` must point to a live `TensorImpl`.
    pub unsafe fn sparse(&self, tensor: Pointer) -> Vec<StorageFacts> {
        let mut parts = [StorageFacts::default(); 3];
        // SAFETY: passed on to the caller.
        unsafe { (self.sparse)(tensor, &mut parts) };
        parts.into_iter().filter(|part| part.address != 0).collect()
    }

    /// Makes sure that the tensor lives as long as its Python object, which torch 2.9 does not. Returns false if another
    /// thread is already destroying it. `resurrect` calls `TensorBase._fix_weakref` on the object.
    ///
    /// # Safety
    /// `tensor` must be a `TensorImpl` that has been read from its Python object since the GIL was last taken.
    pub unsafe fn keep_alive(&self, tensor: Pointer, mut resurrect: &dyn Fn()) -> bool {
        unsafe extern "C" fn call(context: *mut c_void) {
            // SAFETY: it is the reference below.
            unsafe { (*context.cast::<&dyn Fn()>())() };
        }
        // SAFETY: passed on to the caller.
        self.keep_alive.is_none_or(|keep_alive| unsafe { keep_alive(tensor, call, (&raw mut resurrect).cast()) })
    }

    /// `None` with a torch that shows it to Python.
    ///
    /// # Safety
    /// The GIL must be held, and `variable` must give the address of a live `SavedVariable`.
    pub unsafe fn saved(&self, variable: impl FnOnce() -> Pointer) -> Option<SavedFacts> {
        let mut facts = SavedFacts::default();
        // SAFETY: passed on to the caller.
        unsafe { self.saved?(variable(), &mut facts) };
        Some(facts)
    }
}
