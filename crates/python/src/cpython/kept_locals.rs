//! Protects the mappings that a program has kept from `locals()` or `f_locals`, while their frames are cleared.

use pyo3::{
    ffi::{self, PyObject},
    prelude::*,
    types::PyDict,
};
use rustc_hash::FxHashSet;

use super::{
    gc,
    interned::intern,
    objects::{Object, referents},
};

/// The flag of a function's code. The locals of other code are a namespace, which clearing its frame leaves alone.
const CO_OPTIMIZED: u32 = 1;

/// The finished frames that can be cleared without changing a mapping that the program holds.
pub fn safe_to_clear<'py>(frames: &[Object<'py>]) -> PyResult<Vec<Object<'py>>> {
    let Some(first) = frames.first() else { return Ok(Vec::new()) };
    let minor_version = first.py().version_info().minor;
    let mut functions = Vec::new();
    let mut safe = Vec::new();
    for frame in frames {
        let flags: u32 = frame.getattr(intern!(frame.py(), "f_code"))?.getattr("co_flags")?.extract()?;
        if flags & CO_OPTIMIZED == 0 { &mut safe } else { &mut functions }.push(frame.clone());
    }
    if minor_version < 13 {
        functions.retain(|frame| detach_dict(frame, minor_version));
    } else if let Some(function) = functions.first() {
        // From 3.13 `locals()` is a copy, but `f_locals` is a view that reads the frame.
        let view = function.getattr(intern!(function.py(), "f_locals"))?.get_type();
        let viewed: FxHashSet<_> =
            gc::instances(&view)?.iter().flat_map(referents).map(|frame| frame.as_ptr()).collect();
        functions.retain(|frame| !viewed.contains(&frame.as_ptr()));
    }
    safe.extend(functions);
    Ok(safe)
}

/// Takes the dict of `locals()` away from a function's frame. Returns whether the frame is now without one.
///
/// Before 3.13 a frame keeps that dict, and rewrites it whenever anything reads `f_locals`. Once detached, the dict is
/// freed with its variables, unless the program holds it.
fn detach_dict(frame: &Object<'_>, minor_version: u8) -> bool {
    // Offsets in pointers: from the frame object to its frame, which are one in 3.10, and from there to the dict.
    let (to_frame, to_dict) = match minor_version {
        10 => (None, 7),
        11 => (Some(3), 3),
        _ => (Some(3), 5),
    };
    let object = frame.as_ptr().cast::<*mut PyObject>();
    // SAFETY: both offsets lie within the structures of that version, and a finished frame object owns its frame.
    let slot = unsafe { to_frame.map_or(object, |offset| (*object.add(offset)).cast()).add(to_dict) };
    // SAFETY: as above.
    let dict = unsafe { *slot };
    if dict.is_null() {
        return true;
    }
    let is_its_dict = referents(frame).iter().any(|known| known.as_ptr() == dict && known.is_instance_of::<PyDict>());
    if is_its_dict {
        // SAFETY: the frame owned this reference, and a function's frame has null there until `locals()` is called.
        unsafe {
            *slot = std::ptr::null_mut();
            ffi::Py_DECREF(dict);
        }
    }
    is_its_dict
}
