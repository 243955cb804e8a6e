// The traced process's side of the ring. Safe on any number of threads, without locks.
#pragma once

#include "wire/ring.h"

namespace kspy::wire {

// Prefetches that survive optimisation. GCC takes a function that only calls __builtin_prefetch for one with
// no effect, and drops the calls to it. The empty `asm` is an effect.
inline void prefetch_to_read(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

inline void prefetch_to_write(const void* address) {
  __builtin_prefetch(address, 1);
  asm volatile("");
}

// Only to the second level of the cache, so that much data does not crowd the program out of the first.
inline void prefetch_nearer(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

struct Slot {
  std::uint64_t position = 0;
  SlotWord word;

  explicit operator bool() const { return word.bits() != 0; }
};

class RingWriter {
 public:
  // Every wait ends once the collector has shown no sign of life for `limit`. The ring is then abandoned.
  struct Patience {
    std::int64_t limit;
    void (*on_silence)(bool has_given_up);  // Called at most once with each value.
  };

  RingWriter(const RingMemory& memory, const CollectorPage& collector,
             Patience patience = {kDefaultPatience, [](bool) {}})
      : memory_(memory), collector_(collector), patience_(patience) {}

  const CollectorPage& collector() const { return collector_; }
  bool was_closed() const { return memory_.control().closed.load(std::memory_order_acquire) != 0; }
  bool is_open() const { return !was_closed() && collector_.is_alive(); }

  // Waits while the ring is full. The slot is empty if the collector has stopped reading.
  Slot reserve(EventKind kind, std::size_t size) {
    const std::uint64_t cells = (sizeof(std::uint64_t) + size + kCellBytes - 1) / kCellBytes;
    const std::uint64_t position = memory_.control().head.fetch_add(cells * kCellBytes);
    const std::uint64_t end = position + cells * kCellBytes;
    if (end > limit_.load(std::memory_order_acquire) && !wait_for_room(end)) return {};
    return {position, SlotWord(position, cells, kind)};
  }

  std::byte* payload(const Slot& slot) const { return memory_.payload(slot.position); }

  void publish(const Slot& slot, SlotState state) const {
    memory_.word(slot.position).store(slot.word.with(state).bits(), std::memory_order_release);
  }

  // No cache has the ring's next lines, so a slot would wait for them. Fetching them early hides that wait
  // behind other work.
  void prefetch_after(const Slot& slot, std::size_t size = 0) const {
    prefetch(slot.position + slot.word.bytes(), size);
  }
  std::uint64_t head() const { return memory_.control().head.load(std::memory_order_relaxed); }
  void prefetch_next(std::size_t size) const { prefetch(head(), size); }
  void prefetch_head() const { prefetch_to_write(&memory_.control().head); }

  // Lets the collector read past a slot that is kInCall, so that it sees later events before the call's
  // status.
  void detach(const Slot& slot) const {
    std::uint64_t expected = slot.word.with(SlotState::kInCall).bits();
    memory_.word(slot.position)
        .compare_exchange_strong(expected, slot.word.with(SlotState::kDetached).bits());
  }

  // Completes a slot that was published as kInCall.
  void finish(const Slot& slot, std::uint16_t status) {
    // If the slot has been reused, its word is for another position and the exchange fails.
    std::uint64_t expected = slot.word.with(SlotState::kInCall).bits();
    if (!memory_.word(slot.position)
             .compare_exchange_strong(expected, slot.word.with(SlotState::kDone, status).bits()))
        [[unlikely]] {
      send(EventKind::kReturn, {bytes_of(ReturnEvent{slot.position, status})});
    }
  }

  // Sends the pieces as one event. The collector drops one of more than kMaxMessageBytes.
  void send(EventKind kind, std::initializer_list<Bytes> pieces);

  // The same for a struct that is followed by the contents of strings and vectors.
  template <typename Event, typename... Ranges>
  void send(EventKind kind, const Event& event, const Ranges&... ranges) {
    const std::size_t size = (sizeof event + ... + std::span{ranges}.size_bytes());
    if (size > kMaxEventBytes) return send(kind, {bytes_of(event), std::as_bytes(std::span{ranges})...});
    const Slot slot = reserve(kind, size);
    if (!slot) return;
    std::byte* room = payload(slot);
    append(room, bytes_of(event));
    (append(room, std::as_bytes(std::span{ranges})), ...);
    publish(slot, SlotState::kDone);
  }

  // The same for one small struct, on a path that must be quick.
  template <typename Event>
  void send_small(EventKind kind, const Event& event) {
    static_assert(sizeof event <= kMaxEventBytes);
    const Slot slot = reserve(kind, sizeof event);
    if (!slot) return;
    std::memcpy(payload(slot), &event, sizeof event);
    publish(slot, SlotState::kDone);
    prefetch_after(slot, sizeof event);
  }

  // Takes up the room of this many launches. A graph launch is one small event that costs the collector as
  // much as all its kernels, so without this the ring could hold minutes of work.
  void pad(std::uint64_t launches);

  // One thread at a time may make requests. A reply is valid until the next request.
  std::uint32_t new_request() { return ++requests_; }
  std::optional<Bytes> await_reply(std::uint32_t request);

  // For an order to read: the data goes to bulk(), and then this tells the collector.
  std::byte* bulk() const { return memory_.bulk(); }
  void report_served(std::uint32_t request, std::int32_t status);

  // The collector's latest Order::unwatched_until.
  std::atomic<std::uint64_t>& unwatched_until() { return unwatched_until_; }

  // Null if the collector has made none.
  PinnedArea* pinned() const { return memory_.control().has_pinned_area ? &memory_.pinned() : nullptr; }

  void announce_exit();
  void await_close();

 private:
  static void append(std::byte*& room, Bytes piece) {
    if (!piece.empty()) std::memcpy(room, piece.data(), piece.size());
    room += piece.size();
  }

  // A processor has room for only a dozen misses, and stalls on more. So small events fetch a few lines each
  // further ahead, for the large ones.
  void prefetch(std::uint64_t position, std::uint64_t size) const {
    constexpr std::uint64_t kNearBytes = 3 * kCellBytes, kStepBytes = 9 * kCellBytes, kAheadBytes = 6 << 10;
    static constinit thread_local std::uint64_t fetched_until = 0;
    const std::byte* start = memory_.at(position);
    for (std::uint64_t offset = 0; offset < kNearBytes; offset += kCellBytes)
      prefetch_to_write(start + offset);
    std::uint64_t offset = fetched_until - position;
    if (offset > kMaxEventBytes) [[unlikely]]
      offset = kNearBytes;
    const std::uint64_t end = std::max(size, std::min(offset + kStepBytes, kAheadBytes));
    for (; offset < end; offset += kCellBytes) prefetch_nearer(start + offset);
    fetched_until = position + offset;
  }

  [[gnu::cold]] bool wait_for_room(std::uint64_t end);
  template <typename Condition>
  bool wait_until(Condition condition);

  const RingMemory& memory_;
  const CollectorPage& collector_;
  std::atomic<std::uint64_t> limit_ = kRingBytes;  // Spares a launch from reading the collector's `tail`.
  std::atomic<std::int64_t> stall_counted_until_ = 0;
  Patience patience_;
  std::atomic<bool> has_mentioned_silence_ = false;
  std::uint32_t requests_ = 0;
  std::atomic<std::uint64_t> unwatched_until_ = 0;
};

}  // namespace kspy::wire
