// The collector's side of wire/mirror.h.
#pragma once

#include <cstring>
#include <map>
#include <optional>

#include "wire/mirror.h"

namespace kspy::collect {

class Mirrors {
 public:
  // From a Patch and its chunks to the whole parameters, which are valid until the next call. Nothing if an
  // earlier patch of that mirror never came.
  std::optional<wire::Bytes> apply(wire::Bytes bytes, std::uint32_t param_bytes) {
    const auto patch = wire::take<wire::Patch>(bytes);
    if (!patch || patch->mirror >= wire::kMirrorCount ||
        param_bytes > std::min<std::size_t>(bytes.size(), wire::kMaxParamBytes))
      return std::nullopt;
    Mirror& mirror = mirrors_[patch->mirror];
    if (patch->number != mirror.patches) return std::nullopt;
    ++mirror.patches;
    wire::for_each_changed(patch->changed, param_bytes, [&](std::uint32_t offset, std::uint32_t size) {
      std::memcpy(&mirror.bytes[offset], &bytes[offset], size);
    });
    return wire::Bytes(mirror.bytes).first(param_bytes);
  }

 private:
  struct Mirror {
    std::uint32_t patches = 0;
    wire::MirrorBytes bytes{};
  };

  std::map<std::uint32_t, Mirror> mirrors_;
};

}  // namespace kspy::collect
