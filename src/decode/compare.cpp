#include "decode/compare.h"

#include <cmath>
#include <limits>

namespace kspy::decode {
namespace {

// It holds every 64-bit integer exactly, and the square of any double.
using Wide = long double;

constexpr Wide kUnbounded = std::numeric_limits<Wide>::infinity();

Wide load_wide(const std::byte* bytes, Scalar scalar) {
  if (scalar.encoding == Encoding::kFloat && scalar.size == sizeof(double)) return load<double>(bytes);
  if (scalar.encoding >= Encoding::kFloat) return load_float(bytes, scalar);
  if (scalar.encoding == Encoding::kSigned) return load_signed(bytes, scalar.size);
  return load_unsigned(bytes, scalar.size);
}

struct Element {
  Element(const std::byte* bytes, ElementType type)
      : real(load_wide(bytes, type.scalar)),
        imaginary(type.is_complex ? load_wide(bytes + type.scalar.size, type.scalar) : 0) {}

  Wide real, imaginary;

  bool is_nan() const { return std::isnan(real) || std::isnan(imaginary); }
  bool is_finite() const { return std::isfinite(real) && std::isfinite(imaginary); }
  Wide modulus() const { return imaginary == 0 ? std::abs(real) : std::hypot(real, imaginary); }
  double shown() const { return static_cast<double>(imaginary == 0 ? real : modulus()); }

  Wide distance_to(Element other) const {
    if (!is_finite() || !other.is_finite()) {
      const bool is_same =
          (is_nan() && other.is_nan()) || (real == other.real && imaginary == other.imaginary);
      return is_same ? 0 : kUnbounded;
    }
    other.real -= real;
    other.imaginary -= imaginary;
    return other.modulus();
  }
};

}  // namespace

Comparison compare(ElementType type, binary::Bytes actual, binary::Bytes expected,
                   std::optional<Tolerance> tolerance) {
  const std::size_t size = type.size();
  Comparison all{.count = std::min(actual.size(), expected.size()) / size};
  if (all.count == 0 || std::memcmp(actual.data(), expected.data(), all.count * size) == 0) return all;

  Wide error_squares = 0, expected_squares = 0;
  std::pair<bool, Wide> worst(false, 0);  // Whether it differs, and its error.
  for (std::uint64_t index = 0; index < all.count; ++index) {
    const Element got(&actual[index * size], type), wanted(&expected[index * size], type);
    const Wide error = got.distance_to(wanted);
    const Wide scale = wanted.is_finite() ? wanted.modulus() : 0;
    expected_squares += scale * scale;
    const bool differs =
        tolerance ? error == kUnbounded || error > tolerance->absolute + tolerance->relative * scale
                  : std::memcmp(&actual[index * size], &expected[index * size], size) != 0;
    if (!differs && error == 0) continue;
    all.differing += differs ? 1 : 0;
    if (error != kUnbounded) error_squares += error * error;
    all.max_absolute = std::max(all.max_absolute, static_cast<double>(error));
    if (error > 0) all.max_relative = std::max(all.max_relative, static_cast<double>(error / scale));
    if (std::pair(differs, error) <= worst) continue;
    worst = {differs, error};
    all.worst = index;
    all.worst_actual = got.shown();
    all.worst_expected = wanted.shown();
  }
  if (error_squares > 0) all.norm_relative = static_cast<double>(std::sqrt(error_squares / expected_squares));
  return all;
}

}  // namespace kspy::decode
