// Where the elements of a tensor or a GEMM's operand lie, and how to put them in order.
#pragma once

#include "decode/scalar.h"
#include "record/launch.h"

namespace kspy::record {

// A strided array of any rank. Its sizes never overflow: too large a one is at least 2^62.
struct View {
  decode::ElementType type;
  std::vector<std::uint64_t> shape;
  std::vector<std::uint64_t> strides;  // In elements, one for each axis.

  // As many elements in a row as fit these bytes.
  static View flat(decode::ElementType element, std::uint64_t bytes) {
    return {element, {bytes / element.size()}, {1}};
  }
  // Nothing unless the tensor has a shape and a known type, and ends within `room` bytes.
  static std::optional<View> of(const Tensor& tensor, std::uint64_t room);

  // Of its elements, each counted as often as it is broadcast.
  std::uint64_t dense_bytes() const;
  // From its first element to the end of its last.
  std::uint64_t span_bytes() const;
  // Its memory is what gather() would give.
  bool is_row_major() const;
  // `memory` starts at the first element, and has at least span_bytes().
  decode::Array gather(std::span<const std::byte> memory) const;

  friend bool operator==(const View&, const View&) = default;
};

// The parts of a view's memory that are worth reading. They leave out its wide gaps.
struct Pieces {
  // Each piece is taken to cost as much as that many more bytes. The default is for a round trip to the
  // program.
  explicit Pieces(const View& view, std::uint64_t cost_of_piece = 256 << 10);

  std::vector<std::uint64_t> offsets = {0};  // In bytes.
  std::uint64_t size;                        // Of each.
  View packed;                               // The same elements, when the pieces are laid end to end.
};

// By the spelling of `dtype`.
std::optional<decode::ElementType> element_type_named(std::string_view dtype);

}  // namespace kspy::record
