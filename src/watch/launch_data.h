// The memory behind one launch's pointers, and what their types and layouts say of it.
#pragma once

#include "watch/device_reader.h"

namespace kspy::watch {

// The bytes from a pointer to the end of its buffer, or as far as its layout says.
struct Region {
  Buffer buffer;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  decode::ElementType type;
  bool is_typed = false;
  bool is_inferred = false;    // Its type is a guess.
  bool has_length = false;     // A layout says where the tensor ends, and that is within the buffer.
  bool is_cut = false;         // A layout says that the tensor ends past the buffer.
  bool may_be_floats = false;  // Its type is none, or one that kernels use to move the bits of floats.
  bool may_be_packed = false;  // Its type is int, which mostly means indices, and sometimes a pair of halves.
  bool is_const = false;
  bool is_output = false;    // It is written and not read.
  std::uint32_t offset = 0;  // Among the parameters.
};

struct LaunchData {
  std::vector<Region> regions;                      // One for each binding.
  std::vector<std::uint64_t> outputs_in_no_buffer;  // Pointers that the launch may write through.
  std::string_view why_incomplete;  // Empty if the regions tell all that the launch read and wrote.
};

// One for each binding, from the kernel's types and layout alone. The launch must have arguments.
std::vector<Region> regions_of(const Launch& launch);

// Those regions, and what the launch may reach in other ways.
LaunchData data_of(const Launch& launch, const BufferMap& buffers);

}  // namespace kspy::watch
