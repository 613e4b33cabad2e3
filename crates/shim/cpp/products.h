// Gives each product a copy on the device in place of an operand that is spilled.
//
// It is a kernel below autograd, autocast and Python's modes, so none of them sees the copy, and the program's own
// tensor is not changed. The kernel is registered only when streaming first starts.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "operators.h"

namespace elbowroom {

// The same sizes, strides, offset and flags, since libraries choose their kernels by those.
inline at::Tensor on_copy(const at::Tensor& tensor, const Operand& operand, Address copy) {
  auto impl = tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(c10::VariableVersion(0), true);
  c10::DataPtr start(static_cast<char*>(copy) - operand.offset, tensor.device());
  impl->set_storage_keep_dtype(c10::Storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(start)));
  if (tensor.requires_grad() && !impl->is_inference()) impl->set_requires_grad(true);
  return at::Tensor(std::move(impl));
}

struct Copies {
  ~Copies() { std::for_each(addresses.begin(), addresses.end(), listener->unstage); }
  c10::SmallVector<Address, 4> addresses;
};

inline void run_product(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const bool is_part_of_a_write = writes_under_way > 0 || !at::isRecordFunctionEnabled();
  c10::IValue* const values = stack->data() + stack->size() - arguments.size();
  // A kernel may check whether its output overlaps an operand, as in addmm(x, a, b, out=x).
  const auto is_written = [&](const at::Tensor& tensor) {
    for (size_t index = 0; index < arguments.size(); ++index) {
      if (arguments[index].alias_info() == nullptr || !values[index].isTensor()) continue;
      if (values[index].unsafeToTensorImpl()->unsafe_storage().is_alias_of(tensor.unsafeGetTensorImpl()->unsafe_storage())) return true;
    }
    return false;
  };
  Copies copies;
  for (size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& value = values[index];
    if (!value.isTensor() || !value.toTensor().defined() || is_written(value.toTensor())) continue;
    const Operand operand = to_operand(*value.unsafeToTensorImpl(), false);
    if (Address copy = listener->stage(operand, is_part_of_a_write)) {
      copies.addresses.push_back(copy);
      value = on_copy(value.toTensor(), operand, copy);
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), stack);
}

// A thread that is dispatching meanwhile skips the key until the kernel is in place. It is never removed.
inline void stage_operands() noexcept try {
  static bool is_registered = false;
  if (std::exchange(is_registered, true)) return;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = is_among(name.name, kProducts) ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) continue;
    new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, c10::DispatchKey::BackendSelect,
                                                            c10::KernelFunction::makeFromBoxedFunction<&run_product>(),
                                                            std::nullopt, nullptr, "registered by elbowroom"));
  }
} catch (const std::exception&) {
  // The remaining products read their operands where they are.
}

}  // namespace elbowroom
