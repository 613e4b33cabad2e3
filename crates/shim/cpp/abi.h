// Generated from crates/capi/src/abi.rs by crates/capi/tests/header.rs. Do not edit.

#pragma once

#include <cstddef>
#include <cstdint>

namespace elbowroom {
using Address = void*;
using Pointer = void*;
}

namespace elbowroom {

constexpr static const uint32_t ABI_VERSION = 9;

// The CPU's number among devices.
constexpr static const int32_t CPU_DEVICE = -1;

constexpr static const size_t MOST_GPUS = 128;

constexpr static const uint64_t NO_LIMIT = 18446744073709551615ull;

enum class Action : uint8_t {
  EmptyCache,
  ResetPeaks,
  ResetTotals,
  BeginCapture,
  EndCapture,
};

enum class BlockState : uint8_t {
  Free,
  Live,
  // Freed, and waiting for another stream.
  Pending,
};

// What a storage's memory is, as a whole. A slice of a mapping is `None`.
enum class Mapping : uint8_t {
  None,
  PrivateFile,
  SharedFile,
  // It has been given to `watch_storage`.
  Watched,
};

// What an operator does with the tensors that it does not write.
enum class OperatorKind : uint8_t {
  // It reads none of their memory, or only a few rows, as a view or an embedding does.
  ReadsLittle,
  ReadsOnce,
  // A matrix product, convolution or attention, which reads each byte many times.
  Product,
  // It is not torch's own, and may do anything with them, also later.
  Unknown,
};

// What a shim says of the header that it was compiled with.
struct AbiStamp {
  uint32_t version;
  // That of `AllTypes`.
  uint32_t size;
};

// A queue of device work that runs in order.
struct Stream {
  uint64_t handle;
  int32_t device;
  // Its owner may destroy it, so the handle is valid only during the call that names it.
  bool transient;
};

struct Gauge {
  uint64_t current;
  uint64_t peak;
  // The sum of all increases.
  uint64_t added;
  // `current` when `added` was last zero. The sum of all decreases follows from it.
  uint64_t base;
};

struct Tally {
  uint64_t blocks;
  uint64_t bytes;
};

// The blocks of one size class.
struct SizeClass {
  Gauge blocks;
  Gauge live;
  Gauge allocated;
  // Freed, but still in use on another stream.
  Tally pending;
  // The most that was ever live or pending, if any was pending then. Kept apart to spare the usual case.
  Tally active_peak;
};

// The memory that is reserved for one size class.
struct Segments {
  Gauge count;
  Gauge bytes;
};

struct Stats {
  // All blocks, small ones and large ones, as in torch's `StatType`.
  SizeClass classes[3];
  Gauge reserved;
  Gauge segments;
  // Small, then large.
  Segments segments_by_class[2];
  uint64_t retries;
  uint64_t failures;
  uint64_t synchronizations;
};

struct Room {
  uint64_t capacity;
  // This and `total` are the driver's figures, narrowed to the budget.
  uint64_t free;
  uint64_t total;
  // What could still be reserved.
  uint64_t unreserved;
  // The same, as far as only the budget and the cap go.
  uint64_t under_limit;
  uint64_t cached;
  bool may_spill;
};

struct SegmentBlock {
  uint64_t bytes;
  uint64_t requested;
  BlockState state;
};

using SegmentVisitor = void(*)(void *context, Address address, Stream stream, const SegmentBlock *blocks, size_t count);

struct StockSizeClass {
  uint64_t blocks;
  uint64_t live;
  uint64_t allocated;
};

// What another allocator in this process holds on the device. It counts in every figure and against the budget.
struct StockUsage {
  // Small, then large.
  StockSizeClass classes[2];
  uint64_t reserved;
  uint64_t segments;
  // The small pool's part of those two.
  uint64_t small_reserved;
  uint64_t small_segments;
};

struct Peaks {
  uint64_t live;
  uint64_t allocated;
  uint64_t reserved;
  uint64_t spilled;
};

struct StockRequest {
  uint32_t failed_attempts;
  // False if a graph capture may be under way, during which nothing may wait for the device.
  bool may_wait;
  // Its pool takes segments from us, and so keeps to the limit by itself.
  bool is_for_our_pool;
  // It goes to the stock allocator only so that torch can record its history.
  bool is_for_history;
};

struct StockStep {
  // The stock allocator gets no more attempts. The request takes the usual ladder, and the history ends.
  bool leaves_stock;
  // A pool may use spill pages, and a failure is the program's error.
  bool is_last;
  // Whether the stock allocator must keep to `fraction` of the device.
  bool is_limited;
  double fraction;
};

struct IpcHandle {
  // The caller zeroes it. Every handle starts with "elbowroom".
  char text[128];
  // Of the block, from what `open_shared` returns.
  uint64_t offset;
};

// A call that returns false or null has failed, and `last_error` tells the same thread why. Calls that take a device
// open it, except `is_open`.
struct AllocatorApi {
  Address (*allocate)(int32_t device, uint64_t bytes, Stream stream);
  // Returns the allocated size, or 0 if the address is not elbowroom's.
  uint64_t (*free)(Address address, int32_t *device);
  uint64_t (*size_of)(Address address);
  // False if the address is not elbowroom's.
  bool (*record_stream)(Address address, Stream stream);
  void (*note_export)(Address address);
  // The code is 0 unless the driver failed.
  const char *(*last_error)(int32_t *driver_code, bool *is_out_of_memory);
  bool (*is_open)(int32_t device);
  bool (*act)(int32_t device, Action action);
  bool (*stats)(int32_t device, Stats *stats);
  bool (*room)(int32_t device, Room *room);
  bool (*segments)(int32_t device, SegmentVisitor visit, void *context);
  bool (*set_cap)(int32_t device, uint64_t bytes);
  bool (*add_peer)(int32_t device, int32_t peer);
  bool (*set_stock_usage)(int32_t device, const StockUsage *usage, const Peaks *earlier_peaks);
  bool (*next_stock_step)(int32_t device, StockRequest request, StockStep *step);
  // Spill pages for one of the stock allocator's pools.
  Address (*allocate_pool_segment)(int32_t device, uint64_t bytes, Stream stream);
  // False if the address is not elbowroom's.
  bool (*free_pool_segment)(Address address);
  // This and the next two are for tensors sent between processes.
  bool (*share)(int32_t device, Address address, IpcHandle *handle);
  Address (*open_shared)(int32_t device, const char *handle);
  void (*close_shared)(Address start);
};

// What an allocator's shim offers in return.
struct Hooks {
  // With no lock held.
  void (*trim_stock)(int32_t device);
  // The calling thread's.
  Stream (*current_stream)(int32_t device);
  // Has an older tensor's memory go through `free` too. Returns false if it is not the stock allocator's.
  bool (*adopt)(Pointer tensor);
  // The `c10::Allocator`.
  Pointer allocator;
};

struct StorageFacts {
  Address address;
  uint64_t bytes;
  int32_t device;
  // It comes from torch's cache of pinned host memory.
  bool is_pinned;
};

struct TensorFacts {
  StorageFacts storage;
  const int64_t *sizes;
  size_t dimensions;
  uint64_t item_bytes;
  // Something native holds it, besides its Python object.
  bool is_shared;
  bool is_sparse;
  bool requires_grad;
  bool has_grad;
  bool may_be_cast;
};

// Borrowed from an autograd node: a tensor, or what a pack hook made of it and the hook that unpacks that.
struct SavedFacts {
  Pointer tensor;
  Pointer packed;
  Pointer unpack_hook;
};

using Callback = void(*)(void *context);

struct Inspector {
  void (*tensor)(Pointer tensor, TensorFacts *facts);
  void (*storage)(Pointer storage, StorageFacts *facts);
  void (*sparse)(Pointer tensor, StorageFacts (*parts)[3]);
  // Null where Python can read it.
  void (*saved)(Pointer saved_variable, SavedFacts *facts);
  // Null where a Python object always keeps its tensor alive.
  bool (*keep_alive)(Pointer tensor, Callback resurrect, void *context);
};

// Takes memory that is about to be released.
using Released = void(*)(Address address, uint64_t bytes);

struct Mappings {
  Pointer (*storage_of)(Pointer tensor);
  Mapping (*mapping_of)(Pointer storage);
  bool (*watch_storage)(Pointer storage, uint64_t bytes, Released released);
};

struct AutogradPosition {
  uint64_t thread;
  uint64_t next_sequence;
  // This and the next are those under which the running node was made.
  uint64_t running_thread;
  uint64_t running_sequence;
  bool is_running;
  bool is_grad_enabled;
  bool has_saved_tensor_hooks;
};

// A tensor that an operator is given.
struct Operand {
  // Where its storage starts.
  Address storage;
  // The range of the storage that its elements lie in.
  uint64_t offset;
  uint64_t bytes;
  bool is_written;
};

// An operator that can be replayed. The fields are those of `OperationStart`.
struct TapedOperator {
  uint64_t key;
  uint64_t kind;
  // Storages, as is the target unless it is null.
  const Pointer *inputs;
  size_t input_count;
  Pointer target;
  int32_t device;
  bool has_cached_plan;
};

struct Operator {
  const char *name;
  const Pointer *tensors;
  // One for each tensor.
  const Operand *operands;
  size_t tensor_count;
  // Null unless `key_to_tape` has given a key, and the operator can be replayed.
  const TapedOperator *taped;
  // About how large a product's output will be.
  uint64_t output_bytes;
  OperatorKind kind;
  // Gradients are being recorded, and some argument has a node.
  bool has_graph;
  // No operator contains it, although a compiled region or an autograd function may.
  bool is_outermost;
  // It is inside an autograd function that was called while gradients were being recorded.
  bool is_in_function;
  // It is inside an autograd function that was called before the seam was on, with gradients or without.
  bool is_in_unseen_function;
  // No kernel of this thread is running, so torch could call Python here too.
  bool is_above_kernels;
  // It is a product, or inside one.
  bool is_in_product;
};

// Names an autograd node for good.
struct NodeKey {
  uint64_t thread;
  uint64_t sequence;
};

struct Listener {
  // Comes before `enter` on the thread that is taping, if the operator may be replayable. 0 says not to record it.
  uint64_t (*key_to_tape)(int32_t device, uint64_t signature);
  // Returns whether the operator is being recorded. `end_taping` must then come before its `leave`.
  bool (*enter)(const Operator *op);
  // Takes the recipe, which is null if the operator failed, and how far it has advanced its random generator.
  void (*end_taping)(Pointer recipe, uint64_t draws, const Address *outputs, size_t count);
  // With the storages that the operator may have written to.
  void (*leave)(const Address *written, size_t count);
  // Whether it needs to hear of gathers inside another operator. It never hears of views and allocations there.
  bool (*wants_gathers)();
  // Whether it needs to hear of any other view of a storage. If not, an operator that it calls counts as outermost.
  bool (*wants_view)(Address storage);
  void (*enter_node)(NodeKey node, bool keeps_graph);
  // Returns null, or a copy of the operand's first element for a product to read. `unstage` must then follow.
  Address (*stage)(Operand operand, bool is_once, bool is_being_written);
  void (*unstage)(Address copy);
};

// Returns whether to go on to the nodes that come before this one.
using NodeVisitor = bool(*)(void *context, NodeKey key, Pointer kind, Pointer node);

// Takes a new reference to a Python object, or null with an error set.
using ObjectVisitor = void(*)(void *context, void *object);

struct Seam {
  // Null ends it. Calls must not overlap, and must alternate between a listener and null.
  void (*listen)(const Listener *listener);
  // From now on products call `stage`. It follows `listen`, and calls must not overlap.
  void (*stage_operands)();
  bool (*is_in_backward)();
  void (*autograd_position)(AutogradPosition *position);
  Pointer (*storage_of)(Pointer tensor);
  Address (*address_of)(Pointer storage);
  void (*visit_graph)(Pointer tensor, NodeVisitor visit, void *context);
  Pointer (*watch_node)(Pointer node);
  bool (*is_node_alive)(Pointer watch);
  // With the GIL. Visits the node's Python object, unless the node is gone or running.
  void (*with_node)(Pointer watch, ObjectVisitor visit, void *context);
  // The same, and visits the C++ object instead.
  void (*with_native_node)(Pointer watch, ObjectVisitor visit, void *context);
  void (*drop_watch)(Pointer watch);
  // Null for a weight, and for what a hook has packed.
  Address (*saved_address)(Pointer saved_variable);
  Pointer (*new_seal)(Address address);
  void (*add_to_seal)(Pointer seal, Pointer saved_variable);
  // With the GIL, for a tensor that Python holds. Returns torch's own references to its Python object.
  size_t (*add_object_to_seal)(Pointer seal, Pointer tensor);
  // With the GIL. Returns whether the variables added are all that reaches the storage.
  bool (*close_seal)(Pointer seal);
  void (*drop_seal)(Pointer seal);
  // Returns null, or a reference to the storage, to be released when no lock is held.
  Pointer (*repoint)(Pointer seal, Address address, bool *has_moved);
  void (*release_storage)(Pointer storage);
  // As `repoint`, whoever has reached the storage. A null address is not set.
  Pointer (*restore)(Pointer seal, Address address);
  // Frees a storage's block, and has every use of its data raise an error.
  void (*invalidate_storage)(Pointer storage);
  // Null if the tensor has no gradient, or is being destroyed.
  Pointer (*gradient_of)(Pointer tensor);
  // With the GIL. Takes a reference to a storage that at least this many tensors use, unless something else in torch
  // may know its address. Returns whether it did.
  bool (*hold_storage)(Pointer storage, size_t tensors);
  // For a storage that is held.
  void (*readdress)(Pointer storage, Address address);
  // Starts describing this thread's operators, in place of any other thread's, or ends that. Calls must not overlap.
  void (*tape)(bool is_on);
  // Comes before torch's settings change.
  void (*note_settings)();
  // As `Recipe::run`. `outputs` has room for as many as `end_taping` was given.
  bool (*run_recipe)(Pointer recipe, const Address *inputs, Address *outputs);
  bool (*are_equal)(Pointer recipe, Address one, Address other, uint64_t bytes);
  void (*drop_recipe)(Pointer recipe);
};

// Never made. It changes size if any type does, and has the generator find them all.
struct AllTypes {
  AbiStamp stamp;
  AllocatorApi allocator;
  Hooks hooks;
  Stats stats;
  Room room;
  IpcHandle ipc_handle;
  Stream stream;
  SegmentBlock block;
  StockUsage stock_usage;
  StockRequest stock_request;
  StockStep stock_step;
  Peaks peaks;
  Inspector inspector;
  TensorFacts tensor;
  SavedFacts saved;
  Mappings mappings;
  AutogradPosition position;
  Seam seam;
  Listener listener;
  Operator op;
  TapedOperator taped;
  Operand operand;
  NodeKey node;
};

}  // namespace elbowroom
