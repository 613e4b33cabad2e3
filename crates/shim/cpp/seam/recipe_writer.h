// Makes the recipe of an operator while it runs.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include "outline.h"

namespace elbowroom {

// cuDNN's choices from then stay in the thread's cache, and another thread would choose otherwise.
inline std::atomic<bool> has_benchmarked = false;

inline void note_settings() noexcept {
  if (at::globalContext().benchmarkCuDNN()) has_benchmarked = true;
}

inline bool fills_its_storage(const c10::TensorImpl& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.numel() * tensor.itemsize() == tensor.unsafe_storage().nbytes();
}

class RecipeWriter {
 public:
  // The operator must be self-contained.
  RecipeWriter(c10::ArrayRef<const c10::IValue> values, const Replayable& traits, const Outline& outline, uint64_t key)
      : traits(traits), kind(c10::hash_combine(outline.signature, outline.is_casting)) {
    const c10::Device device = outline.device;
    const bool has_cached_plan = traits.is_convolution && device.is_cuda();
    if (has_cached_plan && (note_settings(), has_benchmarked)) return;
    recipe = std::make_unique<Recipe>(*traits.op, c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    if (!add_arguments(values) || !add_generator(values)) recipe = nullptr;
    taped = {key, kind, inputs.data(), inputs.size(), target, outline.device_index(), has_cached_plan};
  }

  // Null if it cannot be replayed.
  const TapedOperator* describe() const { return recipe ? &taped : nullptr; }

  // Once the listener has restored the inputs, and before the operator runs.
  void start() {
    for (Layout& layout : recipe->tensors) {
      if (layout.source != Layout::Number) continue;
      const c10::TensorImpl* number = numbers.front();
      std::memcpy(layout.number, static_cast<char*>(address_of_storage(*number)) + layout.offset * number->itemsize(), number->itemsize());
      numbers.erase(numbers.begin());
    }
    recipe->threads = recipe->stream.device().is_cpu() ? at::get_num_threads() : 0;
    std::fegetenv(&recipe->rounding);
    if (generator.defined()) {
      const std::lock_guard lock(generator.mutex());
      recipe->generator = generator.clone();
    }
  }

  // `results` is empty if the operator has failed.
  void finish(c10::ArrayRef<c10::IValue> results, const Listener& listener) {
    c10::SmallVector<Address, 4> outputs;
    for (size_t at = 0; at < results.size(); ++at) {
      const c10::TensorImpl* tensor = results[at].isTensor() && results[at].toTensor().defined() ? results[at].unsafeToTensorImpl() : nullptr;
      // The rest of a storage is not written, and neither is the seed that attention returns when it has no dropout.
      const bool is_seed = traits.randomness == Randomness::Attention && at >= 2;
      if (tensor && is_plain(*tensor) && !is_seed && (target || fills_its_storage(*tensor))) {
        recipe->results.push_back(at), outputs.push_back(address_of_storage(*tensor));
      }
    }
    if (generator.defined()) {
      const std::lock_guard lock(generator.mutex());
      if ((recipe->draws = draws_between(recipe->generator, generator, recipe->elements())) == 0) outputs.clear();
    }
    const uint64_t draws = recipe->draws;
    listener.end_taping(outputs.empty() ? nullptr : recipe.release(), draws, outputs.data(), outputs.size());
  }

 private:
  bool add_arguments(c10::ArrayRef<const c10::IValue> values) {
    const bool is_training = traits.training >= 0 && values[traits.training].toBool();
    recipe->arguments.reserve(values.size());
    for (int at = 0; at < int(values.size()); ++at) {
      const c10::IValue& value = values[at];
      const bool is_tensor = value.isTensor() && value.toTensor().defined();
      c10::IValue& kept = recipe->arguments.emplace_back(is_tensor ? c10::IValue() : value.isList() ? value.toList().copy() : value);
      add_to_kind(kept);
      for_each_tensor(value, [&](c10::TensorImpl& tensor, int item) {
        const bool is_target = at == 0 && traits.is_in_place;
        const bool is_statistic = is_training && at < traits.training && at >= traits.training - 2;
        const bool is_fresh = is_statistic || (is_target && traits.is_fill && fills_its_storage(tensor));
        add_tensor(tensor, is_number(tensor, is_target) ? Layout::Number : is_fresh ? Layout::Fresh : Layout::Input, at, item);
        if (is_target) target = tensor.unsafe_storage().unsafeGetStorageImpl();
        if (item >= 0) kept.toList().set(item, at::Tensor());
      });
    }
    // A fill that reads its own target would be taken for an operator in place.
    const bool reads_what_it_fills = target && recipe->tensors[0].source == Layout::Fresh && std::count(inputs.begin(), inputs.end(), target);
    return !reads_what_it_fills;
  }

  void add_tensor(const c10::TensorImpl& tensor, Layout::Source source, int argument, int item) {
    recipe->tensors.emplace_back(tensor, source, argument, item);
    if (source == Layout::Input) inputs.push_back(tensor.unsafe_storage().unsafeGetStorageImpl());
    if (source == Layout::Number) numbers.push_back(&tensor);
    add_to_kind(tensor.numel()), add_to_kind(tensor.is_contiguous()), add_to_kind(int(source));
    if (!depends_on_the_shape()) return;
    for (const int64_t size : tensor.sizes()) add_to_kind(size);
    for (const int64_t stride : tensor.strides()) add_to_kind(stride);
    add_to_kind(tensor.storage_offset() % 64);
  }

  void add_to_kind(const c10::IValue& value) {
    if (value.isInt()) add_to_kind(value.toInt());
    if (value.isBool()) add_to_kind(value.toBool());
    if (value.isIntList()) {
      for (const c10::IValue& item : value.toListRef()) add_to_kind(item);
    }
  }

  template <typename Integer, typename = std::enable_if_t<std::is_integral_v<Integer>>>
  void add_to_kind(Integer number) {
    kind = c10::hash_combine(kind, depends_on_the_shape() ? uint64_t(number) : __builtin_clzll(2 * uint64_t(number) + 1));
  }

  // Each shape has its own algorithm, or its own number of draws.
  bool depends_on_the_shape() const {
    return traits.is_convolution || traits.randomness == Randomness::Dropout || traits.randomness == Randomness::Bernoulli;
  }

  bool add_generator(c10::ArrayRef<const c10::IValue> values) {
    const c10::Device device = recipe->stream.device();
    switch (traits.randomness) {
      case Randomness::None: return true;
      case Randomness::Attention: return values[traits.dropout_p].toDouble() == 0;
      case Randomness::Bernoulli:
        generator = values.back().isGenerator() ? values.back().toGenerator() : at::globalContext().defaultGenerator(device);
        recipe->arguments.back() = c10::IValue();
        return device.is_cpu() && generator.device().is_cpu();
      case Randomness::Dropout:
        static const auto fused = c10::Dispatcher::singleton().findSchema({"aten::_fused_dropout", ""});
        const double p = values[1].toDouble();
        if (!fused || !device.is_cuda() || p <= 0 || p >= 1 || (values[2].isBool() && !values[2].toBool())) return false;
        generator = at::globalContext().defaultGenerator(device);
        recipe->op = *fused, recipe->arguments[1] = 1. - p;
        return true;
    }
  }

  const Replayable& traits;
  std::unique_ptr<Recipe> recipe;
  TapedOperator taped;
  size_t kind;
  c10::SmallVector<void*, 4> inputs;
  c10::SmallVector<const c10::TensorImpl*, 2> numbers;
  void* target = nullptr;
  // The program's.
  at::Generator generator;
};

}  // namespace elbowroom
