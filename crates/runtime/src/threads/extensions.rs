//! Finds threads that are asleep inside one of torch's native extensions.
//!
//! Only code that links to torch can get a tensor's address without elbowroom seeing it. A thread that sleeps in such
//! code may hold any tensor, and may wake at any time.

use std::ops::Range;

use elbowroom_system::{LoadedLibrary, ThreadId, for_each_library, innermost_stack};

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

pub struct Extensions(Vec<Extension>);

impl Extensions {
    pub fn loaded() -> Self {
        let mut found = Vec::new();
        for_each_library(|library| {
            if is_extension(library) {
                found.push(Extension {
                    code: library.code.clone(),
                    starts_threads: library.has_symbol(&THREAD_STARTERS),
                });
            }
        });
        Self(found)
    }

    /// If the thread's stack cannot be read, it is taken to belong to any extension that starts threads.
    pub fn may_contain(&self, thread: ThreadId) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let Some(stack) = innermost_stack(thread, OWN_THREAD_STACK) else {
            return self.0.iter().any(|extension| extension.starts_threads);
        };
        self.0.iter().any(|Extension { code, starts_threads }| {
            let words = if *starts_threads { stack.len() } else { BLOCKING_CALL_STACK / 8 };
            stack.iter().take(words).any(|word| code.contains(word))
        })
    }
}

/// Torch's own libraries, its compiled kernels and our shims are known to keep no address.
fn is_extension(library: &LoadedLibrary) -> bool {
    let path = String::from_utf8_lossy(library.path);
    (library.links_to("libtorch") || library.links_to("libc10"))
        && !["/torch/lib/", "/torch/_C.", "/torchinductor_"].iter().any(|part| path.contains(part))
        && !library.has_symbol(&["elbowroom_abi"])
}
