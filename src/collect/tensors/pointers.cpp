// Gives each pointer of a launch its tensor. The sources, from the most trusted: the tensors that Triton's
// launcher or the operator was given, what the kernel's own parameters say, and an earlier use of the memory.
#include "collect/launch.h"
#include "decode/descriptors.h"

namespace kspy::collect {
namespace {

using record::Argument;

// How many bytes of its buffer lie behind a pointer.
std::uint64_t room_behind(const Launch& launch, const Binding& binding) {
  const ByteRange buffer = binding.buffer.range();
  const std::uint64_t pointer = launch.word_at(binding.offset);
  return pointer >= buffer.address && pointer < buffer.end() ? buffer.end() - pointer : 0;
}

// The pointer may be the start of a TMA descriptor, or have one of cuDNN's as the next parameter.
std::optional<decode::DescribedTensor> read_descriptor(const Launch& launch, const decode::Field& field,
                                                       const Binding& binding) {
  const std::span<const std::byte> rest = std::span(launch.params).subspan(binding.offset);
  if (field.kind == decode::Field::Kind::kOpaque && field.size >= decode::kTensorMapBytes) {
    if (binding.offset % 16 != 0) return std::nullopt;
    return decode::read_tensor_map(rest.first(field.offset + field.size - binding.offset),
                                   room_behind(launch, binding));
  }
  const std::string& symbol = launch.kernel->name.mangled;
  if (!symbol.starts_with("cudnn_generated_fort_native_sdpa_") || symbol.find("_f16_") == std::string::npos)
    return std::nullopt;
  const binary::Param next{binding.offset + decode::kAddressSize, decode::kCudnnOperandBytes};
  if (std::ranges::count(launch.kernel->params, next) == 0) return std::nullopt;
  return decode::read_cudnn_operand(rest.subspan(decode::kAddressSize, next.size),
                                    room_behind(launch, binding));
}

// What the kernel's own parameters say of a pointer that lies in `field`.
std::optional<record::Tensor> described_by_kernel(const Launch& launch, const decode::Field& field,
                                                  const Binding& binding) {
  if (std::optional<decode::DescribedTensor> described = read_descriptor(launch, field, binding)) {
    return record::Tensor{.dtype = decode::ElementType{described->element}.name(),
                          .shape = std::move(described->geometry.shape),
                          .strides = std::move(described->geometry.strides),
                          .inferred = !described->has_sure_type()};
  }
  if (!field.is_pointer() || !(field.pointee.is_tensor || launch.origin.tensors)) return std::nullopt;
  const std::optional<decode::NumericType> type = field.pointee.element_in(launch.arguments());
  if (!type || type->element.encoding == decode::Encoding::kSignless ||
      type->element.encoding == decode::Encoding::kPointer)
    return std::nullopt;
  // A kernel can take any tensor as bytes or as vectors, and a complex number looks like a vector.
  const bool is_sure = field.pointee.is_tensor || (!type->is_vector && type->element.size > 1);
  record::Tensor tensor{.dtype = decode::ElementType{type->element}.name(),
                        .inferred = field.pointee.is_inferred || !is_sure};
  if (!field.pointee.shape_rule || type->is_vector) return tensor;
  std::optional<decode::Geometry> geometry =
      field.pointee.shape_rule->evaluate(&launch.params[field.pointee.shape_origin]);
  if (geometry && geometry->fits(type->size(), room_behind(launch, binding))) {
    tensor.shape = std::move(geometry->shape);
    tensor.strides = std::move(geometry->strides);
  }
  return tensor;
}

// XLA gives no addresses, so a fusion's tensors are matched with its kernel's parameters by position. A
// kernel that XLA makes with Triton may take a TMA descriptor in the place of a pointer.
const PointerTensor* described_by_xla(const Launch& launch, const Binding& binding) {
  const std::vector<decode::Field>& params = launch.kernel->arguments->fields();
  if (!launch.origin.hlo || launch.origin.hlo->parameters.size() != params.size()) return nullptr;
  const auto param = std::ranges::find(params, binding.offset, &decode::Field::offset);
  if (param == params.end() || (param->size != decode::kAddressSize && param->size < decode::kTensorMapBytes))
    return nullptr;
  return &launch.origin.hlo->parameters[static_cast<std::size_t>(param - params.begin())];
}

// ATen splits a tensor that spans over 2 GiB among several kernels, along the axis with the longest steps.
std::optional<record::Tensor> rest_of(const SeenTensor& seen, std::uint64_t pointer) {
  const std::vector<std::uint64_t>& shape = seen.tensor.shape.value();
  const std::vector<std::int64_t>& strides = seen.tensor.strides.value();
  std::uint64_t span = 1, step = 0;
  std::size_t outermost = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const auto stride = static_cast<std::uint64_t>(strides[axis]);
    span += (shape[axis] - 1) * stride;
    if (shape[axis] > 1 && stride > step) std::tie(outermost, step) = std::tie(axis, stride);
  }
  const std::uint64_t step_bytes = span > 0 ? step * (seen.range.size / span) : 0;
  const std::uint64_t skipped = pointer - seen.range.address;
  if (step_bytes == 0 || skipped % step_bytes != 0 || skipped / step_bytes >= shape[outermost])
    return std::nullopt;
  record::Tensor rest = seen.tensor;
  (*rest.shape)[outermost] -= skipped / step_bytes;
  return rest;
}

// `tensors` is sorted by address.
PointerTensor find_among(std::span<const SeenTensor> tensors, std::uint64_t pointer, const Buffer& buffer) {
  const auto address_of = [](const SeenTensor& each) { return each.range.address; };
  PointerTensor found;
  const auto take = [&](const SeenTensor& seen, const record::Tensor& tensor) {
    if (seen.buffer_id != buffer.id) return;
    if (!found.tensor) {
      found = {tensor, seen.access};
      return;
    }
    // The operator has two views of this memory, as in `x @ x.T`, and nothing says which one this pointer is.
    found.tensor->inferred = found.tensor->inferred || *found.tensor != tensor;
    if (found.access != seen.access) found.access = {};
  };
  for (const SeenTensor& seen : std::ranges::equal_range(tensors, pointer, {}, address_of))
    take(seen, seen.tensor);
  if (found.tensor) return found;
  for (const SeenTensor& seen : tensors) {
    if (seen.range.address > pointer) break;
    if (pointer >= seen.range.end() || seen.buffer_id != buffer.id) continue;
    const bool is_only_one = !found.tensor;
    take(seen, {seen.tensor.dtype});
    found.rest = is_only_one ? rest_of(seen, pointer) : std::nullopt;
  }
  return found;
}

std::string_view access_in_gemm(const Gemm& gemm, std::uint64_t pointer) {
  const auto is_at = [&](const std::optional<record::Operand>& operand) {
    return operand && operand->address() == pointer;
  };
  const bool is_read = is_at(gemm.a) || is_at(gemm.b) || is_at(gemm.c);
  if (is_at(gemm.result)) return is_read ? Argument::kReadWrite : Argument::kWrite;
  return is_read ? Argument::kRead : "";
}

// `by_operator` is what the operator does as a whole. One of its several kernels may only read an output.
std::string_view access_of(const Launch& launch, const decode::Field& field, const Binding& binding,
                           std::string_view by_operator) {
  if (field.pointee.is_const) return Argument::kRead;
  if (field.pointee.is_output) return Argument::kWrite;
  const auto& by_code = launch.kernel->access_by_offset;
  if (const auto found = by_code.find(binding.offset); found != by_code.end()) return found->second;
  if (by_operator == Argument::kRead) return by_operator;
  // An optimizer shares its tensors out among several launches, and each does all the work on its own.
  if (by_operator == Argument::kReadWrite &&
      launch.kernel->name.mangled.find("multi_tensor_apply_kernel") != std::string::npos)
    return by_operator;
  const OperatorCall* call = launch.origin.tensors->call.get();
  const bool is_alone = call != nullptr && !call->is_open && call->launches == 1 && !call->has_helpers;
  const std::string_view in_gemm =
      launch.gemm ? access_in_gemm(*launch.gemm, launch.word_at(binding.offset)) : "";
  if (in_gemm == Argument::kRead || (!in_gemm.empty() && is_alone)) return in_gemm;
  return is_alone ? by_operator : "";
}

// `is_operand` says that the operator has the memory as one of its tensors.
bool is_workspace(const Launch& launch, const Binding& binding, bool is_given_to_cublas, bool is_operand) {
  // An extension can pass its workspace through an operator to cuBLAS.
  if (is_given_to_cublas && launch.gemm)
    return access_in_gemm(*launch.gemm, launch.word_at(binding.offset)).empty();
  const OperatorCall* call = launch.origin.tensors->call.get();
  return !is_operand && (is_given_to_cublas || (call != nullptr && call->has_workspace(binding.buffer)));
}

// A library keeps numbers in a flat tensor of bytes, as cuDNN does in an RNN's reserve space.
bool is_floats_in_bytes(const record::Tensor& described, const record::Tensor& shown) {
  return shown.dtype == "uint8" && (!shown.shape || shown.shape->size() == 1) && !described.inferred &&
         described.dtype.find("float") != std::string::npos;
}

// Under --tensors.
PointerTensor describe_in_scope(const Launch& launch, const decode::Field& field, const Binding& binding) {
  std::optional<record::Tensor> described = described_by_kernel(launch, field, binding);
  const TensorScope* scope = launch.origin.tensors.get();
  const std::uint64_t pointer = launch.word_at(binding.offset);
  const PointerTensor of_operator =
      scope->call ? find_among(scope->call->tensors, pointer, binding.buffer) : PointerTensor();
  std::optional<record::Tensor> tensor = find_among(scope->passed, pointer, binding.buffer).tensor;
  if (!tensor) tensor = of_operator.tensor;
  const bool is_retyped = described && tensor && is_floats_in_bytes(*described, *tensor);
  if (described && (!tensor || is_retyped || (!tensor->shape && described->shape && !described->inferred)))
    tensor = std::move(described);

  const auto recalled =
      std::ranges::lower_bound(scope->recalled, pointer, {}, &TensorScope::Recalled::address);
  const bool is_recalled = recalled != scope->recalled.end() && recalled->address == pointer;
  if (is_recalled) {
    const std::optional<record::Tensor>& earlier = recalled->tensor;
    const bool adds_shape =
        earlier && tensor && !tensor->shape && earlier->shape && earlier->dtype == tensor->dtype;
    if (earlier && (!tensor || adds_shape || (tensor->inferred && !tensor->shape))) {
      tensor = earlier;
      tensor->inferred = true;
    }
    if (tensor) tensor->name = recalled->name;
  }
  const bool is_in_middle = tensor && !tensor->shape && !tensor->inferred && !is_retyped;
  return {std::move(tensor), access_of(launch, field, binding, of_operator.access),
          is_workspace(launch, binding, is_recalled && recalled->is_given_to_cublas,
                       of_operator.tensor.has_value()),
          is_in_middle ? of_operator.rest : std::nullopt};
}

}  // namespace

std::vector<PointerTensor> tensors_of(const Launch& launch) {
  std::vector<PointerTensor> tensors;
  if (!launch.origin.tensors && !launch.kernel->arguments->describes_tensors()) return tensors;
  // Most opaque structs hold no descriptor, and their launches allocate nothing.
  const auto entry = [&](std::size_t index) -> PointerTensor& {
    if (tensors.empty()) tensors.resize(launch.bindings.size());
    return tensors[index];
  };
  const auto keep = [&](std::size_t index, PointerTensor found) {
    if (found.tensor || !found.access.empty() || found.is_workspace) entry(index) = std::move(found);
  };
  launch.for_each_binding([&](std::size_t index, const decode::Field& field) {
    const Binding& binding = launch.bindings[index];
    if (const PointerTensor* parameter = described_by_xla(launch, binding)) {
      keep(index, *parameter);
    } else if (launch.origin.tensors) {
      keep(index, describe_in_scope(launch, field, binding));
    } else if (std::optional<record::Tensor> tensor = described_by_kernel(launch, field, binding)) {
      entry(index).tensor = std::move(tensor);
    }
  });
  return tensors;
}

}  // namespace kspy::collect
