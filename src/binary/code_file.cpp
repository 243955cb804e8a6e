#include "binary/code_file.h"

#include <algorithm>

#include "binary/extent.h"
#include "binary/image.h"
#include "binary/ptx_tokens.h"

namespace kspy::binary {
namespace {

// Each failed attempt may read far, so a file full of signatures would take quadratic time.
constexpr std::size_t kMaxDamagedParts = 100;

// Two bytes of either magic number. Without branches, so that the compiler tests many places at once.
std::uint8_t may_start_image(const std::uint8_t* bytes) {
  const auto is = [bytes](int at, std::uint8_t value) {
    return static_cast<std::uint8_t>(bytes[at] == value);
  };
  return (is(1, 0xED) & is(3, 0xBA)) | (is(0, 0x7F) & is(3, 'F'));
}

// The size of the file if there is none.
std::size_t next_candidate(Bytes file, std::size_t at) {
  constexpr std::size_t kBlock = 256;
  constexpr std::size_t kMagicSize = 4;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(file.data());
  for (; at + kBlock + kMagicSize <= file.size(); at += kBlock) {
    std::uint8_t any = 0;
    for (std::size_t lane = 0; lane < kBlock; ++lane) any |= may_start_image(bytes + at + lane);
    if (any != 0) break;
  }
  for (; at + kMagicSize <= file.size(); ++at) {
    if (may_start_image(bytes + at) != 0) return at;
  }
  return file.size();
}

// The magic number also occurs in code that builds or checks fatbins, but not with an entry's version behind
// it.
bool starts_fatbin(std::string_view rest, bool starts_file) {
  using namespace std::string_view_literals;
  if (starts_file) return rest.starts_with("\x50\xED\x55\xBA");
  return rest.size() >= 20 && rest.starts_with("\x50\xED\x55\xBA\x01\x00\x10\x00"sv) &&
         rest.substr(17, 3) == "\0\1\1"sv;
}

bool starts_elf(Bytes rest) { return as_text(rest).starts_with("\177ELF\2\1\1"); }

bool starts_cubin(Bytes rest) {
  constexpr std::size_t kMachine = offsetof(Elf64_Ehdr, e_machine);
  return starts_elf(rest) && rest.size() >= kMachine + 2 &&
         read<std::uint16_t>(rest, kMachine, "") == EM_CUDA;
}

// Nothing if its end lies outside.
std::optional<std::uint64_t> extent_within(Bytes bytes) {
  const auto copy = [bytes](std::uint64_t offset, void* destination, std::size_t size) {
    const Bytes rest = bytes.subspan(std::min<std::uint64_t>(offset, bytes.size()));
    const Bytes part = rest.first(std::min(size, rest.size()));
    std::ranges::copy(part, static_cast<std::byte*>(destination));
    return part.size();
  };
  return image_extent(copy, bytes.size());
}

// Returns how far to skip.
std::size_t add_image(Bytes file, std::size_t at, FoundCode& found) {
  const Bytes rest = file.subspan(at);
  const bool is_cubin = starts_cubin(rest);
  if (!is_cubin && !starts_fatbin(as_text(rest), at == 0)) return 1;
  try {
    const std::optional<std::uint64_t> size = extent_within(rest);
    if (!size) throw FormatError("it runs past the end of the file");
    found.images.push_back({at, read_entries(rest.first(*size))});
    return *size;
  } catch (const FormatError& error) {
    found.damage.push_back(std::string(is_cubin ? "the cubin" : "the fatbin") + " at byte " +
                           std::to_string(at) + ": " + error.what());
    return 1;
  }
}

// Empty if the file is not PTX.
Bytes as_ptx(Bytes file) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const Bytes text = file.subspan(as_text(file).starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  return PtxTokens(as_text(text)).next() == ".version" ? text : Bytes();
}

}  // namespace

FoundCode find_code(Bytes file) {
  FoundCode found;
  if (const Bytes text = as_ptx(file); !text.empty()) {
    found.images.push_back({0, {{CodeKind::kPtx, 0, 0, text.size(), text}}});
    return found;
  }
  if (starts_elf(file) && !starts_cubin(file) && !extent_within(file)) {
    found.damage.emplace_back("its sections run past the end of the file");
  }
  for (std::size_t at = next_candidate(file, 0);
       at < file.size() && found.damage.size() < kMaxDamagedParts;) {
    at = next_candidate(file, at + add_image(file, at, found));
  }
  return found;
}

}  // namespace kspy::binary
