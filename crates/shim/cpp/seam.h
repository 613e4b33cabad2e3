// The private C interface of the operator seam. crates/python/src/seam/table.rs is its other side.
#pragma once

#include "api.h"

namespace elbowroom {

// Names an autograd node for good.
struct NodeKey {
  uint64_t thread, sequence;
};

struct Operator {
  const char* name;
  void* const* tensors;
  size_t tensor_count;
  bool has_graph;       // Gradients are being recorded, and some argument has a node.
  bool is_above_kernels;  // No kernel of this thread is running, so torch could call Python here too.
};

struct Listener {
  void (*enter)(const Operator* op);
  void (*leave)();
  void (*enter_node)(NodeKey node, bool keeps_graph);
};

// Returns whether to go on to the nodes that come before this one.
using NodeVisitor = bool (*)(void* context, NodeKey key, const void* kind, const void* node);

struct Seam {
  void (*listen)(const Listener* listener);  // Null ends it.
  bool (*is_in_backward)();
  void* (*storage_of)(const void* tensor);
  void* (*address_of)(void* storage);

  void (*visit_graph)(const void* tensor, NodeVisitor visit, void* context);
  void* (*watch_node)(const void* node);
  bool (*is_node_alive)(const void* watch);
  // With the GIL. Gives `use` a new reference to the node's Python object, unless the node is gone or running.
  void (*with_node)(const void* watch, void (*use)(void* context, void* object), void* context);
  void (*drop_watch)(void* watch);
  void* (*saved_address)(const void* saved_variable);  // Null for a weight, and for what a hook has packed.

  void* (*new_seal)(void* address);
  void (*add_to_seal)(void* seal, const void* saved_variable);
  bool (*close_seal)(void* seal);  // With the GIL. Returns whether the variables added are all that reaches the storage.
  void (*drop_seal)(void* seal);
  // Returns null, or a reference to the storage, to be released when no lock is held.
  void* (*repoint)(const void* seal, void* address, bool* has_moved);
  void (*release_storage)(void* storage);
};

}  // namespace elbowroom

ELBOWROOM_EXPORT void elbowroom_seam(elbowroom::Seam* seam);
