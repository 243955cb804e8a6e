#include "record/view.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kspy::record {
namespace {

constexpr std::uint64_t kHuge = std::uint64_t{1} << 62;

std::uint64_t capped_product(std::uint64_t left, std::uint64_t right) {
  return right != 0 && left > kHuge / right ? kHuge : left * right;
}

// Copies the axes from `axis` on. Returns the end of what it wrote.
template <std::size_t Size>
std::byte* gather_as(const View& view, std::size_t axis, const std::byte* source, std::byte* destination) {
  const std::uint64_t count = view.shape[axis];
  const std::uint64_t step = view.strides[axis] * Size;
  if (axis + 1 == view.shape.size()) {
    for (std::uint64_t index = 0; index < count; ++index)
      std::memcpy(destination + index * Size, source + index * step, Size);
    return destination + count * Size;
  }
  for (std::uint64_t index = 0; index < count; ++index)
    destination = gather_as<Size>(view, axis + 1, source + index * step, destination);
  return destination;
}

}  // namespace

std::optional<decode::ElementType> element_type_named(std::string_view dtype) {
  using enum decode::Encoding;
  static constexpr auto kScalars = std::to_array<decode::Scalar>({
      {kFloat, 2},
      {kFloat, 4},
      {kFloat, 8},
      {kBfloat16, 2},
      {kBool, 1},
      {kSigned, 1},
      {kSigned, 2},
      {kSigned, 4},
      {kSigned, 8},
      {kUnsigned, 1},
      {kUnsigned, 2},
      {kUnsigned, 4},
      {kUnsigned, 8},
      {kE4m3, 1},
      {kE5m2, 1},
      {kE4m3Fnuz, 1},
      {kE5m2Fnuz, 1},
      {kE8m0, 1},
  });
  // Two numbers share each element, so it stays a byte.
  if (dtype == "float4_e2m1fn_x2") return decode::ElementType();
  for (const decode::Scalar scalar : kScalars) {
    const decode::ElementType type{scalar, scalar.encoding == kFloat && dtype.starts_with("complex")};
    if (type.name() == dtype) return type;
  }
  return std::nullopt;
}

std::optional<View> View::of(const Tensor& tensor, std::uint64_t room) {
  const std::optional<decode::ElementType> element = element_type_named(tensor.dtype);
  if (!element || !tensor.shape || !tensor.strides || tensor.shape->size() != tensor.strides->size())
    return std::nullopt;
  View view{*element, *tensor.shape, {tensor.strides->begin(), tensor.strides->end()}};
  return view.span_bytes() <= room ? std::optional(std::move(view)) : std::nullopt;
}

std::uint64_t View::dense_bytes() const {
  return std::accumulate(shape.begin(), shape.end(), std::uint64_t{type.size()}, capped_product);
}

std::uint64_t View::span_bytes() const {
  if (dense_bytes() == 0) return 0;
  std::uint64_t elements = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    elements = std::min(elements + capped_product(shape[axis] - 1, strides[axis]), kHuge);
  return capped_product(elements, type.size());
}

bool View::is_row_major() const {
  if (dense_bytes() == 0) return true;
  std::uint64_t inner = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; inner *= shape[axis]) {
    if (shape[axis] > 1 && strides[axis] != inner) return false;
  }
  return true;
}

decode::Array View::gather(std::span<const std::byte> memory) const {
  if (is_row_major()) return {type, shape, {memory.data(), memory.data() + dense_bytes()}};
  decode::Array array{type, shape, std::vector<std::byte>(dense_bytes())};
  switch (type.size()) {
    case 1: gather_as<1>(*this, 0, memory.data(), array.bytes.data()); break;
    case 2: gather_as<2>(*this, 0, memory.data(), array.bytes.data()); break;
    case 4: gather_as<4>(*this, 0, memory.data(), array.bytes.data()); break;
    case 8: gather_as<8>(*this, 0, memory.data(), array.bytes.data()); break;
    default: gather_as<16>(*this, 0, memory.data(), array.bytes.data());
  }
  return array;
}

Pieces::Pieces(const View& view, std::uint64_t cost_of_piece) : size(view.span_bytes()), packed(view) {
  constexpr std::uint64_t kMaxPieces = 1 << 16;
  std::vector<std::size_t> axes(view.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [&](std::size_t axis) { return view.strides[axis]; });

  // Splits along the widest axes, as many of them as is cheapest.
  View piece = view;
  std::uint64_t count = 1;
  std::uint64_t least_cost = cost_of_piece + size;
  std::size_t splits = 0;
  for (std::size_t index = 0; index < axes.size(); ++index) {
    count = capped_product(count, std::exchange(piece.shape[axes[index]], 1));
    if (count == 0 || count > kMaxPieces) break;
    const std::uint64_t cost = capped_product(count, cost_of_piece + piece.span_bytes());
    if (cost >= least_cost) continue;
    least_cost = cost;
    size = piece.span_bytes();
    splits = index + 1;
  }

  for (const std::size_t axis : std::span(axes).first(splits)) {
    const std::size_t earlier = offsets.size();
    packed.strides[axis] = earlier * size / view.type.size();
    offsets.resize(earlier * view.shape[axis]);
    for (std::size_t index = earlier; index < offsets.size(); ++index)
      offsets[index] = offsets[index - earlier] + view.strides[axis] * view.type.size();
  }
}

}  // namespace kspy::record
