//! Reads Python objects without running any of their own code.

use std::ffi::{c_int, c_void};

use pyo3::{
    ffi::{self, PyObject},
    prelude::*,
    types::{PyDict, PyList, PyString, PyTuple, PyType},
};

pub type Object<'py> = Bound<'py, PyAny>;

/// How to list an object's references, for a type that the collector knows.
#[derive(Clone, Copy)]
pub struct Traversal {
    traverse: ffi::traverseproc,
    applies: Option<ffi::inquiry>,
}

impl Traversal {
    pub fn of(class: &Bound<'_, PyType>) -> Option<Self> {
        // SAFETY: the type is alive, and each slot is null or a function of that signature.
        unsafe {
            let slot = |id| ffi::PyType_GetSlot(class.as_type_ptr(), id);
            let traverse = std::mem::transmute::<*mut c_void, Option<ffi::traverseproc>>(slot(ffi::Py_tp_traverse))?;
            let applies = std::mem::transmute::<*mut c_void, Option<ffi::inquiry>>(slot(ffi::Py_tp_is_gc));
            (ffi::PyType_IS_GC(class.as_type_ptr()) != 0).then_some(Self { traverse, applies })
        }
    }

    /// `object` must be of this type. Its referents are alive for as long as no Python code runs.
    pub fn add_referents(self, object: &Object<'_>, referents: &mut Vec<*mut PyObject>) {
        unsafe extern "C" fn visit(referent: *mut PyObject, referents: *mut c_void) -> c_int {
            prefetch(referent);
            // SAFETY: it is the vector below.
            unsafe { &mut *referents.cast::<Vec<*mut PyObject>>() }
                .extend(Some(referent).filter(|found| !found.is_null()));
            0
        }
        // SAFETY: as the collector does it.
        unsafe {
            if self.applies.is_none_or(|applies| applies(object.as_ptr()) != 0) {
                (self.traverse)(object.as_ptr(), visit, std::ptr::from_mut(referents).cast());
            }
        }
        // In early releases of Python 3.12, asyncio reports its free list. Dropping a reference to one of those frees
        // it again, and the next collection never ends.
        // SAFETY: the collector reads the same headers.
        referents.retain(|&referent| unsafe { ffi::Py_REFCNT(referent) } != 0);
    }
}

/// A walk mostly waits for objects' headers to come from memory.
#[inline]
pub fn prefetch(_object: *mut PyObject) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every such processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_object.cast());
    }
}

/// Reads through a native descriptor, which no subclass can override. `None` also stands for Python's and for errors.
pub fn read<'py>(descriptor: &Object<'py>, object: &Object<'py>) -> Option<Object<'py>> {
    // SAFETY: the slot is null or a function of that signature, which checks the object's type.
    let value = unsafe {
        let slot = ffi::PyType_GetSlot(descriptor.get_type_ptr(), ffi::Py_tp_descr_get);
        let get = std::mem::transmute::<*mut c_void, Option<ffi::descrgetfunc>>(slot)?;
        Bound::from_owned_ptr_or_err(
            object.py(),
            get(descriptor.as_ptr(), object.as_ptr(), object.get_type_ptr().cast()),
        )
    };
    value.ok().filter(|value| !value.is_none())
}

/// The dict of an instance's attributes. Python may have to make it, which nothing can notice.
pub fn attributes<'py>(object: &Object<'py>) -> Option<Bound<'py, PyDict>> {
    // SAFETY: the object is alive.
    let dict = unsafe {
        Bound::from_owned_ptr_or_err(object.py(), ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()))
    };
    dict.ok()?.cast_into().ok()
}

/// The same, for a tensor, and only if it has one.
pub fn existing_attributes(tensor: &Object<'_>) -> Option<*mut PyObject> {
    unsafe extern "C" {
        /// Exported by every CPython, though the stable ABI leaves it out.
        fn _PyObject_GetDictPtr(object: *mut PyObject) -> *mut *mut PyObject;
    }
    // SAFETY: the result is null or points into the object.
    unsafe { _PyObject_GetDictPtr(tensor.as_ptr()).as_ref() }.copied().filter(|dict| !dict.is_null())
}

pub fn attribute<'py>(object: &Object<'py>, name: &str) -> Option<Object<'py>> {
    attributes(object)?.get_item(name).ok().flatten()
}

/// A dict's keys and values, whatever its subclass. Empty for anything else.
pub fn entries<'py>(dict: &Object<'py>) -> Vec<(Object<'py>, Object<'py>)> {
    let (mut position, mut key, mut value, mut entries) = (0, std::ptr::null_mut(), std::ptr::null_mut(), Vec::new());
    // SAFETY: the call checks the type, and gives borrowed references.
    unsafe {
        while ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) != 0 {
            entries.push((Bound::from_borrowed_ptr(dict.py(), key), Bound::from_borrowed_ptr(dict.py(), value)));
        }
    }
    entries
}

/// The items of a list or a tuple, whatever its subclass. One that is still being filled has nulls.
pub fn items(sequence: &Object<'_>) -> Vec<*mut PyObject> {
    let pointer = sequence.as_ptr();
    // SAFETY: the type is checked, and the indices are within the length.
    unsafe {
        match (ffi::PyList_Check(pointer), ffi::PyTuple_Check(pointer)) {
            (0, 0) => Vec::new(),
            (0, _) => (0..ffi::PyTuple_Size(pointer)).map(|at| ffi::PyTuple_GetItem(pointer, at)).collect(),
            _ => (0..ffi::PyList_Size(pointer)).map(|at| ffi::PyList_GetItem(pointer, at)).collect(),
        }
    }
}

/// The length of a list, a tuple or a dict, and 0 for anything else.
pub fn length(object: &Object<'_>) -> usize {
    let list = object.cast::<PyList>().map(|list| list.len()).ok();
    let tuple = || object.cast::<PyTuple>().map(|tuple| tuple.len()).ok();
    list.or_else(tuple).or_else(|| object.cast::<PyDict>().map(|dict| dict.len()).ok()).unwrap_or(0)
}

pub fn text(object: &Object<'_>) -> Option<String> {
    Some(object.cast::<PyString>().ok()?.to_string_lossy().into_owned())
}

/// Unlike `issubclass`, this asks no metaclass.
pub fn is_subclass(class: &Bound<'_, PyType>, base: &Object<'_>) -> bool {
    // SAFETY: `class` is a type, and `base` is only compared.
    unsafe { ffi::PyType_IsSubtype(class.as_type_ptr(), base.as_ptr().cast()) != 0 }
}

/// What the garbage collector sees an object refer to.
pub fn referents<'py>(object: &Object<'py>) -> Vec<Object<'py>> {
    let mut pointers = Vec::new();
    Traversal::of(&object.get_type()).into_iter().for_each(|traversal| traversal.add_referents(object, &mut pointers));
    // SAFETY: `object` refers to each.
    pointers.into_iter().map(|pointer| unsafe { Bound::from_borrowed_ptr(object.py(), pointer) }).collect()
}
