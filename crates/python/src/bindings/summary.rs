//! Hands the process's figures to Python.

use std::path::PathBuf;

use elbowroom_report::{DeviceSummary, Summary, SummaryFile};
use pyo3::prelude::*;

use crate::devices;

fn summary() -> Summary {
    let of_device = |managed: &devices::Managed| {
        let allocator = managed.allocator.lock();
        DeviceSummary::new(managed.device, allocator.limits(), allocator.counters())
    };
    Summary::new(devices::all().map(of_device).collect())
}

#[pyfunction]
pub fn summary_json(py: Python<'_>) -> String {
    py.detach(|| summary().json())
}

/// Empty if the process has allocated nothing.
#[pyfunction]
pub fn summary_text(rank: Option<u64>) -> String {
    Some(summary()).filter(|summary| !summary.is_unused()).map_or(String::new(), |summary| summary.text(rank))
}

#[pyclass]
pub struct SummaryWriter(SummaryFile);

#[pymethods]
impl SummaryWriter {
    #[new]
    fn new(path: PathBuf) -> Self {
        Self(SummaryFile::new(path))
    }

    /// A process that is no rank and has allocated nothing, such as a launcher, writes nothing.
    fn write(&mut self, py: Python<'_>, rank: Option<u64>) -> PyResult<()> {
        py.detach(|| match summary() {
            summary if summary.is_unused() && rank.is_none() => Ok(()),
            summary => Ok(self.0.write(rank, summary)?),
        })
    }
}
