//! What the shims can tell about tensors and autograd, as declared in `crates/shim/cpp/api.h`.

use std::{ffi::c_void, sync::OnceLock};

use libloading::Library;
use pyo3::prelude::*;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StorageFacts {
    pub address: u64,
    pub bytes: u64,
    pub device: i32,
}

impl StorageFacts {
    pub fn contains(&self, other: &Self) -> bool {
        self.device == other.device
            && self.address <= other.address
            && other.address + other.bytes <= self.address + self.bytes
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TensorFacts {
    pub storage: StorageFacts,
    sizes: usize,
    dimensions: usize,
    pub item_bytes: u64,
    pub is_shared: bool,
    pub is_sparse: bool,
    pub requires_grad: bool,
    pub has_grad: bool,
    pub may_be_cast: bool,
}

#[derive(Default)]
#[repr(C)]
pub struct AutogradPosition {
    pub thread: u64,
    pub next_sequence: u64,
    pub running_thread: u64,
    pub running_sequence: u64,
    pub is_running: bool,
}

#[derive(Default)]
#[repr(C)]
pub struct SavedFacts {
    pub tensor: usize,
    pub packed: usize,
    pub unpack_hook: usize,
}

#[repr(C)]
pub struct Inspector {
    tensor: unsafe extern "C" fn(u64, &mut TensorFacts),
    storage: unsafe extern "C" fn(u64, &mut StorageFacts),
    sparse: unsafe extern "C" fn(u64, &mut [StorageFacts; 3]),
    saved: Option<unsafe extern "C" fn(u64, &mut SavedFacts)>,
    keep_alive: Option<unsafe extern "C" fn(u64, unsafe extern "C" fn(*const c_void), *const c_void) -> bool>,
}

/// What a storage's memory is, as a whole. A slice of a mapping is `None`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
#[expect(dead_code, reason = "the shim makes these")]
pub enum Mapping {
    None,
    PrivateFile,
    SharedFile,
    /// It has been given to `watch_storage`.
    Watched,
}

impl Mapping {
    pub fn is_file(self) -> bool {
        matches!(self, Self::PrivateFile | Self::SharedFile)
    }
}

/// Takes the address and the size of memory that is about to be released.
type Released = extern "C" fn(u64, u64);

#[repr(C)]
struct Mappings {
    storage_of: unsafe extern "C" fn(u64) -> u64,
    mapping_of: unsafe extern "C" fn(u64) -> Mapping,
    watch_storage: unsafe extern "C" fn(u64, u64, Released) -> bool,
}

static INSPECTOR: OnceLock<Inspector> = OnceLock::new();
static MAPPINGS: OnceLock<Mappings> = OnceLock::new();
static POSITION: OnceLock<extern "C" fn(&mut AutogradPosition)> = OnceLock::new();

/// Takes whichever of the entry points the shim has.
pub fn register(shim: &'static Library) {
    /// # Safety
    /// The entry point, if there is one, must fill every field of a `T`.
    unsafe fn take<T>(shim: &Library, name: &str, table: &OnceLock<T>) {
        // SAFETY: passed on to the caller.
        unsafe {
            if let Ok(fill) = shim.get::<unsafe extern "C" fn(*mut T)>(name) {
                let mut filled = std::mem::MaybeUninit::uninit();
                fill(filled.as_mut_ptr());
                table.get_or_init(|| filled.assume_init());
            }
        }
    }
    // SAFETY: the shim was built from this version's sources, where they have these signatures.
    unsafe {
        take(shim, "elbowroom_inspector", &INSPECTOR);
        take(shim, "elbowroom_mappings", &MAPPINGS);
        if let Ok(position) = shim.get("elbowroom_autograd_position") {
            POSITION.get_or_init(|| *position);
        }
    }
}

pub fn get() -> Option<&'static Inspector> {
    INSPECTOR.get()
}

pub fn autograd_position() -> Option<AutogradPosition> {
    let mut position = AutogradPosition::default();
    POSITION.get()?(&mut position);
    Some(position)
}

/// The address of a tensor's `StorageImpl`, once the CPU's shim is loaded.
///
/// # Safety
/// `tensor` must point to a live `TensorImpl`.
pub unsafe fn storage_of(tensor: u64) -> Option<u64> {
    // SAFETY: passed on to the caller.
    Some(unsafe { (MAPPINGS.get()?.storage_of)(tensor) }).filter(|&storage| storage != 0)
}

/// # Safety
/// `storage` must point to a live `StorageImpl`.
pub unsafe fn mapping_of(storage: u64) -> Mapping {
    // SAFETY: passed on to the caller.
    MAPPINGS.get().map_or(Mapping::None, |mappings| unsafe { (mappings.mapping_of)(storage) })
}

/// Has `released` called when the storage lets go of its memory. Returns whether it will be.
///
/// # Safety
/// `storage` must point to a live `StorageImpl` on the CPU, whose memory no other thread is replacing.
pub unsafe fn watch_storage(storage: u64, bytes: u64, released: Released) -> bool {
    // SAFETY: passed on to the caller.
    MAPPINGS.get().is_some_and(|mappings| unsafe { (mappings.watch_storage)(storage, bytes, released) })
}

impl Inspector {
    /// With the tensor's shape.
    ///
    /// # Safety
    /// `tensor` must point to a live `TensorImpl`.
    pub unsafe fn tensor(&self, tensor: u64) -> (TensorFacts, Vec<i64>) {
        let mut facts = TensorFacts::default();
        // SAFETY: passed on to the caller. The sizes are part of the tensor.
        unsafe {
            (self.tensor)(tensor, &mut facts);
            (facts, (0..facts.dimensions).map(|at| *(facts.sizes as *const i64).add(at)).collect())
        }
    }

    /// # Safety
    /// `storage` must point to a live `StorageImpl`.
    pub unsafe fn storage(&self, storage: u64) -> StorageFacts {
        let mut facts = StorageFacts::default();
        // SAFETY: passed on to the caller.
        unsafe { (self.storage)(storage, &mut facts) };
        facts
    }

    /// The storages of a sparse tensor's indices and values.
    ///
    /// # Safety
    /// `tensor` must point to a live `TensorImpl`.
    pub unsafe fn sparse(&self, tensor: u64) -> Vec<StorageFacts> {
        let mut parts = [StorageFacts::default(); 3];
        // SAFETY: passed on to the caller.
        unsafe { (self.sparse)(tensor, &mut parts) };
        parts.into_iter().filter(|part| part.address != 0).collect()
    }

    /// Makes sure that the tensor lives as long as its Python object, which torch 2.9 does not. Returns false if another
    /// thread is already destroying it. `resurrect` is `TensorBase._fix_weakref`.
    ///
    /// # Safety
    /// `tensor` must be the `TensorImpl` of `object`, read since the GIL was last taken.
    pub unsafe fn keep_alive(&self, tensor: u64, object: &Bound<'_, PyAny>, resurrect: &Bound<'_, PyAny>) -> bool {
        type Call<'a, 'py> = [&'a Bound<'py, PyAny>; 2];
        unsafe extern "C" fn call(context: *const c_void) {
            // SAFETY: it is the array below.
            let [function, object] = unsafe { *context.cast::<Call<'_, '_>>() };
            // The shim sees for itself whether it worked.
            let _ = function.call1((object,));
        }
        let context: Call<'_, '_> = [resurrect, object];
        // SAFETY: passed on to the caller.
        self.keep_alive.is_none_or(|keep_alive| unsafe { keep_alive(tensor, call, context.as_ptr().cast()) })
    }

    /// `None` with a torch that shows it to Python.
    ///
    /// # Safety
    /// The GIL must be held, and `variable` must give the address of a live `SavedVariable`.
    pub unsafe fn saved(&self, variable: impl FnOnce() -> u64) -> Option<SavedFacts> {
        let mut facts = SavedFacts::default();
        // SAFETY: passed on to the caller.
        unsafe { self.saved?(variable(), &mut facts) };
        Some(facts)
    }
}

/// The sizes of cuBLAS's and cuBLASLt's workspaces. Only for a process that has started CUDA.
pub fn workspace_sizes() -> Vec<u64> {
    // SAFETY: the library is only found, never loaded, and both are `size_t()` in every torch that has them.
    unsafe {
        let flags = libc::RTLD_NOLOAD | libc::RTLD_LAZY;
        let Ok(torch) = libloading::os::unix::Library::open(Some("libtorch_cuda.so"), flags) else { return Vec::new() };
        let names = ["_ZN2at4cuda22getChosenWorkspaceSizeEv", "_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv"];
        names.into_iter().filter_map(|name| Some(torch.get::<extern "C" fn() -> u64>(name).ok()?())).collect()
    }
}
