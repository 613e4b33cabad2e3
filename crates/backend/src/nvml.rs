//! Who else is on a GPU, from NVIDIA's management library. It needs no CUDA context.

use std::sync::LazyLock;

use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub bytes: u64,
}

fn nvml() -> Option<&'static Nvml> {
    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
    NVML.as_ref()
}

/// The other processes on this process's GPU `ordinal`, where it has `reserved` bytes. Largest first.
pub fn other_processes(ordinal: i32, reserved: u64) -> Vec<Process> {
    let device = crate::cuda::bus_id(ordinal).and_then(|id| nvml()?.device_by_pci_bus_id(id).ok());
    let lists =
        device.iter().flat_map(|device| [device.running_compute_processes(), device.running_graphics_processes()]);
    let processes = lists.flatten().flatten().filter_map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some(Process { pid: process.pid, bytes }),
        UsedGpuMemory::Unavailable => None,
    });
    without_self(processes.collect(), std::process::id(), reserved)
}

/// In a container the driver may give the host's pids. This process is then the smallest that holds enough.
fn without_self(mut processes: Vec<Process>, pid: u32, reserved: u64) -> Vec<Process> {
    processes.sort_by_key(|process| (std::cmp::Reverse(process.bytes), process.pid));
    processes.dedup();
    let by_pid = processes.iter().position(|process| process.pid == pid);
    if let Some(own) = by_pid.or_else(|| processes.iter().rposition(|process| process.bytes >= reserved)) {
        processes.remove(own);
    }
    processes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_process_is_left_out_even_under_another_pid() {
        let all = || [(7, 900), (8, 5000), (9, 300), (8, 5000)].map(|(pid, bytes)| Process { pid, bytes }).to_vec();
        let pids = |processes: Vec<Process>| processes.iter().map(|process| process.pid).collect::<Vec<_>>();
        assert_eq!(pids(without_self(all(), 8, 800)), [7, 9]);
        assert_eq!(pids(without_self(all(), 1, 800)), [8, 9]);
    }
}
