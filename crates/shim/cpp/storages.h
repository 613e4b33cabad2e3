// Lets the allocator move the storage of a tensor that only autograd holds.
#pragma once

#include <c10/core/TensorImpl.h>

#include "api.h"

namespace elbowroom {

template <c10::DeleterFnPtr release, Stream (*current_stream)(c10::Device)>
struct Storages {
  static void fill(Hooks* hooks) {
    hooks->describe = &describe;
    hooks->exclusive_block = &exclusive_block;
    hooks->repoint = &repoint;
  }

  // Null for sparse and wrapper tensors, foreign memory and copy-on-write storage.
  static c10::StorageImpl* own_storage(const void* tensor) noexcept {
    c10::StorageImpl* storage = static_cast<const c10::TensorImpl*>(tensor)->unsafe_storage().unsafeGetStorageImpl();
    return storage != nullptr && storage->_mutable_data_ptr_no_checks().get_deleter() == release ? storage : nullptr;
  }

  static bool describe(const void* tensor, StorageInfo* info) noexcept {
    c10::StorageImpl* storage = own_storage(tensor);
    if (storage == nullptr) return false;
    const c10::DataPtr& pointer = storage->_mutable_data_ptr_no_checks();
    *info = {storage, pointer.get(), current_stream(pointer.device())};
    return true;
  }

  // `tensors` are distinct, and each has its Python object as the one owner that may remain.
  static void* exclusive_block(void* storage, void* const* tensors, size_t count) noexcept {
    for (size_t index = 0; index < count; ++index) {
      auto* tensor = static_cast<c10::TensorImpl*>(tensors[index]);
      if (c10::raw::intrusive_ptr::use_count(tensor) != 1 || own_storage(tensor) != storage) return nullptr;
    }
    auto* own = static_cast<c10::StorageImpl*>(storage);
    return count > 0 && c10::raw::intrusive_ptr::use_count(own) == count ? own->_mutable_data_ptr_no_checks().get() : nullptr;
  }

  // The allocator has already taken the old block back.
  static void repoint(void* storage, void* address) noexcept {
    c10::DataPtr& pointer = static_cast<c10::StorageImpl*>(storage)->_mutable_data_ptr_no_checks();
    pointer.release_context();
    pointer = c10::DataPtr(address, address, release, pointer.device());
  }
};

}  // namespace elbowroom
