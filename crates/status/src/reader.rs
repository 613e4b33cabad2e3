//! Gathers the status from the driver, `/proc` and the processes themselves.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    path::Path,
    process,
    sync::OnceLock,
    time::Duration,
};

use elbowroom_backend::{cuda_devices, start_cuda};
use elbowroom_system::{Gpu, GpuUsage, Nvml, NvmlError, OpenFiles, Process, python_pids, read_usage};

use crate::{MachineStatus, cuda_numbering, machine_status::ProcessInfo, orphans, probe};

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const PATIENCE: Duration = Duration::from_secs(30);

pub struct StatusReader<'a> {
    nvml: Result<Nvml, NvmlError>,
    python: &'a Path,
}

impl<'a> StatusReader<'a> {
    /// `python` is the interpreter that elbowroom is installed in.
    pub fn new(python: &'a Path) -> Self {
        Self { nvml: Nvml::open(), python }
    }

    /// `own` is this process's use, which is fresher than what it has published.
    pub fn read(&self, own: &[GpuUsage]) -> MachineStatus {
        let gpus = match &self.nvml {
            Ok(nvml) => nvml.gpus(),
            Err(cause @ NvmlError::NotInstalled) => return MachineStatus::empty(cause.to_string()),
            Err(cause) => {
                return MachineStatus::empty(format!("{cause}. To see how to fix it, run `elbowroom doctor`"));
            }
        };
        let listed = gpus.iter().flat_map(|gpu| &gpu.clients).map(|client| client.pid);
        let pids: BTreeSet<_> = listed.chain(python_pids()).collect();
        let mut infos: BTreeMap<_, _> = pids.into_iter().filter_map(|pid| Some((pid, process_info(pid)?))).collect();
        if let Some(info) = infos.get_mut(&process::id()) {
            info.usages = own.to_vec();
        }
        MachineStatus::new(&gpus, &self.numbered(&gpus), &infos)
    }

    fn numbered<'g>(&self, gpus: &'g [Gpu]) -> Vec<Option<&'g Gpu>> {
        // Once CUDA has started, the variables no longer matter.
        if let Some(devices) = cuda_devices() {
            return cuda_numbering::in_order(gpus, &devices.iter().map(|device| device.uuid).collect::<Vec<_>>());
        }
        let variable = |name| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let (list, device_order) = (variable(VISIBLE_DEVICES), variable("CUDA_DEVICE_ORDER"));
        let is_unsure = cuda_numbering::needs_cuda(gpus, list.as_deref(), device_order.as_deref());
        let order = match is_unsure.then(|| self.order_from_a_child()) {
            Some(uuids) if !uuids.is_empty() => cuda_numbering::in_order(gpus, uuids),
            _ => gpus.iter().map(Some).collect(),
        };
        cuda_numbering::select(gpus, order, list.as_deref())
    }

    /// Starting CUDA here would fix the visible devices, and spoil `fork`.
    fn order_from_a_child(&self) -> &'static [u128] {
        static ORDER: OnceLock<Vec<u128>> = OnceLock::new();
        ORDER.get().unwrap_or_else(|| {
            // Not within `get_or_init`, where a fork by another thread would leave its child waiting for ever.
            let probed = probe(self.python, "order", &[VISIBLE_DEVICES], PATIENCE);
            let uuids = probed.finding("order").unwrap_or("").split(' ').filter_map(|uuid| uuid.parse().ok()).collect();
            ORDER.get_or_init(|| uuids)
        })
    }
}

/// The child's side of `order_from_a_child`. It starts CUDA.
pub fn cuda_order() -> String {
    let devices = start_cuda().ok().and_then(|()| cuda_devices()).unwrap_or_default();
    devices.iter().map(|device| device.uuid.to_string()).collect::<Vec<_>>().join(" ")
}

fn process_info(pid: u32) -> Option<ProcessInfo> {
    let (process, files) = (Process::read(pid)?, OpenFiles::of(pid));
    Some(ProcessInfo {
        user: process.user(),
        command: process.command(),
        is_orphan: orphans::is_orphan(&process, Process::read),
        minors: files.gpu_minors(),
        usages: read_usage(&process, &files),
    })
}
