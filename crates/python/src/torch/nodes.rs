//! Finds autograd's nodes, and reads what they have saved.

use std::ffi::c_void;

use elbowroom_capi::{
    abi::{NodeKey, Pointer},
    seam,
};
use elbowroom_runtime::unless_panic;
use pyo3::{
    ffi::PyObject,
    prelude::*,
    types::{PyString, PyTuple, PyWeakrefMethods, PyWeakrefReference},
};
use rustc_hash::FxHashMap;

use crate::cpython::{interned::intern, objects};

/// The modules whose own autograd functions are known to keep no pointer to what they save.
const TRUSTED_FUNCTIONS: [&str; 2] = ["torch._functorch._aot_autograd.runtime_wrappers", "torch.utils.checkpoint"];

/// What has saved some tensors. It is not kept alive.
pub enum Saver {
    Node {
        watch: Pointer,
        kind: Pointer,
    },
    /// A `SavedTensor` that belongs to no node.
    Standalone(Py<PyWeakrefReference>),
}

impl Saver {
    pub fn is_alive(&self, py: Python<'_>) -> bool {
        match self {
            // SAFETY: it came from `watch_node`.
            Self::Node { watch, .. } => unsafe { (seam().is_node_alive)(*watch) },
            Self::Standalone(saved) => saved.bind(py).upgrade().is_some(),
        }
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        if let Self::Node { watch, .. } = self {
            // SAFETY: it came from `watch_node`.
            unsafe { (seam().drop_watch)(*watch) };
        }
    }
}

/// By the C++ class of a node, the descriptors that show its saved variables.
#[derive(Default)]
pub struct Fields(FxHashMap<Pointer, Vec<Py<PyAny>>>);

impl Fields {
    /// The new nodes that lead to a tensor and may have saved something. `is_new` is asked once about each.
    ///
    /// # Safety
    /// `tensor` must be a live `TensorImpl`.
    pub unsafe fn find(&self, tensor: Pointer, mut is_new: impl FnMut(NodeKey) -> bool) -> Vec<(NodeKey, Saver)> {
        type Visit<'a> = &'a mut dyn FnMut(NodeKey, Pointer, Pointer) -> bool;
        unsafe extern "C" fn call(visit: *mut c_void, key: NodeKey, kind: Pointer, node: Pointer) -> bool {
            // SAFETY: it is the closure below.
            unless_panic(|| unsafe { (*visit.cast::<Visit>())(key, kind, node) }).unwrap_or(false)
        }
        let mut found = Vec::new();
        let mut visit: Visit = &mut |key, kind, node| {
            let is_new = is_new(key);
            if is_new && self.0.get(&kind).is_none_or(|fields| !fields.is_empty()) {
                // SAFETY: the node is alive during the visit.
                found.push((key, Saver::Node { watch: unsafe { (seam().watch_node)(node) }, kind }));
            }
            is_new
        };
        // SAFETY: passed on to the caller.
        unsafe { (seam().visit_graph)(tensor, call, (&raw mut visit).cast()) };
        found
    }

    /// Calls `visit` with each `SavedVariable`, which holds still meanwhile. There are none if the node is running.
    /// Returns whether they are a checkpoint's inputs, which are read by the nodes that follow and not by their own.
    pub fn for_each_variable(&mut self, py: Python<'_>, saver: &Saver, mut visit: impl FnMut(Pointer)) -> bool {
        type Use<'a> = &'a mut dyn FnMut(*mut PyObject);
        unsafe extern "C" fn call(with: *mut c_void, node: *mut c_void) {
            // SAFETY: it is the closure below.
            unless_panic(|| unsafe { (*with.cast::<Use>())(node.cast()) });
        }
        let mut open = |saved: &Bound<'_, PyAny>| {
            if saved.get_type().name().is_ok_and(|name| name == "SavedTensor") {
                // SAFETY: it is pybind11's wrapper of a `SavedVariable`, whose address follows the object's header.
                visit(unsafe { *saved.as_ptr().add(1).cast() });
            }
        };
        let (watch, kind) = match saver {
            Saver::Node { watch, kind } => (*watch, *kind),
            Saver::Standalone(saved) => {
                saved.bind(py).upgrade().iter().for_each(open);
                return true;
            }
        };
        let mut is_checkpoint = false;
        let mut with: Use = &mut |node| {
            // SAFETY: it is a new reference, or null with an error set.
            let Ok(node) = (unsafe { Bound::from_owned_ptr_or_err(py, node) }) else { return };
            is_checkpoint = node.get_type().name().is_ok_and(|name| name == "_NoopSaveInputsBackward");
            let fields = self.0.entry(kind).or_insert_with(|| fields_of(&node).unwrap_or_default());
            for value in
                fields.iter().filter(|_| is_trusted(&node)).filter_map(|field| objects::read(field.bind(py), &node))
            {
                match value.cast::<PyTuple>() {
                    Ok(list) => list.iter().for_each(|saved| open(&saved)),
                    Err(_) => open(&value),
                }
            }
        };
        // SAFETY: the watch came from `watch_node`, and the GIL is held.
        unsafe { (seam().with_node)(watch, call, (&raw mut with).cast()) };
        is_checkpoint
    }
}

fn fields_of(node: &Bound<'_, PyAny>) -> PyResult<Vec<Py<PyAny>>> {
    let mut fields = Vec::new();
    // A Python function's node has them from its base class.
    for class in node.get_type().mro() {
        for item in class.getattr("__dict__")?.call_method0("items")?.try_iter()? {
            let (name, field): (Bound<'_, PyString>, Py<PyAny>) = item?.extract()?;
            fields.extend(name.to_cow()?.starts_with("_raw_saved_").then_some(field));
        }
    }
    Ok(fields)
}

/// A function of the user's may have given a saved tensor to native code that keeps its pointer.
fn is_trusted(node: &Bound<'_, PyAny>) -> bool {
    let (py, class) = (node.py(), node.get_type());
    // SAFETY: the class is alive.
    let is_native = unsafe { pyo3::ffi::PyType_GetFlags(class.as_type_ptr()) } & pyo3::ffi::Py_TPFLAGS_HEAPTYPE == 0;
    let module =
        || objects::text(&class.getattr(intern!(py, "_forward_cls")).ok()?.getattr(intern!(py, "__module__")).ok()?);
    is_native || module().is_some_and(|module| TRUSTED_FUNCTIONS.contains(&module.as_str()))
}
