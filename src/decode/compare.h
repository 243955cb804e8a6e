// Compares two runs of bytes as numbers. `kspy replay --with` and `kspy diff --rtol` share it.
#pragma once

#include "decode/scalar.h"

namespace kspy::decode {

// As in NumPy's isclose with equal_nan: |actual - expected| <= absolute + relative * |expected|.
struct Tolerance {
  double relative = 0;
  double absolute = 0;
};

// An error is infinite if one side alone is NaN or infinite. So is a relative one where 0 was expected.
struct Comparison {
  std::uint64_t count = 0;      // Of elements.
  std::uint64_t differing = 0;  // By more than the tolerance.
  double max_absolute = 0;
  double max_relative = 0;
  // ‖actual - expected‖ / ‖expected‖, over the finite elements. One element near 0 cannot swamp it.
  double norm_relative = 0;

  // The element with the greatest absolute error of those that differ, or of all if none does. Absent if all
  // are equal. A complex one is given by its modulus.
  std::optional<std::uint64_t> worst;
  double worst_actual = 0;
  double worst_expected = 0;
};

// Both are dense and have one size. Bytes behind the last whole element are left out. Without a tolerance,
// elements differ unless their bits are equal.
Comparison compare(ElementType type, binary::Bytes actual, binary::Bytes expected,
                   std::optional<Tolerance> tolerance);

}  // namespace kspy::decode
