// Out-of-memory observers, which hear only of the failures that reach the program.
#pragma once

#include <mutex>
#include <vector>

#include "forwarding.h"

namespace elbowroom {

class Observers {
 public:
  // Keeps the stock allocator's failures on this thread from them, while elbowroom has more to try.
  struct Muted {
    explicit Muted(bool is_muted) { is_muted_ = is_muted; }
    ~Muted() { is_muted_ = false; }
  };

  // Returns what to give the stock allocator in the observer's place.
  OutOfMemoryObserver add(OutOfMemoryObserver observer) {
    const std::lock_guard lock(mutex_);
    observers_.push_back(observer);
    return [observer](auto... figures) {
      if (!is_muted_) observer(figures...);
    };
  }

  void notify(DeviceIndex device, size_t bytes, size_t total, size_t free) {
    // Copied, since an observer may run Python.
    const auto observers = (std::lock_guard(mutex_), observers_);
    for (const auto& observer : observers) observer(device, bytes, total, free);
  }

 private:
  static inline thread_local bool is_muted_ = false;
  std::mutex mutex_;
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace elbowroom
