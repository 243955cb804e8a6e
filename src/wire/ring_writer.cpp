#include "wire/ring_writer.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>

namespace kspy::wire {

template <typename Condition>
bool RingWriter::wait_until(Condition condition) {
  constexpr std::int64_t kLookForDeathEvery = 20 * kMillisecond;
  const int program_errno = errno;
  RingControl& control = memory_.control();
  control.waiters.fetch_add(1);
  control.doorbell.fetch_add(1);
  futex_wake(control.doorbell);
  constexpr std::int64_t kSpinFor = kMillisecond / 5;
  if (collector_.spins) {
    for (const std::int64_t start = now_ns(); !condition() && now_ns() - start < kSpinFor;) sched_yield();
  }
  bool met = false;
  Silence silence(patience_.limit);
  for (std::uint32_t seen = control.progress.load();;) {
    const std::uint32_t progress = control.progress.load();
    met = condition();
    if (met || !is_open()) break;
    silence.measure(progress != std::exchange(seen, progress));
    if (silence.is_worth_saying() && !has_mentioned_silence_.exchange(true)) patience_.on_silence(false);
    if (silence.is_too_long() && abandon(control)) patience_.on_silence(true);
    futex_wait(control.progress, progress, kLookForDeathEvery);
  }
  control.waiters.fetch_sub(1);
  errno = program_errno;
  return met;
}

bool RingWriter::wait_for_room(std::uint64_t end) {
  RingControl& control = memory_.control();
  const auto has_room = [&] {
    // Another thread may have dropped an event that this one depends on.
    if (was_closed()) return false;
    const std::uint64_t limit = control.tail.load(std::memory_order_acquire) + kRingBytes;
    limit_.store(limit, std::memory_order_release);
    return end <= limit;
  };
  if (has_room()) return true;
  const std::int64_t start = now_ns();
  return wait_until([&] {
    // Once for all threads, and capped so that the time a job spends suspended is not taken for waiting.
    const std::int64_t now = now_ns();
    const std::int64_t waited = std::clamp<std::int64_t>(
        now - std::max(start, stall_counted_until_.exchange(now)), 0, 50 * kMillisecond);
    control.stalled_ns.fetch_add(static_cast<std::uint64_t>(waited));
    return has_room();
  });
}

void RingWriter::send(EventKind kind, std::initializer_list<Bytes> pieces) {
  PartEvent part{.kind = kind};
  for (const Bytes piece : pieces) part.total += piece.size();
  if (part.total <= kMaxEventBytes) {
    const Slot slot = reserve(kind, part.total);
    if (!slot) return;
    std::byte* room = payload(slot);
    for (const Bytes piece : pieces) append(room, piece);
    return publish(slot, SlotState::kDone);
  }
  const Bytes* next = pieces.begin();
  Bytes piece;
  do {
    const std::size_t size = std::min(part.total - part.offset, kMaxEventBytes - sizeof part);
    const Slot slot = reserve(EventKind::kPart, sizeof part + size);
    if (!slot) return;
    if (part.offset == 0) part.first_position = slot.position;
    std::memcpy(payload(slot), &part, sizeof part);
    for (std::size_t copied = 0; copied < size;) {
      while (piece.empty()) piece = *next++;
      const std::size_t count = std::min(piece.size(), size - copied);
      std::memcpy(payload(slot) + sizeof part + copied, piece.data(), count);
      piece = piece.subspan(count);
      copied += count;
    }
    publish(slot, SlotState::kDone);
    part.offset += size;
  } while (part.offset < part.total);
}

void RingWriter::pad(std::uint64_t launches) {
  constexpr std::uint64_t kMaxPaddingCells = kRingBytes / kCellBytes / 2;
  for (std::uint64_t left = std::min(launches, kMaxPaddingCells); left > 0;) {
    const std::uint64_t cells = std::min(left, kMaxSlotCells);
    const Slot slot = reserve(EventKind::kPadding, cells * kCellBytes - sizeof(std::uint64_t));
    if (!slot) return;
    publish(slot, SlotState::kDone);
    left -= cells;
    if (left == 0) prefetch_after(slot);
  }
}

std::optional<Bytes> RingWriter::await_reply(std::uint32_t request) {
  const RingControl& control = memory_.control();
  if (!wait_until([&] { return control.replied.load() == request; })) return std::nullopt;
  const auto size = static_cast<std::size_t>(control.reply_size);
  if (size > control.reply.size()) return std::nullopt;
  return Bytes(control.reply).first(size);
}

void RingWriter::report_served(std::uint32_t request, std::int32_t status) {
  RingControl& control = memory_.control();
  control.served_status = status;
  control.served.store(request);
  futex_wake(control.served);
}

void RingWriter::announce_exit() {
  RingControl& control = memory_.control();
  control.exiting.store(kExiting);
  control.doorbell.fetch_add(1);
  futex_wake(control.doorbell);
}

void RingWriter::await_close() {
  wait_until([] { return false; });
}

}  // namespace kspy::wire
