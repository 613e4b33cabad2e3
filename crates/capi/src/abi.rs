//! Every type that crosses between Rust and the shims. `crates/shim/cpp/abi.h` is generated from this file, and
//! `tests/header.rs` says how. Raise `ABI_VERSION` with any change.

use std::ffi::{c_char, c_void};

use elbowroom_core::{
    Address, Gauge, Operand, OperatorKind, Peaks, SegmentBlock, Segments, SizeClass, StockRequest, StockStep,
    StockUsage, Stream,
};

pub const ABI_VERSION: u32 = 9;
/// The CPU's number among devices.
pub const CPU_DEVICE: i32 = -1;
pub const MOST_GPUS: usize = 128;
pub const NO_LIMIT: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// One of torch's objects, or one that the shim has made. In C++ this and `Address` are `void*`.
pub type Pointer = u64;

/// What a shim says of the header that it was compiled with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct AbiStamp {
    pub version: u32,
    /// That of `AllTypes`.
    pub size: u32,
}

/// Never made. It changes size if any type does, and has the generator find them all.
#[repr(C)]
pub struct AllTypes {
    stamp: AbiStamp,
    allocator: AllocatorApi,
    hooks: Hooks,
    stats: Stats,
    room: Room,
    ipc_handle: IpcHandle,
    stream: Stream,
    block: SegmentBlock,
    stock_usage: StockUsage,
    stock_request: StockRequest,
    stock_step: StockStep,
    peaks: Peaks,
    inspector: Inspector,
    tensor: TensorFacts,
    saved: SavedFacts,
    mappings: Mappings,
    position: AutogradPosition,
    seam: Seam,
    listener: Listener,
    op: Operator,
    taped: TapedOperator,
    operand: Operand,
    node: NodeKey,
}

// The allocator.

#[repr(C)]
pub struct Stats {
    /// All blocks, small ones and large ones, as in torch's `StatType`.
    pub classes: [SizeClass; 3],
    pub reserved: Gauge,
    pub segments: Gauge,
    /// Small, then large.
    pub segments_by_class: [Segments; 2],
    pub retries: u64,
    pub failures: u64,
    pub synchronizations: u64,
}

#[repr(C)]
pub struct Room {
    pub capacity: u64,
    /// This and `total` are the driver's figures, narrowed to the budget.
    pub free: u64,
    pub total: u64,
    /// What could still be reserved.
    pub unreserved: u64,
    /// The same, as far as only the budget and the cap go.
    pub under_limit: u64,
    pub cached: u64,
    pub may_spill: bool,
}

#[repr(C)]
pub struct IpcHandle {
    /// The caller zeroes it. Every handle starts with "elbowroom".
    pub text: [c_char; 128],
    /// Of the block, from what `open_shared` returns.
    pub offset: u64,
}

#[repr(u8)]
pub enum Action {
    EmptyCache,
    ResetPeaks,
    ResetTotals,
    BeginCapture,
    EndCapture,
}

pub type SegmentVisitor = unsafe extern "C" fn(
    context: *mut c_void,
    address: Address,
    stream: Stream,
    blocks: *const SegmentBlock,
    count: usize,
);

/// A call that returns false or null has failed, and `last_error` tells the same thread why. Calls that take a device
/// open it, except `is_open`.
#[repr(C)]
pub struct AllocatorApi {
    pub allocate: extern "C" fn(device: i32, bytes: u64, stream: Stream) -> Address,
    /// Returns the allocated size, or 0 if the address is not elbowroom's.
    pub free: extern "C" fn(address: Address, device: &mut i32) -> u64,
    pub size_of: extern "C" fn(address: Address) -> u64,
    /// False if the address is not elbowroom's.
    pub record_stream: extern "C" fn(address: Address, stream: Stream) -> bool,
    pub note_export: extern "C" fn(address: Address),
    /// The code is 0 unless the driver failed.
    pub last_error: extern "C" fn(driver_code: &mut i32, is_out_of_memory: &mut bool) -> *const c_char,
    pub is_open: extern "C" fn(device: i32) -> bool,
    pub act: extern "C" fn(device: i32, action: Action) -> bool,
    pub stats: extern "C" fn(device: i32, stats: &mut Stats) -> bool,
    pub room: extern "C" fn(device: i32, room: &mut Room) -> bool,
    pub segments: unsafe extern "C" fn(device: i32, visit: SegmentVisitor, context: *mut c_void) -> bool,
    pub set_cap: extern "C" fn(device: i32, bytes: u64) -> bool,
    pub add_peer: extern "C" fn(device: i32, peer: i32) -> bool,
    pub set_stock_usage: extern "C" fn(device: i32, usage: &StockUsage, earlier_peaks: Option<&Peaks>) -> bool,
    pub next_stock_step: extern "C" fn(device: i32, request: StockRequest, step: &mut StockStep) -> bool,
    /// Spill pages for one of the stock allocator's pools.
    pub allocate_pool_segment: extern "C" fn(device: i32, bytes: u64, stream: Stream) -> Address,
    /// False if the address is not elbowroom's.
    pub free_pool_segment: extern "C" fn(address: Address) -> bool,
    /// This and the next two are for tensors sent between processes.
    pub share: extern "C" fn(device: i32, address: Address, handle: &mut IpcHandle) -> bool,
    pub open_shared: unsafe extern "C" fn(device: i32, handle: *const c_char) -> Address,
    pub close_shared: extern "C" fn(start: Address),
}

/// What an allocator's shim offers in return.
#[derive(Default)]
#[repr(C)]
pub struct Hooks {
    /// With no lock held.
    pub trim_stock: Option<extern "C" fn(device: i32)>,
    /// The calling thread's.
    pub current_stream: Option<extern "C" fn(device: i32) -> Stream>,
    /// Has an older tensor's memory go through `free` too. Returns false if it is not the stock allocator's.
    pub adopt: Option<unsafe extern "C" fn(tensor: Pointer) -> bool>,
    /// The `c10::Allocator`.
    pub allocator: Pointer,
}

// Facts about tensors. The caller zeroes them first.

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StorageFacts {
    pub address: Address,
    pub bytes: u64,
    pub device: i32,
    /// It comes from torch's cache of pinned host memory.
    pub is_pinned: bool,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TensorFacts {
    pub storage: StorageFacts,
    pub sizes: *const i64,
    pub dimensions: usize,
    pub item_bytes: u64,
    /// Something native holds it, besides its Python object.
    pub is_shared: bool,
    pub is_sparse: bool,
    pub requires_grad: bool,
    pub has_grad: bool,
    pub may_be_cast: bool,
}

/// Borrowed from an autograd node: a tensor, or what a pack hook made of it and the hook that unpacks that.
#[derive(Default)]
#[repr(C)]
pub struct SavedFacts {
    pub tensor: Pointer,
    pub packed: Pointer,
    pub unpack_hook: Pointer,
}

pub type Callback = unsafe extern "C" fn(context: *mut c_void);

#[repr(C)]
pub struct Inspector {
    pub tensor: unsafe extern "C" fn(tensor: Pointer, facts: &mut TensorFacts),
    pub storage: unsafe extern "C" fn(storage: Pointer, facts: &mut StorageFacts),
    pub sparse: unsafe extern "C" fn(tensor: Pointer, parts: &mut [StorageFacts; 3]),
    /// Null where Python can read it.
    pub saved: Option<unsafe extern "C" fn(saved_variable: Pointer, facts: &mut SavedFacts)>,
    /// Null where a Python object always keeps its tensor alive.
    pub keep_alive: Option<unsafe extern "C" fn(tensor: Pointer, resurrect: Callback, context: *mut c_void) -> bool>,
}

/// What a storage's memory is, as a whole. A slice of a mapping is `None`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Mapping {
    None,
    PrivateFile,
    SharedFile,
    /// It has been given to `watch_storage`.
    Watched,
}

/// Takes memory that is about to be released.
pub type Released = extern "C" fn(address: Address, bytes: u64);

#[repr(C)]
pub struct Mappings {
    pub storage_of: unsafe extern "C" fn(tensor: Pointer) -> Pointer,
    pub mapping_of: unsafe extern "C" fn(storage: Pointer) -> Mapping,
    pub watch_storage: unsafe extern "C" fn(storage: Pointer, bytes: u64, released: Released) -> bool,
}

// The operator seam.

#[derive(Default)]
#[repr(C)]
pub struct AutogradPosition {
    pub thread: u64,
    pub next_sequence: u64,
    /// This and the next are those under which the running node was made.
    pub running_thread: u64,
    pub running_sequence: u64,
    pub is_running: bool,
    pub is_grad_enabled: bool,
    pub has_saved_tensor_hooks: bool,
}

/// Names an autograd node for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct NodeKey {
    pub thread: u64,
    pub sequence: u64,
}

/// An operator that can be replayed. The fields are those of `OperationStart`.
#[repr(C)]
pub struct TapedOperator {
    pub key: u64,
    pub kind: u64,
    /// Storages, as is the target unless it is null.
    pub inputs: *const Pointer,
    pub input_count: usize,
    pub target: Pointer,
    pub device: i32,
    pub has_cached_plan: bool,
}

#[repr(C)]
pub struct Operator {
    pub name: *const c_char,
    pub tensors: *const Pointer,
    /// One for each tensor.
    pub operands: *const Operand,
    pub tensor_count: usize,
    /// Null unless `key_to_tape` has given a key, and the operator can be replayed.
    pub taped: *const TapedOperator,
    /// About how large a product's output will be.
    pub output_bytes: u64,
    pub kind: OperatorKind,
    /// Gradients are being recorded, and some argument has a node.
    pub has_graph: bool,
    /// No operator contains it, although a compiled region or an autograd function may.
    pub is_outermost: bool,
    /// It is inside an autograd function that was called while gradients were being recorded.
    pub is_in_function: bool,
    /// It is inside an autograd function that was called before the seam was on, with gradients or without.
    pub is_in_unseen_function: bool,
    /// No kernel of this thread is running, so torch could call Python here too.
    pub is_above_kernels: bool,
    /// It is a product, or inside one.
    pub is_in_product: bool,
}

#[repr(C)]
pub struct Listener {
    /// Comes before `enter` on the thread that is taping, if the operator may be replayable. 0 says not to record it.
    pub key_to_tape: extern "C" fn(device: i32, signature: u64) -> u64,
    /// Returns whether the operator is being recorded. `end_taping` must then come before its `leave`.
    pub enter: unsafe extern "C" fn(op: &Operator) -> bool,
    /// Takes the recipe, which is null if the operator failed, and how far it has advanced its random generator.
    pub end_taping: unsafe extern "C" fn(recipe: Pointer, draws: u64, outputs: *const Address, count: usize),
    /// With the storages that the operator may have written to.
    pub leave: unsafe extern "C" fn(written: *const Address, count: usize),
    /// Whether it needs to hear of gathers inside another operator. It never hears of views and allocations there.
    pub wants_gathers: extern "C" fn() -> bool,
    /// Whether it needs to hear of any other view of a storage. If not, an operator that it calls counts as outermost.
    pub wants_view: extern "C" fn(storage: Address) -> bool,
    pub enter_node: extern "C" fn(node: NodeKey, keeps_graph: bool),
    /// Returns null, or a copy of the operand's first element for a product to read. `unstage` must then follow.
    pub stage: extern "C" fn(operand: Operand, is_once: bool, is_being_written: bool) -> Address,
    pub unstage: extern "C" fn(copy: Address),
}

/// Returns whether to go on to the nodes that come before this one.
pub type NodeVisitor = unsafe extern "C" fn(context: *mut c_void, key: NodeKey, kind: Pointer, node: Pointer) -> bool;

/// Takes a new reference to a Python object, or null with an error set.
pub type ObjectVisitor = unsafe extern "C" fn(context: *mut c_void, object: *mut c_void);

#[repr(C)]
pub struct Seam {
    /// Null ends it. Calls must not overlap, and must alternate between a listener and null.
    pub listen: unsafe extern "C" fn(listener: Option<&'static Listener>),
    /// From now on products call `stage`. It follows `listen`, and calls must not overlap.
    pub stage_operands: unsafe extern "C" fn(),
    pub is_in_backward: extern "C" fn() -> bool,
    pub autograd_position: extern "C" fn(position: &mut AutogradPosition),
    pub storage_of: unsafe extern "C" fn(tensor: Pointer) -> Pointer,
    pub address_of: unsafe extern "C" fn(storage: Pointer) -> Address,
    pub visit_graph: unsafe extern "C" fn(tensor: Pointer, visit: NodeVisitor, context: *mut c_void),
    pub watch_node: unsafe extern "C" fn(node: Pointer) -> Pointer,
    pub is_node_alive: unsafe extern "C" fn(watch: Pointer) -> bool,
    /// With the GIL. Visits the node's Python object, unless the node is gone or running.
    pub with_node: unsafe extern "C" fn(watch: Pointer, visit: ObjectVisitor, context: *mut c_void),
    /// The same, and visits the C++ object instead.
    pub with_native_node: unsafe extern "C" fn(watch: Pointer, visit: ObjectVisitor, context: *mut c_void),
    pub drop_watch: unsafe extern "C" fn(watch: Pointer),
    /// Null for a weight, and for what a hook has packed.
    pub saved_address: unsafe extern "C" fn(saved_variable: Pointer) -> Address,
    pub new_seal: extern "C" fn(address: Address) -> Pointer,
    pub add_to_seal: unsafe extern "C" fn(seal: Pointer, saved_variable: Pointer),
    /// With the GIL, for a tensor that Python holds. Returns torch's own references to its Python object.
    pub add_object_to_seal: unsafe extern "C" fn(seal: Pointer, tensor: Pointer) -> usize,
    /// With the GIL. Returns whether the variables added are all that reaches the storage.
    pub close_seal: unsafe extern "C" fn(seal: Pointer) -> bool,
    pub drop_seal: unsafe extern "C" fn(seal: Pointer),
    /// Returns null, or a reference to the storage, to be released when no lock is held.
    pub repoint: unsafe extern "C" fn(seal: Pointer, address: Address, has_moved: &mut bool) -> Pointer,
    pub release_storage: unsafe extern "C" fn(storage: Pointer),
    /// As `repoint`, whoever has reached the storage. A null address is not set.
    pub restore: unsafe extern "C" fn(seal: Pointer, address: Address) -> Pointer,
    /// Frees a storage's block, and has every use of its data raise an error.
    pub invalidate_storage: unsafe extern "C" fn(storage: Pointer),
    /// Null if the tensor has no gradient, or is being destroyed.
    pub gradient_of: unsafe extern "C" fn(tensor: Pointer) -> Pointer,
    /// With the GIL. Takes a reference to a storage that at least this many tensors use, unless something else in torch
    /// may know its address. Returns whether it did.
    pub hold_storage: unsafe extern "C" fn(storage: Pointer, tensors: usize) -> bool,
    /// For a storage that is held.
    pub readdress: unsafe extern "C" fn(storage: Pointer, address: Address),
    /// Starts describing this thread's operators, in place of any other thread's, or ends that. Calls must not overlap.
    pub tape: unsafe extern "C" fn(is_on: bool),
    /// Comes before torch's settings change.
    pub note_settings: extern "C" fn(),
    /// As `Recipe::run`. `outputs` has room for as many as `end_taping` was given.
    pub run_recipe: unsafe extern "C" fn(recipe: Pointer, inputs: *const Address, outputs: *mut Address) -> bool,
    pub are_equal: unsafe extern "C" fn(recipe: Pointer, one: Address, other: Address, bytes: u64) -> bool,
    pub drop_recipe: unsafe extern "C" fn(recipe: Pointer),
}
