// KERNEL, as users write it in every command.
#pragma once

#include <memory>

#include "binary/kernel_name.h"

struct pcre2_real_code_8;

namespace kspy::binary {

// What follows `regex:` in a KERNEL or a range's NAME.
class Regex {
 public:
  // Nothing unless the text begins with `regex:`. Throws std::invalid_argument if the rest is bad.
  static std::optional<Regex> from_query(std::string_view text);

  bool is_found_in(std::string_view text) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

// One form for the ways in which a person, a compiler and the demangler spell the same C++ name.
// `&::f<const uint32_t *, 0x20>` and `(anonymous namespace)::f<unsigned int const*, (short)32>` both give
// `f<unsigned const*,32>`. The result is for comparing, not for showing.
std::string normal_spelling(std::string_view text);

// How well a query fits a kernel, from worst to best. A lookup keeps only the best fits.
enum class Fit : std::uint8_t {
  kNone,
  kPart,       // A substring, or a regular expression.
  kType,       // A typeid name of one template argument, or of the function's type.
  kTail,       // The name without some of its namespaces, or without its last template arguments.
  kName,       // ns::axpy
  kLabel,      // add<bf16>
  kInstance,   // axpy<float>, for ns::axpy<float>
  kQualified,  // ns::axpy<float>, with or without its parameters
  kSymbol,
};

// Several things fit where one is needed. The choices are shown under the message, one a line.
struct Ambiguity : std::runtime_error {
  Ambiguity(const std::string& message, std::vector<std::string> lines)
      : std::runtime_error(message), choices(std::move(lines)) {}

  std::vector<std::string> choices;
};

// A symbol, a label, a C++ spelling, a typeid name, a substring in any letter case, or `regex:...`.
class KernelQuery {
 public:
  // Throws std::invalid_argument if it is empty or a bad regular expression.
  explicit KernelQuery(std::string_view text);

  const std::string& text() const { return text_; }
  Fit fit(const KernelName& kernel) const;
  bool matches(const KernelName& kernel) const { return fit(kernel) != Fit::kNone; }

  // The indices of those that fit best: an exact match wins.
  std::vector<std::size_t> best_of(std::span<const KernelName> kernels) const;

  // For a query that matches none of them: "Closest: 'axpy', 'axpy<f32>'".
  std::string hint_among(std::span<const KernelName> kernels) const;

  // The one symbol that is meant. Throws Ambiguity, or std::runtime_error if none fits. Both name `place`.
  std::string choose(std::span<const std::string_view> symbols, std::string_view place) const;

 private:
  bool is_part_of(const KernelName& kernel) const;

  std::string text_;
  std::vector<std::string> readings_;  // In normal spelling: as typed, and with typeid names decoded.
  std::string type_;                   // In normal spelling, if the whole text is a typeid name.
  std::string lowercase_;
  std::string canonical_;
  std::optional<Regex> regex_;
};

}  // namespace kspy::binary
