#pragma once

#include <sys/statvfs.h>

#include <algorithm>
#include <cstdint>
#include <fstream>

#include "log/diagnostics.h"

namespace kspy::log {

// The job needs the disk more than its trace does, so 2% of it, up to 1 GiB, is always left free.
inline bool disk_has_room(int fd, std::uint64_t size) {
  struct statvfs disk{};
  if (fstatvfs(fd, &disk) != 0 || disk.f_blocks == 0) return true;
  const std::uint64_t margin = std::min(std::uint64_t{1} << 30, disk.f_blocks * disk.f_frsize / 50);
  return disk.f_bavail * disk.f_frsize >= size + margin;
}

// Throws std::system_error.
inline void write_file(const std::string& path, std::string_view text) {
  if (!(std::ofstream(path, std::ios::binary) << text << std::flush))
    throw system_failure("cannot write " + path);
}

}  // namespace kspy::log
