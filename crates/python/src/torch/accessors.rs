//! Reads tensors, storages and saved tensors without running any override or hook.

use std::ptr::null;

use elbowroom_capi::{
    abi::{Inspector, StorageFacts, TensorFacts},
    inspector,
};
use pyo3::{exceptions::PyRuntimeError, ffi, prelude::*};

use crate::cpython::{
    interned::intern,
    objects::{self, Object},
};

/// Torch's native accessors. While this lives, no subclass and no mode can intercept them.
pub struct Torch<'py> {
    inspector: &'static Inspector,
    native: Object<'py>,
    /// The descriptors of `TensorBase`.
    of_tensor: Object<'py>,
    tensor_pointer: Object<'py>,
    storage_pointer: Object<'py>,
    resurrect: Object<'py>,
    guards: Vec<Object<'py>>,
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
            // Only torch 2.9 needs it.
            resurrect: of_tensor.call_method1("get", ("_fix_weakref",))?,
            of_tensor,
            native,
            guards: Vec::new(),
        };
        for name in ["DisableTorchFunction", "_DisableTorchDispatch"] {
            let guard = torch.native.call_method0(name)?;
            guard.call_method0("__enter__")?;
            torch.guards.push(guard);
        }
        Ok(torch)
    }

    pub fn get(&self, tensor: &Object<'py>, name: &Bound<'py, pyo3::types::PyString>) -> Option<Object<'py>> {
        objects::read(&self.of_tensor.get_item(name).ok()?, tensor)
    }

    /// The address of its `TensorImpl`, which then lives as long as the object. `None` if it is being destroyed.
    pub fn pointer(&self, tensor: &Object<'py>) -> Option<u64> {
        let pointer = objects::read(&self.tensor_pointer, tensor)?.extract().ok();
        // The shim sees for itself whether it worked.
        let resurrect = || _ = self.resurrect.call1((tensor,));
        // SAFETY: it has just been read, and the GIL has been held since.
        pointer.filter(|&pointer| pointer != 0 && unsafe { self.inspector.keep_alive(pointer, &resurrect) })
    }

    /// The address of the `StorageImpl` of a tensor or a storage object.
    pub fn storage_impl(&self, object: &Object<'py>) -> Option<u64> {
        match self.pointer(object) {
            // SAFETY: the Python object keeps its tensor alive.
            Some(tensor) => unsafe { inspector::storage_of(tensor) },
            None => objects::read(&self.storage_pointer, object)?.extract().ok().filter(|&pointer| pointer != 0),
        }
    }

    pub fn facts(&self, tensor: &Object<'py>) -> Option<(TensorFacts, Vec<i64>)> {
        let pointer = self.pointer(tensor)?;
        // SAFETY: the Python object keeps its tensor alive.
        Some(unsafe { self.inspector.tensor(pointer) })
    }

    /// Those of a tensor, of each part of a sparse one, or of a storage object.
    pub fn storages(&self, object: &Object<'py>) -> Vec<StorageFacts> {
        match self.facts(object) {
            Some((facts, _)) if facts.is_sparse => {
                // SAFETY: the Python object keeps its tensor alive.
                self.pointer(object).map_or(Vec::new(), |tensor| unsafe { self.inspector.sparse(tensor) })
            }
            Some((facts, _)) => vec![facts.storage],
            // SAFETY: the Python object keeps its storage alive.
            None => Vec::from_iter(self.storage_impl(object).map(|storage| unsafe { self.inspector.storage(storage) })),
        }
    }

    /// What a node has saved, as any pack hook left it, and the hook that unpacks it. `_saved_*` would run that.
    pub fn contents(&self, saved: &Object<'py>) -> Option<(Object<'py>, Option<Object<'py>>)> {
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
                let object = |address: u64| Bound::from_borrowed_ptr_or_opt(py, address as *mut _);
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
