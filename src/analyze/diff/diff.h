// `kspy diff`: the first launch where two runs part.
#pragma once

#include "decode/compare.h"

namespace kspy::analyze {

struct DiffOptions {
  std::string a;
  std::string b;
  bool is_strict = false;
  bool as_json = false;
  std::optional<decode::Tolerance> tolerance;
};

// The values are the exit statuses.
enum class Verdict : std::uint8_t { kSame = 0, kDifferent = 1, kUnknown = 3 };

Verdict print_diff(const DiffOptions& options);
// With a tolerance: compares the tensors that the launches wrote, and not the launches.
Verdict print_number_diff(const DiffOptions& options);

}  // namespace kspy::analyze
