// Puts elbowroom under torch's CUDA tensors.
//
// The stock allocator keeps what only it can serve: graph pools, memory pools, and everything while its history is
// recorded or caching is off. Every pointer gets one deleter, which tells the two apart by address.
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "observers.h"
#include "pool_source.h"
#include "statistics.h"
#include "storages.h"
#include "tensors.h"

namespace elbowroom {
namespace {

void release(void* address);

Stream current_stream(c10::Device device) { return to_stream(c10::cuda::getCurrentCUDAStream(device.index())); }

bool is_capturing() { return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None; }

Room room_on(DeviceIndex device) {
  Room room{};
  check(api->room(device, &room));
  return room;
}

void report_to_profiler(void* address, int64_t change, DeviceIndex device) {
  Stats stats{};
  if (!api->stats(device, &stats)) return;
  c10::reportMemoryUsageToProfiler(address, change, stats.classes[0].allocated.current, stats.reserved.current,
                                   c10::Device(c10::kCUDA, device));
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

class CudaAllocator final : public Forwarding {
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

  c10::DataPtr allocate(size_t bytes) override {
    // Asking the runtime is a tenth of the whole cost.
    const DeviceIndex device = device_count_ == 1 ? 0 : c10::cuda::current_device();
    if (C10_UNLIKELY(!caching_)) return stock_->allocate(bytes);
    void* address = serve(device, bytes, to_stream(c10::cuda::getCurrentCUDAStream(device)));
    return {address, address, &release, c10::Device(c10::kCUDA, device)};
  }

  void* raw_alloc(size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream().stream());
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t handle) override {
    const Stream current = to_stream(c10::cuda::getCurrentCUDAStream());
    const Stream named{reinterpret_cast<uint64_t>(handle), current.device, true};
    return serve(current.device, bytes, named.handle == current.handle ? current : named);
  }

  void raw_delete(void* address) override {
    if (!free_own(address)) stock_->raw_delete(address);
  }

  // A tensor made while caching was on goes back to the cache, even if caching is off by now.
  void free_cached(void* address) {
    if (!free_own(address)) stock_cached_deleter_.load()(address);
  }

  c10::DeleterFnPtr raw_deleter() const override { return caching_ ? &release : stock_->raw_deleter(); }

  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override {
    if (pointer.get() == nullptr || api->record_stream(pointer.get(), to_stream(stream))) return;
    if (pointer.get_deleter() != &release) return stock_->recordStream(pointer, stream);
    // The stock allocator ignores a pointer without its deleter. With no context, this one frees nothing.
    stock_->recordStream({pointer.get(), nullptr, stock_cached_deleter_, pointer.device()}, stream);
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

  CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = stock_->setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr& pointer : delta.dataptrs_allocd) pointer = adopt(std::move(pointer));
    return delta;
  }

  void emptyCache(MempoolId_t pool) override {
    stock_->emptyCache(pool);
    if (pool != MempoolId_t{0, 0}) return;
    for_each_open([&](DeviceIndex device) { check(api->act(device, Action::EmptyCache)); });
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    DeviceStats stats = stock_->getDeviceStats(device);
    if (!api->is_open(device)) return stats;
    follow_stock(device);
    Stats own{};
    check(api->stats(device, &own));
    overlay(stats, own);
    stats.num_ooms -= devices_[device].survived_failures;
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    stock_->resetAccumulatedStats(device);
    devices_[device].survived_failures = 0;
    act_if_open(device, Action::ResetTotals);
  }

  void resetPeakStats(DeviceIndex device) override {
    stock_->resetPeakStats(device);
    act_if_open(device, Action::ResetPeaks);
  }

  double getMemoryFraction(DeviceIndex device) override {
    return api->is_open(device) ? devices_[device].fraction : stock_->getMemoryFraction(device);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    stock_->setMemoryFraction(fraction, device);
    open(device);
    cap(device, fraction);
  }

  // cudnn.benchmark sizes its trial workspaces by this, so it must not count on spilling.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    open(device);
    const Room room = room_on(device);
    *largest = std::max<size_t>(*largest, room.unreserved + room.cached);
  }

  void* getBaseAllocation(void* address, size_t* size) override {
    if (!is_own(address)) return stock_->getBaseAllocation(address, size);
    if (size != nullptr) *size = api->size_of(address);
    return address;
  }

  ShareableHandle shareIpcHandle(void* address) override {
    if (!is_own(address)) return stock_->shareIpcHandle(address);
    Sharing sharing{};
    check(api->share(c10::cuda::current_device(), address, &sharing));
    return {ptrdiff_t(sharing.offset), sharing.handle};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (handle.rfind("elbowroom", 0) != 0) return stock_->getIpcDevPtr(std::move(handle));
    void* start = api->open_shared(c10::cuda::current_device(), handle.c_str());
    check(start != nullptr);
    return {start, api->close_shared};
  }

  void enable(bool value) override {
    stock_->enable(value);
    follow_caching();
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    stock_->attachOutOfMemoryObserver(observers_.add(std::move(observer)));
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex accessed) override {
    stock_->enablePeerAccess(device, accessed);
    open(accessed);
    check(api->add_peer(accessed, device));
  }

  // Without peer access, only the peer copy reaches mapped pages on another device.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes, cudaStream_t stream,
                          bool peer_access) override {
    if (peer_access || to_device == from_device) return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  std::string name() override { return "elbowroom"; }

  void trim_stock(DeviceIndex device) {
    for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    empty_stock_cache(device);
    follow_stock(device);
  }

 private:
  bool free_own(void* address) {
    if (address == nullptr) return true;
    int32_t device = kCpu;
    const uint64_t bytes = api->free(address, &device);
    if (bytes > 0 && C10_UNLIKELY(c10::memoryProfilingEnabled())) report_to_profiler(address, -int64_t(bytes), device);
    return bytes > 0;
  }

  void follow_caching() {
    const bool caching = stock_->isEnabled() && c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true;
    if (caching) stock_cached_deleter_ = stock_->raw_deleter();
    caching_ = caching;
  }

  void* serve(DeviceIndex device, size_t bytes, Stream stream) {
    if (bytes == 0) return nullptr;
    DeviceState& state = enter(device);
    if (C10_UNLIKELY(state.route_count > 0 || needs_stock())) {
      const Target target = target_of(state, reinterpret_cast<cudaStream_t>(stream.handle));
      if (target != Target::Own) return serve_from_stock(device, bytes, stream, target);
    }
    if (C10_UNLIKELY(state.stock_changed)) {
      if (state.stock_freed) empty_stock_cache(device);
      follow_stock(device);
    }
    return serve_own(device, bytes, stream);
  }

  C10_ALWAYS_INLINE void* serve_own(DeviceIndex device, size_t bytes, Stream stream) {
    void* address = api->allocate(device, bytes, stream);
    if (C10_UNLIKELY(address == nullptr)) throw_last_error([&] { announce_failure(device, bytes); });
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) report_to_profiler(address, api->size_of(address), device);
    return address;
  }

  bool needs_stock() const { return history_ || !caching_ || c10::impl::GPUTrace::get_trace() != nullptr; }

  // The stock allocator may have what the limit leaves, then elbowroom's idle pages, then spill pages.
  void* serve_from_stock(DeviceIndex device, size_t bytes, Stream stream, Target target) {
    const auto attempt = [&](bool may_spill) {
      follow_stock(device);
      const Room room = room_on(device);
      if (room.for_foreign != kNoLimit) {
        // A pool's source keeps to the limit by itself.
        const double share = target == Target::SpillingPool ? 1.0 : double(room.for_foreign) / room.capacity;
        stock_->setMemoryFraction(std::min(1.0, share), device);
      }
      PoolSource::may_spill = may_spill;
      void* address = stock_->raw_alloc_with_stream(bytes, reinterpret_cast<cudaStream_t>(stream.handle));
      follow_stock(device);
      return address;
    };
    // A route may be a capture, during which nothing may wait for the device. Only this stream's is known.
    if (is_capturing() || devices_[device].route_count > size_t(target != Target::Stock)) return attempt(true);
    const auto attempt_quietly = [&]() -> void* {
      try {
        const Observers::Muted muted;
        return attempt(false);
      } catch (const c10::OutOfMemoryError&) {
        ++devices_[device].survived_failures;
        return nullptr;
      }
    };
    if (void* address = attempt_quietly()) return address;
    check(api->act(device, Action::ReleaseIdle));
    if (target != Target::Stock || !history_ || !room_on(device).may_spill) return attempt(true);
    if (void* address = attempt_quietly()) return address;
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

  // Programs count on a first allocation to make the device's context current on their thread.
  DeviceState& enter(DeviceIndex device) {
    static thread_local DeviceIndex entered = -1;
    if (C10_UNLIKELY(entered != device)) {
      TORCH_CHECK(device < device_count_, "CUDA is not initialised for device ", int(device), ". Call torch.cuda.init().");
      C10_CUDA_CHECK(cudaSetDevice(device));
      open(device);
      entered = device;
    }
    return devices_[device];
  }

  DeviceState& open(DeviceIndex device) {
    DeviceState& state = devices_[device];
    if (api->is_open(device)) return state;
    const DeviceStats stock = stock_->getDeviceStats(device);
    const Foreign foreign = to_foreign(stock);
    const Peaks peaks = to_peaks(stock);
    check(api->set_foreign(device, &foreign, &peaks));
    state.stock_changed = true;
    cap(device, stock_->getMemoryFraction(device));
    return state;
  }

  void cap(DeviceIndex device, double fraction) {
    devices_[device].fraction = fraction;
    check(api->set_cap(device, fraction < 1.0 ? uint64_t(fraction * room_on(device).capacity) : kNoLimit));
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
    const Foreign foreign = to_foreign(stock_->getDeviceStats(device));
    check(api->set_foreign(device, &foreign, nullptr));
  }

  void act_if_open(DeviceIndex device, Action action) {
    if (!api->is_open(device)) return;
    follow_stock(device);
    check(api->act(device, action));
  }

  template <typename Visitor>
  void for_each_open(Visitor visit) {
    for (DeviceIndex device = 0; device < device_count_; ++device) {
      if (!api->is_open(device)) continue;
      follow_stock(device);
      visit(device);
    }
  }

  void announce_failure(DeviceIndex device, size_t bytes) {
    const DeviceStats stats = getDeviceStats(device);
    c10::reportOutOfMemoryToProfiler(bytes, stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
                                     c10::Device(c10::kCUDA, device));
    const auto [free, total] = memory_info(device);
    observers_.notify(device, bytes, total, free);
  }

  SnapshotInfo complete(SnapshotInfo snapshot, MempoolId_t pool) override {
    if (pool == MempoolId_t{0, 0}) for_each_open([&](DeviceIndex device) { append_segments(device, snapshot.segments); });
    return snapshot;
  }

  void on_history(bool enabled) override { history_ = enabled; }

  std::pair<size_t, size_t> memory_info(DeviceIndex device) override {
    open(device);
    follow_stock(device);
    const Room room = room_on(device);
    return {room.free, room.total};
  }

  // Only a new pool can be given a source.
  bool create_spilling_pool(DeviceIndex device, MempoolId_t pool) override {
    DeviceState& state = open(device);
    if (!room_on(device).may_spill || !try_create_pool(device, pool, source_)) return false;
    const std::lock_guard lock(state.mutex);
    state.spilling_pools.insert(pool);
    return true;
  }

  bool is_own(const void* address) const override { return api->size_of(address) > 0; }

  c10::DataPtr adopt(c10::DataPtr pointer) override {
    std::ignore = pointer.compare_exchange_deleter(stock_cached_deleter_, &release);
    return pointer;
  }

  std::array<DeviceState, kMostDevices> devices_;
  PoolSource* const source_ = new PoolSource(stock_);
  std::atomic<int> device_count_{0};
  std::atomic<bool> caching_{true};
  std::atomic<c10::DeleterFnPtr> stock_cached_deleter_{nullptr};
  std::atomic<bool> history_{false};
  Observers observers_;
};

// Never destroyed: tensors outlive static destructors.
CudaAllocator* instance = nullptr;

void release(void* address) { instance->free_cached(address); }

void trim_foreign(int32_t device) noexcept {
  try {
    instance->trim_stock(device);
  } catch (const std::exception&) {
    // The request goes on up the ladder, and a broken device fails the next call with its own error.
  }
}

}  // namespace
}  // namespace elbowroom

const char* elbowroom_install(const elbowroom::Api* api, elbowroom::Hooks* hooks) {
  using namespace elbowroom;
  static std::string failure;
  CUDAAllocator* stock = c10::cuda::CUDACachingAllocator::get();
  if (stock->name() != "native") {
    failure = "torch's CUDA allocator is already replaced by " + stock->name() +
              ". Remove `backend:` from PYTORCH_CUDA_ALLOC_CONF, or the call to change_current_allocator";
    return failure.c_str();
  }
  elbowroom::api = api;
  hooks->trim_foreign = &trim_foreign;
  Storages<&release, &current_stream>::fill(hooks);
  try {
    instance = new CudaAllocator(stock);
    if (stock->initialized()) instance->init(c10::cuda::device_count());
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
    return failure.c_str();
  }
  c10::cuda::CUDACachingAllocator::allocator.store(instance);
  c10::SetAllocator(c10::kCUDA, instance, 0);
  return nullptr;
}
