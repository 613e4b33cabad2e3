// Turns the allocator's failures into torch's exceptions.
#pragma once

#include <c10/util/Exception.h>

#include <string>

#include "entry_points.h"

namespace elbowroom {

inline const AllocatorApi* api = nullptr;

// Throws this thread's last error, after `before_out_of_memory` if memory ran out.
template <typename Callback>
[[noreturn]] void throw_last_error(Callback before_out_of_memory) {
  bool out_of_memory = false;
  int32_t driver_code = 0;
  const std::string message = api->last_error(&driver_code, &out_of_memory);
  if (out_of_memory) {
    before_out_of_memory();
    C10_THROW_ERROR(OutOfMemoryError, message);
  }
  if (driver_code != 0) throw c10::AcceleratorError({__func__, __FILE__, uint32_t(__LINE__)}, driver_code, message);
  C10_THROW_ERROR(Error, message);
}

inline void check(bool succeeded) {
  if (C10_UNLIKELY(!succeeded)) throw_last_error([] {});
}

}  // namespace elbowroom
