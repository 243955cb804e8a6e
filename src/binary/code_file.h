// The CUDA code within a file of any kind.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "binary/fatbin.h"

namespace kspy::binary {

struct FoundImage {
  std::uint64_t offset = 0;
  std::vector<FatbinEntry> entries;
};

struct FoundCode {
  std::vector<FoundImage> images;
  std::vector<std::string> damage;  // What was there but could not be read, and where.
};

// The file may be PTX, or hold any number of fatbins and cubins anywhere: libraries keep them in sections of
// many names. Inflates nothing.
FoundCode find_code(Bytes file);

// Adds the cubins that a library has compressed by itself, outside any fatbin. cuBLASLt has hundreds, which
// inflate to half as much again as all its other code.
void add_packed_cubins(Bytes file, FoundCode& found);

}  // namespace kspy::binary
