// The library's side of wire/mirror.h.
#pragma once

#include "wire/mirror.h"

namespace kspy::shim {

// One launch's use of a mirror. It never waits for one: a launch that gets none is written whole.
class MirrorLease {
 public:
  explicit MirrorLease(std::uint32_t kernel);
  MirrorLease(const MirrorLease&) = delete;
  MirrorLease& operator=(const MirrorLease&) = delete;
  ~MirrorLease();

  explicit operator bool() const { return mirror_ != nullptr; }

  // Takes in one parameter of a launch that has `param_bytes` in all.
  void update(std::uint32_t offset, const void* source, std::uint32_t size, std::uint32_t param_bytes);
  // Writes the Patch and, behind it, the changed chunks.
  void write_patch(std::byte* destination, std::uint32_t param_bytes);

  // The child's collector starts with zeros.
  static void reset_in_child();

 private:
  struct Mirror;

  static std::array<Mirror, wire::kMirrorCount>& mirrors();

  Mirror* mirror_ = nullptr;
  std::uint64_t changed_ = 0;
};

}  // namespace kspy::shim
