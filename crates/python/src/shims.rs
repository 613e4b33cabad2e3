//! Waits for the shims of this process's torch, where the user can see why and can interrupt it.

use std::{path::PathBuf, thread, time::Duration};

use elbowroom_shim::{BuildError, Building, Kind, Progress, Torch};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

const POLL: Duration = Duration::from_millis(25);

#[derive(Clone, FromPyObject)]
pub struct TorchBuild {
    root: PathBuf,
    version: String,
    commit: String,
    cxx11_abi: bool,
    pub has_cuda: bool,
    site_directories: Vec<PathBuf>,
}

impl TorchBuild {
    pub fn has_gpu(&self) -> bool {
        self.has_cuda && elbowroom_backend::has_gpu()
    }

    /// Their paths, after building those that are not cached.
    pub fn shims(&self, py: Python<'_>, kinds: &[Kind]) -> PyResult<Vec<PathBuf>> {
        let Self { root, version, commit, cxx11_abi, site_directories, .. } = self.clone();
        let torch = Torch { root, version, commit, cxx11_abi, site_directories };
        let failure = |error: BuildError| PyRuntimeError::new_err(error.to_string());
        let mut building = py.detach(|| Building::new(kinds, &torch)).map_err(failure)?;
        let mut has_said = false;
        loop {
            let doing = match py.detach(|| building.advance()).map_err(failure)? {
                Progress::Ready(paths) => return Ok(paths),
                Progress::Compiling => "compiling",
                Progress::Waiting => "another process is compiling",
            };
            if !std::mem::replace(&mut has_said, true) {
                let line = format!("elbowroom: {doing} for torch {}, once. It can take a minute\n", torch.version);
                py.import("elbowroom._callbacks")?.call_method1("say_if_watched", (line,))?;
            }
            py.detach(|| thread::sleep(POLL));
            py.check_signals()?;
        }
    }
}

/// All three, whether or not there is a GPU.
#[pyfunction]
pub fn build_shims(py: Python<'_>, torch: TorchBuild) -> PyResult<Vec<PathBuf>> {
    torch.shims(py, &[Kind::Cpu, Kind::Cuda, Kind::Autograd])
}
