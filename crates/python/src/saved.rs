//! Autograd's saved-tensor hooks. They keep what autograd would keep and check what it would check; the allocator may
//! move the storage underneath. Being native, they add no frame for `torch.compile` to trace.

use std::sync::OnceLock;

use elbowroom_core::{Holder, Stream};
use pyo3::{
    exceptions::PyRuntimeError,
    prelude::*,
    types::{PyTuple, PyType},
};

use crate::{
    devices::{self, Managed},
    frames, hooks,
    interned::intern,
};

struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    custom_function: Py<PyAny>,
    forward_ad: Py<PyAny>,
    next_sequence_number: Py<PyAny>,
    disable_torch_function: Py<PyAny>,
}

fn torch(py: Python<'_>) -> PyResult<&'static Torch> {
    static TORCH: OnceLock<Torch> = OnceLock::new();
    // Looked up outside the cell's lock, which a `fork` by another thread would leave held.
    let look_up = || {
        let (torch, native) = (py.import("torch")?, py.import("torch._C")?);
        PyResult::Ok(Torch {
            tensor: torch.getattr("Tensor")?.cast_into()?.unbind(),
            parameter: torch.getattr("nn")?.getattr("Parameter")?.cast_into()?.unbind(),
            forward_ad: py.import("torch.autograd.forward_ad")?.into_any().unbind(),
            custom_function: native.getattr("_FunctionBase")?.unbind(),
            next_sequence_number: native.getattr("_autograd")?.getattr("_get_sequence_nr")?.unbind(),
            disable_torch_function: native.getattr("DisableTorchFunction")?.unbind(),
        })
    };
    TORCH.get().map_or_else(|| look_up().map(|torch| TORCH.get_or_init(|| torch)), Ok)
}

/// Takes `hooks` out of this thread's stack, and puts them at its bottom if they are wanted. Ctrl-C cannot come between
/// these calls, as it could in Python, and lose the user's hooks.
#[pyfunction]
pub fn restack_hooks(autograd: &Bound<'_, PyAny>, hooks: &Bound<'_, PyTuple>, is_wanted: bool) -> PyResult<()> {
    let mut stack = Vec::new();
    while let Ok(top) = autograd.call_method1("_top_saved_tensors_default_hooks", (true,))?.cast_into::<PyTuple>() {
        autograd.call_method0("_pop_saved_tensors_default_hooks")?;
        if !top.get_item(0)?.is(hooks.get_item(0)?) {
            stack.push(top);
        }
    }
    stack.extend(is_wanted.then(|| hooks.clone()));
    stack.iter().rev().try_for_each(|pair| autograd.call_method1("_push_saved_tensors_default_hooks", pair).map(drop))
}

/// Runs `call` with a tensor subclass's own code switched off.
fn plainly<T>(tensor: &Bound<'_, PyAny>, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let (py, kind) = (tensor.py(), tensor.get_type());
    let torch = torch(py)?;
    if kind.is(&torch.tensor) || kind.is(&torch.parameter) {
        return call();
    }
    let guard = torch.disable_torch_function.bind(py).call0()?;
    guard.call_method0(intern!(py, "__enter__"))?;
    let result = call();
    guard.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    result
}

/// Whether this is a tensor with a class or attributes of the user's.
pub fn is_decorated_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, kind) = (value.py(), value.get_type());
    let torch = torch(py)?;
    if kind.is(&torch.tensor) || kind.is(&torch.parameter) {
        return value.getattr(intern!(py, "__dict__"))?.is_truthy();
    }
    kind.is_subclass(torch.tensor.bind(py))
}

fn version(tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
    tensor.getattr(intern!(tensor.py(), "_version"))?.extract()
}

/// Autograd keeps an input itself, so that it sees a later `tensor.data = …`. It keeps only the data of an output,
/// whose node would otherwise own itself. A view is detached too, or its base would pin the storage.
fn may_keep_original(tensor: &Bound<'_, PyAny>, version: u64) -> PyResult<bool> {
    let (py, torch) = (tensor.py(), torch(tensor.py())?);
    if tensor.call_method0(intern!(py, "_is_view"))?.is_truthy()? {
        return Ok(false);
    }
    let node = tensor.getattr(intern!(py, "grad_fn"))?;
    if node.is_none() || version > 0 || node.is_instance(torch.custom_function.bind(py))? {
        return Ok(node.is_none());
    }
    // The newest node marks an output, except where more are made before it is saved: for tangents, and for lists.
    if torch.forward_ad.getattr(py, intern!(py, "_current_level"))?.extract::<i64>(py)? >= 0
        || node.get_type().name()?.to_cow()?.starts_with("Foreach")
    {
        return Ok(false);
    }
    let next: u64 = torch.next_sequence_number.call0(py)?.extract(py)?;
    Ok(node.call_method0(intern!(py, "_sequence_nr"))?.extract::<u64>()?.wrapping_add(1) != next)
}

struct Tracked {
    device: &'static Managed,
    storage: u64,
    holder: Holder,
}

#[pyclass(frozen)]
pub struct Saved {
    tensor: Py<PyAny>,
    version: u64,
    /// Set for any block of ours, so that every pass has the same points whatever its sizes.
    tracked: Option<Tracked>,
}

impl Saved {
    pub fn tensor<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        self.tensor.bind(py).clone()
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        if let Some(Tracked { device, storage, holder }) = &self.tracked {
            device.allocator.lock().forget_saved(*storage, *holder);
        }
    }
}

#[pyfunction]
pub fn pack(tensor: &Bound<'_, PyAny>) -> PyResult<Saved> {
    let py = tensor.py();
    plainly(tensor, || {
        let version = version(tensor)?;
        if tensor.get_type().is(&torch(py)?.parameter) {
            return Ok(Saved { tensor: tensor.clone().unbind(), version, tracked: None });
        }
        let kept = if may_keep_original(tensor, version)? {
            tensor.clone()
        } else {
            tensor.call_method0(intern!(py, "detach"))?
        };
        let holder = Holder { object: kept.as_ptr() as u64, tensor: kept.getattr(intern!(py, "_cdata"))?.extract()? };
        // SAFETY: `kept` keeps its tensor alive.
        let tracked = unsafe { hooks::describe(holder.tensor) }.and_then(|(hooks, info)| {
            let device = devices::owner_of(info.address)?;
            // A search may start while these hooks are in place. Its passes must fail as they would without them.
            if device.allocator.lock().is_between_passes() && frames::is_searching_for_a_batch_size(py) {
                return None;
            }
            device.allocator.lock().note_saved(hooks, (info.storage, holder), info.address, info.stream);
            Some(Tracked { device, storage: info.storage, holder })
        });
        Ok(Saved { tensor: kept.unbind(), version, tracked })
    })
}

#[pyfunction]
pub fn unpack(py: Python<'_>, saved: &Saved) -> PyResult<Py<PyAny>> {
    let tensor = saved.tensor.bind(py);
    // The look at the tensor must be over before the allocator counts its references.
    plainly(tensor, || check_version(tensor, saved.version))?;
    let Some(Tracked { device, storage, holder }) = &saved.tracked else { return Ok(saved.tensor.clone_ref(py)) };
    // SAFETY: `saved` keeps its tensor alive.
    let stream = unsafe { hooks::describe(holder.tensor) }.map_or(Stream::default(), |(_, info)| info.stream);
    let mut allocator = device.allocator.lock();
    let recalled = allocator.recall_saved(*storage, stream);
    // Taken under the lock, so that no other thread can send the tensor away again first.
    let tensor = saved.tensor.clone_ref(py);
    drop(allocator);
    recalled.map(|()| tensor).map_err(|fault| devices::python_error(device, &fault))
}

/// Autograd skips this check for a tensor that went through hooks.
fn check_version(tensor: &Bound<'_, PyAny>, expected: u64) -> PyResult<()> {
    let found = version(tensor)?;
    if found == expected {
        return Ok(());
    }
    let shape: Vec<i64> = tensor.getattr("shape").and_then(|shape| shape.extract()).unwrap_or_default();
    Err(PyRuntimeError::new_err(format!(
        "one of the variables needed for gradient computation has been modified by an inplace operation: [{} {shape:?}] \
         is at version {found}; expected version {expected} instead. torch.autograd.set_detect_anomaly(True) shows \
         the operation that needed it.",
        tensor.call_method0("type")?,
    )))
}
