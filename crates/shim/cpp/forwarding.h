// A CUDA allocator that passes every call on to the stock one. All differences between torch versions are here.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#define SINCE(minor) (ELBOWROOM_TORCH >= 200 + (minor))

namespace elbowroom {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using Metadata = std::vector<std::pair<std::string, std::string>>;

class Forwarding : public CUDAAllocator {
 public:
  explicit Forwarding(CUDAAllocator* stock) : stock_(stock) {}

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
    stock_->createOrIncrefPool(device, pool, std::move(source));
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
    stock_->createOrIncrefPool(device, pool, source);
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
  virtual SnapshotInfo complete(SnapshotInfo stock_snapshot, MempoolId_t pool) = 0;
  virtual void on_history(bool enabled) = 0;
  virtual std::pair<size_t, size_t> memory_info(DeviceIndex device) = 0;
  virtual bool is_own(const void* address) const = 0;
  // Gives a stock pointer this allocator's deleter.
  virtual c10::DataPtr adopt(c10::DataPtr pointer) = 0;

  CUDAAllocator* const stock_;
};

}  // namespace elbowroom
