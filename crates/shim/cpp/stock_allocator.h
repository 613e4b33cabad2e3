// The stock allocator's share of the work: graph pools, memory pools, and everything while its history is recorded or
// caching is off. This counts what it holds, and keeps it within the budget.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/env.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "observers.h"
#include "pool_source.h"
#include "statistics.h"

namespace elbowroom {

inline bool is_capturing() { return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None; }

// As torch.distributed reads its switches.
inline bool is_set(const char* variable) { return c10::utils::get_env(variable).value_or("").find_first_of("1yYtT") == 0; }

inline Room room_on(DeviceIndex device) {
  Room room{};
  check(api->room(device, &room));
  return room;
}

// Sends some streams' or threads' allocations to a pool, for a graph capture or for use_mem_pool.
struct Route {
  MempoolId_t pool;
  std::function<bool(cudaStream_t)> filter;
  bool may_spill;
};

enum class Target { Own, Stock, Pool, SpillingPool };

struct DeviceState {
  std::atomic<bool> stock_changed{false};
  std::atomic<bool> stock_freed{false};
  std::atomic<size_t> route_count{0};
  std::atomic<int64_t> survived_failures{0};  // The stock allocator's, which the program never saw.
  std::mutex mutex;
  std::vector<Route> routes;
  std::set<MempoolId_t> spilling_pools;
  double fraction = 1.0;
};

class StockAllocator : public Forwarding {
 public:
  using Forwarding::Forwarding;

  void init(int device_count) override {
    stock_->init(device_count);
    if (device_count_.exchange(device_count) > 0) return;
    // Tensors from before the install go back to the stock allocator directly. This runs under its lock.
    stock_->attachAllocatorTraceTracker([this](const TraceEntry& entry) {
      if (entry.action_ == TraceEntry::SNAPSHOT) return;
      devices_[entry.device_].stock_changed = true;
      if (entry.action_ == TraceEntry::FREE_COMPLETED) devices_[entry.device_].stock_freed = true;
    });
    follow_caching();
    history_ = stock_->isHistoryEnabled();
    for (DeviceIndex device = 0; device < device_count; ++device) {
      if (stock_->getDeviceStats(device).reserved_bytes[0].peak == 0) continue;
      devices_[device].stock_freed = true;
      open(device);
    }
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, std::function<bool(cudaStream_t)> filter) override {
    DeviceState& state = open(device);
    // The new pool's extra reference is dropped once the route holds one.
    const bool is_new = create_spilling_pool(device, pool);
    stock_->beginAllocateToPool(device, pool, filter);
    if (is_new) stock_->releasePool(device, pool);
    check(api->act(device, Action::BeginCapture));
    const std::lock_guard lock(state.mutex);
    state.routes.push_back({pool, std::move(filter), state.spilling_pools.count(pool) > 0});
    ++state.route_count;
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    stock_->endAllocateToPool(device, pool);
    DeviceState& state = devices_[device];
    const std::lock_guard lock(state.mutex);
    const auto route = std::find_if(state.routes.begin(), state.routes.end(), [&](auto& r) { return r.pool == pool; });
    if (route == state.routes.end()) return;
    state.routes.erase(route);
    --state.route_count;
    check(api->act(device, Action::EndCapture));
  }

  double getMemoryFraction(DeviceIndex device) override {
    return api->is_open(device) ? devices_[device].fraction : stock_->getMemoryFraction(device);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    stock_->setMemoryFraction(fraction, device);
    open(device);
    cap(device, fraction);
  }

  void enable(bool value) override {
    stock_->enable(value);
    follow_caching();
  }

  void trim_stock(DeviceIndex device) {
    for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    empty_stock_cache(device);
    follow_stock(device);
  }

 protected:
  virtual void* serve_own(DeviceIndex device, size_t bytes, Stream stream) = 0;

  bool needs_stock() const { return history_ || registers_segments_ || !caching_ || c10::impl::GPUTrace::get_trace() != nullptr; }

  // Makes the attempts that crates/core/src/ladder/stock.rs calls for.
  void* serve_from_stock(DeviceIndex device, size_t bytes, Stream stream, Target target) {
    // Any other route may be a capture. Only this stream's state is known.
    const bool may_wait = !is_capturing() && devices_[device].route_count <= size_t(target != Target::Stock);
    StockRequest request{0, may_wait, target == Target::SpillingPool, target == Target::Stock && history_};
    for (StockStep step{};; ++request.failed_attempts) {
      follow_stock(device);
      check(api->next_stock_step(device, request, &step));
      if (step.leaves_stock) return leave_stock(device, bytes, stream);
      if (step.is_limited) stock_->setMemoryFraction(step.fraction, device);
      PoolSource::may_spill = step.is_last;
      try {
        const Observers::Muted muted(!step.is_last);
        void* address = stock_->raw_alloc_with_stream(bytes, reinterpret_cast<cudaStream_t>(stream.handle));
        follow_stock(device);
        return address;
      } catch (const c10::OutOfMemoryError&) {
        if (step.is_last) throw;
        ++devices_[device].survived_failures;
      }
    }
  }

  void* leave_stock(DeviceIndex device, size_t bytes, Stream stream) {
    empty_stock_cache(device);
    follow_stock(device);
    // If this fails too, the job has run out of memory as it would have under stock, and the history goes on.
    void* address = serve_own(device, bytes, stream);
    if (history_.exchange(false)) {
      TORCH_WARN("elbowroom: torch's memory history ends here, where the stock allocator runs out of memory. "
                 "`elbowroom run --record FILE` records the whole run.");
    }
    return address;
  }

  Target target_of(DeviceState& state, cudaStream_t stream) {
    const std::lock_guard lock(state.mutex);
    // As in the stock allocator, the newest route wins.
    for (auto route = state.routes.rbegin(); route != state.routes.rend(); ++route) {
      if (route->filter(stream)) return route->may_spill ? Target::SpillingPool : Target::Pool;
    }
    return needs_stock() ? Target::Stock : Target::Own;
  }

  DeviceState& open(DeviceIndex device) {
    DeviceState& state = devices_[device];
    if (api->is_open(device)) return state;
    const DeviceStats stock = stock_->getDeviceStats(device);
    const StockUsage usage = to_stock_usage(stock);
    const Peaks peaks = to_peaks(stock);
    check(api->set_stock_usage(device, &usage, &peaks));
    state.stock_changed = true;
    cap(device, stock_->getMemoryFraction(device));
    return state;
  }

  // Only elbowroom allocates from now on, so what the stock allocator caches would go to waste.
  void empty_stock_cache(DeviceIndex device) {
    const auto is_routing = [](const DeviceState& state) { return state.route_count > 0; };
    if (std::any_of(devices_.begin(), devices_.end(), is_routing)) return;
    if (is_capturing()) return;
    devices_[device].stock_freed = false;
    stock_->emptyCache({0, 0});
  }

  void follow_stock(DeviceIndex device) {
    DeviceState& state = devices_[device];
    const std::lock_guard lock(state.mutex);
    if (!state.stock_changed.exchange(false)) return;
    const StockUsage usage = to_stock_usage(stock_->getDeviceStats(device));
    check(api->set_stock_usage(device, &usage, nullptr));
  }

  std::array<DeviceState, MOST_GPUS> devices_;
  std::atomic<int> device_count_{0};
  std::atomic<bool> caching_{true};
  std::atomic<c10::DeleterFnPtr> stock_cached_deleter_{nullptr};

 private:
  void follow_caching() {
    const bool caching = stock_->isEnabled() && c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true;
    if (caching) stock_cached_deleter_ = stock_->raw_deleter();
    caching_ = caching;
  }

  void cap(DeviceIndex device, double fraction) {
    devices_[device].fraction = fraction;
    check(api->set_cap(device, fraction < 1.0 ? uint64_t(fraction * room_on(device).capacity) : NO_LIMIT));
  }

  void on_history(bool enabled) override { history_ = enabled; }

  // Only a new pool can be given a source.
  bool create_spilling_pool(DeviceIndex device, MempoolId_t pool) override {
    DeviceState& state = open(device);
    if (!room_on(device).may_spill || !try_create_pool(device, pool, source_)) return false;
    const std::lock_guard lock(state.mutex);
    state.spilling_pools.insert(pool);
    return true;
  }

  PoolSource* const source_ = new PoolSource(stock_);
  std::atomic<bool> history_{false};
  // NCCL then registers each segment with its peers, and hears only of the stock allocator's as they come and go.
  const bool registers_segments_ = is_set("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") ||
                                   is_set("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
};

}  // namespace elbowroom
