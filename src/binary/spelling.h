// Takes apart C++ names as the demangler spells them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kspy::binary {

// Whether it can be part of an identifier or a number.
bool is_word(char c);

// Splits at each `separator` that is outside all brackets, and trims the pieces. No text gives no pieces.
std::vector<std::string_view> split_top_level(std::string_view text, std::string_view separator);

// One part of a qualified name, such as `apply<float, 4>(int) const`.
struct NamePart {
  std::string_view identifier;
  std::vector<std::string_view> template_arguments;
  std::vector<std::string_view> parameters;
  bool is_function = false;
  bool is_lambda = false;  // `{lambda(float)#1}`, whose parameters are the lambda's.
};

// The parts of `ns::Outer<T>::inner`. Never empty.
std::vector<NamePart> split_name(std::string_view qualified);

// Words and single marks, without what C++ lets one leave out: a number's suffix, and `int` after `unsigned`.
std::vector<std::string_view> essential_tokens(std::string_view text);

// One spelling for the many that mean the same: `tile< 32u,unsigned int >` gives `tile<32,unsigned>`.
std::string canonical_spelling(std::string_view text);

// `float` for `float const`.
std::string_view without_qualifiers(std::string_view type);

}  // namespace kspy::binary
