// The numbers that argument bytes and GPU memory can hold, singly and in arrays.
#pragma once

#include "binary/bytes.h"

namespace kspy::decode {

enum class Encoding : std::uint8_t {
  kSigned,
  kUnsigned,
  kSignless,  // An integer from PTX or an enum: a fact while its top bit is clear, and a guess otherwise.
  kBool,
  kPointer,
  kFloat,  // IEEE 754, in 2, 4 or 8 bytes. Only floating-point formats follow.
  kBfloat16,
  kE4m3,
  kE5m2,
  kE4m3Fnuz,
  kE5m2Fnuz,
  kE8m0,
};

struct Scalar {
  Encoding encoding = Encoding::kUnsigned;
  std::uint32_t size = 1;
  friend bool operator==(const Scalar&, const Scalar&) = default;
};

// A scalar, or a vector type such as float4.
struct NumericType {
  Scalar element;
  std::uint32_t count = 1;
  bool is_vector = false;

  std::uint32_t size() const { return element.size * count; }
};

// The types that the values of an enumeration stand for, as c10::ScalarType's do.
using TypeCodes = std::vector<std::optional<NumericType>>;

// By the demangler's spelling. Nothing for a struct, an enum or a type that depends on a template.
std::optional<NumericType> numeric_type(std::string_view spelling);

template <typename T>
T load(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// For integers of up to 8 bytes.
inline std::uint64_t load_unsigned(const std::byte* bytes, std::uint32_t size) {
  switch (size) {
    case 1: return load<std::uint8_t>(bytes);
    case 2: return load<std::uint16_t>(bytes);
    case 4: return load<std::uint32_t>(bytes);
    default: return load<std::uint64_t>(bytes);
  }
}

inline std::int64_t load_signed(const std::byte* bytes, std::uint32_t size) {
  const std::uint32_t unused_bits = 64 - 8 * size;
  return static_cast<std::int64_t>(load_unsigned(bytes, size) << unused_bits) >> unused_bits;
}

// For floating-point formats of up to 4 bytes, all of which a float holds exactly.
float load_float(const std::byte* bytes, Scalar scalar);

constexpr std::uint32_t kAddressSize = 8;

// Linux puts heaps, stacks and mappings between these. No size or count of a kernel's gets this large.
constexpr std::uint64_t kLowestAddress = std::uint64_t{1} << 44;
constexpr std::uint64_t kAddressesEnd = std::uint64_t{1} << 48;

template <typename Number>
constexpr bool looks_like_an_address(Number number) {
  return number >= static_cast<Number>(kLowestAddress) && number < static_cast<Number>(kAddressesEnd);
}

struct ElementType {
  Scalar scalar;
  bool is_complex = false;

  std::uint32_t size() const { return scalar.size * (is_complex ? 2 : 1); }
  bool is_floating() const { return scalar.encoding >= Encoding::kFloat; }

  // NumPy's name, or PyTorch's for a type that NumPy lacks.
  std::string name() const;
  friend bool operator==(const ElementType&, const ElementType&) = default;
};

// Over finite values, and over both parts of a complex one.
struct Statistics {
  std::uint64_t finite = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
  double min = 0;
  double max = 0;
  double mean = 0;
};

// Data that was read from the GPU, row-major and dense. Its scalars have at most 8 bytes.
struct Array {
  ElementType type;
  std::vector<std::uint64_t> shape;
  std::vector<std::byte> bytes;

  Statistics statistics() const;

  void conjugate();

  // The bytes of a .npy file are the header and then the body. The body is `bytes`, or is made in
  // `storage` for a type that NumPy lacks, which is widened exactly to float32.
  std::string npy_header() const;
  std::span<const std::byte> npy_body(std::vector<float>& storage) const;
};

}  // namespace kspy::decode
