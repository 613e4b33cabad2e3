//! The blocks that torch keeps for its libraries.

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
