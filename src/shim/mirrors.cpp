#include "shim/mirrors.h"

#include <atomic>
#include <bit>
#include <cstring>

#include "wire/prefetch.h"

namespace kspy::shim {

struct MirrorLease::Mirror {
  std::atomic<bool> is_taken;
  bool was_much;
  std::uint32_t patches;
  std::uint32_t launches_to_sit_out;
  std::uint32_t used_bytes;
  alignas(wire::kCellBytes) wire::MirrorBytes bytes;
};

std::array<MirrorLease::Mirror, wire::kMirrorCount>& MirrorLease::mirrors() {
  static constinit std::array<Mirror, wire::kMirrorCount> all{};
  return all;
}

MirrorLease::MirrorLease(std::uint32_t kernel) {
  Mirror& mirror = mirrors()[kernel % wire::kMirrorCount];
  if (mirror.is_taken.exchange(true, std::memory_order_acquire)) return;
  if (mirror.launches_to_sit_out == 0) {
    mirror_ = &mirror;
  } else {
    --mirror.launches_to_sit_out;
    mirror.is_taken.store(false, std::memory_order_release);
  }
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
  // The next slot is likely to be the same kernel's, with changes in the same places.
  const std::uint64_t to_next_slot =
      (param_bytes + wire::kCellBytes - 1) / wire::kCellBytes * wire::kCellBytes + 2 * wire::kCellBytes;
  const bool is_much = 2 * std::popcount(changed_) * wire::chunk_bytes_for(param_bytes) > param_bytes;
  wire::for_each_changed(changed_, param_bytes, [&](std::uint32_t offset, std::uint32_t size) {
    std::memcpy(params + offset, &mirror_->bytes[offset], size);
    for (std::uint32_t line = 0; !is_much && line < size; line += wire::kCellBytes)
      wire::prefetch_to_write(params + to_next_slot + offset + line);
  });
  // Once may be a kernel's first launch. Twice in a row, the comparing does not pay.
  constexpr std::uint32_t kPause = 200;
  mirror_->launches_to_sit_out = mirror_->was_much && is_much ? kPause : 0;
  mirror_->was_much = is_much && !mirror_->was_much;
}

void MirrorLease::reset_in_child() {
  for (Mirror& mirror : mirrors()) {
    if (mirror.used_bytes == 0 && !mirror.is_taken) continue;  // Its pages stay untouched.
    std::memset(mirror.bytes.data(), 0, mirror.used_bytes);
    mirror.patches = mirror.used_bytes = mirror.launches_to_sit_out = 0;
    mirror.is_taken = false;
  }
}

}  // namespace kspy::shim
