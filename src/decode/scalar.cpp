// Knows number types by their names, reads the small floating-point formats, and scans arrays.
#include "decode/scalar.h"

#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include "binary/kernel_name.h"

namespace kspy::decode {
namespace {

using Table = std::map<std::string, NumericType, std::less<>>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

void add_scalars(Table& table) {
  const auto add = [&](Encoding encoding, std::uint32_t size, std::initializer_list<const char*> names) {
    for (const char* name : names) table[name] = {{encoding, size}};
  };
  add(Encoding::kBool, 1, {"bool"});
  add(Encoding::kSigned, 1, {"char", "signed char"});
  add(Encoding::kSigned, 2, {"short"});
  add(Encoding::kSigned, 4, {"int", "wchar_t"});
  add(Encoding::kSigned, 8, {"long", "long long"});
  add(Encoding::kSigned, 16, {"__int128"});
  add(Encoding::kUnsigned, 1, {"unsigned char", "char8_t", "std::byte"});
  add(Encoding::kUnsigned, 2, {"unsigned short", "char16_t"});
  add(Encoding::kUnsigned, 4, {"unsigned int", "char32_t"});
  add(Encoding::kUnsigned, 8, {"unsigned long", "unsigned long long"});
  add(Encoding::kUnsigned, 16, {"unsigned __int128"});
  add(Encoding::kPointer, 8, {"decltype(nullptr)"});
  add(Encoding::kFloat, 2, {"__half", "__half_raw", "_Float16", "c10::Half", "cutlass::half_t"});
  add(Encoding::kFloat, 4, {"float"});
  add(Encoding::kFloat, 8, {"double"});
  add(Encoding::kBfloat16, 2, {"__nv_bfloat16", "__nv_bfloat16_raw", "c10::BFloat16", "cutlass::bfloat16_t"});
  add(Encoding::kE4m3, 1, {"__nv_fp8_e4m3", "c10::Float8_e4m3fn", "cutlass::float_e4m3_t"});
  add(Encoding::kE5m2, 1, {"__nv_fp8_e5m2", "c10::Float8_e5m2", "cutlass::float_e5m2_t"});
  add(Encoding::kE4m3Fnuz, 1, {"c10::Float8_e4m3fnuz"});
  add(Encoding::kE5m2Fnuz, 1, {"c10::Float8_e5m2fnuz"});
  add(Encoding::kE8m0, 1, {"__nv_fp8_e8m0", "c10::Float8_e8m0fnu"});
  // No symbol has these, but people write them in layouts.
  for (std::uint32_t size = 1; size <= 8; size *= 2) {
    table["int" + std::to_string(8 * size) + "_t"] = {{Encoding::kSigned, size}};
    table["uint" + std::to_string(8 * size) + "_t"] = {{Encoding::kUnsigned, size}};
  }
  add(Encoding::kUnsigned, 4, {"unsigned"});
  add(Encoding::kUnsigned, 8, {"size_t"});
  add(Encoding::kFloat, 2, {"half"});
}

void add_vectors(Table& table) {
  const auto add = [&](const std::string& name, const std::string& element, std::uint32_t count) {
    table[name] = {table.at(element).element, count, true};
  };
  const std::map<std::string, std::string> elements = {
      {"char", "char"},
      {"uchar", "unsigned char"},
      {"short", "short"},
      {"ushort", "unsigned short"},
      {"int", "int"},
      {"uint", "unsigned int"},
      {"long", "long"},
      {"ulong", "unsigned long"},
      {"float", "float"},
      {"double", "double"},
      {"longlong", "long long"},
      {"ulonglong", "unsigned long"},
  };
  for (const auto& [stem, element] : elements) {
    for (std::uint32_t count = 1; count <= 4; ++count) add(stem + std::to_string(count), element, count);
    if (table.at(element).size() < 8) continue;
    add(stem + "4_16a", element, 4);
    add(stem + "4_32a", element, 4);
  }
  add("dim3", "unsigned int", 3);
  add("__half2", "__half", 2);
  add("__nv_bfloat162", "__nv_bfloat16", 2);
  for (const std::string format : {"e4m3", "e5m2", "e8m0"}) {
    add("__nv_fp8x2_" + format, "__nv_fp8_" + format, 2);
    add("__nv_fp8x4_" + format, "__nv_fp8_" + format, 4);
  }
  for (const std::string part : {"float", "double", "c10::Half", "c10::BFloat16"})
    add("c10::complex<" + part + ">", part, 2);
}

// `float*`, `int&`, `void (*)(int)` and `float (*) [4]`, but not a pointer to a member.
bool is_pointer(std::string_view type) {
  if (type.ends_with("::*")) return false;
  if (type.ends_with('*') || type.ends_with('&')) return true;
  for (const std::string_view word : binary::split_top_level(type, " ")) {
    if (word.starts_with("(*") || word.starts_with("(&")) return true;
  }
  return false;
}

// The finite values of a format with a sign bit, `exponent_bits` and `mantissa_bits`.
float minifloat(std::uint32_t bits, int exponent_bits, int mantissa_bits, int bias) {
  const std::uint32_t mantissa = bits & ((1U << mantissa_bits) - 1);
  const auto exponent = static_cast<int>(bits >> mantissa_bits & ((1U << exponent_bits) - 1));
  const float magnitude = exponent == 0 ? std::ldexp(static_cast<float>(mantissa), 1 - bias - mantissa_bits)
                                        : std::ldexp(static_cast<float>(mantissa | 1U << mantissa_bits),
                                                     exponent - bias - mantissa_bits);
  return (bits >> (exponent_bits + mantissa_bits)) != 0 ? -magnitude : magnitude;
}

float from_half(std::uint32_t bits) {
  if ((bits & 0x7C00) != 0x7C00) return minifloat(bits, 5, 10, 15);
  return std::bit_cast<float>((bits & 0x8000) << 16 | 0x7F800000 | (bits & 0x3FF) << 13);
}

bool needs_widening(ElementType type) {
  return type.scalar.encoding > Encoding::kFloat || (type.is_complex && type.scalar.size < sizeof(float));
}

std::vector<float> table_for(Scalar scalar) {
  std::vector<float> table(std::size_t{1} << (8 * scalar.size));
  for (std::uint32_t bits = 0; bits < table.size(); ++bits)
    table[bits] = load_float(reinterpret_cast<const std::byte*>(&bits), scalar);
  return table;
}

// Calls `use` with a function that gives the value at an index, so that each type gets a tight loop.
template <typename Use>
auto with_loader(Scalar scalar, Use use) {
  const auto as = [&]<typename T>(T) {
    return use([](const std::byte* bytes, std::size_t index) {
      return static_cast<double>(load<T>(bytes + index * sizeof(T)));
    });
  };
  if (scalar.encoding == Encoding::kFloat && scalar.size >= 4) return scalar.size == 4 ? as(0.0F) : as(0.0);
  if (scalar.encoding == Encoding::kBfloat16) {
    return use([](const std::byte* bytes, std::size_t index) {
      return double{std::bit_cast<float>(std::uint32_t{load<std::uint16_t>(bytes + 2 * index)} << 16)};
    });
  }
  if (scalar.encoding >= Encoding::kFloat) {
    static const std::vector<float> halves = table_for({Encoding::kFloat, 2});
    const std::vector<float> quarters = scalar.size == 1 ? table_for(scalar) : std::vector<float>();
    return use([table = (scalar.size == 1 ? quarters : halves).data(), size = scalar.size](
                   const std::byte* bytes, std::size_t index) {
      return double{table[load_unsigned(bytes + index * size, size)]};
    });
  }
  if (scalar.encoding == Encoding::kSigned) {
    return use([size = scalar.size](const std::byte* bytes, std::size_t index) {
      return static_cast<double>(load_signed(bytes + index * size, size));
    });
  }
  return scalar.size == 1   ? as(std::uint8_t{})
         : scalar.size == 2 ? as(std::uint16_t{})
         : scalar.size == 4 ? as(0U)
                            : as(0UL);
}

}  // namespace

std::optional<NumericType> numeric_type(std::string_view spelling) {
  static const Table table = [] {
    Table all;
    add_scalars(all);
    add_vectors(all);
    return all;
  }();
  spelling = binary::without_qualifiers(spelling);
  if (spelling.starts_with("const ")) spelling.remove_prefix(6);
  if (const auto found = table.find(spelling); found != table.end()) return found->second;
  if (is_pointer(spelling)) return NumericType{{Encoding::kPointer, 8}};
  return std::nullopt;
}

float load_float(const std::byte* bytes, Scalar scalar) {
  const auto bits = static_cast<std::uint32_t>(load_unsigned(bytes, scalar.size));
  switch (scalar.encoding) {
    case Encoding::kBfloat16: return std::bit_cast<float>(bits << 16);
    case Encoding::kE4m3: return (bits & 0x7F) == 0x7F ? kNan : minifloat(bits, 4, 3, 7);
    case Encoding::kE5m2: return from_half(bits << 8);
    case Encoding::kE4m3Fnuz: return bits == 0x80 ? kNan : minifloat(bits, 4, 3, 8);
    case Encoding::kE5m2Fnuz: return bits == 0x80 ? kNan : minifloat(bits, 5, 2, 16);
    case Encoding::kE8m0: return bits == 0xFF ? kNan : std::ldexp(1.0F, static_cast<int>(bits) - 127);
    default: return scalar.size == 2 ? from_half(bits) : std::bit_cast<float>(bits);
  }
}

std::string ElementType::name() const {
  const std::string bits = std::to_string(8 * size());
  switch (scalar.encoding) {
    case Encoding::kBool: return "bool";
    case Encoding::kSigned: return "int" + bits;
    case Encoding::kFloat: return (is_complex ? "complex" : "float") + bits;
    case Encoding::kBfloat16: return "bfloat16";
    case Encoding::kE4m3: return "float8_e4m3fn";
    case Encoding::kE5m2: return "float8_e5m2";
    case Encoding::kE4m3Fnuz: return "float8_e4m3fnuz";
    case Encoding::kE5m2Fnuz: return "float8_e5m2fnuz";
    case Encoding::kE8m0: return "float8_e8m0fnu";
    default: return "uint" + bits;
  }
}

Statistics Array::statistics() const {
  const std::size_t count = bytes.size() / type.scalar.size;
  return with_loader(type.scalar, [count, data = bytes.data()](auto value_at) {
    constexpr double kLargest = std::numeric_limits<double>::max();
    Statistics all{.min = kLargest, .max = -kLargest};
    // Scaled by a power of two, which is exact, so that a sum of large doubles stays finite.
    constexpr double kScale = 0x1p-32;
    double sum = 0;
    for (std::size_t index = 0; index < count; ++index) {
      const double value = value_at(data, index);
      if (!std::isfinite(value)) [[unlikely]] {
        ++(std::isnan(value) ? all.nans : all.infinities);
        continue;
      }
      all.min = std::min(all.min, value);
      all.max = std::max(all.max, value);
      sum += value * kScale;
    }
    all.finite = count - all.nans - all.infinities;
    all.mean = all.finite > 0 ? sum / static_cast<double>(all.finite) / kScale : 0;
    return all;
  });
}

void Array::conjugate() {
  for (std::size_t end = type.size(); type.is_complex && end <= bytes.size(); end += type.size())
    bytes[end - 1] ^= std::byte{0x80};
}

std::string Array::npy_header() const {
  const Encoding encoding = type.scalar.encoding;
  const char kind = type.is_complex                 ? 'c'
                    : type.is_floating()            ? 'f'
                    : encoding == Encoding::kSigned ? 'i'
                    : encoding == Encoding::kBool   ? 'b'
                                                    : 'u';
  std::string dictionary = std::string("{'descr': '<") + kind +
                           std::to_string(needs_widening(type) ? (type.is_complex ? 8 : 4) : type.size()) +
                           "', 'fortran_order': False, 'shape': (";
  for (const std::uint64_t extent : shape) dictionary += std::to_string(extent) + ",";
  dictionary += "), }";
  constexpr std::string_view kMagic("\x93NUMPY\x01\x00", 8);
  constexpr std::size_t kAlignment = 64;
  dictionary.append(kAlignment - 1 - (kMagic.size() + 2 + dictionary.size()) % kAlignment, ' ')
      .push_back('\n');
  return std::string(kMagic) + static_cast<char>(dictionary.size()) +
         static_cast<char>(dictionary.size() >> 8) + dictionary;
}

std::span<const std::byte> Array::npy_body(std::vector<float>& storage) const {
  if (!needs_widening(type)) return bytes;
  storage.resize(bytes.size() / type.scalar.size);
  with_loader(type.scalar, [&](auto value_at) {
    for (std::size_t index = 0; index < storage.size(); ++index)
      storage[index] = static_cast<float>(value_at(bytes.data(), index));
  });
  return std::as_bytes(std::span(storage));
}

}  // namespace kspy::decode
