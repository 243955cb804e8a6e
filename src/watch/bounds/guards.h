// The memory that is one launch's own, and the guards on either side of it, which the launch must not change.
#pragma once

#include "watch/device_reader.h"
#include "wire/scan.h"

namespace kspy::watch {

// The least that a launch's guards may take on the GPU, and the most.
constexpr std::uint64_t kLeastGuardBytes = 1024, kMostGuardBytes = std::uint64_t{1} << 20;

constexpr std::uint64_t kWidestElement = 16;

// A pointer that the launch may write through.
struct Anchor {
  std::string_view name;
  std::size_t binding = 0;
  std::uint64_t pointer = 0;
  Buffer buffer;
  ByteRange own;
};

struct Guards {
  std::vector<Anchor> anchors;
  std::vector<ByteRange> reach;  // The whole buffers that the launch may write.
  std::vector<std::uint64_t>
      const_pointers;  // Guards lie on their memory, though a cast would allow a write.
  // The guards, and the memory behind each pointer that may be a table of other pointers.
  std::vector<wire::ScanRegion> regions;
  bool may_write_anywhere = false;
  std::string_view why_partial;
};

// The bytes by which the allocator rounded the buffer up, as far as they are known.
ByteRange padding_of(const Buffer& buffer);

// The guards share about `budget` bytes.
Guards plan_guards(const Launch& launch, const BufferMap& buffers, std::uint64_t budget);

}  // namespace kspy::watch
