//! What the autograd shim offers, as declared in `crates/shim/cpp/seam.h`.

use std::ffi::{c_char, c_void};

use elbowroom_core::Address;
use pyo3::ffi::PyObject;

/// One of torch's objects, or one that the shim has made.
pub type Pointer = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct NodeKey {
    pub thread: u64,
    pub sequence: u64,
}

#[repr(C)]
pub struct Operator {
    pub name: *const c_char,
    pub tensors: *const Pointer,
    pub tensor_count: usize,
    pub has_graph: bool,
    pub is_above_kernels: bool,
}

#[repr(C)]
pub struct Listener {
    pub enter: unsafe extern "C" fn(&Operator),
    pub leave: extern "C" fn(),
    pub enter_node: extern "C" fn(NodeKey, bool),
}

pub type NodeVisitor = unsafe extern "C" fn(*mut c_void, NodeKey, Pointer, Pointer) -> bool;

#[repr(C)]
pub struct Table {
    pub listen: unsafe extern "C" fn(Option<&'static Listener>),
    pub is_in_backward: extern "C" fn() -> bool,
    pub storage_of: unsafe extern "C" fn(Pointer) -> Pointer,
    pub address_of: unsafe extern "C" fn(Pointer) -> Address,

    pub visit_graph: unsafe extern "C" fn(Pointer, NodeVisitor, *mut c_void),
    pub watch_node: unsafe extern "C" fn(Pointer) -> Pointer,
    pub is_node_alive: unsafe extern "C" fn(Pointer) -> bool,
    pub with_node: unsafe extern "C" fn(Pointer, unsafe extern "C" fn(*mut c_void, *mut PyObject), *mut c_void),
    pub drop_watch: unsafe extern "C" fn(Pointer),
    pub saved_address: unsafe extern "C" fn(Pointer) -> Address,

    pub new_seal: extern "C" fn(Address) -> Pointer,
    pub add_to_seal: unsafe extern "C" fn(Pointer, Pointer),
    pub close_seal: unsafe extern "C" fn(Pointer) -> bool,
    pub drop_seal: unsafe extern "C" fn(Pointer),
    pub repoint: unsafe extern "C" fn(Pointer, Address, &mut bool) -> Pointer,
    pub release_storage: unsafe extern "C" fn(Pointer),
}
