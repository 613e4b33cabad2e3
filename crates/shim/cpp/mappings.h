// Recognises a storage that maps a file, and tells when it lets go of its memory.
#pragma once

#include <ATen/MapAllocator.h>
#include <c10/core/TensorImpl.h>

#include "entry_points.h"

namespace elbowroom {

// Owns a storage's memory in its place. It reports before the memory goes, since the address may be used again at once.
struct Watch {
  ~Watch() { released(owner.get(), bytes); }
  static void end(void* watch) { delete static_cast<Watch*>(watch); }

  c10::DataPtr owner;
  uint64_t bytes;
  Released released;
};

// Torch knows a whole mapping by its deleter and context, as in `is_shared`. This is such a context that maps nothing.
struct WatchedMapping final : at::MapAllocator {
  WatchedMapping(const at::MapAllocator& mapping, c10::DataPtr& owner, uint64_t bytes, Released released)
      : at::MapAllocator(mapping.filename(), mapping.flags(), 0), watch{std::move(owner), bytes, released} {}

  Watch watch;
};

inline void* storage_of(void* tensor) noexcept {
  return static_cast<const c10::TensorImpl*>(tensor)->unsafe_storage().unsafeGetStorageImpl();
}

inline Mapping mapping_of(void* storage) noexcept {
  const c10::DataPtr& data = static_cast<c10::StorageImpl*>(storage)->_mutable_data_ptr_no_checks();
  at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(data);
  if (data.get_deleter() == &Watch::end || dynamic_cast<WatchedMapping*>(mapping) != nullptr) return Mapping::Watched;
  if (mapping == nullptr || (mapping->flags() & at::ALLOCATOR_MAPPED_SHAREDMEM)) return Mapping::None;
  return mapping->flags() & at::ALLOCATOR_MAPPED_SHARED ? Mapping::SharedFile : Mapping::PrivateFile;
}

inline bool watch_storage(void* storage, uint64_t bytes, Released released) noexcept try {
  c10::DataPtr& data = static_cast<c10::StorageImpl*>(storage)->_mutable_data_ptr_no_checks();
  void* address = data.get();
  const c10::DeleterFnPtr deleter = data.get_deleter();
  if (const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(data)) {
    at::MapAllocator* context = new WatchedMapping(*mapping, data, bytes, released);
    data = c10::DataPtr(address, context, deleter, c10::kCPU);
  } else {
    data = c10::DataPtr(address, new Watch{std::move(data), bytes, released}, &Watch::end, c10::kCPU);
  }
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace elbowroom

void elbowroom_mappings(elbowroom::Mappings* mappings) {
  *mappings = {&elbowroom::storage_of, &elbowroom::mapping_of, &elbowroom::watch_storage};
}
