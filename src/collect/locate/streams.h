// Keeps each launch and replay until its mark says that it has ended, and so knows where each stream is.
// It trusts nothing in the pinned area, which the program can overwrite.
#pragma once

#include <deque>
#include <map>

#include "collect/graphs.h"
#include "collect/outcome.h"
#include "wire/ring_reader.h"

namespace kspy::collect {

// A launch that its stream has not got past.
struct Sighting {
  Launch launch;                   // Without a `kernel` if it stands for kernels that kspy cannot see.
  std::string_view state, reason;  // As in record::Unended.
  std::int64_t since_us = 0;       // When its stream was first seen there.
  // Its thread's next launch on the stream shows that its own call had returned by then.
  std::optional<std::int64_t> followed_us;
  std::uint64_t queued = 0, omitted = 0;
  std::optional<Origin> replay;  // For a graph's kernel, whose own origin is that of its graph capture.
  std::shared_ptr<const HloOperation> added_by;
  bool is_copy = false;
};

class StreamProgress {
 public:
  // `pinned` may be null. `launches_block` is for CUDA_LAUNCH_BLOCKING.
  StreamProgress(wire::PinnedArea* pinned, bool launches_block)
      : pinned_(pinned), launches_block_(launches_block) {}

  // For a replay, `launch` has no kernel, but what the graph's kernels share, and the `seq` of the first.
  void add(const wire::Event& event, const Launch& launch,
           const std::shared_ptr<const GraphKernels>& graph = nullptr);
  // A copy or a memset of memory that has been freed, so that it may fault. Copies have no marks, which could
  // put them behind another stream's kernel. In a graph, the position is that of the replay.
  void add_stray_copy(std::uint64_t position, const Launch& copy);
  // A launch may be missing here.
  void add_lost() { has_lost_latest_ = true; }
  void on_return(std::uint64_t position, std::uint16_t status);
  // The thread is in the call that has returned a fault.
  void fail_open_call(std::uint32_t tid, std::uint16_t status);
  void set_context(std::uint64_t stream, std::uint64_t context);
  // A wait that began at that position has shown the stream, or else the context, to be idle.
  void note_idle(std::uint64_t position, std::optional<std::uint64_t> stream, std::uint64_t context);

  // Reads the marks. Returns since when the slowest stream has stood still, if any has work.
  std::optional<std::int64_t> look(const std::function<std::int64_t()>& now_us);
  // As of the last look.
  std::vector<Sighting> sightings(std::optional<std::uint64_t> context = {}) const;

  // What is kept now has been reported with a fault, and is sighted no more.
  void note_fault();
  void forget(std::uint64_t context);

  Coverage coverage() const;

 private:
  struct Work {
    std::uint64_t position = 0;
    Launch launch;
    std::shared_ptr<const GraphKernels> graph;
    std::uint64_t launches = 0;
    std::size_t bytes = 0;
    bool is_open = false;
    bool is_marked = false;  // Known once its call has returned.
    bool follows_lost = false;
    bool has_stray_copy = false;
    bool is_reported = false;
  };

  // One thread's work on one stream. Only within that is the order of the ring the GPU's.
  struct Lane {
    std::deque<Work> queue;
    std::uint64_t omitted = 0;  // Launches without marks that were dropped from the front.
    std::tuple<std::uint64_t, std::optional<wire::Progress>, bool, std::size_t> seen = {};
    std::int64_t since_us = 0;
  };
  using LaneKey = std::pair<std::uint64_t, std::uint32_t>;

  std::optional<wire::Progress> read_mark(std::uint64_t position, bool has_had_mark) const;
  std::optional<wire::Progress> progress_of(const Work& work) const;
  bool has_node_marks(const Work& work) const;
  std::size_t count_node_marks(const Work& work) const;
  bool is_refused(const Work& work) const;
  bool is_in_context(const LaneKey& key, std::uint64_t context) const;

  Lane& push(const LaneKey& key, Work work);
  void give_up_mark(std::uint64_t position);
  void close(Lane& lane, std::uint16_t status);
  void drop_first(Lane& lane, std::string_view why_unchecked);
  void retire(Lane& lane);

  void sight_lane(const Lane& lane, std::vector<Sighting>& seen) const;
  void sight_first(const Work& work, std::optional<wire::Progress> progress, bool is_held_up,
                   std::vector<Sighting>& seen) const;
  void sight_nodes(const Work& work, std::vector<Sighting>& seen) const;
  static void sight_all(const Work& work, std::string_view state, std::string_view reason,
                        std::vector<Sighting>& seen);

  wire::PinnedArea* pinned_;
  bool launches_block_;
  std::map<LaneKey, Lane> lanes_;
  std::map<std::uint64_t, LaneKey> open_;            // By position. Each is the last of its lane.
  std::map<std::uint64_t, std::uint64_t> contexts_;  // By stream.
  std::size_t bytes_ = 0;
  bool has_lost_latest_ = false, has_faulted_ = false;
  Coverage coverage_;  // Of what has left the lanes.
};

}  // namespace kspy::collect
