//! The operator seam: it sees each of torch's operators and its tensors before it runs, on every thread, and changes
//! nothing about the call. It is on only while something needs it, so a job that fits pays nothing.

pub mod exports;
pub mod gate;
mod methods;
mod nodes;
pub mod offloading;
mod seals;
mod table;

use std::{
    ffi::CStr,
    mem::MaybeUninit,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use elbowroom_core::{Address, Allocator, Device, Exposure};
use libloading::Library;
use table::{Listener, NodeKey, Operator, Pointer, Table};

use crate::{abi::unless_panic, collecting, devices, hooks};

/// Operators that hand their tensors to a communication library.
const COLLECTIVES: [&[u8]; 4] = [b"c10d::", b"_c10d_functional", b"symm_mem::", b"record_param_comms"];

#[derive(Clone, Copy)]
pub enum Need {
    /// Blocks may move between steps, or garbage is to be collected.
    Reviews = 1,
    Offloading = 2,
    /// A collective may be captured.
    Capture = 4,
    Stop = 8,
}

static TABLE: OnceLock<Table> = OnceLock::new();
static NEEDS: AtomicU8 = AtomicU8::new(0);
static LISTENER: Listener = Listener { enter, leave, enter_node };

pub struct Switch;

/// Held while `NEEDS` changes. It is taken after the pressure's lock, and before the allocators'.
pub fn switch() -> MutexGuard<'static, Switch> {
    static SWITCH: Mutex<Switch> = Mutex::new(Switch);
    SWITCH.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn register(shim: &'static Library) -> Result<(), libloading::Error> {
    let (mut filled, _switch) = (MaybeUninit::uninit(), switch());
    // SAFETY: the shim was built from this version's sources, where it has this signature and fills every field.
    unsafe {
        shim.get::<unsafe extern "C" fn(*mut Table)>("elbowroom_seam")?(filled.as_mut_ptr());
        if TABLE.set(filled.assume_init()).is_ok() && NEEDS.load(Relaxed) != 0 {
            (table().listen)(Some(&LISTENER));
        }
    }
    Ok(())
}

fn table() -> &'static Table {
    TABLE.get().expect("it is loaded before any allocator is installed")
}

pub fn need(need: Need, is_needed: bool) {
    set_need(&switch(), need, is_needed);
}

pub fn follow_captures() {
    let switch = switch();
    set_need(&switch, Need::Capture, devices::all().any(|managed| managed.allocator.lock().is_capturing()));
}

fn set_need(_: &Switch, need: Need, is_needed: bool) {
    let before = NEEDS.load(Relaxed);
    let after = if is_needed { before | need as u8 } else { before & !(need as u8) };
    NEEDS.store(after, Relaxed);
    if let Some(table) = TABLE.get().filter(|_| (before == 0) != (after == 0)) {
        // SAFETY: the switch is held, and the calls alternate.
        unsafe { (table.listen)((after != 0).then_some(&LISTENER)) };
    }
}

fn has(need: Need) -> bool {
    NEEDS.load(Relaxed) & need as u8 != 0
}

pub fn is_in_backward() -> bool {
    TABLE.get().is_some_and(|table| (table.is_in_backward)())
}

/// Tells the allocator that a storage is about to be used, after which it keeps its address. `also` gets the block.
///
/// # Safety
/// `storage` must be null or a live `StorageImpl`.
unsafe fn touch(storage: Pointer, also: impl FnOnce(&mut Allocator, Address)) {
    // SAFETY: passed on to the caller.
    let address = || if storage == 0 { 0 } else { unsafe { (table().address_of)(storage) } };
    let Some(managed) = devices::owner_of(address()) else { return };
    let mut allocator = managed.allocator.lock();
    // Read again, since another thread may have moved it before the lock was had.
    let address = address();
    // A device that fails here is broken, and fails the operator too.
    let _ = allocator.touch(address, || hooks::current_stream(managed.device));
    also(&mut allocator, address);
}

/// # Safety
/// The operator's name and tensors must be valid.
unsafe extern "C" fn enter(operator: &Operator) {
    // SAFETY: passed on to the caller. The list may be empty, but is never null.
    let (name, tensors) =
        unsafe { (CStr::from_ptr(operator.name), std::slice::from_raw_parts(operator.tensors, operator.tensor_count)) };
    unless_panic(|| {
        if gate::is_outermost() {
            collecting::before_operator(operator.is_above_kernels);
        }
        let is_captured = has(Need::Capture) && COLLECTIVES.iter().any(|start| name.to_bytes().starts_with(start));
        let register = |allocator: &mut Allocator, address| {
            if is_captured && allocator.is_capturing() {
                allocator.expose(address, Exposure::Registered);
            }
        };
        if has(Need::Offloading) || is_captured {
            // SAFETY: the call keeps its tensors alive.
            tensors.iter().for_each(|&tensor| unsafe { touch((table().storage_of)(tensor), register) });
        }
        if has(Need::Offloading) && operator.has_graph && operator.is_above_kernels {
            // SAFETY: as above.
            unsafe { offloading::note_tensors(tensors) };
        }
    });
    gate::enter();
}

extern "C" fn leave() {
    gate::leave();
    unless_panic(seals::release_moved);
}

extern "C" fn enter_node(node: NodeKey, keeps_graph: bool) {
    if has(Need::Offloading) {
        unless_panic(|| offloading::before_node(node, keeps_graph));
    }
}

/// A saved block, by its serial number.
type BlockKey = (Device, u64);
