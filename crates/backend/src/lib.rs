//! The memory under the allocator core: a CUDA device, the host, or a simulation.

mod bulletin;
mod cuda;
mod host;
mod ipc;
mod machine;
mod nvml;
mod simulated;
mod users;

pub use bulletin::Bulletin;
pub use cuda::{Cuda, CudaDevice, Import, cuda_devices, start_cuda};
pub use host::{Host, can_commit, directory_on_disk};
pub use ipc::{Arrival, Shares, offer};
pub use machine::{fair_share, has_gpu, memory_available, memory_total};
pub use nvml::{Client, Gpu, Management, Memory, Process, Unavailable, other_processes};
pub use simulated::{Simulated, SimulatedDevice};
pub use users::user_name;
