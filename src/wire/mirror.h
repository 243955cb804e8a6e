// Large parameters travel as changes. Writing a cache line that another core reads costs far more than
// comparing it, and a kernel that takes kilobytes mostly gets the same ones again.
//
// Both sides keep the same few mirrors, which start as zeros. A launch brings its mirror up to date, and
// writes to its slot only the chunks that changed.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "wire/ring.h"

namespace kspy::wire {

constexpr std::uint32_t kMirroredFromBytes = 2048;
constexpr std::uint32_t kMirrorCount = 16;

using MirrorBytes = std::array<std::byte, kMaxParamBytes>;

// Between the LaunchEvent and the parameters of a launch that is kPatched.
struct Patch {
  std::uint64_t changed;  // A bit for each chunk.
  std::uint32_t mirror;
  std::uint32_t number;  // Counts the mirror's patches, so that a missing one cannot go unnoticed.
  std::array<std::byte, 24> padding;
};

static_assert((sizeof(SlotWord) + sizeof(LaunchEvent) + sizeof(Patch)) % kCellBytes == 0,
              "chunks are whole cache lines");

constexpr std::uint32_t chunk_bytes_for(std::uint32_t param_bytes) {
  return param_bytes <= 16384 ? 256 : 1024;
}

// Calls `copy(offset, size)` for each changed chunk.
template <typename Copy>
void for_each_changed(std::uint64_t changed, std::uint32_t param_bytes, Copy copy) {
  const std::uint32_t chunk = chunk_bytes_for(param_bytes);
  for (std::uint32_t offset = 0; changed != 0 && offset < param_bytes; offset += chunk, changed >>= 1) {
    if ((changed & 1) != 0) copy(offset, std::min(chunk, param_bytes - offset));
  }
}

}  // namespace kspy::wire
