//! What the shims offer the allocator, as declared in `crates/shim/cpp/api.h`.

use std::sync::OnceLock;

use elbowroom_core::{Device, Stream};
use elbowroom_shim::Kind;

use crate::inspector::{self, StorageFacts};

#[derive(Default)]
#[repr(C)]
pub struct Hooks {
    trim_foreign: Option<extern "C" fn(i32)>,
    current_stream: Option<extern "C" fn(i32) -> Stream>,
    adopt: Option<unsafe extern "C" fn(u64) -> bool>,
    allocator: usize,
}

static HOOKS: [OnceLock<Hooks>; 2] = [const { OnceLock::new() }; 2];

pub fn register(kind: Kind, hooks: Hooks) {
    HOOKS[kind as usize].get_or_init(|| hooks);
}

pub fn is_registered(kind: Kind) -> bool {
    HOOKS[kind as usize].get().is_some()
}

pub fn trim_foreign(device: i32) {
    if let Some(trim) = HOOKS[Kind::Cuda as usize].get().and_then(|hooks| hooks.trim_foreign) {
        trim(device);
    }
}

/// The address of the `c10::Allocator` that serves the CPU, or 0.
#[pyo3::pyfunction]
pub fn cpu_allocator() -> usize {
    HOOKS[Kind::Cpu as usize].get().map_or(0, |hooks| hooks.allocator)
}

/// The calling thread's.
pub fn current_stream(device: Device) -> Stream {
    let ask = HOOKS[Kind::Cuda as usize].get().and_then(|hooks| hooks.current_stream);
    ask.filter(|_| device != Device::Cpu).map_or(Stream::default(), |ask| ask(device.index()))
}

/// Has the free of a CPU tensor from before the install reported. Returns its storage, the first time.
///
/// # Safety
/// `tensor` must point to a live `TensorImpl`.
pub unsafe fn adopt(tensor: u64) -> Option<StorageFacts> {
    let (adopt, inspector) = (HOOKS[Kind::Cpu as usize].get()?.adopt?, inspector::get()?);
    // SAFETY: passed on to the caller.
    unsafe { adopt(tensor).then(|| inspector.tensor(tensor).0.storage) }.filter(|storage| storage.address != 0)
}
