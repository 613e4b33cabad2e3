//! `devices` and `freest_device`, and the native half of `elbowroom._probe`.

use std::{
    path::{Path, PathBuf},
    process,
};

use elbowroom_core::Device;
use elbowroom_status::{MachineStatus, StatusReader};
use pyo3::prelude::*;

use crate::{devices, publishing, results::Shown};

fn survey(python: &Path) -> MachineStatus {
    let own: Vec<_> = publishing::sample().into_iter().map(|(usage, _)| usage).collect();
    StatusReader::new(python).read(&own).visible()
}

#[pyfunction]
pub fn survey_devices(py: Python<'_>, python: PathBuf) -> Shown {
    py.detach(|| survey(&python).answer().into())
}

#[pyfunction]
pub fn freest_device(py: Python<'_>, python: PathBuf) -> String {
    py.detach(|| survey(&python).freest(process::id()).to_string())
}

/// The size of the main device. A GPU counts before it is open too, or a test's limit would depend on those before it.
pub fn main_capacity(py: Python<'_>) -> PyResult<u64> {
    let python: PathBuf = py.import("sys")?.getattr("executable")?.extract()?;
    let claims = [Device::Cpu, Device::Cuda(0)].map(|device| devices::policy().is_claimed(device));
    let gpu = (claims != [true, false]).then(|| py.detach(|| survey(&python).first_total_bytes())).flatten();
    Ok(gpu.unwrap_or_else(devices::main_capacity))
}

#[pyfunction]
pub fn cuda_order() -> String {
    elbowroom_status::cuda_order()
}

#[pyfunction]
pub fn probe_driver() -> String {
    elbowroom_doctor::probe_driver()
}
