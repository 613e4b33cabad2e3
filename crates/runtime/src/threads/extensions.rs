//! Torch's native extensions, and what they may do without elbowroom seeing it.
//!
//! Only code that links to torch can get a tensor's address unseen. A thread that sleeps in such code may hold any
//! tensor, and may wake at any time.

use std::ops::Range;

use elbowroom_core::Device;
use elbowroom_system::{LoadedLibrary, ThreadId, for_each_library, innermost_stack, libraries_loaded};

use crate::lock_order::{Rank, RankedGuard, RankedMutex};

/// Their operators write only to the tensors that they are given, and their classes only to their own. Any other
/// extension may keep a tensor, and write to it outside an operator.
const HARMLESS: [&str; 3] = ["/torchvision/", "/torchaudio/", "/torchao/"];
/// Inductor's C++ kernels are handed a function that gives them addresses. Only Halide's can be for a GPU.
const COMPILED_KERNEL: &str = "PyInit_kernel";
const HALIDE: &str = "halide_";
/// By these a library can use torch without linking to it.
const TORCH_SYMBOLS: [&str; 4] = ["_ZN3c10", "_ZNK3c10", "_ZN2at", "aoti_torch_"];
/// TVM's foreign function interface takes a tensor's address through torch's C interface for DLPack.
const DLPACK_USER: &str = "TVMFFI";
/// Triton's driver, without which neither it nor compiled code can launch a kernel.
const TRITON_DRIVER: &str = "PyInit_cuda_utils";
/// `pthread_create`, `std::thread`, `at::launch` and c10's thread pool.
const THREAD_STARTERS: [&str; 4] =
    ["pthread_create", "_ZNSt6thread15_M_start_thread", "_ZN2at6launch", "_ZN3c1010ThreadPool"];
/// An extension's own thread may wait deep inside other libraries. Any other thread is in it only for a call that
/// blocks, and looking further would mistake old return addresses for current ones.
const OWN_THREAD_STACK: usize = 16 << 10;
const BLOCKING_CALL_STACK: usize = 1 << 10;

struct Extension {
    code: Range<u64>,
    starts_threads: bool,
}

#[derive(Default)]
pub struct Loaded {
    /// `libraries_loaded` when the rest was found.
    count: u64,
    extensions: Vec<Extension>,
    may_write_unseen: bool,
    has_cpu_kernels: bool,
    has_triton: bool,
    /// Whether the framework asks Python for the addresses that it gives to Triton's kernels, as Triton itself does.
    are_launches_seen: bool,
}

pub struct Extensions(RankedMutex<Loaded>);

impl Default for Extensions {
    fn default() -> Self {
        Self(RankedMutex::new(Rank::Extensions, Loaded::default()))
    }
}

impl Extensions {
    /// Held across `fork` too, since asking the loader takes its lock.
    pub fn lock(&self) -> RankedGuard<'_, Loaded> {
        self.0.lock()
    }

    /// Whether any code has been loaded that can write to a tensor outside an operator, and without asking Python for
    /// its address.
    pub fn may_write_unseen(&self, device: Device) -> bool {
        let loaded = self.current();
        loaded.may_write_unseen
            || if device == Device::Cpu {
                loaded.has_cpu_kernels
            } else {
                loaded.has_triton && !loaded.are_launches_seen
            }
    }

    pub fn note_unseen_writes(&self) {
        self.lock().may_write_unseen = true;
    }

    pub fn note_that_launches_are_seen(&self) {
        self.lock().are_launches_seen = true;
    }

    pub fn may_contain_any(&self, threads: &[ThreadId]) -> bool {
        let loaded = self.current();
        threads.iter().any(|&thread| loaded.may_contain(thread))
    }

    fn current(&self) -> RankedGuard<'_, Loaded> {
        let mut loaded = self.lock();
        let count = libraries_loaded();
        if std::mem::replace(&mut loaded.count, count) != count {
            loaded.extensions.clear();
            for_each_library(|library| loaded.add(library));
        }
        loaded
    }
}

impl Loaded {
    fn add(&mut self, library: &LoadedLibrary) {
        let path = String::from_utf8_lossy(library.path);
        // Reading the symbols of the system's and CUDA's large libraries would take long.
        let is_module = path.rsplit('/').next().is_some_and(|name| !name.is_empty() && !name.starts_with("lib"));
        let links_to_torch = library.links_to("libtorch") || library.links_to("libc10");
        if is_module && !links_to_torch && library.has_symbol(&[COMPILED_KERNEL]) {
            self.has_cpu_kernels = true;
            self.may_write_unseen |= library.has_symbol(&[HALIDE]);
        } else if !(links_to_torch || (is_module && library.has_symbol(&TORCH_SYMBOLS))) {
            self.has_triton |= path.contains("cuda_utils") && library.has_symbol(&[TRITON_DRIVER]);
            self.may_write_unseen |= path.contains("tvm_ffi") && library.has_symbol(&[DLPACK_USER]);
        } else if !path.contains("/torch/lib/")
            && !path.contains("/torch/_C.")
            && !library.has_symbol(&["elbowroom_abi"])
        {
            self.may_write_unseen |= !HARMLESS.iter().any(|package| path.contains(package));
            // Compiled kernels keep no address once they return.
            let starts_threads = library.has_symbol(&THREAD_STARTERS);
            self.extensions.extend(
                (!path.contains("/torchinductor_")).then(|| Extension { code: library.code.clone(), starts_threads }),
            );
        }
    }

    /// If the thread's stack cannot be read, it is taken to belong to any extension that starts threads.
    fn may_contain(&self, thread: ThreadId) -> bool {
        if self.extensions.is_empty() {
            return false;
        }
        let Some(stack) = innermost_stack(thread, OWN_THREAD_STACK) else {
            return self.extensions.iter().any(|extension| extension.starts_threads);
        };
        self.extensions.iter().any(|Extension { code, starts_threads }| {
            let words = if *starts_threads { stack.len() } else { BLOCKING_CALL_STACK / 8 };
            stack.iter().take(words).any(|word| code.contains(word))
        })
    }
}
