// Finds and watches autograd's nodes, and changes nothing in them.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "../entry_points.h"

namespace elbowroom {

using torch::autograd::Node;
// A shared_ptr in older torches, and an intrusive_ptr in newer ones.
using NodePointer = decltype(torch::autograd::Edge::function);

}  // namespace elbowroom

namespace torch::autograd {
// From python_cpp_function.h, which needs Python's headers.
TORCH_API PyObject* functionToPyObject(const elbowroom::NodePointer& node);
}  // namespace torch::autograd

namespace elbowroom {

inline std::weak_ptr<Node> weaken(const std::shared_ptr<Node>& node) { return node; }

template <typename Target>
c10::weak_intrusive_ptr<Target> weaken(const c10::intrusive_ptr<Target>& node) {
  return c10::weak_intrusive_ptr<Target>(node);
}

using Watch = decltype(weaken(std::declval<NodePointer>()));

// A node holds its lock while it reads or releases what it saved.
inline std::unique_lock<std::mutex> try_to_lock(Node& node) {
  struct Access : Node {
    using Node::mutex_;
  };
  return {node.*&Access::mutex_, std::try_to_lock};
}

inline void autograd_position(AutogradPosition* position) noexcept {
  const bool has_hooks = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  *position = {at::RecordFunction::currentThreadId(), at::sequence_number::peek(), 0, 0, false, c10::GradMode::is_enabled(), has_hooks};
  if (const auto node = torch::autograd::get_current_node()) {
    position->running_thread = node->thread_id();
    position->running_sequence = node->sequence_nr();
    position->is_running = true;
  }
}

inline void visit_graph(void* tensor, NodeVisitor visit, void* context) noexcept {
  const auto* meta = static_cast<torch::autograd::AutogradMeta*>(static_cast<const c10::TensorImpl*>(tensor)->autograd_meta());
  if (meta == nullptr) return;
  // Unlike `grad_fn()`, the field makes no new node for a view whose base has changed.
  c10::SmallVector<NodePointer, 8> waiting{meta->grad_fn_};
  while (!waiting.empty()) {
    NodePointer node = waiting.pop_back_val();
    // A node that accumulates a gradient has the highest number, and saves nothing.
    if (!node || node->sequence_nr() == UINT64_MAX) continue;
    if (!visit(context, {node->thread_id(), node->sequence_nr()}, const_cast<std::type_info*>(&typeid(*node)), &node)) continue;
    for (const auto& edge : node->next_edges()) waiting.push_back(edge.function);
    // An operation in place on a view is wrapped in this.
    if (auto* wrapper = dynamic_cast<torch::autograd::CopySlices*>(node.get())) {
      if (const auto lock = try_to_lock(*node)) waiting.push_back(wrapper->fn);
    }
  }
}

inline void* watch_node(void* node) noexcept { return new Watch(weaken(*static_cast<const NodePointer*>(node))); }

inline bool is_node_alive(void* watch) noexcept { return !static_cast<const Watch*>(watch)->expired(); }

inline void with_node(void* watch, void (*use)(void*, void*), void* context) noexcept try {
  const NodePointer node = static_cast<const Watch*>(watch)->lock();
  if (!node) return;
  if (const auto lock = try_to_lock(*node)) use(context, torch::autograd::functionToPyObject(node));
} catch (const std::exception&) {
  // Python had no memory for the object. What the node saved stays where it is.
}

inline void with_native_node(void* watch, void (*use)(void*, void*), void* context) noexcept {
  const NodePointer node = static_cast<const Watch*>(watch)->lock();
  if (!node) return;
  if (const auto lock = try_to_lock(*node)) use(context, node.get());
}

inline void drop_watch(void* watch) noexcept { delete static_cast<Watch*>(watch); }

}  // namespace elbowroom
