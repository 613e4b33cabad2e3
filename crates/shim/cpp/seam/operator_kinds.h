// What an operator does with its tensors, from its name and its schema.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>

#include <string_view>

#include "../entry_points.h"

namespace elbowroom {

// They read their operands many times, and return nothing that aliases an operand unless their schema says so.
constexpr std::string_view kProducts[] = {
    "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_addmm_activation", "_int_mm", "_scaled_mm",
    "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm", "_weight_int4pack_mm", "_weight_int8pack_mm", "convolution",
    "convolution_backward", "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"};
// Programs call these, which call the ones above.
constexpr std::string_view kCallersOfProducts[] = {
    "linear", "matmul", "einsum", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "scaled_dot_product_attention"};
constexpr std::string_view kGathers[] = {"embedding", "embedding_bag", "_embedding_bag", "index_select", "index"};

template <size_t Count>
bool is_among(std::string_view name, const std::string_view (&names)[Count]) {
  return name.substr(0, 6) == "aten::" && std::find(names, names + Count, name.substr(6)) != names + Count;
}

// TorchScript passes its whole stack, which ends with the operator's own values.
inline c10::ArrayRef<const c10::IValue> arguments_of(const at::RecordFunction& call) {
  const c10::ArrayRef<const c10::IValue> stack = call.inputs();
  return stack.slice(stack.size() - std::min(stack.size(), call.num_inputs()));
}

inline c10::ArrayRef<c10::IValue> results_of(const at::RecordFunction& call) {
  const c10::ArrayRef<c10::IValue> stack = call.outputs();
  return stack.slice(stack.size() - std::min(stack.size(), call.num_outputs()));
}

struct Effects {
  OperatorKind kind;
  uint64_t written;  // A bit for each argument.
  // It only contains operators, as an autograd function, a backward node or a compiled region does.
  bool is_range = false;
  // It is a view or an allocation. If it reads or writes any data, it does so through another operator.
  bool is_only_metadata = false;
  // It is such a view, and its only tensor is its first argument.
  bool is_view = false;

  bool may_write() const { return written != 0 || kind == OperatorKind::Unknown; }
};

inline Effects effects_in(const c10::FunctionSchema& schema) {
  Effects effects{OperatorKind::ReadsOnce, 0};
  for (size_t index = 0; index < schema.arguments().size(); ++index) {
    const c10::Argument& argument = schema.arguments()[index];
    // The schemas of batch normalisation do not say that it updates its statistics.
    const bool is_written = (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().rfind("running_", 0) == 0;
    if (is_written) effects.written |= uint64_t(1) << std::min<size_t>(index, 63);
  }
  const bool is_view = effects.written == 0 && !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
  const std::string& name = schema.name();
  const auto is_tensor = [](const c10::Argument& each) { return each.type()->str().find("Tensor") != std::string::npos; };
  const bool is_factory = std::none_of(schema.arguments().begin(), schema.arguments().end(), is_tensor);
  // `tolist` reads the data itself, after `resolve_conj`.
  effects.is_only_metadata = (is_view || is_factory) && name != "aten::resolve_conj";
  effects.is_view = is_view && effects.is_only_metadata && !is_factory &&
                    std::none_of(schema.arguments().begin() + 1, schema.arguments().end(), is_tensor);
  if (is_view || is_factory || is_among(name, kGathers)) effects.kind = OperatorKind::ReadsLittle;
  if (is_among(name, kProducts) || is_among(name, kCallersOfProducts)) effects.kind = OperatorKind::Product;
  return effects;
}

// Remembers aten's operators by the address of the name inside the schema, which lasts as long as the process.
class EffectsCache {
 public:
  Effects of(const at::RecordFunction& call, const char* text) {
    const auto found = known.find(text);
    if (found != known.end()) return found->second;
    if (const std::string_view name = text; name.substr(0, 6) != "aten::") {
      const bool is_range = name.find("::") == name.npos || name.rfind("autograd::engine::", 0) == 0;
      return {is_range ? OperatorKind::ReadsLittle : OperatorKind::Unknown, 0, is_range};
    }
    const auto schema = call.operator_schema();
    return schema ? known[text] = effects_in(*schema) : Effects{OperatorKind::Unknown, 0};
  }

 private:
  ska::flat_hash_map<const char*, Effects> known;
};

inline Address address_of_storage(const c10::TensorImpl& tensor) {
  c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  return storage ? storage->_mutable_data_ptr_no_checks().get() : nullptr;
}

inline Operand to_operand(const c10::TensorImpl& tensor, bool is_written) {
  Operand operand{address_of_storage(tensor), 0, 0, is_written};
  if (operand.storage == nullptr || typeid(tensor) != typeid(c10::TensorImpl) || tensor.is_python_dispatch() ||
      tensor.has_symbolic_sizes_strides() || tensor.numel() == 0) {
    return operand;
  }
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  uint64_t elements = 1;
  for (size_t index = 0; index < sizes.size(); ++index) elements += (sizes[index] - 1) * strides[index];
  operand.offset = tensor.storage_offset() * tensor.dtype().itemsize();
  operand.bytes = elements * tensor.dtype().itemsize();
  return operand;
}

// About how large a product's output is, or 0.
inline uint64_t output_bytes(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
  const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
  const size_t first = has("add") ? 1 : 0;
  const auto is_plain = [&](size_t at) {
    return at < inputs.size() && inputs[at].isTensor() && to_operand(*inputs[at].unsafeToTensorImpl(), false).bytes > 0;
  };
  if (has("backward") || !is_plain(first) || !is_plain(first + 1)) return 0;
  const at::Tensor &input = inputs[first].toTensor(), &other = inputs[first + 1].toTensor();
  if (input.dim() < 2 || other.dim() < 2) return 0;
  const uint64_t bytes = input.numel() * input.element_size();
  if (has("attention")) return bytes;
  if (!has("conv")) return bytes / input.size(-1) * other.size(has("linear") ? 0 : -1);
  if (input.dim() != other.dim() || inputs.size() < 7 || !inputs[3].isIntList()) return 0;
  const auto strides = inputs[3].toDimVector();
  uint64_t stride = 1;
  for (int64_t at = 0; at < input.dim() - 2 && !strides.empty(); ++at) stride *= std::max<int64_t>(strides[at % strides.size()], 1);
  const bool is_transposed = has("transpose") || (inputs[6].isBool() && inputs[6].toBool());
  return is_transposed ? bytes / input.size(1) * other.size(1) * stride : bytes / input.size(1) * other.size(0) / stride;
}

}  // namespace elbowroom
