//! Reads what autograd's nodes have saved.

use std::ffi::c_void;

use elbowroom_capi::{
    abi::{ObjectVisitor, Pointer},
    seam,
};
use elbowroom_runtime::unless_panic;
use pyo3::{
    prelude::*,
    types::{PyString, PyTuple, PyWeakrefMethods, PyWeakrefReference},
};
use rustc_hash::FxHashMap;

use crate::cpython::{interned::intern, objects};

/// The modules whose own autograd functions are known to keep no pointer to what they save.
const TRUSTED_FUNCTIONS: [&str; 2] = ["torch._functorch._aot_autograd.runtime_wrappers", "torch.utils.checkpoint"];

/// A member lies within this many bytes of its node's start.
const LARGEST_NODE: u64 = 4096;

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

/// A C++ class of nodes that is read with no Python object.
pub enum Class {
    SavesNothing,
    Native,
}

/// Where the saved variables are, by the C++ class of a node.
#[derive(Default)]
pub struct Fields {
    descriptors: FxHashMap<Pointer, Vec<Py<PyAny>>>,
    /// For a class whose variables are all plain members. It spares making a Python object for each.
    offsets: FxHashMap<Pointer, Vec<u64>>,
    new_classes: Vec<(Pointer, Class)>,
}

impl Fields {
    /// The classes that have become known since the last call.
    pub fn take_new_classes(&mut self) -> Vec<(Pointer, Class)> {
        std::mem::take(&mut self.new_classes)
    }

    /// Calls `visit` with each `SavedVariable`, which holds still meanwhile. There are none if the node is running.
    /// Returns whether they are a checkpoint's inputs, which are read by the nodes that follow and not by their own.
    pub fn for_each_variable(&mut self, py: Python<'_>, saver: &Saver, mut visit: impl FnMut(Pointer)) -> bool {
        let (watch, kind) = match saver {
            Saver::Node { watch, kind } => (*watch, *kind),
            Saver::Standalone(saved) => {
                saved.bind(py).upgrade().as_ref().and_then(variable_in).into_iter().for_each(visit);
                return true;
            }
        };
        if let Some(offsets) = self.offsets.get(&kind) {
            with_node(seam().with_native_node, watch, |node| offsets.iter().for_each(|at| visit(node as Pointer + at)));
            return false;
        }
        let (mut is_checkpoint, mut members) = (false, None);
        with_node(seam().with_node, watch, |node| {
            // SAFETY: it is a new reference, or null with an error set.
            let Ok(node) = (unsafe { Bound::from_owned_ptr_or_err(py, node.cast()) }) else { return };
            is_checkpoint = node.get_type().name().is_ok_and(|name| name == "_NoopSaveInputsBackward");
            let fields = self.descriptors.entry(kind).or_insert_with(|| fields_of(&node).unwrap_or_default());
            let read = |field: &Py<PyAny>| objects::read(field.bind(py), &node);
            let values = Vec::from_iter(fields.iter().filter(|_| is_trusted(&node)).map(read));
            for value in values.iter().flatten() {
                match value.cast::<PyTuple>() {
                    Ok(list) => list.iter().filter_map(|saved| variable_in(&saved)).for_each(&mut visit),
                    Err(_) => variable_in(value).into_iter().for_each(&mut visit),
                }
            }
            let member = |value: &Option<Bound<'_, PyAny>>| variable_in(value.as_ref()?);
            members = values.iter().map(member).collect::<Option<Vec<_>>>().filter(|_| is_native(&node));
        });
        if let Some(members) = members {
            with_node(seam().with_native_node, watch, |node| {
                let offset = |member: &Pointer| member.checked_sub(node as Pointer).filter(|&at| at < LARGEST_NODE);
                let Some(offsets) = members.iter().map(offset).collect::<Option<Vec<_>>>() else { return };
                self.new_classes.push((kind, if offsets.is_empty() { Class::SavesNothing } else { Class::Native }));
                self.offsets.insert(kind, offsets);
            });
        }
        is_checkpoint
    }
}

/// `with` is one of the seam's two ways to visit a node.
fn with_node(
    with: unsafe extern "C" fn(Pointer, ObjectVisitor, *mut c_void),
    watch: Pointer,
    mut visit: impl FnMut(*mut c_void),
) {
    type Visit<'a> = &'a mut dyn FnMut(*mut c_void);
    unsafe extern "C" fn call(visit: *mut c_void, node: *mut c_void) {
        // SAFETY: it is the closure below.
        unless_panic(|| unsafe { (*visit.cast::<Visit>())(node) });
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: the watch came from `watch_node`, and the GIL is held.
    unsafe { with(watch, call, (&raw mut visit).cast()) };
}

fn variable_in(saved: &Bound<'_, PyAny>) -> Option<Pointer> {
    let is_wrapper = saved.get_type().name().is_ok_and(|name| name == "SavedTensor");
    // SAFETY: it is pybind11's wrapper of a `SavedVariable`, whose address follows the object's header.
    is_wrapper.then(|| unsafe { *saved.as_ptr().add(1).cast() })
}

fn is_native(node: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the class is alive.
    unsafe { pyo3::ffi::PyType_GetFlags(node.get_type().as_type_ptr()) & pyo3::ffi::Py_TPFLAGS_HEAPTYPE == 0 }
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
    let module =
        || objects::text(&class.getattr(intern!(py, "_forward_cls")).ok()?.getattr(intern!(py, "__module__")).ok()?);
    is_native(node) || module().is_some_and(|module| TRUSTED_FUNCTIONS.contains(&module.as_str()))
}
