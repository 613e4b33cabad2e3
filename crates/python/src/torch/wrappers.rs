//! Finds the native tensor or storage in one of torch's Python objects.

use std::sync::OnceLock;

use elbowroom_capi::{abi::Pointer, devices, seam};
use pyo3::{ffi, prelude::*, types::PyType};

use crate::cpython::gc::{self, CollectorPause};

/// Tensors, then storages.
static WRAPPERS: OnceLock<[Wrapper; 2]> = OnceLock::new();

/// One of torch's classes, whose objects hold a pointer to the native object.
struct Wrapper {
    class: Py<PyType>,
    /// In words, from the start of the object.
    offset: usize,
}

impl Wrapper {
    /// Finds the pointer's place by its value in a sample. The `_cdata` property would run a subclass's own code.
    fn learn(class: Bound<'_, PyAny>, sample: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let (pointer, size): (Pointer, usize) =
            (sample.getattr("_cdata")?.extract()?, class.getattr("__basicsize__")?.extract()?);
        // SAFETY: the words lie within the object.
        let offset = (0..size / 8).find(|&at| unsafe { *sample.as_ptr().cast::<Pointer>().add(at) } == pointer);
        let class = class.cast_into()?.unbind();
        Ok(offset.map(|offset| Self { class, offset }))
    }

    fn pointer(&self, object: &Bound<'_, PyAny>) -> Option<Pointer> {
        // SAFETY: both are alive, and an object of the class has the pointer at that offset.
        unsafe {
            let is_instance = ffi::PyObject_TypeCheck(object.as_ptr(), self.class.as_ptr().cast()) != 0;
            is_instance.then(|| *object.as_ptr().cast::<Pointer>().add(self.offset)).filter(|&pointer| pointer != 0)
        }
    }
}

/// From a sample of each. Returns false if that fails, or has been done before.
pub fn learn(tensor: &Bound<'_, PyAny>, storage: &Bound<'_, PyAny>) -> PyResult<bool> {
    let native = tensor.py().import("torch._C")?;
    let tensors = Wrapper::learn(native.getattr("TensorBase")?, tensor)?;
    let wrappers = tensors.zip(Wrapper::learn(native.getattr("StorageBase")?, storage)?);
    Ok(wrappers.is_some_and(|wrappers| WRAPPERS.set(wrappers.into()).is_ok()))
}

/// The `TensorImpl`, if the object is a tensor.
pub fn tensor_of(object: &Bound<'_, PyAny>) -> Option<Pointer> {
    WRAPPERS.get()?[0].pointer(object)
}

/// Each tensor object that the garbage collector lists, with its native tensor. No Python code runs.
pub fn tensor_objects(py: Python<'_>) -> Option<Vec<(Bound<'_, PyAny>, Pointer)>> {
    let ([tensors, _], _pause) = (WRAPPERS.get()?, CollectorPause::new(py));
    let objects = gc::instances(tensors.class.bind(py)).ok()?.into_iter();
    Some(objects.filter_map(|object| tensors.pointer(&object).map(|tensor| (object, tensor))).collect())
}

/// The storage of a tensor or a storage object, if it is on one of our blocks. The object keeps it alive.
pub fn storage_of(object: &Bound<'_, PyAny>) -> Option<Pointer> {
    let [tensors, storages] = WRAPPERS.get()?;
    // SAFETY: the Python object keeps its tensor, and that its storage, alive.
    unsafe {
        let storage =
            tensors.pointer(object).map(|tensor| (seam().storage_of)(tensor)).or_else(|| storages.pointer(object));
        storage.filter(|&storage| storage != 0 && devices().owner_of((seam().address_of)(storage)).is_some())
    }
}
