// Tells whether one call of a repeatable operator can be replayed. It is much cheaper than writing the recipe.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/forward_grad.h>

#include "recipes.h"

namespace elbowroom {

inline bool is_plain(const c10::TensorImpl& tensor) {
  const c10::DispatchKeySet own = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView - c10::autocast_dispatch_keyset;
  return typeid(tensor) == typeid(c10::TensorImpl) && (tensor.is_cpu() || tensor.is_cuda()) && own == dense_keys(tensor.device()) &&
         !tensor.has_symbolic_sizes_strides() && address_of_storage(tensor) != nullptr;
}

// Nothing but autocast is switched on for this thread, no Python can run inside the operator, and it
// updates no tangent for forward-mode differentiation.
inline bool is_plain_forward_pass() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return c10::GradMode::is_enabled() && keys.included_ == c10::default_included_set &&
         !keys.excluded_.has(c10::DispatchKey::AutogradFunctionality) && at::SavedTensorDefaultHooks::get_tls_state().stack.empty() &&
         !at::NoTF32Guard::should_disable_tf32() && !torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

// `visit` also gets the tensor's place in a list, or -1.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) return visit(*value.unsafeToTensorImpl(), -1);
  if (!value.isList()) return;
  const c10::ArrayRef<c10::IValue> items = value.toListRef();
  for (size_t at = 0; at < items.size(); ++at) {
    if (items[at].isTensor() && items[at].toTensor().defined()) visit(*items[at].unsafeToTensorImpl(), at);
  }
}

inline bool is_number(const c10::TensorImpl& tensor, bool is_target) { return tensor.is_cpu() && tensor.dim() == 0 && !is_target; }

struct Outline {
  Outline() = default;

  // The traits must have an operator. `tensors` are all the call's, in order.
  Outline(const Replayable& traits, const char* name, c10::ArrayRef<const c10::IValue> values, c10::ArrayRef<void*> tensors) {
    const auto tensor_at = [&](size_t at) -> const c10::TensorImpl& { return *static_cast<c10::TensorImpl*>(tensors[at]); };
    for (size_t at = 0; at < tensors.size(); ++at) {
      if (tensor_at(at).is_cuda()) device = tensor_at(at).device();
    }
    const c10::DispatchKey autocast = device.is_cpu() ? c10::DispatchKey::AutocastCPU : c10::DispatchKey::AutocastCUDA;
    is_casting = !c10::impl::tls_is_dispatch_key_excluded(autocast);
    is_recast = is_casting && traits.op->hasKernelForDispatchKey(autocast);
    const bool is_foreign = device.is_cpu() ? traits.is_foreign_on_cpu : traits.is_foreign_on_gpu;
    if (tensors.empty() || is_recast || is_foreign || (traits.is_in_place && !values[0].isTensor())) return;
    signature = reinterpret_cast<uintptr_t>(name);
    for (size_t at = 0; at < tensors.size(); ++at) {
      const c10::TensorImpl& tensor = tensor_at(at);
      if (!is_plain(tensor) || !(is_number(tensor, at == 0 && traits.is_in_place) || tensor.device() == device)) return;
      signature = c10::get_hash(signature, int(tensor.dtype().toScalarType()), tensor.dim());
    }
    is_self_contained = true;
  }

  int32_t device_index() const { return device.is_cpu() ? CPU_DEVICE : device.index(); }

  c10::Device device = c10::kCPU;
  // The same for this place in the program whatever the shapes.
  size_t signature = 0;
  bool is_casting = false;
  // Autocast calls the operator again, with its own arguments.
  bool is_recast = false;
  // It runs only torch's own kernels, which use nothing but its arguments and the memory that they allocate.
  bool is_self_contained = false;
};

}  // namespace elbowroom
