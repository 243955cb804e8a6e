#include "shim/mirrors.h"

#include <emmintrin.h>

#include <atomic>
#include <bit>
#include <cstring>

namespace kspy::shim {
namespace {

// Past the cache: these lines are not read here again, and need not be fetched to be overwritten.
void stream(std::byte* destination, const std::byte* source, std::uint32_t size) {
  const std::uint64_t whole_lines = (size + wire::kCellBytes - 1) / wire::kCellBytes * wire::kCellBytes;
  for (std::uint32_t at = 0; at < whole_lines; at += sizeof(__m128i))
    _mm_stream_si128(reinterpret_cast<__m128i*>(destination + at),
                     _mm_load_si128(reinterpret_cast<const __m128i*>(source + at)));
}

}  // namespace

struct MirrorLease::Mirror {
  std::atomic<bool> is_taken;
  std::uint32_t patches;
  std::uint32_t used_bytes;
  alignas(wire::kCellBytes) wire::MirrorBytes bytes;
};

std::array<MirrorLease::Mirror, wire::kMirrorCount>& MirrorLease::mirrors() {
  static constinit std::array<Mirror, wire::kMirrorCount> all{};
  return all;
}

MirrorLease::MirrorLease(std::uint32_t kernel) {
  Mirror& mirror = mirrors()[kernel % wire::kMirrorCount];
  if (!mirror.is_taken.exchange(true, std::memory_order_acquire)) mirror_ = &mirror;
}

MirrorLease::~MirrorLease() {
  if (mirror_ != nullptr) mirror_->is_taken.store(false, std::memory_order_release);
}

void MirrorLease::update(std::uint32_t offset, const void* source, std::uint32_t size,
                         std::uint32_t param_bytes) {
  const std::uint32_t chunk = wire::chunk_bytes_for(param_bytes);
  const auto* given = static_cast<const std::byte*>(source);
  mirror_->used_bytes = std::max(mirror_->used_bytes, param_bytes);
  for (std::uint32_t index = offset / chunk, end = offset + size; offset < end; ++index) {
    const std::uint32_t piece = std::min(end, (index + 1) * chunk) - offset;
    if (std::memcmp(&mirror_->bytes[offset], given, piece) != 0) {
      std::memcpy(&mirror_->bytes[offset], given, piece);
      changed_ |= std::uint64_t{1} << index;
    }
    offset += piece;
    given += piece;
  }
}

void MirrorLease::write_patch(std::byte* destination, std::uint32_t param_bytes) {
  new (destination)
      wire::Patch{changed_, static_cast<std::uint32_t>(mirror_ - mirrors().data()), mirror_->patches++};
  std::byte* params = destination + sizeof(wire::Patch);
  const bool is_much =
      std::popcount(changed_) * wire::chunk_bytes_for(param_bytes) >= wire::kMirroredFromBytes;
  wire::for_each_changed(changed_, param_bytes, [&](std::uint32_t offset, std::uint32_t size) {
    if (is_much) {
      stream(params + offset, &mirror_->bytes[offset], size);
    } else {
      std::memcpy(params + offset, &mirror_->bytes[offset], size);
    }
  });
  if (is_much) _mm_sfence();
}

void MirrorLease::reset_in_child() {
  for (Mirror& mirror : mirrors()) {
    if (mirror.used_bytes == 0 && !mirror.is_taken) continue;  // Its pages stay untouched.
    std::memset(mirror.bytes.data(), 0, mirror.used_bytes);
    mirror.patches = mirror.used_bytes = 0;
    mirror.is_taken = false;
  }
}

}  // namespace kspy::shim
