//! Notes, from the install on, each way in which a tensor's memory leaves torch's operators.

use std::sync::{Mutex, OnceLock, PoisonError};

use elbowroom_capi::{devices, runtime, seam};
use elbowroom_core::{Address, Exposure};
use pyo3::{ffi, prelude::*};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    offloading,
    storages::{before_write, touch},
    wrappers::{self, storage_of},
};
use crate::cpython::{
    c_methods::{Observer, observe},
    frame_layout, frames,
    interned::intern,
    objects, source_files,
};

/// More than this many code objects are not remembered, since a program may generate them without end.
const MOST_CALLERS: usize = 1 << 14;
/// Within torch, these pass the address on to their own caller.
const RELAYS: [(&str, Exposure); 3] = [
    ("__cuda_array_interface__", Exposure::Exported),
    ("data_ptr", Exposure::Address),
    ("_data_ptr", Exposure::Address),
];

/// Code there calls a native launcher, which takes the address.
const LAUNCHER_DIRECTORIES: [&str; 3] = ["/triton/", "/_inductor/", "/torchinductor_"];

/// The package's file that names blocks to the allocator by their addresses, and never reads through one.
const LISTS_BLOCKS: &str = "/elbowroom/_torch/tensors.py";

#[derive(Default)]
struct Callers {
    /// By the address of a code object, what its taking an address means. The object is kept so that this stays true.
    by_code: FxHashMap<usize, (Py<PyAny>, Exposure)>,
    /// The framework's files in which a pointer is taken for the length of a call.
    launchers: FxHashSet<String>,
}

static ARE_WATCHED: OnceLock<bool> = OnceLock::new();

/// Only a holder of the GIL takes the lock.
fn with_callers<T>(work: impl FnOnce(&mut Callers) -> T) -> T {
    static CALLERS: Mutex<Option<Callers>> = Mutex::new(None);
    work(CALLERS.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default())
}

/// False with a torch whose methods cannot be observed. No move that could be seen is then made unasked.
pub fn are_watched() -> bool {
    ARE_WATCHED.get() == Some(&true)
}

/// `tensor` is a sample. `launchers` are files that use pointers which they did not take themselves.
/// `are_launches_seen` says that compiled code calls `data_ptr` for each argument of a Triton kernel.
/// Returns whether raw pointers are now observed, and whether `Function.apply` is. Only the first call does anything.
#[pyfunction]
pub fn watch_exports(
    tensor: &Bound<'_, PyAny>,
    launchers: Vec<String>,
    are_launches_seen: bool,
) -> PyResult<(bool, bool)> {
    let (py, storage) = (tensor.py(), tensor.call_method0("untyped_storage")?);
    let native = py.import("torch._C")?;
    source_files::learn_directories(py)?;
    with_callers(|callers| callers.launchers.extend(launchers));
    if !wrappers::learn(tensor, &storage)? {
        return Ok((false, false));
    }
    // Through the native classes, past any wrapper that a library has put on `torch.Tensor`.
    let bound = |class: &str, name: &str, object: &Bound<'_, PyAny>| -> PyResult<Option<Py<PyAny>>> {
        let method = native.getattr(class)?.getattr_opt(name)?;
        method.map(|method| Ok(method.call_method1("__get__", (object,))?.unbind())).transpose()
    };
    let function = |name: &str| native.getattr_opt(name).map(|function| function.map(Bound::unbind));
    let exits = [
        (bound("TensorBase", "data_ptr", tensor)?, Observer::Receiver(note_address)),
        (bound("TensorBase", "const_data_ptr", tensor)?, Observer::Receiver(note_address)),
        (bound("StorageBase", "data_ptr", &storage)?, Observer::Receiver(note_address)),
        (bound("TensorBase", "numpy", tensor)?, Observer::Receiver(note_export)),
        (bound("TensorBase", "apply_", tensor)?, Observer::Receiver(note_write)),
        (bound("TensorBase", "map_", tensor)?, Observer::Receiver(note_write)),
        (bound("TensorBase", "map2_", tensor)?, Observer::Receiver(note_write)),
        (bound("StorageBase", "_byteswap", &storage)?, Observer::Receiver(note_write)),
        (bound("StorageBase", "_set_from_file", &storage)?, Observer::Receiver(note_write)),
        (bound("StorageBase", "_share_cuda_", &storage)?, Observer::Receiver(note_export)),
        (bound("TensorBase", "untyped_storage", tensor)?, Observer::Receiver(note_read)),
        (function("_data_address")?, Observer::Arguments(note_addresses)),
        (function("_to_dlpack")?, Observer::Arguments(note_exports)),
        (function("_to_dlpack_versioned")?, Observer::Arguments(note_exports)),
    ];
    let are_watched =
        exits.iter().all(|(method, observer)| method.as_ref().is_none_or(|method| observe(method.bind(py), *observer)));
    // It switches the seam off for a thread.
    let switch = py.import("torch.autograd")?.getattr_opt("_enable_record_function")?;
    if switch.is_some_and(|switch| !observe(&switch, Observer::Result(note_hidden_operators))) {
        runtime().note_that_operators_may_be_hidden();
    }
    ARE_WATCHED.get_or_init(|| are_watched);
    if are_launches_seen {
        runtime().note_that_launches_are_seen();
    }
    // Without this, only what compiled code and checkpoints save would stay on the device.
    Ok((are_watched, observe(&native.getattr("_FunctionBase")?.getattr("apply")?, Observer::Result(note_outputs))))
}

/// For memory that `cudaHostRegister` is about to pin.
#[pyfunction]
pub fn note_registered(start: Address, bytes: u64) {
    if let Some(managed) = devices().owner_of(start) {
        managed.lock().expose_range(start, bytes, Exposure::Registered);
    }
}

/// Whether another thread is in a call for which the framework has taken a pointer.
pub fn is_launching_elsewhere(py: Python<'_>) -> bool {
    // SAFETY: it has no preconditions.
    let own = unsafe { libc::pthread_self() };
    let Ok(threads) = frames::current_frames(py) else { return true };
    let others = threads.iter().filter(|(thread, _)| thread.extract::<u64>().ok() != Some(own));
    let mut files = others.flat_map(|(_, frame)| frames::outwards(frame)).filter_map(|frame| {
        objects::text(&frame.getattr(intern!(py, "f_code")).ok()?.getattr(intern!(py, "co_filename")).ok()?)
    });
    files.any(|file| with_callers(|callers| callers.launchers.contains(&file)))
}

fn expose(object: &Bound<'_, PyAny>, exposure: impl FnOnce() -> Exposure) {
    let Some(storage) = storage_of(object) else { return };
    let exposure = exposure();
    // SAFETY: the object keeps its storage alive.
    unsafe {
        runtime().note_pointer((seam().address_of)(storage));
        if exposure > Exposure::Private || offloading::is_offloading() {
            touch(storage, |_, _| {});
            before_write(storage, exposure > Exposure::Private, |manager, address| match exposure {
                Exposure::Private => {}
                _ if manager.is_capturing() => manager.expose(address, Exposure::Captured),
                _ => manager.expose(address, exposure),
            });
        }
    }
}

/// A storage's own methods read it outside any operator.
fn note_read(tensor: &Bound<'_, PyAny>) {
    if let Some(storage) = offloading::is_offloading().then(|| storage_of(tensor)).flatten() {
        // SAFETY: the tensor keeps its storage alive.
        unsafe { touch(storage, |_, _| {}) };
    }
}

fn note_hidden_operators(_: &Bound<'_, PyAny>) {
    runtime().note_that_operators_may_be_hidden();
}

/// These methods write each element themselves, outside any operator.
fn note_write(tensor: &Bound<'_, PyAny>) {
    expose(tensor, || Exposure::Private);
}

fn note_export(tensor: &Bound<'_, PyAny>) {
    expose(tensor, || Exposure::Exported);
}

/// `arguments` is one argument, a tuple of them or a dict of keywords.
fn for_each_argument(arguments: &Bound<'_, PyAny>, note: fn(&Bound<'_, PyAny>)) {
    note(arguments);
    arguments.cast::<pyo3::types::PyTuple>().into_iter().flatten().for_each(|argument| note(&argument));
    arguments.cast::<pyo3::types::PyDict>().into_iter().flatten().for_each(|(_, argument)| note(&argument));
}

fn note_exports(arguments: &Bound<'_, PyAny>) {
    for_each_argument(arguments, note_export);
}

fn note_addresses(arguments: &Bound<'_, PyAny>) {
    for_each_argument(arguments, note_address);
}

/// Torch and Triton take an address for one call. Anyone else may keep it.
fn note_address(object: &Bound<'_, PyAny>) {
    let py = object.py();
    if devices().has_slabs() {
        keep_address(object);
    }
    expose(object, || {
        // SAFETY: the GIL is held. The frame is borrowed or null, and its code is a new reference.
        let code = unsafe {
            let frame = ffi::PyEval_GetFrame();
            if frame.is_null() {
                return Exposure::Address;
            }
            Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame).cast())
        };
        let known = with_callers(|callers| callers.by_code.get(&(code.as_ptr() as usize)).map(|entry| entry.1));
        known.unwrap_or_else(|| learn_caller(code))
    });
}

/// Even torch may keep the number past the call, as Triton does for a tensor descriptor.
#[cold]
fn keep_address(object: &Bound<'_, PyAny>) {
    let caller = frame_layout::layout().and_then(|layout| frame_layout::running_frames(layout).next());
    let is_for_a_move = caller.is_some_and(|caller| caller.file().ends_with(LISTS_BLOCKS));
    if let Some(storage) = storage_of(object).filter(|_| !is_for_a_move) {
        // SAFETY: the object keeps its storage alive.
        unsafe { touch(storage, |manager, address| manager.keep_address(address)) };
    }
}

fn learn_caller(code: Bound<'_, PyAny>) -> Exposure {
    let text = |name| code.getattr(name).ok().as_ref().and_then(objects::text).unwrap_or_default();
    let (file, function) = (text("co_filename"), text("co_name"));
    // Other code is only calling a function of the program's choice, as `tree_map(Tensor.data_ptr, ...)` does.
    let takes_it_for_itself = || {
        let names_it = |name| code.getattr("co_names").and_then(|names| names.contains(name)).unwrap_or(false);
        ["data_ptr", "const_data_ptr"].into_iter().any(names_it)
            || LAUNCHER_DIRECTORIES.iter().any(|directory| file.contains(directory))
    };
    let exposure = match RELAYS.iter().find(|relay| relay.0 == function) {
        Some(relay) => relay.1,
        None if source_files::is_framework(&file) && takes_it_for_itself() => Exposure::Private,
        None => Exposure::Address,
    };
    with_callers(|callers| {
        if exposure == Exposure::Private {
            callers.launchers.insert(file);
        }
        if callers.by_code.len() < MOST_CALLERS {
            callers.by_code.insert(code.as_ptr() as usize, (code.unbind(), exposure));
        }
    });
    exposure
}

/// The outputs of an autograd function need not meet another operator before its backward does.
fn note_outputs(outputs: &Bound<'_, PyAny>) {
    if !offloading::is_offloading() {
        return;
    }
    let listed =
        outputs.cast::<pyo3::types::PyTuple>().into_iter().flatten().filter_map(|output| wrappers::tensor_of(&output));
    let tensors: Vec<_> = wrappers::tensor_of(outputs).into_iter().chain(listed).collect();
    // SAFETY: the outputs keep their tensors alive.
    unsafe { offloading::note_outputs(&tensors) };
}
