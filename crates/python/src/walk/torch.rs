//! Reads tensors, storages and saved tensors without running any override or hook.

use std::ptr::null;

use pyo3::{exceptions::PyRuntimeError, ffi, prelude::*};

use super::raw::{self, Object};
use crate::{
    inspector::{self, Inspector, StorageFacts, TensorFacts},
    interned::intern,
};

const SPARSE_PARTS: [&[&str]; 3] =
    [&["_indices", "_values"], &["crow_indices", "col_indices", "values"], &["ccol_indices", "row_indices", "values"]];

/// Torch's native accessors. While this lives, no subclass and no mode can intercept them.
pub struct Torch<'py> {
    inspector: &'static Inspector,
    native: Object<'py>,
    /// The descriptors of `TensorBase`.
    of_tensor: Object<'py>,
    tensor_pointer: Object<'py>,
    storage_pointer: Object<'py>,
    guards: Vec<Object<'py>>,
    /// Whether another thread's backward may be freeing tensors.
    pub tensors_may_vanish: bool,
}

impl Drop for Torch<'_> {
    fn drop(&mut self) {
        for guard in self.guards.iter().rev() {
            let none = || guard.py().None();
            let _ = guard.call_method1("__exit__", (none(), none(), none()));
        }
    }
}

impl<'py> Torch<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let inspector = inspector::get().ok_or_else(|| PyRuntimeError::new_err("no shim is loaded"))?;
        let native = py.import("torch._C")?.into_any();
        let of_tensor = native.getattr("TensorBase")?.getattr("__dict__")?;
        let mut torch = Self {
            inspector,
            tensor_pointer: of_tensor.get_item("_cdata")?,
            storage_pointer: native.getattr("StorageBase")?.getattr("_cdata")?,
            of_tensor,
            native,
            guards: Vec::new(),
            tensors_may_vanish: true,
        };
        for name in ["DisableTorchFunction", "_DisableTorchDispatch"] {
            let guard = torch.native.call_method0(name)?;
            guard.call_method0("__enter__")?;
            torch.guards.push(guard);
        }
        Ok(torch)
    }

    pub(super) fn get(&self, tensor: &Object<'py>, name: &Bound<'py, pyo3::types::PyString>) -> Option<Object<'py>> {
        raw::read(&self.of_tensor.get_item(name).ok()?, tensor)
    }

    /// The address of its `TensorImpl`, unless that may vanish during the walk.
    pub fn pointer(&self, tensor: &Object<'py>) -> Option<u64> {
        let pointer = raw::read(&self.tensor_pointer, tensor)?.extract().ok();
        // SAFETY: the object is alive, and the GIL is held.
        let may_vanish = |pointer| self.tensors_may_vanish && unsafe { self.inspector.may_vanish(pointer) };
        pointer.filter(|&pointer| pointer != 0 && !may_vanish(pointer))
    }

    pub(super) fn facts(&self, tensor: &Object<'py>) -> Option<(TensorFacts, Vec<i64>)> {
        let pointer = self.pointer(tensor)?;
        // SAFETY: the Python object keeps its tensor alive.
        Some(unsafe { self.inspector.tensor(pointer) })
    }

    /// Those of a tensor, of each part of a sparse one, or of a storage object.
    pub fn storages(&self, object: &Object<'py>) -> Vec<StorageFacts> {
        match self.facts(object) {
            Some((facts, _)) if facts.is_sparse => {
                let part = |name: &&str| {
                    Some(self.facts(&self.of_tensor.get_item(name).ok()?.call1((object,)).ok()?)?.0.storage)
                };
                SPARSE_PARTS.iter().find_map(|names| names.iter().map(part).collect()).unwrap_or_default()
            }
            Some((facts, _)) => vec![facts.storage],
            None => {
                let pointer = raw::read(&self.storage_pointer, object).and_then(|pointer| pointer.extract().ok());
                // SAFETY: the Python object keeps its storage alive.
                pointer
                    .filter(|&pointer| pointer != 0)
                    .map(|pointer| unsafe { self.inspector.storage(pointer) })
                    .into_iter()
                    .collect()
            }
        }
    }

    /// What a node has saved, as any pack hook left it, and the hook that unpacks it. `_saved_*` would run that.
    pub(super) fn contents(&self, saved: &Object<'py>) -> Option<(Object<'py>, Option<Object<'py>>)> {
        let py = saved.py();
        saved.get_type().name().ok().filter(|name| name == "SavedTensor")?;
        // SAFETY: it is pybind11's wrapper of a `SavedVariable`, whose address follows the object's header, and the
        // caller holds its owner.
        let Some(facts) = (unsafe { self.inspector.saved(|| *saved.as_ptr().add(1).cast()) }) else {
            let data = saved.getattr(intern!(py, "data")).ok().filter(|data| !data.is_none())?;
            return Some((data, saved.getattr(intern!(py, "unpack_hook")).ok()));
        };
        // SAFETY: each is null or kept alive by the node. A capsule with no destructor only carries its pointer.
        unsafe {
            if facts.tensor == 0 {
                let object = |address: usize| Bound::from_borrowed_ptr_or_opt(py, address as *mut _);
                return Some((object(facts.packed)?, object(facts.unpack_hook)));
            }
            let capsule = Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(facts.tensor as *mut _, null(), None));
            Some((self.native.call_method1(intern!(py, "_wrap_tensor_impl"), (capsule.ok()?,)).ok()?, None))
        }
    }

    /// The names and values of a TorchScript module's parameters, buffers and submodules.
    pub fn script_members(&self, module: &Object<'py>) -> Vec<(String, Object<'py>)> {
        let members = |table| self.native.call_method1(table, (module,))?.call_method0("items")?.extract::<Vec<_>>();
        ["ParameterDict", "BufferDict", "ModuleDict"]
            .into_iter()
            .flat_map(|table| members(table).unwrap_or_default())
            .collect()
    }
}
