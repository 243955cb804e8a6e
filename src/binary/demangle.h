#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace kspy::binary {

constexpr std::size_t kMaxMangledSize = std::size_t{1} << 20;
constexpr std::size_t kMaxDemangledSize = std::size_t{4} << 20;

// Spells a symbol as c++filt does. One that is not mangled, or is past a limit, comes back as it is.
std::string demangle(std::string_view symbol);

// The same for what `typeid(T).name()` gives.
std::string demangle_type(std::string_view name);

}  // namespace kspy::binary
