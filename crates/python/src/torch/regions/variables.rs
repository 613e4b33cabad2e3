//! Finds the storages that only a generated function's variables reach, and seals them until it next uses one.

use std::ops::Range;

use elbowroom_capi::{abi::Pointer, devices, seam};
use elbowroom_core::{Address, Seal, Storages};
use elbowroom_runtime::ManagedDevice;
use pyo3::{ffi, prelude::*};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::schedule::{Offset, Schedule};
use crate::{
    cpython::frame_layout::{self, FrameId, Running},
    torch::{seals::Proof, wrappers},
};

/// An object with more references is held elsewhere too, as a weight is. That spares building a proof.
const MOST_REFERENCES: usize = 4;

struct Variable {
    slot: usize,
    object: *mut ffi::PyObject,
    tensor: Pointer,
    next_use: Offset,
}

/// The variables that refer to one storage, the first to be used first. Only the running frame keeps them alive.
pub struct Aliases<'a> {
    frame: &'a Running,
    variables: SmallVec<[Variable; 2]>,
    pub storage: Pointer,
    pub address: Address,
    pub managed: &'static ManagedDevice,
}

/// The storages in the frame's variables, by their first slots. Those in a slot that `is_known` are left out.
pub fn aliases_in<'a>(
    py: Python<'_>,
    frame: &'a Running,
    schedule: &Schedule,
    is_known: impl Fn(usize) -> bool,
) -> Vec<Aliases<'a>> {
    let (line, mut found, mut places) = (schedule.line_at(frame.offset() as Offset), Vec::new(), FxHashMap::default());
    for slot in (0..schedule.slots()).filter(|&slot| !is_known(slot)) {
        // SAFETY: the schedule is that of the frame's code. The frame keeps the object, its tensor and its storage alive.
        let (object, tensor, storage, address) = unsafe {
            let object = frame.variable(slot);
            let held = Borrowed::from_ptr_or_opt(py, object).filter(|_| references(object) <= MOST_REFERENCES);
            let Some(tensor) = held.and_then(|held| wrappers::tensor_of(&held)) else { continue };
            let storage = (seam().storage_of)(tensor);
            (object, tensor, storage, if storage == 0 { 0 } else { (seam().address_of)(storage) })
        };
        let Some(managed) = devices().owner_of(address) else { continue };
        let at = *places.entry(storage).or_insert_with(|| {
            found.push(Aliases { frame, variables: SmallVec::new(), storage, address, managed });
            found.len() - 1
        });
        found[at].variables.push(Variable { slot, object, tensor, next_use: schedule.next_use(slot, line) });
    }
    found.iter_mut().for_each(|aliases| aliases.variables.sort_unstable_by_key(|variable| variable.next_use));
    found
}

/// # Safety
/// The object must be alive, and the GIL held.
unsafe fn references(object: *mut ffi::PyObject) -> usize {
    // SAFETY: passed on to the caller.
    unsafe { ffi::Py_REFCNT(object) as usize }
}

impl Aliases<'_> {
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.variables.iter().map(|variable| variable.slot)
    }

    pub fn next_use(&self) -> Offset {
        self.variables[0].next_use
    }

    /// `None` if the storage is in use on this line, or anything else refers to it.
    pub fn prove_idle(&self, py: Python<'_>, schedule: &Schedule) -> Option<Box<Idle>> {
        let offsets = self.frame.offset() as Offset..self.next_use();
        let mut proof =
            (!offsets.is_empty() && schedule.is_straight_until(offsets.end)).then(|| Proof::new(self.address))?;
        for (at, variable) in self.variables.iter().enumerate() {
            let is_same = |other: &&Variable| other.object == variable.object;
            if self.variables[..at].iter().any(|earlier| is_same(&earlier)) {
                continue;
            }
            // SAFETY: the frame keeps the object alive, and the GIL is held.
            let (own, all) = unsafe { (proof.add_object(py, variable.tensor), references(variable.object)) };
            if all != own + self.variables.iter().filter(is_same).count() {
                return None;
            }
        }
        let Variable { slot, object, .. } = self.variables[0];
        // SAFETY: the proof is kept with the seal, and `Idle::seal` passes the rest on.
        let seal = unsafe { proof.close(py) }?;
        Some(Box::new(Idle { _proof: proof, seal, frame: self.frame.id(), offsets, slot, object: object as usize }))
    }
}

/// The proof that a function leaves a storage alone for some of its lines.
///
/// Its kernels can write to a tensor unseen. So a move is finished only by the function's own thread, and only while the
/// function is still within those lines.
pub struct Idle {
    _proof: Proof,
    seal: Seal,
    frame: FrameId,
    offsets: Range<Offset>,
    /// A variable and its object, which tell this call from a later one.
    slot: usize,
    object: usize,
}

impl Idle {
    /// # Safety
    /// This must be kept, at its address, for as long as a block has the seal. The block must never be dropped.
    pub unsafe fn seal(&self) -> Seal {
        // SAFETY: passed on to the caller.
        unsafe { Seal::new(&WhileIdle, std::ptr::from_ref(self) as u64) }
    }

    fn still_holds(&self) -> bool {
        let mut frames = frame_layout::layout().into_iter().flat_map(frame_layout::running_frames);
        frames.find(|frame| frame.id() == self.frame).is_some_and(|frame| {
            // SAFETY: the frame runs the same code, so it has that slot.
            let object = unsafe { frame.variable(self.slot) };
            self.offsets.contains(&(frame.offset() as Offset)) && object as usize == self.object
        })
    }
}

struct WhileIdle;

impl Storages for WhileIdle {
    unsafe fn repoint(&self, ticket: u64, to: Address) -> bool {
        // SAFETY: tickets come only from `Idle::seal`, whose proof outlives the seal. The rest is passed on to the caller.
        unsafe {
            let idle = &*(ticket as *const Idle);
            idle.still_holds() && idle.seal.repoint(to)
        }
    }
}
