#include "collect/tensors/values.h"

#include <fmt/format.h>

#include <bit>

#include "binary/bytes.h"

namespace kspy::collect {
namespace {

constexpr std::int64_t kMetaDevice = 14;  // c10::DeviceType

struct ScalarType {
  std::int64_t number;
  std::string_view dtype;
  std::uint64_t size;
};

constexpr auto kScalarTypes = std::to_array<ScalarType>({
    {0, "uint8", 1},
    {1, "int8", 1},
    {2, "int16", 2},
    {3, "int32", 4},
    {4, "int64", 8},
    {5, "float16", 2},
    {6, "float32", 4},
    {7, "float64", 8},
    {8, "complex32", 4},
    {9, "complex64", 8},
    {10, "complex128", 16},
    {11, "bool", 1},
    {15, "bfloat16", 2},
    {23, "float8_e5m2", 1},
    {24, "float8_e4m3fn", 1},
    {25, "float8_e5m2fnuz", 1},
    {26, "float8_e4m3fnuz", 1},
    {27, "uint16", 2},
    {28, "uint32", 4},
    {29, "uint64", 8},
    {44, "float8_e8m0fnu", 1},
    {45, "float4_e2m1fn_x2", 1},
});

const ScalarType* find_scalar_type(std::int64_t number) {
  const auto* found = std::ranges::find(kScalarTypes, number, &ScalarType::number);
  return found != kScalarTypes.end() ? found : nullptr;
}

// A c10::Device is a type and an index, of a byte each.
record::Value device_name(std::int64_t bits) {
  const std::int64_t type = bits & 0xFF, index = bits >> 8 & 0xFF;
  if (type > 1) return std::string("<device>");
  return type == 0 ? "cpu" : index > INT8_MAX ? "cuda" : fmt::format("cuda:{}", index);
}

// So that it does not pass for None.
record::NamedValue unread(std::string kind) { return {.value = std::move(kind)}; }

}  // namespace

std::string_view dtype_of(std::int64_t scalar_type) {
  const ScalarType* type = find_scalar_type(scalar_type);
  return type != nullptr ? type->dtype : "";
}

record::NamedValue list_of(std::vector<record::NamedValue> elements, std::size_t most_elements) {
  record::NamedValue list{.truncated = elements.size() > most_elements};
  if (list.truncated) elements.resize(most_elements);
  if (std::ranges::all_of(elements,
                          [](const auto& each) { return each.value.index() != 0 && each.name.empty(); })) {
    list.values.emplace().reserve(elements.size());
    for (record::NamedValue& element : elements) list.values->push_back(std::move(element.value));
  } else {
    list.members = std::move(elements);
  }
  return list;
}

record::NamedValue ValueReader::next(std::string_view access, int depth) {
  using enum wire::ValueKind;
  const wire::Value header = wire::take<wire::Value>(bytes_).value_or(wire::Value());
  switch (header.kind) {
    case kBool: return {.value = header.bits != 0};
    case kInt: return {.value = header.bits};
    case kDouble: return {.value = std::bit_cast<double>(header.bits)};
    case kDevice: return {.value = device_name(header.bits)};
    case kList: return depth < wire::kMaxListDepth ? read_list(header, access, depth) : unread("<list>");
    case kTensor: {
      std::optional<record::Tensor> tensor = read_tensor(header, access);
      return tensor ? record::NamedValue{.tensor = std::move(tensor)} : unread("<tensor>");
    }
    case kString: {
      const std::string text(binary::as_text(bytes_).substr(0, header.count));
      bytes_ = bytes_.subspan(std::min((text.size() + 7) / 8 * 8, bytes_.size()));
      return {.value = text};
    }
    case kUnreadable:
    case kHollow:
      has_met_unreadable = true;
      has_met_hollow = has_met_hollow || header.kind == kHollow;
      has_met_meta = has_met_meta || header.bits == kMetaDevice;
      return unread("<tensor>");
    case kObject: return unread("<object>");
    default: return {};
  }
}

record::NamedValue ValueReader::read_list(const wire::Value& header, std::string_view access, int depth) {
  std::vector<record::NamedValue> elements;
  for (std::uint32_t index = 0; index < header.count && !is_done(); ++index) {
    record::NamedValue element = next(access, depth + 1);
    // One more than is kept shows that the list is cut.
    if (index <= most_elements_) elements.push_back(std::move(element));
  }
  return list_of(std::move(elements), most_elements_);
}

std::optional<record::Tensor> ValueReader::read_tensor(const wire::Value& header, std::string_view access) {
  const std::size_t rank = header.count;
  if (bytes_.size() < (1 + 2 * rank) * sizeof(std::int64_t)) {
    bytes_ = {};
    return std::nullopt;
  }
  const std::uint64_t offset = wire::take<std::uint64_t>(bytes_).value();
  std::vector<std::uint64_t> shape(rank);
  std::vector<std::int64_t> strides(rank);
  for (std::uint64_t& size : shape) size = wire::take<std::uint64_t>(bytes_).value();
  for (std::int64_t& stride : strides) stride = wire::take<std::int64_t>(bytes_).value();
  const ScalarType* type = find_scalar_type(header.scalar_type);
  has_met_unreadable = has_met_unreadable || type == nullptr;
  if (type == nullptr) return std::nullopt;

  std::uint64_t last = 0;
  for (std::size_t axis = 0; axis < rank; ++axis)
    last += (shape[axis] - 1) * static_cast<std::uint64_t>(strides[axis]);
  const ByteRange range{static_cast<std::uint64_t>(header.bits) + offset * type->size,
                        (last + 1) * type->size};
  const bool is_empty = std::ranges::count(shape, 0) > 0;
  record::Tensor tensor{std::string(type->dtype), std::move(shape), std::move(strides)};
  if (is_empty) return tensor;
  const Buffer* buffer = buffers_.find(range.address);
  tensors.push_back({range, buffer != nullptr ? buffer->id : 0, tensor, access});
  if (name_of) tensor.name = name_of(tensors.back());
  return tensor;
}

}  // namespace kspy::collect
