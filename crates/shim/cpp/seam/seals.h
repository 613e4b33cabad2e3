// Proves from reference counts that only autograd's saved variables reach a storage, and gives it a new address.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include "../entry_points.h"

namespace elbowroom {

inline void* storage_of(void* tensor) noexcept {
  return static_cast<const c10::TensorImpl*>(tensor)->unsafe_storage().unsafeGetStorageImpl();
}

inline void* address_of(void* storage) noexcept {
  return static_cast<c10::StorageImpl*>(storage)->_mutable_data_ptr_no_checks().get();
}

// The tensor is its first member, which is private. It is undefined if a hook has packed it.
inline const at::Tensor& tensor_in(void* saved_variable) { return *static_cast<const at::Tensor*>(saved_variable); }

inline void* saved_address(void* saved_variable) noexcept {
  const at::Tensor& tensor = tensor_in(saved_variable);
  void* storage = tensor.defined() ? storage_of(tensor.unsafeGetTensorImpl()) : nullptr;
  if (storage == nullptr) return nullptr;
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor.is_view() ? tensor._base() : tensor);
  return meta != nullptr && meta->requires_grad_ && !meta->grad_fn_ ? nullptr : address_of(storage);
}

#if ELBOWROOM_TORCH < 210
// A Python object has a reference only while Python refers to it.
inline size_t native_references(c10::TensorImpl* tensor) { return c10::raw::intrusive_ptr::use_count(tensor); }
inline bool is_held_by_python(c10::TensorImpl*) { return false; }
inline bool may_need_the_gil(c10::StorageImpl*) { return false; }
constexpr size_t kReferencesOfAnObject = 1;
inline size_t references_to_object(c10::TensorImpl*) { return 0; }
#else
// A Python object has a reference for as long as it exists, and its tensor has one to it in return.
inline size_t native_references(c10::TensorImpl* tensor) {
  return c10::raw::intrusive_ptr::use_count(tensor) - (tensor->pyobj_slot()->load_pyobj() != nullptr);
}

inline bool is_held_by_python(c10::TensorImpl* tensor) {
  return tensor->pyobj_slot()->load_pyobj() != nullptr && !tensor->pyobj_slot()->has_unique_reference();
}

// Locking a weak reference to such a storage can take the GIL.
inline bool may_need_the_gil(c10::StorageImpl* storage) { return storage->pyobj_slot()->load_pyobj() != nullptr; }

constexpr size_t kReferencesOfAnObject = 0;
inline size_t references_to_object(c10::TensorImpl* tensor) { return native_references(tensor) > 0; }
#endif

inline void set_address(c10::StorageImpl& storage, void* address) {
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  // The allocator takes the old block back itself.
  data.release_context();
  data = c10::DataPtr(address, address, data.get_deleter(), data.device());
}

class Seal {
 public:
  explicit Seal(void* address) : address_(address) {}

  void add(const at::Tensor& tensor) {
    for (Member& member : members_) {
      if (member.tensor == tensor.unsafeGetTensorImpl()) return void(++member.references);
    }
    members_.push_back({tensor.unsafeGetTensorImpl(), WeakTensor(tensor.getIntrusivePtr()), 1});
    if (const auto* view = torch::autograd::impl::get_view_autograd_meta(tensor)) {
      if (view->has_bw_view()) add(view->get_backward_view().base_);
      if (view->has_fw_view() && !view->shared_view_info()) add(view->get_forward_view().base_);
    }
    if (!storage_) storage_.emplace(tensor.storage().getWeakStorageImpl());
  }

  // For a tensor that is held through its Python object, and not by a saved variable.
  void add_object(const at::Tensor& tensor) {
    add(tensor);
    for (Member& member : members_) {
      if (member.tensor != tensor.unsafeGetTensorImpl()) continue;
      member.references = member.references - 1 + kReferencesOfAnObject;
      member.is_object = true;
    }
  }

  bool close() const {
    const auto storage = lock_storage();
    if (!storage || !has_known_references(storage.get())) return false;
    // Memory that is shared on write has a context of its own.
    const c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
    return data.get() == address_ && data.get_context() == address_ &&
           std::all_of(members_.begin(), members_.end(), [&](const Member& member) {
             return native_references(member.tensor) == member.references &&
                    (member.is_object || !is_held_by_python(member.tensor)) && storage_of(member.tensor) == storage.get();
           });
  }

  c10::StorageImpl* repoint(void* address, bool& has_moved) const {
    auto storage = lock_storage();
    has_moved = storage && has_known_references(storage.get());
    if (has_moved) set_address(*storage, address);
    return storage.release();
  }

  // A storage is restored before it gets a Python object, so this never needs the GIL.
  c10::StorageImpl* restore(void* address) const {
    auto storage = storage_->lock();
    if (storage && address != nullptr) set_address(*storage, address);
    return storage.release();
  }

  void* address() const { return address_; }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Member {
    c10::TensorImpl* tensor;
    WeakTensor keeps_readable;
    size_t references;
    bool is_object = false;
  };

  c10::intrusive_ptr<c10::StorageImpl> lock_storage() const {
    return storage_ && !may_need_the_gil(storage_->_unsafe_get_target()) ? storage_->lock() : nullptr;
  }

  // The caller holds one reference to the storage. Those that autograd has since let go of do not matter.
  bool has_known_references(c10::StorageImpl* storage) const {
    size_t alive = 0;
    for (const Member& member : members_) {
      if (member.keeps_readable.expired()) continue;
      if (native_references(member.tensor) > member.references) return false;
      ++alive;
    }
    return c10::raw::intrusive_ptr::use_count(storage) == alive + 1;
  }

  void* address_;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
  c10::SmallVector<Member, 3> members_;
};

inline void* new_seal(void* address) noexcept { return new Seal(address); }

inline void add_to_seal(void* seal, void* saved_variable) noexcept {
  auto& into = *static_cast<Seal*>(seal);
  if (saved_address(saved_variable) == into.address()) into.add(tensor_in(saved_variable));
}

inline size_t add_object_to_seal(void* seal, void* tensor) noexcept {
  auto& into = *static_cast<Seal*>(seal);
  // A tensor is only this pointer. Making one would count a reference.
  if (saved_address(&tensor) == into.address()) into.add_object(tensor_in(&tensor));
  return references_to_object(static_cast<c10::TensorImpl*>(tensor));
}

inline bool close_seal(void* seal) noexcept { return static_cast<Seal*>(seal)->close(); }

inline void drop_seal(void* seal) noexcept { delete static_cast<Seal*>(seal); }

inline void* repoint(void* seal, void* address, bool* has_moved) noexcept {
  return static_cast<const Seal*>(seal)->repoint(address, *has_moved);
}

inline void* restore(void* seal, void* address) noexcept { return static_cast<const Seal*>(seal)->restore(address); }

inline void invalidate_storage(void* storage) noexcept {
  static_cast<c10::StorageImpl*>(storage)->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "elbowroom dropped this activation to save memory, and could not compute it again: the device and the host are both out "
      "of memory, or the device has failed. Run the step again with a smaller batch, or with --recompute off");
}

inline void release_storage(void* storage) noexcept {
  c10::intrusive_ptr<c10::StorageImpl>::reclaim(static_cast<c10::StorageImpl*>(storage));
}

}  // namespace elbowroom
