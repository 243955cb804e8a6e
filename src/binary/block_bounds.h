// What a kernel's code declares about its blocks.
#pragma once

#include <array>
#include <charconv>

#include "binary/image.h"

namespace kspy::binary {

struct BlockBounds {
  using Extents = std::array<std::uint32_t, 3>;

  std::optional<Extents> most;      // .maxntid, which __launch_bounds__ gives. Only the product counts.
  std::optional<Extents> required;  // .reqntid.
};

inline BlockBounds block_bounds(const Cubin& cubin, std::string_view kernel) {
  constexpr std::uint8_t kMaxThreads = 0x05, kRequiredThreads = 0x10;
  BlockBounds bounds;
  for (const Attribute& attribute : read_attributes(cubin.section(".nv.info." + std::string(kernel)))) {
    if (attribute.id != kMaxThreads && attribute.id != kRequiredThreads) continue;
    (attribute.id == kMaxThreads ? bounds.most : bounds.required) =
        read<BlockBounds::Extents>(attribute.payload, 0, "a block's bounds");
  }
  return bounds;
}

inline BlockBounds block_bounds(std::string_view ptx, std::string_view kernel) {
  PtxTokens tokens(ptx);
  while (tokens.skip_past(".entry") && tokens.next() != kernel) {
  }
  BlockBounds bounds;
  for (std::string_view token = tokens.next(); !token.empty() && token != "{"; token = tokens.next()) {
    if (token != ".maxntid" && token != ".reqntid") continue;
    BlockBounds::Extents extents = {1, 1, 1};
    for (std::uint32_t& extent : extents) {
      const std::string_view digits = tokens.next();
      if (std::from_chars(digits.begin(), digits.end(), extent).ptr != digits.end()) return bounds;
      if (!tokens.take_if(",")) break;
    }
    (token == ".maxntid" ? bounds.most : bounds.required) = extents;
  }
  return bounds;
}

// From the code that the driver would choose for that device. Throws FormatError.
inline BlockBounds block_bounds(Image& image, std::string_view kernel, std::uint32_t architecture) {
  if (const Cubin* cubin = image.cubin_with(kernel, architecture)) return block_bounds(*cubin, kernel);
  return block_bounds(as_text(image.code_with(CodeKind::kPtx, kernel, architecture)), kernel);
}

}  // namespace kspy::binary
