// Reads the text that XLA prints for a profiler. Any of it may have been cut short.
#pragma once

#include "record/launch.h"
#include "record/records.h"

namespace kspy::collect {

// `NAME = SHAPE OPCODE(OPERANDS), ATTRIBUTES`. The views are into that line.
struct HloLine {
  std::string_view name, opcode, attributes;
  std::vector<std::string_view> operands;
  // One for each element of a tuple, however deep. It has no dtype if it is no array of a known type.
  std::vector<record::Tensor> results;

  // The attribute `KEY="TEXT"`, or empty.
  std::string_view quoted(std::string_view key) const;
  // A custom call's operands, as in `results`, if it constrains their layouts.
  std::vector<record::Tensor> constrained_operands() const;
  // Not so if the compiler added it, or merged it from several.
  bool has_source() const;
};

std::optional<HloLine> read_hlo_line(std::string_view line);

// At least as many elements as any operand of one of cuDNN's convolutions has. XLA does not print their
// shapes, but they follow from the result's and either one's. `known` has the first two, with no shape where
// that is not known. Nothing if that is too little.
std::optional<std::uint64_t> most_elements_of_convolution(const HloLine& line,
                                                          std::span<const record::Tensor, 2> known);

// The first `count` parameters of one computation, as in HloLine::results. Empty unless it has them all.
std::vector<record::Tensor> parameters_of(std::string_view computation, std::size_t count);

// The frames of the operation that has this `op_name`, outermost first. `common` has its module's, and `tree`
// the rest of the stacks of everything that was fused into it.
std::vector<record::Frame> traced_frames(std::string_view common, std::string_view tree,
                                         std::string_view op_name);

// The user's scopes in an `op_name`: `jit(step)/jvp(MLP)/Dense_0/jit(relu)/max` gives `MLP.Dense_0`.
std::string layer_in(std::string_view op_name);

}  // namespace kspy::collect
