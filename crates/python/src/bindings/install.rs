//! Applies settings, and loads the shims that put the allocator under torch.

use std::{
    ffi::{CStr, c_char},
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use elbowroom_cli::Devices;
use elbowroom_shim::Kind;
use libloading::Library;
use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};

use crate::{
    abi::{API, Api},
    devices,
    hooks::{self, Hooks},
    inspector, seam,
    shims::TorchBuild,
};

/// Taken before every other lock. Its holder never needs the GIL, so `fork` can wait for it.
pub fn installing() -> MutexGuard<'static, ()> {
    static INSTALLING: Mutex<()> = Mutex::new(());
    INSTALLING.lock().unwrap_or_else(PoisonError::into_inner)
}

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
    fn record(&self) -> Option<&Path> {
        self.0.record.as_deref()
    }

    #[getter]
    fn record_limit(&self) -> Option<u64> {
        self.0.record_limit.map(|limit| limit.0)
    }

    #[getter]
    fn origins(&self) -> bool {
        self.0.origins
    }

    #[getter]
    fn quiet(&self) -> bool {
        self.0.quiet
    }
}

fn kind_of(device_type: &str) -> Option<Kind> {
    [("cpu", Kind::Cpu), ("cuda", Kind::Cuda)].into_iter().find(|entry| entry.0 == device_type).map(|entry| entry.1)
}

/// Whether the user has asked for any device to be managed.
#[pyfunction]
pub fn is_installed() -> bool {
    devices::policy().claims.contains(&true)
}

#[pyfunction]
pub fn manages(device_type: &str) -> bool {
    kind_of(device_type).is_some_and(|kind| devices::policy().claims[kind as usize])
}

/// Whether elbowroom is under such tensors, if only to watch them.
#[pyfunction]
pub fn serves(device_type: &str) -> bool {
    kind_of(device_type).is_some_and(hooks::is_registered)
}

fn without_the_gil(py: Python<'_>, work: impl FnOnce() -> Result<(), String> + Send) -> PyResult<()> {
    let done = py.detach(|| {
        let _installing = installing();
        work()
    });
    done.map_err(PyRuntimeError::new_err)
}

#[pyfunction]
pub fn install(py: Python<'_>, settings: &Settings, torch: TorchBuild) -> PyResult<()> {
    let (settings, has_gpu) = (&settings.0, torch.has_gpu());
    settings.budget.into_iter().try_for_each(|budget| crate::results::check_budget(py, budget))?;
    let kinds: &[Kind] = match settings.device {
        None if is_installed() => &[],
        Some(Devices::Cuda) if !has_gpu => {
            let cause = if torch.has_cuda { "no NVIDIA GPU is visible" } else { "this torch was built without CUDA" };
            return Err(PyRuntimeError::new_err(format!("the device is cuda, but {cause}. Choose auto or cpu")));
        }
        Some(Devices::All) if has_gpu => &[Kind::Cpu, Kind::Cuda],
        None | Some(Devices::Auto | Devices::Cuda) if has_gpu => &[Kind::Cuda],
        _ => &[Kind::Cpu],
    };
    put_under(py, kinds, &torch)?;
    let applied = py.detach(|| {
        let (_installing, mut policy) = (installing(), devices::policy());
        kinds.iter().for_each(|&kind| policy.claims[kind as usize] = true);
        policy.budget = settings.budget.map(|budget| budget.0).or(policy.budget);
        policy.spill = settings.spill.unwrap_or(policy.spill);
        policy.apply()
    });
    applied.map_err(|(managed, fault)| devices::python_error(managed, &fault))
}

/// Goes under every device, with no budget, spilling or collecting on those that the user has not asked for.
#[pyfunction]
pub fn install_to_watch(py: Python<'_>, torch: TorchBuild) -> PyResult<()> {
    put_under(py, if torch.has_gpu() { &[Kind::Cpu, Kind::Cuda] } else { &[Kind::Cpu] }, &torch)
}

/// Loads a shim for what it can tell about tensors, and replaces nothing.
#[pyfunction]
pub fn load_inspector(py: Python<'_>, torch: TorchBuild) -> PyResult<()> {
    if inspector::get().is_some() {
        return Ok(());
    }
    let paths = torch.shims(py, &[Kind::Cpu])?;
    without_the_gil(py, || load(&paths[0]).map(drop))
}

fn put_under(py: Python<'_>, kinds: &[Kind], torch: &TorchBuild) -> PyResult<()> {
    let missing: Vec<_> = kinds.iter().copied().filter(|&kind| !hooks::is_registered(kind)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let paths = torch.shims(py, &[&[Kind::Autograd], &missing[..]].concat())?;
    without_the_gil(py, || {
        seam::register(load(&paths[0])?).map_err(|error| unloadable(&paths[0], &error))?;
        // Another thread may have got there during the build.
        let mut shims = missing.iter().zip(&paths[1..]).filter(|shim| !hooks::is_registered(*shim.0));
        shims.try_for_each(|(&kind, path)| install_shim(kind, path))
    })
}

fn install_shim(kind: Kind, path: &Path) -> Result<(), String> {
    type Install = unsafe extern "C" fn(&'static Api, &mut Hooks) -> *const c_char;
    let mut hooks = Hooks::default();
    // SAFETY: the library was built from this version's sources, whose entry point has this signature and returns null
    // or a C string that lasts.
    unsafe {
        let install = load(path)?.get::<Install>("elbowroom_install").map_err(|error| unloadable(path, &error))?;
        let failure = install(&API, &mut hooks);
        if !failure.is_null() {
            return Err(CStr::from_ptr(failure).to_string_lossy().into_owned());
        }
    }
    hooks::register(kind, hooks);
    Ok(())
}

/// It is never unloaded, as torch keeps its allocator.
fn load(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: a shim's initialisers have no preconditions.
    let library = Box::leak(Box::new(unsafe { Library::new(path) }.map_err(|error| unloadable(path, &error))?));
    inspector::register(library);
    Ok(library)
}

fn unloadable(path: &Path, error: &libloading::Error) -> String {
    let cause = std::error::Error::source(error).map_or(error.to_string(), ToString::to_string);
    format!("the shim cannot be loaded: {cause}. Delete {} to build it again", path.display())
}
