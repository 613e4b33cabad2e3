//! What the shims can tell about tensors and autograd, as declared in `crates/shim/cpp/api.h`.

use std::sync::OnceLock;

use libloading::Library;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StorageFacts {
    pub address: u64,
    pub bytes: u64,
    pub device: i32,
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
    saved: Option<unsafe extern "C" fn(u64, &mut SavedFacts)>,
    may_vanish: Option<unsafe extern "C" fn(u64) -> bool>,
}

static INSPECTOR: OnceLock<Inspector> = OnceLock::new();
static POSITION: OnceLock<extern "C" fn(&mut AutogradPosition)> = OnceLock::new();

/// Takes whichever of the two entry points the shim has.
pub fn register(shim: &'static Library) {
    // SAFETY: the shim was built from this version's sources, where they have these signatures, and the first fills
    // every field.
    unsafe {
        if let Ok(fill) = shim.get::<unsafe extern "C" fn(*mut Inspector)>("elbowroom_inspector") {
            let mut inspector = std::mem::MaybeUninit::uninit();
            fill(inspector.as_mut_ptr());
            INSPECTOR.get_or_init(|| inspector.assume_init());
        }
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

    /// Whether its Python object does not keep it alive, as happens in torch 2.9.
    ///
    /// # Safety
    /// The GIL must be held, and `tensor` must be the `TensorImpl` of a live Python object.
    pub unsafe fn may_vanish(&self, tensor: u64) -> bool {
        // SAFETY: passed on to the caller.
        self.may_vanish.is_some_and(|ask| unsafe { ask(tensor) })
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
