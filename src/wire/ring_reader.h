// The collector's side of the ring. It trusts nothing in it: the program may have overwritten any byte.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "wire/ring.h"

namespace kspy::wire {

struct Event {
  EventKind kind;
  SlotState state;       // kDetached: the call is still running. kWriting: the event will never be whole.
  std::uint16_t status;  // Of a call that is kDone.
  std::uint64_t position;
  Bytes payload;  // Padded to whole cells, and valid only until the handler returns.
};

class EventHandler {
 public:
  virtual ~EventHandler() = default;
  virtual void on_event(const Event& event) = 0;
  // A slot that cannot be read, and may have been a launch.
  virtual void on_lost_slot() = 0;
};

class RingReader {
 public:
  using IsThreadGone = std::function<bool(std::uint32_t tid)>;

  explicit RingReader(
      const RingMemory& memory, IsThreadGone is_thread_gone = [](std::uint32_t) { return false; })
      : memory_(memory),
        is_thread_gone_(std::move(is_thread_gone)),
        old_words_(kRingBytes / kCellBytes, digest(kBlankCell)) {}

  // Hands over the events that are ready, in order, and says whether there were any. A slot that is
  // not ready holds up the later ones only briefly. No event that starts at or after `limit` is read.
  bool poll(EventHandler& handler, std::int64_t now, std::uint64_t limit = UINT64_MAX);

  // Hands over everything that is left, finished or not. For when the process has gone.
  void drain(EventHandler& handler);

  std::uint64_t head() const { return memory_.control().head.load(); }
  std::uint64_t cursor() const { return cursor_; }
  // As the cursor, but behind a last slot that its thread has left unwritten for too long.
  std::uint64_t read_until() const { return std::max(cursor_, awaited_until_); }
  bool is_blocked() const { return blocked_at_ == cursor_; }
  bool is_damaged() const { return damaged_; }
  bool is_exiting() const { return memory_.control().exiting.load() == kExiting; }
  std::uint64_t stalled_ns() const { return memory_.control().stalled_ns.load(); }

  // The process has stopped waiting for the collector. It writes no more events, and only counts its
  // launches.
  bool is_abandoned() const { return memory_.control().closed.load() == kAbandoned; }
  std::uint64_t missed() const { return memory_.control().missed.load(); }

  // A slot that a thread has yet to finish is holding up the reader, or its room.
  bool is_held_up() const { return is_blocked() || !holes_.empty(); }

  // These five are safe on any thread.
  bool is_full() const { return head() > memory_.control().tail.load() + kRingBytes; }
  bool has_unread() const { return head() != memory_.control().tail.load(); }
  std::uint32_t progress() const { return memory_.control().progress.load(); }
  // Keeps the waiting threads from giving up, for as long as the wait is not the collector's fault.
  void show_life() const { memory_.control().progress.fetch_add(1); }
  // Ends a sleep().
  void wake() const;

  void reply(std::uint32_t request, std::optional<Bytes> answer);

  // After a reply that ordered a read: its status, with the data in bulk(). Nothing if it has not come yet.
  std::optional<std::int32_t> await_served(std::uint32_t request, std::int64_t timeout_ns) const;
  const std::byte* bulk() const { return memory_.bulk(); }

  // Returns early if a writer has needed the collector since the last poll began.
  void sleep(std::int64_t timeout_ns) const;
  // The same, but the thread stays awake, and also returns for any new event. False if the time has run out.
  bool spin(std::int64_t timeout_ns) const;

  // Ends the tracing of this process, and releases every thread that waits.
  void close();

 private:
  // Cells that the cursor has passed and that a stalled thread may still write.
  struct Hole {
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t stalled_ns_at_start;
  };

  static std::uint16_t digest(std::uint64_t word) { return word * 0x9E3779B97F4A7C15 >> 48; }

  SlotWord word_at(std::uint64_t position) const;
  std::uint64_t readable_end();
  std::uint64_t unready_end(std::uint64_t position, std::uint64_t end) const;
  bool deliver(EventHandler& handler, std::uint64_t& position, bool detach);
  void join(EventHandler& handler, Bytes piece);
  void give_up(EventHandler& handler, std::uint64_t begin, std::uint64_t end);
  bool is_untouched(std::uint64_t position) const;
  bool has_dead_writer(std::uint64_t position) const;
  void revisit_holes(EventHandler& handler);
  void release();
  void notify_writers();

  const RingMemory& memory_;
  IsThreadGone is_thread_gone_;
  std::vector<std::uint16_t> old_words_;  // A digest of each cell's first word when it was last released.
  std::uint64_t cursor_ = 0;
  std::uint64_t released_ = 0;
  std::vector<Hole> holes_;
  std::map<std::uint64_t, std::vector<std::byte>> split_events_;  // By the position of the first piece.
  std::uint64_t blocked_at_ = ~std::uint64_t{0};
  std::int64_t blocked_since_ = 0;
  std::uint64_t awaited_until_ = 0;
  std::uint32_t doorbell_ = 0;
  bool damaged_ = false;
};

}  // namespace kspy::wire
