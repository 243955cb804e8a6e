// A source file as it is on disk now.
#pragma once

#include <cstdint>
#include <string>

#include "binary/line_table.h"

namespace kspy::binary {

struct SourceOnDisk {
  // Throws std::runtime_error unless it is a regular file of up to 64 MiB.
  explicit SourceOnDisk(const std::string& path);

  // Each is false if the compiler did not record it.
  bool differs_in_size(const SourceFile& compiled) const {
    return compiled.size != 0 && text.size() != compiled.size;
  }
  bool differs_in_time(const SourceFile& compiled) const {
    return compiled.modified_s != 0 &&
           static_cast<std::uint64_t>(modified_us / 1'000'000) != compiled.modified_s;
  }

  std::string text;
  std::int64_t modified_us = 0;
};

}  // namespace kspy::binary
