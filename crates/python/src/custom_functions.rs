//! Keeps elbowroom's saved-tensor hooks away from the user's own autograd functions.
//!
//! Through hooks, a saved tensor comes back as a new object without its class and attributes, and perhaps at a new
//! address. Torch's own backward code does not care. The user's may: it reads `weight.main_grad`, or keeps a pointer.
//!
//! Every such function runs through one native method, `_FunctionBase.apply`. A wrapper on the class would miss
//! `relu = Relu.apply` from before it was put there, and `torch.compile` would not know it. So the method keeps its
//! identity, and the C function in its definition is replaced.

use std::{ffi::c_int, ptr::null_mut, sync::OnceLock};

use pyo3::{
    ffi::{self, PyObject},
    prelude::*,
    types::{PyCFunction, PyTuple},
};

use crate::{interned::intern, saved};

const COMPILED: &str = "torch._functorch._aot_autograd.runtime_wrappers";
const CHECKPOINT: &str = "torch.utils.checkpoint";

// CPython ends a daemon thread at exit by unwinding it, which may happen within `forward`.
type Positional = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
type WithKeywords = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, *mut PyObject) -> *mut PyObject;

/// The start of a built-in method, as in every CPython.
#[repr(C)]
struct Method {
    object: PyObject,
    definition: *mut Definition,
}

/// The start of a `PyMethodDef`.
#[repr(C)]
struct Definition {
    name: usize,
    function: Apply,
    flags: c_int,
}

/// The definition's flags say which it is.
#[derive(Clone, Copy)]
#[repr(C)]
union Apply {
    positional: Positional,
    with_keywords: WithKeywords,
}

struct Sparing {
    original: Apply,
    autograd: Py<PyAny>,
    hooks: Py<PyTuple>,
}

static SPARING: OnceLock<Sparing> = OnceLock::new();

/// From now on `apply` runs with `hooks` taken off. It is left alone if it is called in a way unknown here.
#[pyfunction]
pub fn spare_custom_functions(apply: &Bound<'_, PyAny>, autograd: Py<PyAny>, hooks: Py<PyTuple>) {
    if !apply.is_instance_of::<PyCFunction>() {
        return;
    }
    // SAFETY: a built-in method's definition is a mutable static of its library, which is read only under the GIL.
    let definition = unsafe { &mut *(*apply.as_ptr().cast::<Method>()).definition };
    let replacement = match definition.flags ^ (ffi::METH_CLASS | ffi::METH_VARARGS) {
        0 => Apply { positional },
        ffi::METH_KEYWORDS => Apply { with_keywords },
        _ => return,
    };
    if SPARING.set(Sparing { original: definition.function, autograd, hooks }).is_ok() {
        definition.function = replacement;
    }
}

unsafe extern "C-unwind" fn positional(class: *mut PyObject, arguments: *mut PyObject) -> *mut PyObject {
    // SAFETY: CPython calls this as it would the original.
    unsafe { unhooked(class, arguments, |original| (original.positional)(class, arguments)) }
}

unsafe extern "C-unwind" fn with_keywords(
    class: *mut PyObject,
    arguments: *mut PyObject,
    keywords: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: CPython calls this as it would the original.
    unsafe { unhooked(class, arguments, |original| (original.with_keywords)(class, arguments, keywords)) }
}

/// # Safety
/// The GIL must be held, `class` must be alive, and `arguments` must be a live tuple.
unsafe fn unhooked(
    class: *mut PyObject,
    arguments: *mut PyObject,
    apply: impl FnOnce(Apply) -> *mut PyObject,
) -> *mut PyObject {
    let sparing = SPARING.wait();
    // SAFETY: passed on to the caller.
    let lifted = unsafe {
        Python::attach_unchecked(|py| {
            let arguments = Bound::from_borrowed_ptr(py, arguments).cast_into_unchecked();
            sparing.lift(&Bound::from_borrowed_ptr(py, class), &arguments).map_err(|error| error.restore(py))
        })
    };
    let Ok(was_lifted) = lifted else { return null_mut() };
    let result = apply(sparing.original);
    if was_lifted {
        // SAFETY: the GIL is held again. What `apply` raised is set aside meanwhile, and put back as it was.
        unsafe {
            let (mut kind, mut error, mut traceback) = (null_mut(), null_mut(), null_mut());
            ffi::PyErr_Fetch(&mut kind, &mut error, &mut traceback);
            // If torch refuses them, the rest of the pass does without offloading.
            Python::attach_unchecked(|py| drop(sparing.put_back(py)));
            ffi::PyErr_Restore(kind, error, traceback);
        }
    }
    result
}

impl Sparing {
    fn is_on_top(&self, py: Python<'_>) -> PyResult<bool> {
        self.autograd.bind(py).call_method1(intern!(py, "_top_saved_tensors_default_hooks"), (true,))?.eq(&self.hooks)
    }

    /// Returns whether the hooks were taken off.
    fn lift(&self, class: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let py = class.py();
        if !self.is_on_top(py)? || tolerates_hooks(class, arguments)? {
            return Ok(false);
        }
        self.autograd.call_method0(py, intern!(py, "_pop_saved_tensors_default_hooks")).map(|_| true)
    }

    fn put_back(&self, py: Python<'_>) -> PyResult<()> {
        if !self.is_on_top(py)? {
            self.autograd.call_method1(py, intern!(py, "_push_saved_tensors_default_hooks"), self.hooks.bind(py))?;
        }
        Ok(())
    }
}

fn tolerates_hooks(class: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let module = class.getattr(intern!(class.py(), "__module__"))?;
    if module.eq(CHECKPOINT)? {
        // Its inputs go back into the user's code.
        return arguments.iter().try_fold(true, |all, argument| Ok(all && !saved::is_decorated_tensor(&argument)?));
    }
    module.eq(COMPILED)
}
