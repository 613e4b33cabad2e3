// A CUDA allocator that passes every call on to the stock one. All differences between torch versions are here.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "entry_points.h"

#define SINCE(minor) (ELBOWROOM_TORCH >= 200 + (minor))

namespace elbowroom {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using Metadata = std::vector<std::pair<std::string, std::string>>;

inline Stream to_stream(c10::cuda::CUDAStream stream) {
  // The default stream has id 0, torch's others an odd id, and an external stream's id is its handle.
  if (stream.id() == 0) return {0, stream.device_index(), false};
  return {reinterpret_cast<uint64_t>(stream.stream()), stream.device_index(), stream.id() % 2 == 0};
}

class Forwarding : public CUDAAllocator {
 public:
  explicit Forwarding(CUDAAllocator* stock) : stock_(stock) {}

  c10::DataPtr allocate(size_t bytes) override { return stock_->allocate(bytes); }
  void* raw_alloc(size_t bytes) override { return stock_->raw_alloc(bytes); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t on) override { return stock_->raw_alloc_with_stream(bytes, on); }
  void raw_delete(void* address) override { stock_->raw_delete(address); }
  void init(int device_count) override { stock_->init(device_count); }
  void enable(bool value) override { stock_->enable(value); }
  std::string name() override { return stock_->name(); }
  void emptyCache(MempoolId_t pool) override { stock_->emptyCache(pool); }
  void cacheInfo(DeviceIndex device, size_t* largest) override { stock_->cacheInfo(device, largest); }
  double getMemoryFraction(DeviceIndex device) override { return stock_->getMemoryFraction(device); }
  void setMemoryFraction(double fraction, DeviceIndex device) override { stock_->setMemoryFraction(fraction, device); }
  DeviceStats getDeviceStats(DeviceIndex device) override { return stock_->getDeviceStats(device); }
  void resetAccumulatedStats(DeviceIndex device) override { stock_->resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { stock_->resetPeakStats(device); }
  void* getBaseAllocation(void* address, size_t* size) override { return stock_->getBaseAllocation(address, size); }
  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream on) override { stock_->recordStream(pointer, on); }
  ShareableHandle shareIpcHandle(void* address) override { return stock_->shareIpcHandle(address); }
  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override { stock_->attachOutOfMemoryObserver(observer); }
  void enablePeerAccess(DeviceIndex device, DeviceIndex accessed) override { stock_->enablePeerAccess(device, accessed); }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, std::function<bool(cudaStream_t)> filter) override {
    stock_->beginAllocateToPool(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override { stock_->endAllocateToPool(device, pool); }
  CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<AllocatorState> state) override {
    return stock_->setCheckpointPoolState(device, std::move(state));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes, cudaStream_t stream,
                          bool peer_access) override {
    return stock_->memcpyAsync(to, to_device, from, from_device, bytes, stream, peer_access);
  }
  bool initialized() override { return stock_->initialized(); }
  bool isEnabled() const override { return stock_->isEnabled(); }
  bool isHistoryEnabled() override { return stock_->isHistoryEnabled(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { stock_->copy_data(to, from, bytes); }
  void releasePool(DeviceIndex device, MempoolId_t pool) override { stock_->releasePool(device, pool); }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override { return stock_->getPoolUseCount(device, pool); }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool, const std::unordered_set<void*>& live) override {
    return stock_->checkPoolLiveAllocations(device, pool, live);
  }
  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool) override {
    return stock_->getCheckpointState(device, pool);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return stock_->getIpcDevPtr(std::move(handle)); }
  void recordAnnotation(const Metadata& metadata) override { stock_->recordAnnotation(metadata); }
  void pushCompileContext(std::string& context) override { stock_->pushCompileContext(context); }
  void popCompileContext() override { stock_->popCompileContext(); }
  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    stock_->attachAllocatorTraceTracker(std::move(tracker));
  }

#if SINCE(11)
  SnapshotInfo snapshot(MempoolId_t pool, bool traces) override { return complete(stock_->snapshot(pool, traces), pool); }
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> source) override {
    if (source || !create_spilling_pool(device, pool)) stock_->createOrIncrefPool(device, pool, std::move(source));
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use) override { stock_->setUseOnOOM(device, pool, use); }
  void recordHistory(bool enabled, CreateContextFn recorder, size_t entries, RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    stock_->recordHistory(enabled, recorder, entries, when, clear, skipped);
    on_history(enabled);
  }
#else
  SnapshotInfo snapshot(MempoolId_t pool) override { return complete(stock_->snapshot(pool), pool); }
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, CUDAAllocator* source) override {
    if (source || !create_spilling_pool(device, pool)) stock_->createOrIncrefPool(device, pool, source);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) override { stock_->setUseOnOOM(device, pool); }
  void recordHistory(bool enabled, CreateContextFn recorder, size_t entries, RecordContext when, bool clear) override {
    stock_->recordHistory(enabled, recorder, entries, when, clear);
    on_history(enabled);
  }
#endif

#if SINCE(10)
  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return stock_->getExpandableSegmentSizes(device);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override { stock_->setNoSplit(device, pool); }
  void setUserMetadata(const std::string& metadata) override { stock_->setUserMetadata(metadata); }
  std::string getUserMetadata() override { return stock_->getUserMetadata(); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override { return memory_info(device); }
#endif

#if SINCE(12)
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* address) override {
    return stock_->getContextForPointer(address);
  }
  void attachOomRejectionObserver(OomRejectionObserver observer) override {
    stock_->attachOomRejectionObserver(std::move(observer));
  }
#endif

#if SINCE(13)
  void markCaptureBegin(DeviceIndex device) override { stock_->markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { stock_->markCaptureEnd(device); }
  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    return adopt(stock_->allocateWithAddress(bytes, address));
  }
#endif

#if SINCE(14)
  bool supportsUserMetadata() override { return stock_->supportsUserMetadata(); }
  void annotateMemory(const void* address, const std::string& metadata) override {
    if (!is_own(address)) stock_->annotateMemory(address, metadata);
  }
#endif

#if SINCE(16)
  // Unknown for elbowroom's own blocks, which makes torch take its cautious path.
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* address) const override {
    return is_own(address) ? std::nullopt : stock_->allocation_stream_info(address);
  }
  bool isCaptureContext(DeviceIndex device) override { return stock_->isCaptureContext(device); }
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool is_small, size_t address,
                                size_t reserved, size_t segment, Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    stock_->restoreExpandableSegment(device, stream, pool, is_small, address, reserved, segment, handle_type, mapped);
  }
#endif

 protected:
  virtual SnapshotInfo complete(SnapshotInfo stock_snapshot, MempoolId_t) { return stock_snapshot; }
  virtual void on_history(bool) {}
  virtual std::pair<size_t, size_t> memory_info(DeviceIndex) { return {0, 0}; }
  virtual bool create_spilling_pool(DeviceIndex, MempoolId_t) { return false; }
  virtual bool is_own(const void*) const { return false; }
  // Gives a stock pointer this allocator's deleter.
  virtual c10::DataPtr adopt(c10::DataPtr pointer) { return pointer; }

  // Fails, changing nothing, if the pool exists. Expandable segments cannot have a source.
  bool try_create_pool(DeviceIndex device, MempoolId_t pool, CUDAAllocator* source) {
    if (CUDAAllocatorConfig::expandable_segments()) return false;
    try {
#if SINCE(11)
      stock_->createOrIncrefPool(device, pool, std::shared_ptr<CUDAAllocator>(source, [](CUDAAllocator*) {}));
#else
      stock_->createOrIncrefPool(device, pool, source);
#endif
      return true;
    } catch (const c10::Error&) {
      return false;
    }
  }

  CUDAAllocator* const stock_;
};

}  // namespace elbowroom
