//! What Linux and the NVIDIA driver say about this machine: its memory, GPUs, processes and threads.
//!
//! Nothing here starts CUDA.

mod host_memory;
mod memfd;
mod nvml;
mod processes;
mod usage_file;
mod users;

pub use host_memory::{commit_limit, fair_share, has_gpu, memory_available, memory_total};
pub use nvml::{Client, Gpu, Management, Memory, Process as GpuProcess, Unavailable, other_gpu_processes};
pub use processes::{Process, open_files, pythons};
pub use usage_file::{Usage, is_notice, publish, read};
pub use users::user_name;
