// One cuBLAS GEMM, in the row-major view that a framework has of it: result = alpha a b + beta c.
#pragma once

#include "collect/buffer_map.h"
#include "decode/scalar.h"
#include "wire/annotations.h"

namespace kspy::collect {

// What the collector knows of an operand beyond its record.
struct Operand {
  using Field = std::optional<record::Operand> record::Gemm::*;

  Field field;
  std::optional<decode::ElementType> type;
  std::optional<Buffer> buffer;
};

struct Gemm : record::Gemm {
  Gemm(std::uint64_t new_id, const wire::GemmEvent& event, const BufferMap& buffers);

  // A tensor has no `strides` in a tiled or otherwise unknown order, and `skipped` then says why.
  record::Operand& tensor(const Operand& operand) { return *(this->*operand.field); }
  const record::Operand& tensor(const Operand& operand) const { return *(this->*operand.field); }
  void bind(Operand& operand, const Buffer& buffer);

  // Says why data that was asked for is missing. An empty reason takes that back.
  void skip(std::string reason);

  std::vector<Operand> operands;  // The result is last.
  std::string_view why_no_sizes;  // Empty if one m, n and k describe the whole call.
  bool is_skipped = false;
  std::optional<std::uint64_t> first_lane;  // As in an OperatorCall.
  bool has_returned = false;                // Known only under --check-finite.
};

}  // namespace kspy::collect
