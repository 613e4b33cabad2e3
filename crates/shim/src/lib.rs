//! Builds the C++ shim against the user's torch, and caches it. The allocator interface changes with nearly every
//! torch release, so no one binary could serve them all.
#![forbid(unsafe_code)]

mod building;
mod cache;
mod compile;
mod compiler;
mod sources;

use std::path::PathBuf;

pub use building::{Building, Progress};
pub use compile::version_number;
pub use compiler::working_compiler;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Cpu,
    Cuda,
    /// The operator seam. It replaces nothing.
    Seam,
}

/// The installed torch.
#[derive(Clone, Debug, Hash)]
pub struct Torch {
    /// The package's directory.
    pub root: PathBuf,
    pub version: String,
    pub commit: String,
    pub cxx11_abi: bool,
    /// Where other packages are installed: the CUDA headers come in NVIDIA's and Triton's.
    pub site_directories: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error("torch {0} is not supported. Install torch 2.9 or newer")]
    UnknownTorch(String),
    #[error(
        "a C++ compiler is needed once for each version of torch, and {0} cannot be run. Install g++ (apt install g++, \
         or dnf install gcc-c++), or set CXX to a compiler"
    )]
    NoCompiler(String),
    #[error(
        "the CUDA header {0} was not found. Install it with `pip install nvidia-cuda-runtime nvidia-cuda-crt`, or set \
         CUDA_HOME to a CUDA toolkit"
    )]
    NoHeader(&'static str),
    #[error("the shim does not compile against torch {version}: {first_error}. {remedy}. The compiler's output is in {}", log.display())]
    Compiler { version: String, first_error: String, remedy: String, log: PathBuf },
    #[error("the shim cannot be kept in {}: {cause}. Set XDG_CACHE_HOME to a writable directory of your own", directory.display())]
    Cache { directory: PathBuf, cause: std::io::Error },
    #[error("there is no room for the shim in {}. Free 50 MB there, or set XDG_CACHE_HOME to another disk", .0.display())]
    DiskFull(PathBuf),
}
