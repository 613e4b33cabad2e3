// The operator seam. It is a shim of its own because autograd's headers compile slowly.
#include "live_storages.h"
#include "nodes.h"
#include "products.h"
#include "seals.h"

void elbowroom_seam(elbowroom::Seam* seam) {
  using namespace elbowroom;
  *seam = {.listen = &listen,
           .stage_operands = &stage_operands,
           .is_in_backward = &is_in_backward,
           .autograd_position = &autograd_position,
           .storage_of = &storage_of,
           .address_of = &address_of,
           .visit_graph = &visit_graph,
           .watch_node = &watch_node,
           .is_node_alive = &is_node_alive,
           .with_node = &with_node,
           .with_native_node = &with_native_node,
           .drop_watch = &drop_watch,
           .saved_address = &saved_address,
           .new_seal = &new_seal,
           .add_to_seal = &add_to_seal,
           .add_object_to_seal = &add_object_to_seal,
           .close_seal = &close_seal,
           .drop_seal = &drop_seal,
           .repoint = &repoint,
           .release_storage = &release_storage,
           .restore = &restore,
           .invalidate_storage = &invalidate_storage,
           .gradient_of = &gradient_of,
           .hold_storage = &hold_storage,
           .readdress = &readdress,
           .tape = &tape,
           .note_settings = &note_settings,
           .run_recipe = &run_recipe,
           .are_equal = &are_equal,
           .drop_recipe = &drop_recipe};
}
