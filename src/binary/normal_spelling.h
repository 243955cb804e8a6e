// One form for the ways in which a person, a compiler and the demangler spell the same C++ name.
#pragma once

#include <string>
#include <string_view>

namespace kspy::binary {

// `&::f<const uint32_t *, 0x20>` and `(anonymous namespace)::f<unsigned int const*, (short)32>` both give
// `f<unsigned const*,32>`. The result is for comparing, not for showing.
std::string normal_spelling(std::string_view text);

}  // namespace kspy::binary
