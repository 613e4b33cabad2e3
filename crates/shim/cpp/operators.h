// Shows the listener each operator and each backward node, on every thread, before it runs.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/variable.h>

#include "entry_points.h"

namespace torch::autograd {
// From graph_task.h, which takes seconds to compile.
TORCH_API bool get_current_graph_task_keep_graph();
TORCH_API int get_current_graph_task_id();
}  // namespace torch::autograd

namespace elbowroom {

// It outlives `listen(nullptr)`, for the operators that are still running.
inline const Listener* listener = nullptr;

inline bool is_in_backward() noexcept { return torch::autograd::get_current_graph_task_id() != -1; }

inline void add_tensors(const c10::IValue& value, c10::SmallVector<void*, 16>& tensors, bool& has_node) {
  if (value.isTensor() && value.toTensor().defined()) {
    const auto* autograd = torch::autograd::impl::get_autograd_meta(value.toTensor());
    has_node |= autograd != nullptr && autograd->grad_fn_;
    tensors.push_back(value.unsafeToTensorImpl());
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& item : value.toListRef()) add_tensors(item, tensors, has_node);
  }
}

struct Entered : at::ObserverContext {};

inline std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& call) {
  // Such a range may end on another thread.
  if (call.isAsync()) return nullptr;
  c10::SmallVector<void*, 16> tensors;
  bool has_node = false;
  for (const c10::IValue& input : call.inputs()) add_tensors(input, tensors, has_node);
  const bool is_above_kernels = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
  const Operator op{call.name(), tensors.data(), tensors.size(), has_node && c10::GradMode::is_enabled(), is_above_kernels};
  listener->enter(&op);
  return std::make_unique<Entered>();
}

inline void leave_operator(const at::RecordFunction&, at::ObserverContext* entered) {
  if (entered != nullptr) listener->leave();
}

inline std::unique_ptr<at::ObserverContext> enter_node(const at::RecordFunction& call) {
  const bool keeps_graph = torch::autograd::get_current_graph_task_keep_graph();
  listener->enter_node({call.forwardThreadId(), uint64_t(call.seqNr())}, keeps_graph);
  return nullptr;
}

inline void listen(const Listener* to) noexcept {
  static at::CallbackHandle operators, nodes;
  if (to == nullptr) return at::removeCallback(operators), at::removeCallback(nodes);
  listener = to;
  using Callback = at::RecordFunctionCallback;
  operators = at::addGlobalCallback(
      Callback(&enter_operator, &leave_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  nodes = at::addGlobalCallback(Callback(&enter_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

}  // namespace elbowroom
