// The private C interface between the shim and the Rust allocator. crates/python/src/abi.rs is its other side.
#pragma once

#include <cstddef>
#include <cstdint>

namespace elbowroom {

constexpr int32_t kCpu = -1;
constexpr size_t kMostDevices = 128;
constexpr uint64_t kNoLimit = UINT64_MAX;

struct Stream {
  uint64_t handle;
  int32_t device;
  bool transient;
};

struct Gauge {
  uint64_t current, peak, added, base;
};

struct Tally {
  uint64_t blocks, bytes;
};

struct Class {
  Gauge blocks, live, allocated;
  Tally pending, active_peak;
};

struct Stats {
  Class classes[3];  // All, small and large, as in torch's StatType.
  Gauge reserved, segments;
  uint64_t retries, failures, synchronizations;
};

struct Foreign {
  struct {
    uint64_t blocks, live, allocated;
  } classes[2];
  uint64_t reserved, segments;
};

struct Peaks {
  uint64_t live, allocated, reserved, spilled;
};

struct Room {
  uint64_t capacity;
  uint64_t free, total;  // The driver's figures, narrowed to the budget.
  uint64_t for_foreign;  // What the limit leaves the stock allocator, or kNoLimit.
  uint64_t unreserved;   // What could still be reserved.
  uint64_t cached;
  bool may_spill;
};

struct Sharing {
  char handle[128];
  uint64_t offset;  // Of the block, from what `open_shared` returns.
};

enum class BlockState : uint8_t { Free, Live, Pending };

struct Block {
  uint64_t bytes, requested;
  BlockState state;
};

enum class Action : uint8_t { EmptyCache, ReleaseIdle, ResetPeaks, ResetTotals, BeginCapture, EndCapture };

using SegmentVisitor = void (*)(void* context, uint64_t address, Stream stream, const Block* blocks, size_t count);

// A call that returns false or null has failed, and `last_error` tells the same thread why.
// Calls that take a device open it, except `is_open`.
struct Api {
  void* (*allocate)(int32_t device, uint64_t bytes, Stream stream);
  // Returns the allocated size, or 0 if the address is not elbowroom's.
  uint64_t (*free)(void* address, int32_t* device);
  uint64_t (*size_of)(const void* address);
  bool (*record_stream)(void* address, Stream stream);  // False if the address is not elbowroom's.
  void (*note_export)(void* address);
  const char* (*last_error)(int32_t* driver_code, bool* out_of_memory);  // The code is 0 unless the driver failed.
  bool (*is_open)(int32_t device);
  bool (*act)(int32_t device, Action action);
  bool (*stats)(int32_t device, Stats* stats);
  bool (*room)(int32_t device, Room* room);
  bool (*segments)(int32_t device, SegmentVisitor visit, void* context);
  bool (*set_cap)(int32_t device, uint64_t bytes);
  bool (*set_foreign)(int32_t device, const Foreign* foreign, const Peaks* earlier_peaks);
  bool (*add_peer)(int32_t device, int32_t peer);
  // For the stock allocator's pools. Taking back returns false if the address is not elbowroom's.
  void* (*lend_spill_pages)(int32_t device, uint64_t bytes, Stream stream);
  bool (*take_back_spill_pages)(void* address);
  // For tensors sent between processes. Every handle starts with "elbowroom".
  bool (*share)(int32_t device, void* address, Sharing* sharing);
  void* (*open_shared)(int32_t device, const char* handle);
  void (*close_shared)(void* start);
};

// What the allocator may ask of the shim. crates/python/src/hooks.rs is its other side.
struct Hooks {
  void (*trim_foreign)(int32_t device);  // With no lock held.
  Stream (*current_stream)(int32_t device);  // The calling thread's.
  // Has an older tensor's memory go through `free` too. Returns false if it is not the stock allocator's.
  bool (*adopt)(const void* tensor);
  void* allocator;  // The c10::Allocator.
};

// crates/python/src/inspector.rs is the other side of the rest. The caller zeroes the facts.
struct StorageFacts {
  void* address;
  uint64_t bytes;
  int32_t device;
};

struct TensorFacts {
  StorageFacts storage;
  const int64_t* sizes;
  size_t dimensions, item_bytes;
  bool is_shared;  // Something native holds it, besides its Python object.
  bool is_sparse, requires_grad, has_grad, may_be_cast;
};

// Borrowed from an autograd node: a tensor, or what a pack hook made of it and the hook that unpacks that.
struct SavedFacts {
  void* tensor;
  void* packed;
  void* unpack_hook;
};

struct Inspector {
  void (*tensor)(const void* tensor, TensorFacts* facts);
  void (*storage)(const void* storage, StorageFacts* facts);
  void (*sparse)(const void* tensor, StorageFacts (*parts)[3]);
  void (*saved)(const void* saved_variable, SavedFacts* facts);  // Null where Python can read it.
  // Null where a Python object always keeps its tensor alive.
  bool (*keep_alive)(void* tensor, void (*resurrect)(const void* context), const void* context);
};

enum class Mapping : uint8_t { None, PrivateFile, SharedFile, Watched };

using Released = void (*)(void* address, uint64_t bytes);

struct Mappings {
  void* (*storage_of)(const void* tensor);
  Mapping (*mapping_of)(void* storage);
  bool (*watch_storage)(void* storage, uint64_t bytes, Released released);
};

struct AutogradPosition {
  uint64_t thread, next_sequence;
  uint64_t running_thread, running_sequence;  // Those under which the running node was made.
  bool is_running;
};

}  // namespace elbowroom

#define ELBOWROOM_EXPORT extern "C" __attribute__((visibility("default")))

// Returns null, or why the shim could not be installed.
ELBOWROOM_EXPORT const char* elbowroom_install(const elbowroom::Api* api, elbowroom::Hooks* hooks);
ELBOWROOM_EXPORT void elbowroom_inspector(elbowroom::Inspector* inspector);
ELBOWROOM_EXPORT void elbowroom_mappings(elbowroom::Mappings* mappings);
ELBOWROOM_EXPORT void elbowroom_autograd_position(elbowroom::AutogradPosition* position);
