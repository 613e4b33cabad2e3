// The operator seam, and which autograd node a thread is running or is about to make. It is apart from the allocators
// because its headers compile slowly.
#include "nodes.h"
#include "operators.h"
#include "seals.h"

void elbowroom_seam(elbowroom::Seam* seam) {
  using namespace elbowroom;
  *seam = {&listen,        &is_in_backward, &storage_of, &address_of,  &visit_graph,   &watch_node,
           &is_node_alive, &with_node,      &drop_watch, &saved_address, &new_seal, &add_to_seal,
           &close_seal,    &drop_seal,      &repoint,    &release_storage};
}

void elbowroom_autograd_position(elbowroom::AutogradPosition* position) {
  *position = {at::RecordFunction::currentThreadId(), at::sequence_number::peek(), 0, 0, false};
  if (const auto node = torch::autograd::get_current_node()) {
    position->running_thread = node->thread_id();
    position->running_sequence = node->sequence_nr();
    position->is_running = true;
  }
}
