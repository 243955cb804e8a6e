#include "binary/fatbin.h"

#include <lz4.h>
#include <zstd.h>

#include <array>

#include <memory>

#include "binary/extent.h"

namespace kspy::binary {
namespace {

struct EntryHeader {
  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t header_size;
  std::uint64_t payload_size;
  std::uint32_t compressed_size;
  std::uint32_t options_offset;
  std::uint16_t minor;
  std::uint16_t major;
  std::uint32_t architecture;
  std::uint32_t name_offset;
  std::uint32_t name_size;
  std::uint64_t flags;
  std::uint64_t key;
  std::uint64_t inflated_size;
};
static_assert(sizeof(EntryHeader) == 64);

constexpr std::uint64_t kLz4 = 0x2000;
constexpr std::uint64_t kZstd = 0x8000;
constexpr std::uint64_t kObfuscated = 0x10000;
constexpr std::uint64_t kForOneDevice = 0x100000;
constexpr std::uint64_t kForOneFamily = 0x200000;

// The best that each format can do. Checked before anything is allocated.
constexpr std::uint64_t kMaxLz4Ratio = 255;
constexpr std::uint64_t kMaxZstdRatio = 32768;

CodeKind kind_of(const EntryHeader& header) {
  if (header.kind == 1) return CodeKind::kPtx;
  return header.kind == 2 ? CodeKind::kCubin : CodeKind::kOther;
}

Bytes container_at(Bytes bytes) {
  const auto header = read<ContainerHeader>(bytes, 0, "the fatbin's header");
  if (header.magic != kContainerMagic || header.header_size < sizeof header)
    throw FormatError("not a fatbin");
  return bytes.first(header.header_size +
                     slice(bytes, header.header_size, header.entries_size, "the fatbin's end").size());
}

}  // namespace

char FatbinEntry::suffix() const {
  if ((flags & kForOneDevice) != 0) return 'a';
  return (flags & kForOneFamily) != 0 ? 'f' : '\0';
}

std::string_view FatbinEntry::ptxas_options() const {
  constexpr const char* kWhat = "a fatbin entry's list of options";
  if (kind != CodeKind::kPtx || header.empty()) return {};
  const std::uint32_t place = read<EntryHeader>(header, 0, kWhat).options_offset;
  if (place == 0) return {};
  const auto [offset, size] = read<std::array<std::uint32_t, 2>>(header, place, kWhat);
  return size == 0 ? "" : c_string(slice(header, offset, size, kWhat), 0, kWhat);
}

Bytes FatbinEntry::contents(std::vector<std::byte>& storage) const {
  if ((flags & kObfuscated) != 0) throw FormatError("the fatbin entry is obfuscated");
  if ((flags & (kLz4 | kZstd)) == 0) return stored;
  if (inflated_size > kMaxInflatedBytes || stored.size() > kMaxInflatedBytes) {
    throw FormatError("a fatbin entry claims " + std::to_string(inflated_size) +
                      " bytes; the limit is 512 MiB");
  }
  const bool zstd = (flags & kZstd) != 0;
  if (inflated_size == 0 || inflated_size > stored.size() * (zstd ? kMaxZstdRatio : kMaxLz4Ratio)) {
    throw FormatError("a fatbin entry claims a size that its bytes cannot inflate to");
  }
  storage.resize(inflated_size);
  const std::size_t size =
      zstd ? ZSTD_decompress(storage.data(), storage.size(), stored.data(), stored.size())
           : static_cast<std::size_t>(LZ4_decompress_safe(
                 reinterpret_cast<const char*>(stored.data()), reinterpret_cast<char*>(storage.data()),
                 static_cast<int>(stored.size()), static_cast<int>(storage.size())));
  if (size != inflated_size) throw FormatError("a fatbin entry does not decompress");
  return storage;
}

std::optional<FatbinEntry> read_packed_cubin(Bytes bytes) {
  const std::uint64_t inflated_size = ZSTD_getFrameContentSize(bytes.data(), bytes.size());
  const std::size_t size =
      inflated_size <= kMaxInflatedBytes ? ZSTD_findFrameCompressedSize(bytes.data(), bytes.size()) : 0;
  if (size == 0 || ZSTD_isError(size) != 0) return std::nullopt;
  Elf64_Ehdr header{};
  ZSTD_inBuffer input{bytes.data(), size, 0};
  ZSTD_outBuffer output{&header, sizeof header, 0};
  const std::unique_ptr<ZSTD_DCtx, std::size_t (*)(ZSTD_DCtx*)> stream(ZSTD_createDCtx(), ZSTD_freeDCtx);
  ZSTD_decompressStream(stream.get(), &output, &input);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_CUDA) return std::nullopt;
  return FatbinEntry{CodeKind::kCubin, 0, kZstd, inflated_size, bytes.first(size)};
}

std::vector<FatbinEntry> read_fatbin(Bytes bytes) {
  Bytes rest =
      container_at(bytes).subspan(read<ContainerHeader>(bytes, 0, "the fatbin's header").header_size);
  std::vector<FatbinEntry> entries;
  while (!rest.empty()) {
    const auto header = read<EntryHeader>(rest, 0, "a fatbin entry's header");
    if (header.header_size < sizeof header) throw FormatError("a fatbin entry's header is too short");
    const Bytes payload = slice(rest, header.header_size, header.payload_size, "a fatbin entry");
    const bool compressed = (header.flags & (kLz4 | kZstd)) != 0;
    entries.push_back({kind_of(header), header.architecture, header.flags,
                       compressed ? header.inflated_size : payload.size(),
                       compressed ? slice(payload, 0, header.compressed_size, "a compressed entry") : payload,
                       rest.first(header.header_size)});
    rest = rest.subspan(header.header_size + payload.size());
  }
  return entries;
}

}  // namespace kspy::binary
