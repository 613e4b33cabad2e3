//! What the shims offer the allocator, as declared in `crates/shim/cpp/api.h`.

use std::sync::OnceLock;

use elbowroom_core::{Address, Holder, Storages, Stream};
use elbowroom_shim::Kind;
use pyo3::ffi;

use crate::inspector::{self, StorageFacts};

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StorageInfo {
    pub storage: u64,
    pub address: Address,
    /// The calling thread's current stream on the storage's device.
    pub stream: Stream,
}

#[derive(Default)]
#[repr(C)]
pub struct Hooks {
    trim_foreign: Option<extern "C" fn(i32)>,
    describe: Option<unsafe extern "C" fn(u64, &mut StorageInfo) -> bool>,
    exclusive_block: Option<unsafe extern "C" fn(u64, *const u64, usize) -> Address>,
    repoint: Option<unsafe extern "C" fn(u64, Address)>,
    adopt: Option<unsafe extern "C" fn(u64) -> bool>,
}

static HOOKS: [OnceLock<Hooks>; 2] = [const { OnceLock::new() }; 2];

pub fn register(kind: Kind, hooks: Hooks) {
    HOOKS[kind as usize].get_or_init(|| hooks);
}

pub fn is_registered(kind: Kind) -> bool {
    HOOKS[kind as usize].get().is_some()
}

pub fn trim_foreign(device: i32) {
    if let Some(trim) = HOOKS[Kind::Cuda as usize].get().and_then(|hooks| hooks.trim_foreign) {
        trim(device);
    }
}

/// The storage of a tensor whose memory a shim serves.
///
/// # Safety
/// `tensor` must point to a live `TensorImpl`.
pub unsafe fn describe(tensor: u64) -> Option<(&'static Hooks, StorageInfo)> {
    HOOKS.iter().filter_map(OnceLock::get).find_map(|hooks| {
        let mut info = StorageInfo::default();
        // SAFETY: passed on to the caller.
        unsafe { hooks.describe?(tensor, &mut info) }.then_some((hooks, info))
    })
}

/// Has the free of a CPU tensor from before the install reported. Returns its storage, the first time.
///
/// # Safety
/// `tensor` must point to a live `TensorImpl`.
pub unsafe fn adopt(tensor: u64) -> Option<StorageFacts> {
    let (adopt, inspector) = (HOOKS[Kind::Cpu as usize].get()?.adopt?, inspector::get()?);
    // SAFETY: passed on to the caller.
    unsafe { adopt(tensor).then(|| inspector.tensor(tensor).0.storage) }.filter(|storage| storage.address != 0)
}

/// Holders come only from `Saved`, which keeps its Python object, and so its tensor, until it has been forgotten.
impl Storages for Hooks {
    fn exclusive_block(&self, storage: u64, holders: &[Holder]) -> Option<Address> {
        // This runs without the GIL. A count that is all the holders' own cannot change, since only they could share it.
        let only_holders_refer = || {
            holders.iter().all(|holder| {
                // SAFETY: the object is alive.
                let count = unsafe { ffi::Py_REFCNT(holder.object as *mut ffi::PyObject) };
                count as usize == holders.iter().filter(|other| other.object == holder.object).count()
            })
        };
        if holders.len() > 64 || !only_holders_refer() {
            return None;
        }
        let mut tensors: Vec<_> = holders.iter().map(|holder| holder.tensor).collect();
        tensors.sort_unstable();
        tensors.dedup();
        // SAFETY: the tensors are alive, and `storage` is followed only if it is still theirs.
        let address = unsafe { self.exclusive_block?(storage, tensors.as_ptr(), tensors.len()) };
        // Again, in case another thread has turned a C++ reference into a Python one meanwhile.
        (address != 0 && only_holders_refer()).then_some(address)
    }

    fn repoint(&self, storage: u64, to: Address) {
        // SAFETY: the caller has just found the storage exclusive, and so alive.
        self.repoint.into_iter().for_each(|repoint| unsafe { repoint(storage, to) });
    }
}
