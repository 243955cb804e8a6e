// Every lock of the library, the one order in which a thread may take them, and a map that needs none.
#pragma once

#include <bit>
#include <memory_resource>
#include <mutex>

#include "shim/support.h"

namespace kspy::shim {

// A thread that holds one of these may take only those below it.
enum class Lock : std::uint8_t {
  // Held while CUPTI is started, flushed or stopped. CUPTI calls the driver, and so any hook.
  kCupti,
  // The holder makes the program's own CUDA call, which can take any lock. That cannot deadlock, because
  // other threads stop waiting for a holder that is inside CUDA.
  kTurn,
  // The holder may wait for room in the ring, and never calls CUDA or the loader.
  kColdSection,
  // Held from a request to its last reply, because the ring has room for one reply. The collector does not
  // read the ring until its order is served, so the holder must not wait for any lock, for room in the ring,
  // or for a driver call that loads code.
  kConversation,
};

// Holds any of those locks but the turn, and may be nested. If the thread takes it out of order, that is
// reported once on stderr, and the program goes on.
class OrderedLock : Scoped {
 public:
  explicit OrderedLock(Lock lock);
  ~OrderedLock();

 private:
  Lock lock_;
  KeepErrno keep_errno_;
  DeferCancellation defer_;  // Other threads and the collector would wait for ever on a cancelled holder.
};

bool this_thread_holds(Lock lock);

// A fork never waits for a lock, since that could deadlock with the program's own fork handlers. If another
// thread was in a ColdSection, the state may be half changed, and the child starts without any.
void reset_locks_in_child();
inline std::uint32_t torn_forks = 0;

// Under --hash and --capture, keeps other threads from changing or freeing memory while the collector reads
// it. Turns may be nested.
class Turn : Scoped {
 public:
  explicit Turn(const wire::RingWriter* ring);
  ~Turn() { end(); }

  bool is_held() const { return lock_.owns_lock(); }
  bool was_refused() const { return was_refused_; }
  void end();

  // Makes a call into CUDA, during which the turn puts no limit on the locks that the thread takes.
  std::int32_t blocking(FunctionRef<std::int32_t> call) const;

 private:
  std::unique_lock<std::recursive_timed_mutex> lock_;
  bool was_refused_ = false;
};

// Locks the library's state, for everything that is not a warm launch.
class ColdSection : OrderedLock {
 public:
  ColdSection() : OrderedLock(Lock::kColdSection) {}

  // The process's one T, made on first use and never destroyed.
  template <typename T>
  T& state() const {
    static T* instance = nullptr;
    static std::uint32_t made_after = 0;
    if (instance == nullptr || made_after != torn_forks) {
      instance = new T();
      made_after = torn_forks;
    }
    return *instance;
  }

  // For what a warm launch reads, and is never freed. Among the program's own allocations each such object
  // would have a page to itself, and cost a miss in the TLB.
  template <typename T>
  T& make_lasting(auto&&... arguments) const {
    return *std::pmr::polymorphic_allocator<>(&state<Lasting>().memory)
                .new_object<T>(std::forward<decltype(arguments)>(arguments)...);
  }

 private:
  struct Lasting {
    std::pmr::monotonic_buffer_resource memory{std::size_t{64} << 10};
  };
};

// A map from pointers to entries that can be read without a lock. Nothing is ever removed or freed. An Entry
// is made from its first member, `handle`.
template <typename Entry>
class HandleMap {
 public:
  Entry* find(const void* handle) const {
    const std::span cells = this->cells();
    return !cells.empty() ? probe(cells, handle).second : nullptr;
  }

  Entry& find_or_add(const ColdSection& cold, const void* handle) {
    if (Entry* known = find(handle)) return *known;
    if (++size_ * 2 > cells().size()) grow(cold);
    auto* entry = &cold.make_lasting<Entry>(handle);
    probe(cells(), handle).first->store(entry);
    return *entry;
  }

 private:
  using Cell = std::atomic<Entry*>;
  static constexpr int kWidthBits = 6;

  std::span<Cell> cells() const {
    const std::uintptr_t table = table_.load(std::memory_order_acquire);
    if (table == 0) return {};
    return {reinterpret_cast<Cell*>(table >> kWidthBits), std::size_t{1} << table % (1U << kWidthBits)};
  }

  // The cell that holds the handle's entry, or the empty one where it would go.
  static std::pair<Cell*, Entry*> probe(std::span<Cell> cells, const void* handle) {
    for (std::size_t index = number_of(handle) * 0x9E3779B97F4A7C15 >> 32;; ++index) {
      Cell& cell = cells[index & (cells.size() - 1)];
      Entry* entry = cell.load(std::memory_order_acquire);
      if (entry == nullptr || entry->handle == handle) return {&cell, entry};
    }
  }

  // The old cells stay, for the threads that are reading them.
  void grow(const ColdSection& cold) {
    auto& larger = cold.make_lasting<std::pmr::vector<Cell>>(std::max<std::size_t>(cells().size() * 2, 16));
    for (const Cell& cell : cells()) {
      if (Entry* entry = cell.load()) probe(larger, entry->handle).first->store(entry);
    }
    table_ = number_of(larger.data()) << kWidthBits | static_cast<unsigned>(std::countr_zero(larger.size()));
  }

  // The cells' address and the logarithm of their count. In one word, they cost a lookup no miss of their
  // own.
  std::atomic<std::uintptr_t> table_ = 0;
  std::size_t size_ = 0;
};

}  // namespace kspy::shim
