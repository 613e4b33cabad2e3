// Puts elbowroom under torch's CPU tensors.
#include <c10/core/CPUAllocator.h>

#include "errors.h"
#include "mappings.h"
#include "tensors.h"

namespace elbowroom {
namespace {

c10::Allocator* stock = nullptr;

void release(void* address) {
  if (address == nullptr) return;
  c10::profiledCPUMemoryReporter().Delete(address);
  int32_t device = CPU_DEVICE;
  // Raw memory from before the install comes back through whichever allocator is current.
  if (api->free(address, &device) == 0) stock->raw_deallocate(address);
}

bool adopt(void* tensor) noexcept {
  c10::StorageImpl* storage = static_cast<const c10::TensorImpl*>(tensor)->unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || stock->raw_deleter() == nullptr) return false;
  return storage->_mutable_data_ptr_no_checks().compare_exchange_deleter(stock->raw_deleter(), &release);
}

struct CpuAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = nullptr;
    if (bytes > 0) {
      address = api->allocate(CPU_DEVICE, bytes, {});
      if (address == nullptr) throw_last_error([&] { c10::profiledCPUMemoryReporter().OutOfMemory(bytes); });
      c10::profiledCPUMemoryReporter().New(address, bytes);
    }
    return {address, address, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace
}  // namespace elbowroom

const char* elbowroom_install(const elbowroom::AllocatorApi* api, elbowroom::Hooks* hooks) {
  hooks->adopt = &elbowroom::adopt;
  elbowroom::api = api;
  elbowroom::stock = c10::GetCPUAllocator();
  // Never destroyed: tensors outlive static destructors.
  auto* allocator = new elbowroom::CpuAllocator;
  hooks->allocator = static_cast<c10::Allocator*>(allocator);
  c10::SetCPUAllocator(allocator, 1);
  if (c10::GetCPUAllocator() != allocator) return "another library has replaced torch's CPU allocator. Use only one";
  return nullptr;
}
