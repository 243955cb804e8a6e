// The ring: shared memory that every thread of one process writes and one collector thread reads.
//
// A writer reserves whole cells by adding to `head`, which gives the process its one order. The
// first word of a slot says which position it was written for, so bytes left from an earlier lap
// are never taken for an event, and a reader can find the next slot behind one that was never written.
#pragma once

#include <pthread.h>

#include "wire/events.h"
#include "wire/settings.h"

namespace kspy::wire {

constexpr std::uint64_t kCellBytes = 64;
constexpr std::uint64_t kRingBytes = std::uint64_t{8} << 20;
constexpr std::uint64_t kMaxSlotCells = 1023;
constexpr std::size_t kMaxEventBytes = kMaxSlotCells * kCellBytes - sizeof(std::uint64_t);
constexpr std::size_t kMaxPartBytes = kMaxEventBytes - sizeof(PartEvent);
constexpr std::size_t kMaxReplyBytes = kMaxParamBytes * sizeof(Param);

// Not 1, so that a stray write cannot pass for it.
constexpr std::uint32_t kExiting = 0x74697865;
constexpr std::uint32_t kAbandoned = 0x74697571;

// The first word of a cell that has never been written. It is no slot's word, and unlike 0 no common
// scribble.
constexpr std::uint64_t kBlankCell = 0x6B6E616C00000001;

enum class SlotState : std::uint8_t {
  kWriting,   // A launch's LaunchEvent is there; the rest of any event is not.
  kInCall,    // Complete, and the real call has not returned.
  kDetached,  // The reader moved on during the call, so its status must come as a ReturnEvent.
  kDone,
};

// A slot's first word. The status lives here so that one compare-and-swap can finish a call.
class SlotWord {
 public:
  constexpr SlotWord() = default;
  constexpr explicit SlotWord(std::uint64_t bits) : bits_(bits) {}
  constexpr SlotWord(std::uint64_t position, std::uint64_t cells, EventKind kind)
      : bits_(tag(position) << 33 | cells << 23 | std::uint64_t{static_cast<std::uint8_t>(kind)} << 17) {}

  constexpr std::uint64_t bits() const { return bits_; }
  constexpr bool is_for(std::uint64_t position) const { return bits_ >> 33 == tag(position) && bytes() > 0; }
  constexpr std::uint64_t bytes() const { return (bits_ >> 23 & kMaxSlotCells) * kCellBytes; }
  constexpr EventKind kind() const { return static_cast<EventKind>(bits_ >> 17 & 0x3F); }
  constexpr SlotState state() const { return static_cast<SlotState>(bits_ >> 15 & 3); }
  constexpr std::uint16_t status() const { return bits_ & 0x7FFF; }

  constexpr SlotWord with(SlotState state, std::uint16_t status = 0) const {
    return SlotWord((bits_ & ~std::uint64_t{0x1FFFF}) |
                    std::uint64_t{static_cast<std::uint8_t>(state)} << 15 | status);
  }

 private:
  // Scrambled, because a counter among a kernel's arguments could pass for a plain cell number.
  static constexpr std::uint64_t tag(std::uint64_t position) {
    return ((position / kCellBytes) * 0x9E3779B1 + 0x6B737079) & 0x7FFFFFFF;
  }

  std::uint64_t bits_ = 0;
};

static_assert(SlotWord(0, 1, EventKind::kEnd).kind() == EventKind::kEnd,
              "a slot's word needs more bits for the kind");

static_assert(SlotWord(kBlankCell).bytes() == 0);

// Each group has a cache line of its own, so that a launch touches none that the collector keeps writing.
struct alignas(4096) RingControl {
  alignas(kCellBytes) std::atomic<std::uint64_t> head;

  // 1 if the collector reads no more, or kAbandoned by the process. Beside `head`, reading it would fetch
  // that line from another thread twice.
  alignas(2 * kCellBytes) std::atomic<std::uint32_t> closed;
  std::atomic<std::uint64_t> missed;  // Launches made since it was abandoned.

  alignas(2 * kCellBytes) std::atomic<std::uint64_t> tail;
  std::atomic<std::uint32_t> progress;  // Futex: changes with room, a reply, the end or a sign of life.

  alignas(kCellBytes) std::atomic<std::uint32_t> doorbell;  // Futex: wakes the collector.
  std::atomic<std::uint32_t> waiters;                       // Threads that wait for the collector.
  std::atomic<std::uint64_t> stalled_ns;                    // Time that they have waited for room.
  std::atomic<std::uint32_t> exiting;                       // kExiting, once the last exit handler has run.

  alignas(kCellBytes) std::atomic<std::uint32_t> replied;  // The request that `reply` answers.
  std::int32_t reply_size;                                 // Negative for "no".
  std::array<std::byte, kMaxReplyBytes> reply;

  alignas(kCellBytes) std::atomic<std::uint32_t> served;  // Futex: the reply whose order is carried out.
  std::int32_t served_status;

  bool has_pinned_area;  // The collector has made the file long enough for one.
};

// Behind the ring, for data read from the GPU. It takes no memory until it is used.
constexpr std::uint64_t kBulkBytes = std::uint64_t{8} << 20;

// Without the PinnedArea, which comes last and only if an option needs it.
constexpr std::uint64_t kRingFileBytes = sizeof(RingControl) + kRingBytes + kBulkBytes;

// A mapping of a ring's file. Its first cells appear again behind its last, so no slot wraps.
class RingMemory {
 public:
  explicit RingMemory(int fd);
  RingMemory(RingMemory&& other) noexcept : base_(std::exchange(other.base_, nullptr)) {}
  RingMemory& operator=(RingMemory&&) = delete;
  ~RingMemory();

  explicit operator bool() const { return base_ != nullptr; }
  RingControl& control() const { return *reinterpret_cast<RingControl*>(base_); }
  std::byte* at(std::uint64_t position) const { return base_ + sizeof(RingControl) + position % kRingBytes; }

  std::atomic<std::uint64_t>& word(std::uint64_t position) const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(at(position));
  }
  std::byte* payload(std::uint64_t position) const { return at(position) + sizeof(std::uint64_t); }
  std::byte* bulk() const;
  // Only to be touched if the file has one.
  PinnedArea& pinned() const { return *reinterpret_cast<PinnedArea*>(bulk() + kBulkBytes); }

  // For an empty ring. It also spares launches each page's first write, which is slow even when the page is
  // mapped.
  void make_blank() const {
    for (std::uint64_t position = 0; position < kRingBytes; position += kCellBytes)
      word(position).store(kBlankCell, std::memory_order_relaxed);
  }

 private:
  std::byte* base_ = nullptr;
};

// One page that the collector writes and every traced process maps read-only. It holds the options that the
// library needs, and lets a launch see without a system call that the collector has died.
struct CollectorPage {
  pthread_mutex_t life;  // Robust and never unlocked: the kernel marks it when its owner dies.
  TickSource tick_source;
  pid_t supervisor;  // `kspy run`, or 0 under a bare preload.

  bool watches_launches;
  bool watches_gemms;
  bool records_transfers;
  bool takes_turns;  // Copies are watched too. Watched calls, and calls that free memory, run one at a time.
  bool spins;        // Many launches wait for an answer, and for less time than it takes to wake a thread.
  bool records_stacks;
  bool records_python_stacks;
  bool lets_operators_rest;
  bool selects_layers;  // For a small capture.
  bool records_operators;
  bool records_tensors;
  bool records_times;
  bool records_waits;
  bool records_order;
  bool marks_progress;
  bool scans_launches;
  bool marks_lanes;
  Instrumentation instrumentation;

  bool probes_gpu() const { return marks_progress || scans_launches; }

  // Called by a thread that lives as long as the collector.
  void come_alive() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&life, &attributes);
    pthread_mutex_lock(&life);
  }

  bool is_alive() const {
    return (__atomic_load_n(&life.__data.__lock, __ATOMIC_RELAXED) & FUTEX_OWNER_DIED) == 0;
  }
};

// Ends the tracing from the process's side. Returns false if it had ended already.
inline bool abandon(RingControl& control) {
  std::uint32_t open = 0;
  return control.closed.compare_exchange_strong(open, kAbandoned);
}

// Makes a ring's file: private, sealed against shrinking, and locked for as long as it is open or
// mapped through this descriptor. The lock's release tells the collector of a death or an exec.
int create_ring_file();

// Whether a file from another process is a ring that can be mapped without risking SIGBUS.
bool is_ring_file(int fd);

// For the collector, before it answers the handshake. False if a limit on the size of files is in the way.
bool add_pinned_area(int fd, const RingMemory& memory);

}  // namespace kspy::wire
