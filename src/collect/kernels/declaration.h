// Reads a kernel's parameters from its CUDA C++ source. The symbol of an extern "C" kernel has no types.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kspy::collect {

// Either may be unknown, and is then empty.
struct DeclaredParam {
  std::string type;
  std::string name;

  friend bool operator==(const DeclaredParam&, const DeclaredParam&) = default;
};

// Empty if the source has over 4 MiB, or if only the preprocessor could tell which declaration counts.
std::vector<DeclaredParam> declared_params(std::string_view source, std::string_view kernel);

}  // namespace kspy::collect
