// Tells which autograd node a thread is running or is about to make. It is apart because its headers compile slowly.
#include <torch/csrc/autograd/function.h>

#include "api.h"

void elbowroom_autograd_position(elbowroom::AutogradPosition* position) {
  *position = {at::RecordFunction::currentThreadId(), at::sequence_number::peek(), 0, 0, false};
  if (const auto node = torch::autograd::get_current_node()) {
    position->running_thread = node->thread_id();
    position->running_sequence = node->sequence_nr();
    position->is_running = true;
  }
}
