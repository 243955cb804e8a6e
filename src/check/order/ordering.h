// What CUDA orders before what, by vector clocks. docs/race.md has the rules.
//
// The host's own locks and queues cannot be seen. So what one thread has seen finish counts as finished for
// all, and work that has finished is forgotten.
#pragma once

#include <map>
#include <unordered_map>
#include <utility>

#include "record/ordering.h"

namespace kspy::check {

// A piece of work on its stream. All of a graph's replay shares one.
struct Moment {
  std::uint64_t stream = 0, tick = 0;

  friend bool operator==(const Moment&, const Moment&) = default;
};

class Ordering {
 public:
  static constexpr std::size_t kMaxStreams = 256;

  // Nothing for work that has no stream.
  std::optional<Moment> submit(const record::Work& work);
  void follow(const record::Sync& sync);
  // As if the first stream, or else the host, had waited for all that the second has now.
  void assume_wait(std::optional<std::uint64_t> stream, std::uint64_t awaited);

  // It precedes all later work.
  bool is_over(Moment moment) const { return moment.tick <= forgotten_ || has_ended(moment); }
  // It precedes what is next put on the stream.
  bool precedes(Moment moment, std::uint64_t stream) const;
  // The stream is behind a wait that kspy cannot follow, so anything may precede its work.
  bool is_obscured(std::uint64_t stream) const;
  // The host may know that it has finished, by a signal or by such a wait.
  bool may_be_over(Moment moment) const;
  // The host has seen all work finish.
  bool is_idle() const { return streams_.empty(); }
  // Whether work has been forgotten since the last call, because too many streams had some.
  bool take_overflow() { return std::exchange(has_overflowed_, false); }

 private:
  using Clock = std::vector<Moment>;  // Sorted by stream. It has the latest moment of each that precedes.

  struct Stream {
    Clock clock;
    std::uint64_t ended = 0;  // The host has seen the ticks up to here finish.
    std::uint64_t signalled = 0;
    std::optional<std::int32_t> device;
    bool is_legacy = false;
    bool is_blocking = false;
    bool has_news = false;  // For the legacy stream, which need not join it again otherwise.
  };
  struct UnseenWaits {
    Moment first, latest;
  };

  void note_serial(const record::Ordered& call);
  Stream& enter(const record::Ordered& call);
  Moment tick(std::uint64_t id, Stream& stream);
  void record_event(std::uint64_t event, Clock clock);
  void wait_unseen(Moment moment);
  void signal(std::uint64_t id);
  void join(Clock& clock, const Clock& other);
  Clock clock_of(const record::Sync& sync);
  void finish(const Clock& clock);
  bool has_ended(Moment moment) const;
  bool has_ended(const Clock& clock) const;

  std::map<std::uint64_t, Stream> streams_;  // Those with work that may not have finished.
  std::unordered_map<std::uint64_t, Clock> events_;
  std::size_t sweep_events_at_ = 0;
  std::vector<UnseenWaits> unseen_;           // For each stream that has some.
  std::optional<record::GraphPlace> replay_;  // That the last work was in.
  Moment last_;
  std::uint64_t now_ = 0, forgotten_ = 0, doubted_ = 0, next_serial_ = 0;
  bool has_overflowed_ = false;
  Clock scratch_;
};

}  // namespace kspy::check
