//! The memory under the allocator core: a CUDA device, the host, or a simulation.

mod cuda;
mod host;
mod machine;
mod nvml;
mod simulated;

pub use cuda::Cuda;
pub use host::Host;
pub use machine::{fair_share, has_gpu, memory_available, memory_total};
pub use nvml::{Process, other_processes};
pub use simulated::{Simulated, SimulatedDevice};
