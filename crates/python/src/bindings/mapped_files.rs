//! Counts CPU storages that map a file, as loaded weights do. They never reach the allocator by themselves.
//!
//! A loader maps its whole file and cuts a slice for each tensor. There the slices count and the whole does not, so
//! that taking one tensor from a large file counts as that tensor.

use std::ffi::CStr;

use elbowroom_capi::{
    abi::{Mapping, StorageFacts},
    devices, inspector, runtime,
};
use elbowroom_core::{Address, Device, Refusal};
use elbowroom_runtime::{DeviceFault, unless_panic};
use pyo3::{exceptions::PyMemoryError, prelude::*};

use crate::{
    diagnostics::heap_walk,
    embedder::collection,
    torch::{accessors::Torch, errors::device_error},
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
    unsafe {
        if matches!(inspector::mapping_of(whole), Mapping::PrivateFile | Mapping::SharedFile) {
            count(py, slice)
        } else {
            Ok(())
        }
    }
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
    let (device, cpu) = (Device::Cpu, runtime().open(Device::Cpu).map_err(device_error)?);
    let mut counted = runtime().count_mapped(address, bytes);
    if matches!(counted, Err(Refusal::Full(_))) && devices().config().may_relieve(device) {
        // Python code has made this call, so finalizers may run here.
        collection::run_the_collector(py)?;
        cpu.lock().counters_mut().collections += 1;
        counted = runtime().count_mapped(address, bytes);
    }
    counted.map_err(|refusal| match refusal {
        Refusal::Full(shortfall) => {
            cpu.lock().counters_mut().failures += 1;
            collection::refusal(py, device, &shortfall)
        }
        Refusal::Fault(fault) => device_error(DeviceFault { device, fault }),
    })?;
    // SAFETY: passed on to the caller.
    if !unsafe { inspector::watch_storage(storage, bytes, released) } {
        released(address, bytes);
        return Err(PyMemoryError::new_err(()));
    }
    Ok(())
}

/// The shim calls this on whichever thread frees the storage, with or without the GIL.
extern "C" fn released(address: Address, bytes: u64) {
    unless_panic(|| devices().get(Device::Cpu).map(|cpu| cpu.lock().release_mapped(address, bytes)));
}

/// Has the frees of the CPU's older tensors counted from now on, mapped or not.
#[pyfunction]
pub fn adopt_cpu_tensors(py: Python<'_>) -> PyResult<()> {
    runtime().open(Device::Cpu).map_err(device_error)?;
    heap_walk::with_tensors_and_storages(py, |tensors, storages| {
        // SAFETY: the tensors and the storages are alive.
        let adopted = unsafe {
            let allocated = tensors.iter().filter_map(|&tensor| inspector::adopt(tensor));
            allocated.chain(adopt_mapped(tensors, storages))
        };
        adopted.for_each(|storage| runtime().adopt(storage.address, storage.bytes));
    })
}

/// Has the frees of tensors that were mapped before the install measured too. Returns their storages.
///
/// # Safety
/// `tensors` must point to live `TensorImpl`s, and `storages` to live `StorageImpl`s.
unsafe fn adopt_mapped(tensors: &[u64], storages: &[u64]) -> Vec<StorageFacts> {
    extern "C" fn released(address: Address, _bytes: u64) {
        unless_panic(|| runtime().forget_adopted(address));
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
