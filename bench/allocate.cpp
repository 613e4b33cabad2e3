// Times one free and one allocation through torch's C++ interface, among a fixed number of live blocks.
#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <cmath>
#include <random>

extern "C" double nanoseconds_per_pair(int live_blocks, bool logarithmic, int warm_up, int pairs) {
  constexpr double kSmallest = 512, kLargest = 16 << 20;
  std::mt19937_64 random(0);
  const auto size = [&] {
    const double share = std::uniform_real_distribution<>()(random);
    return size_t(logarithmic ? kSmallest * std::pow(kLargest / kSmallest, share) : kSmallest + share * (kLargest - kSmallest));
  };
  c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
  std::vector<c10::DataPtr> blocks(live_blocks);
  for (auto& block : blocks) block = allocator->allocate(size());

  const auto churn = [&](int count) {
    std::vector<std::pair<size_t, size_t>> plan(count);
    for (auto& [slot, bytes] : plan) std::tie(slot, bytes) = std::pair{random() % live_blocks, size()};
    const auto start = std::chrono::steady_clock::now();
    for (const auto& [slot, bytes] : plan) {
      blocks[slot].clear();
      blocks[slot] = allocator->allocate(bytes);
    }
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / count;
  };
  churn(warm_up);
  return churn(pairs);
}
