//! Applies settings, and loads the shims that put the allocator under torch.

use std::{
    ffi::{CStr, c_char},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use elbowroom_cli::Devices;
use elbowroom_shim::{Kind, Torch, built_shim};
use libloading::Library;
use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};

use crate::{
    abi::{API, Api},
    devices, fork,
    hooks::{self, Hooks},
};

static INSTALLING: Mutex<()> = Mutex::new(());

fn parsed<T: std::str::FromStr<Err: ToString>>(name: &str, text: Option<&str>) -> PyResult<Option<T>> {
    let parsed = text.map(str::parse).transpose();
    parsed.map_err(|error: T::Err| PyValueError::new_err(format!("{name}: {}", error.to_string())))
}

#[pyclass(frozen)]
pub struct Settings(elbowroom_cli::Settings);

#[pymethods]
impl Settings {
    #[new]
    fn new(budget: Option<&str>, spill: Option<&str>, device: Option<&str>) -> PyResult<Self> {
        let (budget, spill, device) = (parsed("budget", budget)?, parsed("spill", spill)?, parsed("device", device)?);
        Ok(Self(elbowroom_cli::Settings { budget, spill, device, ..Default::default() }))
    }

    #[staticmethod]
    fn from_environment() -> PyResult<Option<Self>> {
        elbowroom_cli::Settings::from_environment().map(|settings| settings.map(Self)).map_err(PyValueError::new_err)
    }

    #[getter]
    fn summary(&self) -> Option<&Path> {
        self.0.summary.as_deref()
    }

    #[getter]
    fn quiet(&self) -> bool {
        self.0.quiet
    }
}

#[derive(FromPyObject)]
pub struct TorchBuild {
    root: PathBuf,
    version: String,
    commit: String,
    cxx11_abi: bool,
    has_cuda: bool,
    site_directories: Vec<PathBuf>,
}

#[pyfunction]
pub fn is_installed() -> bool {
    [Kind::Cpu, Kind::Cuda].into_iter().any(hooks::is_registered)
}

#[pyfunction]
pub fn manages(device_type: &str) -> bool {
    [("cpu", Kind::Cpu), ("cuda", Kind::Cuda)]
        .into_iter()
        .any(|(name, kind)| name == device_type && hooks::is_registered(kind))
}

#[pyfunction]
pub fn install(py: Python<'_>, settings: &Settings, torch: TorchBuild) -> PyResult<()> {
    let installed = py.detach(|| install_shims(&settings.0, torch));
    // Ctrl-C also kills the compiler, and should not read as the compiler's failure.
    py.check_signals()?;
    installed.map_err(PyRuntimeError::new_err)
}

fn install_shims(settings: &elbowroom_cli::Settings, build: TorchBuild) -> Result<(), String> {
    let _installing = INSTALLING.lock().unwrap_or_else(PoisonError::into_inner);
    let has_gpu = build.has_cuda && elbowroom_backend::has_gpu();
    let kinds: &[Kind] = match settings.device {
        None if is_installed() => &[],
        Some(Devices::Cuda) if !has_gpu => {
            let cause = if build.has_cuda { "no NVIDIA GPU is visible" } else { "this torch was built without CUDA" };
            return Err(format!("the device is cuda, but {cause}. Choose auto or cpu"));
        }
        Some(Devices::All) if has_gpu => &[Kind::Cpu, Kind::Cuda],
        None | Some(Devices::Auto | Devices::Cuda) if has_gpu => &[Kind::Cuda],
        _ => &[Kind::Cpu],
    };
    let TorchBuild { root, version, commit, cxx11_abi, site_directories, .. } = build;
    let torch = Torch { root, version, commit, cxx11_abi, site_directories };
    let missing = kinds.iter().filter(|&&kind| !hooks::is_registered(kind));
    let shims: Result<Vec<_>, _> = missing.map(|&kind| built_shim(kind, &torch).map(|path| (kind, path))).collect();
    let shims = shims.map_err(|error| error.to_string())?;

    fork::register_handlers();
    let mut policy = devices::policy();
    policy.budget = settings.budget.or(policy.budget);
    policy.spill = settings.spill.unwrap_or(policy.spill);
    policy.apply().map_err(|fault| fault.to_string())?;
    drop(policy);

    shims.into_iter().try_for_each(|(kind, path)| load(&path).map(|loaded| hooks::register(kind, loaded)))
}

fn load(path: &Path) -> Result<Hooks, String> {
    type Install = unsafe extern "C" fn(&'static Api, &mut Hooks) -> *const c_char;
    let unloadable = |error: libloading::Error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        format!("the shim cannot be loaded: {cause}. Delete {} to build it again", path.display())
    };
    let mut hooks = Hooks::default();
    // SAFETY: the library was built from this version's sources, whose entry point has this signature and returns
    // null or a C string that lasts. It is never unloaded, as torch keeps its allocator.
    unsafe {
        let library = Box::leak(Box::new(Library::new(path).map_err(unloadable)?));
        let failure = library.get::<Install>("elbowroom_install").map_err(unloadable)?(&API, &mut hooks);
        if failure.is_null() { Ok(hooks) } else { Err(CStr::from_ptr(failure).to_string_lossy().into_owned()) }
    }
}
