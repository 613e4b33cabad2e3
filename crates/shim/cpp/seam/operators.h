// Shows the listener each operator and each backward node, on every thread, before it runs.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/variable.h>

#include "recipe_writer.h"

namespace torch::autograd {
// From graph_task.h, which takes seconds to compile.
TORCH_API bool get_current_graph_task_keep_graph();
TORCH_API int get_current_graph_task_id();
}  // namespace torch::autograd

namespace elbowroom {

// It outlives `listen(nullptr)`, for the operators that are still running.
inline const Listener* listener = nullptr;

inline bool is_in_backward() noexcept { return torch::autograd::get_current_graph_task_id() != -1; }

// An autograd function switches both kinds of differentiation off. `no_grad` leaves the forward kind on.
inline bool is_in_function_body() noexcept {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
}

// The operators and ranges that this thread is in.
struct Nesting {
  int operators = 0, functions = 0, products = 0;
  // Of those autograd functions, the ones that were called while gradients were being recorded.
  int recorded_functions = 0;
  // The operators among those that are known only to call others. They are counted while taping.
  int wrappers = 0;
  bool is_in_self_contained = false;
  // What they may write to, outermost first. Null stands for any storage.
  std::vector<Address> written;
  EffectsCache effects;

  bool may_write_to(Address storage) const {
    return std::any_of(written.begin(), written.end(), [&](Address each) { return !each || each == storage; });
  }
};
inline thread_local Nesting nesting;
// That of the thread whose operators are recorded.
inline std::atomic<const Nesting*> taping_thread = nullptr;

struct Arguments {
  c10::SmallVector<void*, 16> tensors;
  c10::SmallVector<Operand, 16> operands;
  bool has_node = false;

  void add(const c10::IValue& value, bool is_written) {
    if (value.isTensor() && value.toTensor().defined()) {
      const auto* autograd = torch::autograd::impl::get_autograd_meta(value.toTensor());
      has_node |= autograd != nullptr && autograd->grad_fn_;
      tensors.push_back(value.unsafeToTensorImpl());
      operands.push_back(to_operand(*value.unsafeToTensorImpl(), is_written));
    } else if (value.isList() && !value.isIntList()) {
      for (const c10::IValue& item : value.toListRef()) add(item, is_written);
    }
  }

  // A storage may get a new address until the listener has let the operator in.
  void refresh_written() {
    for (size_t index = 0; index < operands.size(); ++index) {
      if (operands[index].is_written) operands[index].storage = address_of_storage(*static_cast<c10::TensorImpl*>(tensors[index]));
    }
  }
};

struct Entered : at::ObserverContext {
  Entered(Nesting& thread, const at::RecordFunction& call, Effects effects, c10::ArrayRef<Operand> operands, bool is_wrapper)
      : thread(thread),
        effects(effects),
        is_wrapper(is_wrapper),
        is_function(effects.is_range && call.seqNr() >= 0),
        is_recorded_function(is_function && c10::GradMode::is_enabled()),
        earlier_writes(thread.written.size()) {
    count(1);
    for (const Operand& operand : operands) {
      if (operand.is_written && operand.storage != nullptr) thread.written.push_back(operand.storage);
    }
  }
  void leave(const at::RecordFunction& call) const {
    thread.is_in_self_contained = false;
    if (writer) writer->finish(results_of(call), *listener);
    count(-1);
    // What follows may run operators, which use the list.
    const auto own = thread.written.begin() + std::min(earlier_writes, thread.written.size());
    const c10::SmallVector<Address, 4> written(own, thread.written.end());
    thread.written.erase(own, thread.written.end());
    listener->leave(written.data(), written.size());
  }
  void count(int change) const {
    thread.operators += effects.is_range ? 0 : change;
    thread.functions += is_function ? change : 0;
    thread.recorded_functions += is_recorded_function ? change : 0;
    thread.products += effects.kind == OperatorKind::Product ? change : 0;
    thread.wrappers += is_wrapper ? change : 0;
  }
  Nesting& thread;
  const Effects effects;
  const bool is_wrapper, is_function, is_recorded_function;
  const size_t earlier_writes;
  std::unique_ptr<RecipeWriter> writer;
};

inline std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& call) {
  // Such a range may end on another thread.
  if (call.isAsync()) return nullptr;
  Nesting& thread = nesting;
  if (thread.is_in_self_contained) return nullptr;
  const char* const name = call.name();
  const Effects effects = thread.effects.of(call, name);
  // Most calls are views, or allocations inside another operator.
  const bool is_trivial = effects.kind == OperatorKind::ReadsLittle && !effects.may_write() && !effects.is_range;
  if (is_trivial && thread.operators > 0 && (effects.is_only_metadata || !listener->wants_gathers())) return nullptr;
  const c10::ArrayRef<const c10::IValue> inputs = arguments_of(call);
  const bool is_view = effects.is_view && !inputs.empty() && inputs[0].isTensor();
  if (is_view && !listener->wants_view(address_of_storage(*inputs[0].unsafeToTensorImpl()))) return nullptr;
  Arguments arguments;
  size_t index = 0;
  for (const c10::IValue& input : inputs) arguments.add(input, effects.written >> std::min<size_t>(index++, 63) & 1);
  const bool is_taping = &thread == taping_thread.load(std::memory_order_relaxed) && thread.operators == thread.wrappers &&
                            !effects.is_range && effects.kind != OperatorKind::Unknown && is_plain_forward_pass() && !is_in_backward();
  const Replayable* traits = is_taping ? &replayable(call, effects) : nullptr;
  const Outline outline = traits && traits->op ? Outline(*traits, name, inputs, arguments.tensors) : Outline();
  const uint64_t key = outline.is_self_contained ? listener->key_to_tape(outline.device_index(), outline.signature) : 0;
  auto writer = key != 0 ? std::make_unique<RecipeWriter>(inputs, *traits, outline, key) : nullptr;
  const Operator op{name,
                    arguments.tensors.data(),
                    arguments.operands.data(),
                    arguments.tensors.size(),
                    writer ? writer->describe() : nullptr,
                    effects.kind == OperatorKind::Product ? output_bytes(name, inputs) : 0,
                    effects.kind,
                    arguments.has_node && c10::GradMode::is_enabled(),
                    thread.operators == 0,
                    thread.recorded_functions > 0,
                    thread.functions == 0 && is_in_function_body(),
                    !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality),
                    thread.products > 0 || effects.kind == OperatorKind::Product};
  const bool is_taped = listener->enter(&op);
  arguments.refresh_written();
  const bool is_wrapper = (traits && traits->is_wrapper) || outline.is_recast;
  auto entered = std::make_unique<Entered>(thread, call, effects, arguments.operands, is_wrapper);
  if (is_taped) writer->start(), entered->writer = std::move(writer);
  thread.is_in_self_contained = outline.is_self_contained;
  return entered;
}

inline void leave_operator(const at::RecordFunction& call, at::ObserverContext* entered) {
  if (entered != nullptr) static_cast<Entered*>(entered)->leave(call);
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

// Torch gathers an operator's results only while some callback asks for them.
inline void tape(bool is_on) noexcept {
  static at::CallbackHandle results;
  const bool was_on = taping_thread.exchange(is_on ? &nesting : nullptr) != nullptr;
  if (was_on && !is_on) at::removeCallback(results);
  if (was_on || !is_on) return;
  const auto nothing = [](const at::RecordFunction&) { return std::unique_ptr<at::ObserverContext>(); };
  results = at::addGlobalCallback(at::RecordFunctionCallback(nothing).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace elbowroom
