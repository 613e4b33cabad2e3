//! `devices` and `freest_device`, and the native half of `elbowroom._probe`.

use std::{
    path::{Path, PathBuf},
    process,
};

use elbowroom_status::{Survey, Surveyor};
use pyo3::prelude::*;

use crate::{publishing, results::Shown};

fn survey(python: &Path) -> Survey {
    let own: Vec<_> = publishing::sample().into_iter().map(|(usage, _)| usage).collect();
    Surveyor::new(python).survey(&own).visible()
}

#[pyfunction]
pub fn survey_devices(py: Python<'_>, python: PathBuf) -> Shown {
    py.detach(|| survey(&python).answer().into())
}

#[pyfunction]
pub fn freest_device(py: Python<'_>, python: PathBuf) -> String {
    py.detach(|| survey(&python).freest(process::id()).to_string())
}

#[pyfunction]
pub fn cuda_order() -> String {
    elbowroom_status::cuda_order()
}

#[pyfunction]
pub fn probe_driver() -> String {
    elbowroom_doctor::probe_driver()
}
