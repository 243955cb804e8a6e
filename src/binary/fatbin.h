// A fatbin container: the same device code as cubins and PTX for several architectures.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "binary/bytes.h"

namespace kspy::binary {

// The largest cubin in NVIDIA's libraries inflates to 134 MB.
constexpr std::uint64_t kMaxInflatedBytes = std::uint64_t{512} << 20;

enum class CodeKind : std::uint8_t { kPtx, kCubin, kOther };

struct FatbinEntry {
  CodeKind kind = CodeKind::kOther;
  std::uint32_t architecture = 0;  // 90 for sm_90.
  std::uint64_t flags = 0;
  std::uint64_t inflated_size = 0;
  Bytes stored;
  Bytes header;  // Empty for code that came in no container.

  // 'a', 'f' or NUL, as in sm_90a.
  char suffix() const;

  // For PTX, what ptxas is to be told when the driver compiles it. Throws FormatError.
  std::string_view ptxas_options() const;

  // The code itself, inflated into `storage` if it is compressed. Throws FormatError.
  Bytes contents(std::vector<std::byte>& storage) const;
};

// The zstd frame at the start of `bytes`, if it holds a cubin. Only its first block is inflated.
std::optional<FatbinEntry> read_packed_cubin(Bytes bytes);

// Lists the container at the start of `bytes`, and inflates nothing. Throws FormatError.
std::vector<FatbinEntry> read_fatbin(Bytes bytes);

}  // namespace kspy::binary
