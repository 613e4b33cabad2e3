//! `record` and `mark`.

use std::path::PathBuf;

use elbowroom_capi::{devices, runtime};
use elbowroom_core::GIB;
use elbowroom_report::path_of_rank;
use elbowroom_runtime::{Recording, RecordingOptions, settings::FileSize};
use elbowroom_trace::Header;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    cpython::interruption::unless_failed,
    diagnostics::{holders, site_names::PythonSites},
};

#[pyclass]
pub struct Recorder {
    #[pyo3(get)]
    path: PathBuf,
    recording: Recording,
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(
        named: PathBuf,
        limit: Option<&str>,
        rank: Option<u64>,
        world_size: Option<u64>,
        command: String,
        is_lazy: bool,
    ) -> PyResult<Self> {
        let named = std::path::absolute(named)?;
        let limit = limit.map_or(Ok(GIB), |text| text.parse().map(|size: FileSize| size.bytes(&named)));
        let limit = limit.map_err(|error| PyValueError::new_err(format!("limit: {error}")))?;
        let header = Header { rank, world_size, command: Some(command), budget_bytes: None };
        let (path, sites) = (path_of_rank(&named, rank), Box::<PythonSites>::default());
        let recording = runtime().start_recording(RecordingOptions { path: named, limit, header, is_lazy, sites })?;
        Ok(Self { path, recording })
    }

    fn set_rank(&self, rank: u64) {
        self.recording.set_rank(rank);
    }

    fn stop(&mut self, py: Python<'_>) {
        if self.recording.is_running() && devices().all().any(|managed| managed.lock().serial() > 0) {
            self.recording.note_holders(&unless_failed(py, holders::everything(py, false)).unwrap_or_default());
        }
        py.detach(|| self.recording.finish());
    }
}

#[pyfunction]
pub fn note_optimizer(address: usize, is_starting: bool) {
    runtime().recorder().note_optimizer(address, is_starting);
}

#[pyfunction]
pub fn mark(name: String) {
    runtime().recorder().mark(name);
}
