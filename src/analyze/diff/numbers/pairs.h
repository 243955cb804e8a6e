// Pairs the outputs of two processes, and judges each pair's numbers.
//
// Two builds may reach one result by other kernels, and through other tensors. So outputs are paired by
// layer, operator and size. Where those leave a choice, the numbers decide. What has no counterpart is an
// intermediate if it flows into an output that agrees.
//
// If only one build is compiled, its kernels' outputs have no sure layer, and hold partial results. Then only
// what a layer multiplies with its weight must agree, and the rest is paired where it does.
#pragma once

#include "analyze/diff/numbers/outputs.h"
#include "decode/compare.h"

namespace kspy::analyze::numbers {

struct Pair {
  enum class Outcome : std::uint8_t {
    kAgrees,
    kParts,
    kIntermediate,
    kMissing,  // This and those below leave a doubt.
    kUntyped,
    kStale,
    kUnpaired,
  };

  const Output* a = nullptr;  // One of these may be null.
  const Output* b = nullptr;
  Outcome outcome = Outcome::kUnpaired;
  decode::Comparison comparison = {};
  std::string why_missing = {};

  const Output& either() const { return a != nullptr ? *a : *b; }
};

struct Half {
  const Side& side;
  const Process& process;
};

// Whether torch.compile has fused the kernels of one and not of the other.
bool is_one_compiled(Half a, Half b);

// In the order of A, and then what only B has. A's numbers are the expected ones.
std::vector<Pair> pair_outputs(Half a, Half b, decode::Tolerance tolerance);

}  // namespace kspy::analyze::numbers
