// A PTX module's outermost statements, with the names that tie them together.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "binary/bytes.h"

namespace kspy::binary {

struct PtxStatement {
  enum class Kind : std::uint8_t {
    kSetting,      // .version, .target, .pragma and the like.
    kKernel,       // With its body.
    kDeclaration,  // A function, a prototype, a variable, an alias or a .file.
    kDebugString,  // One label of .debug_str, with its bytes.
    kDwarf,        // Any other section.
  };

  Kind kind = Kind::kSetting;
  std::string_view text;  // With the comments before it, and the one at the end of its line.
  // A source file goes by its number, which no other name can be.
  std::vector<std::string_view> defines;
  std::vector<std::string_view> uses;
};

// Throws FormatError.
std::vector<PtxStatement> read_ptx_statements(std::string_view ptx);

}  // namespace kspy::binary
