// The two stages that hold a process's records back: --last, and the wait for what comes after a launch.
#pragma once

#include <deque>

#include "collect/launch.h"

namespace kspy::collect {

// An operator can wait for a kernel that hangs. Its launches then go without their outputs.
constexpr std::int64_t kLongestOperatorUs = 1'000'000;

// A raw launch, or else any other record.
struct Held {
  explicit Held(const Launch& raw) : launch(std::make_unique<Launch>(raw)), bytes(raw.footprint()) {}
  explicit Held(std::shared_ptr<const record::Record> other);

  std::unique_ptr<const Launch> launch;
  std::shared_ptr<const record::Record> record;
  std::size_t bytes;
};

// What --last N keeps: the last N launches, and every other record among and after them. Of older records it
// keeps each type's last N, so that the mark of an epoch outlives its launches.
class FlightRecorder {
 public:
  // What should have been kept, and had no room in memory.
  struct Overflow {
    bool has_lost_records = false;
    std::uint64_t launches = 0;
    std::uint64_t lost_earlier = 0;  // By `gap` records among them.
  };

  explicit FlightRecorder(std::size_t capacity) : capacity_(capacity) {}

  // Returns how many older launches had to make room.
  std::size_t keep(Held held);
  // The same. Launches stay beyond the last N until --check-finite has judged them, since it may cite one.
  std::size_t trim(bool spares_unjudged);
  Overflow overflow() const;
  // Hands over everything in its order, and starts again empty, so that nothing is written twice.
  std::vector<Held> take_all();

 private:
  struct Entry {
    Held held;
    std::uint64_t number;
    std::uint64_t launches_before;
  };
  using Entries = std::deque<Entry>;

  std::uint64_t first_kept_launch() const { return launches_seen_ - launches_.size(); }
  void drop_unwanted();
  void keep_record(Entry entry);

  std::size_t capacity_;
  Entries launches_;
  Entries cited_;  // Older launches that a message points to. A process has only a few.
  std::map<std::string_view, Entries> records_by_type_;
  std::uint64_t seen_ = 0, launches_seen_ = 0;
  std::size_t launch_bytes_ = 0, record_bytes_ = 0;
  std::optional<std::uint64_t> launches_before_overflow_;  // Of the latest record that had no room.
  std::uint64_t lost_earlier_ = 0;
  bool has_lost_warning_ = false;
};

// Holds each launch until its time has come (--time), its operator has returned (--tensors) and it has been
// judged (--check-finite), and the records behind it to keep their order.
class TimeHold {
 public:
  bool is_empty() const { return queue_.empty(); }
  bool awaits_outputs() const;
  void keep(Held held);
  // The first entry, if it is whole or has waited long enough. `attended_us` is 0 between two flushes.
  std::optional<Held> take_ready(std::int64_t attended_us);
  Held take_first(std::string_view why_untimed);

 private:
  std::deque<Held> queue_;
  std::size_t bytes_ = 0;
};

}  // namespace kspy::collect
