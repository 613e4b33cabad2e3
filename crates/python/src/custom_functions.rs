//! Keeps elbowroom's saved-tensor hooks away from the user's own autograd functions.
//!
//! Through hooks, a saved tensor comes back as a new object without its class and attributes, and perhaps at a new
//! address. Torch's own backward code does not care. The user's may: it reads `weight.main_grad`, or keeps a pointer.

use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::saved;

const COMPILED: &str = "torch._functorch._aot_autograd.runtime_wrappers";
const CHECKPOINT: &str = "torch.utils.checkpoint";

/// Stands in for the class method that runs a custom function and saves its tensors.
#[pyclass(frozen)]
pub struct UnhookedApply {
    apply: Py<PyAny>,
    autograd: Py<PyAny>,
    hooks: Py<PyTuple>,
}

#[pymethods]
impl UnhookedApply {
    #[new]
    fn new(apply: Py<PyAny>, autograd: Py<PyAny>, hooks: Py<PyTuple>) -> Self {
        Self { apply, autograd, hooks }
    }

    #[pyo3(signature = (*arguments, **options))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        let (autograd, hooks) = (self.autograd.bind(py), self.hooks.bind(py));
        let is_on_top = || autograd.call_method1(intern!(py, "_top_saved_tensors_default_hooks"), (true,))?.eq(hooks);
        if !is_on_top()? || tolerates_hooks(arguments)? {
            return self.apply.call(py, arguments, options);
        }
        autograd.call_method0(intern!(py, "_pop_saved_tensors_default_hooks"))?;
        let result = self.apply.call(py, arguments, options);
        if !is_on_top()? {
            autograd.call_method1(intern!(py, "_push_saved_tensors_default_hooks"), hooks)?;
        }
        result
    }
}

/// `arguments` start with the function's class.
fn tolerates_hooks(arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let module = arguments.get_item(0)?.getattr(intern!(arguments.py(), "__module__"))?;
    if module.eq(CHECKPOINT)? {
        // Its inputs go back into the user's code.
        return arguments.iter().try_fold(true, |all, argument| Ok(all && !saved::is_decorated_tensor(&argument)?));
    }
    module.eq(COMPILED)
}
