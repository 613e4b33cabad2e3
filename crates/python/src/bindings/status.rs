//! `devices` and `freest_device`, and the native half of `elbowroom._probe`.

use std::{
    path::{Path, PathBuf},
    process,
};

use elbowroom_capi::{devices, runtime};
use elbowroom_status::{MachineStatus, StatusReader};
use pyo3::prelude::*;

use super::shown::Shown;

fn read_status(python: &Path) -> MachineStatus {
    StatusReader::new(python).read(&runtime().gpu_usage()).visible()
}

#[pyfunction]
pub fn device_status(py: Python<'_>, python: PathBuf) -> Shown {
    py.detach(|| read_status(&python).answer().into())
}

#[pyfunction]
pub fn freest_device(py: Python<'_>, python: PathBuf) -> String {
    py.detach(|| read_status(&python).freest(process::id()).to_string())
}

/// The size of the main device. A GPU counts before it is open too, or a test's limit would depend on those before it.
pub fn main_capacity(py: Python<'_>) -> PyResult<u64> {
    let python: PathBuf = py.import("sys")?.getattr("executable")?.extract()?;
    let is_cpu_only = devices().config().manages_cpu && !devices().config().manages_gpus;
    let gpu = (!is_cpu_only).then(|| py.detach(|| read_status(&python).first_total_bytes())).flatten();
    Ok(gpu.or_else(|| Some(devices().main()?.capacity())).unwrap_or_else(elbowroom_system::memory_total))
}

#[pyfunction]
pub fn cuda_order() -> String {
    elbowroom_status::cuda_order()
}

#[pyfunction]
pub fn probe_driver() -> String {
    elbowroom_doctor::probe_driver()
}
