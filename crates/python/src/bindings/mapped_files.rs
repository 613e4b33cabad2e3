//! Counts CPU storages that map a file, as loaded weights do. They never reach the allocator by themselves.
//!
//! A loader maps its whole file and cuts a slice for each tensor. There the slices count and the whole does not, so
//! that taking one tensor from a large file counts as that tensor.

use std::{ffi::CStr, panic::catch_unwind};

use elbowroom_core::{Address, Device, Refusal, Shortfall};
use pyo3::{exceptions::PyMemoryError, prelude::*};

use crate::{
    devices::{self, Managed},
    failure,
    inspector::{self, Mapping, StorageFacts},
    interruption::{call0_until_exit, unless_failed},
    looking, meters, origins, pressure, recorder, recovery,
    walk::{Asker, Torch},
    watch,
};

/// Counts the tensor or storage that `from_file` has just made.
#[pyfunction]
pub fn count_mapping(mapping: &Bound<'_, PyAny>) -> PyResult<()> {
    let storage = Torch::new(mapping.py())?.storage_impl(mapping);
    // SAFETY: the object keeps its storage alive.
    match storage.filter(|&storage| unsafe { inspector::mapping_of(storage) } == Mapping::PrivateFile) {
        // SAFETY: the same.
        Some(storage) if !is_inside_safetensors() => unsafe { count(mapping.py(), storage) },
        _ => Ok(()),
    }
}

/// Counts a storage that has just been cut from `whole`, if that maps a file and does not count itself.
#[pyfunction]
pub fn count_slice(whole: &Bound<'_, PyAny>, slice: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = whole.py();
    let storages = Torch::new(py).map(|torch| torch.storage_impl(whole).zip(torch.storage_impl(slice)))?;
    let Some((whole, slice)) = storages else { return Ok(()) };
    // SAFETY: the objects keep their storages alive.
    unsafe { if inspector::mapping_of(whole).is_file() { count(py, slice) } else { Ok(()) } }
}

/// `safe_open` maps its file from native code, so only the native stack tells that call from the program's own.
fn is_inside_safetensors() -> bool {
    let mut returns = [std::ptr::null_mut(); 32];
    // SAFETY: the length is the array's, and `dladdr` leaves null or a C string in the name that starts as null.
    unsafe {
        let depth = libc::backtrace(returns.as_mut_ptr(), returns.len() as i32);
        returns.iter().take(depth as usize).any(|&address| {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            !info.dli_fname.is_null() && CStr::from_ptr(info.dli_fname).to_string_lossy().contains("/_safetensors_rust")
        })
    }
}

/// # Safety
/// `storage` must point to a live `StorageImpl` that is not watched, and that no other thread has yet.
unsafe fn count(py: Python<'_>, storage: u64) -> PyResult<()> {
    // SAFETY: passed on to the caller.
    let facts = inspector::get().map(|inspector| unsafe { inspector.storage(storage) });
    let Some(StorageFacts { address, bytes, .. }) = facts.filter(|facts| facts.bytes > 0) else { return Ok(()) };
    let managed =
        devices::open(Device::Cpu).map_err(|fault| pyo3::exceptions::PyRuntimeError::new_err(fault.to_string()))?;
    let mut admitted = admit(managed, address, bytes);
    if matches!(admitted, Err(Refusal::Full(_))) && devices::policy().may_relieve(Device::Cpu) {
        collect(py, managed)?;
        admitted = admit(managed, address, bytes);
    }
    let has_spilled = admitted.map_err(|refusal| match refusal {
        Refusal::Full(shortfall) => out_of_memory(py, managed, &shortfall).unwrap_or_else(|error| error),
        Refusal::Fault(fault) => devices::python_error(managed, &fault),
    })?;
    // SAFETY: passed on to the caller.
    if !unsafe { inspector::watch_storage(storage, bytes, released) } {
        released(address, bytes);
        return Err(PyMemoryError::new_err(()));
    }
    meters::sample(true);
    if has_spilled {
        pressure::note_spill(Device::Cpu, failure::Place::Allocation);
    }
    Ok(())
}

/// Returns whether any of it counts as spilled.
fn admit(managed: &Managed, address: Address, bytes: u64) -> Result<bool, Refusal> {
    let (origin, phase) = if watch::notes_origins() { origins::current(recorder::is_recording()) } else { (0, None) };
    let mut allocator = managed.allocator.lock();
    let spilled = allocator.counters().spilled.current;
    if let Some(block) = allocator.count_mapped(address, bytes, origin)?.filter(|_| recorder::is_recording()) {
        recorder::queues().allocated(managed.device, &allocator, block, phase);
    }
    Ok(allocator.counters().spilled.current > spilled)
}

/// Python code has made this call, so finalizers may run here.
fn collect(py: Python<'_>, managed: &Managed) -> PyResult<()> {
    recovery::release_for_room(py);
    call0_until_exit(&py.import("gc")?.getattr("collect")?)?;
    managed.allocator.lock().counters_mut().collections += 1;
    Ok(())
}

fn out_of_memory(py: Python<'_>, managed: &Managed, shortfall: &Shortfall) -> PyResult<PyErr> {
    managed.allocator.lock().counters_mut().failures += 1;
    let moment = unless_failed(py, looking::glance(py, Asker::this_thread(), |block| block.device == Device::Cpu));
    let message = failure::message(Device::Cpu, shortfall, moment);
    Ok(PyErr::from_value(py.import("torch")?.call_method1("OutOfMemoryError", (message,))?))
}

/// The shim calls this on whichever thread frees the storage, with or without the GIL.
extern "C" fn released(address: Address, bytes: u64) {
    let _ = catch_unwind(|| {
        let Some(managed) = devices::get(Device::Cpu) else { return };
        let mut allocator = managed.allocator.lock();
        if let Some(block) = allocator.release_mapped(address, bytes).filter(|_| recorder::is_recording()) {
            recorder::queues().freed(managed.device, &allocator, block.serial);
        }
    });
}

/// Has the frees of tensors that were mapped before the install measured too. Returns their storages.
///
/// # Safety
/// `tensors` must point to live `TensorImpl`s, and `storages` to live `StorageImpl`s.
pub unsafe fn adopt(tensors: &[u64], storages: &[u64]) -> Vec<StorageFacts> {
    extern "C" fn released(address: Address, _bytes: u64) {
        let _ = catch_unwind(|| meters::freed_elsewhere(address));
    }
    let Some(inspector) = inspector::get() else { return Vec::new() };
    // SAFETY: passed on to the caller, and a tensor keeps its storage alive.
    unsafe {
        let files = storages.iter().filter(|&&storage| inspector::mapping_of(storage) == Mapping::PrivateFile);
        let files: Vec<_> = files.map(|&storage| inspector.storage(storage)).collect();
        let adopt = |storage: u64| {
            let facts = inspector.storage(storage);
            let is_mapped = match inspector::mapping_of(storage) {
                Mapping::PrivateFile => true,
                Mapping::None => files.iter().any(|file| file.contains(&facts)),
                Mapping::SharedFile | Mapping::Watched => false,
            };
            (is_mapped && facts.bytes > 0 && inspector::watch_storage(storage, facts.bytes, released)).then_some(facts)
        };
        tensors.iter().filter_map(|&tensor| inspector::storage_of(tensor)).filter_map(adopt).collect()
    }
}
