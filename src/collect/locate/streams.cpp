#include "collect/locate/streams.h"

#include <fmt/format.h>

#include "check/report.h"
#include "record/progress.h"

namespace kspy::collect {
namespace {

using record::Unended;
using wire::Progress;

// The driver queues about a thousand launches on a stream, so a real job stays far below this.
constexpr std::size_t kMaxHeldBytes = std::size_t{64} << 20;
constexpr std::size_t kMaxCandidates = 64;  // Of one lane.
constexpr std::size_t kMaxStreams = 100'000;

constexpr std::string_view kNoMark = "it has no mark";
constexpr std::string_view kOverwritten = "the program has overwritten its mark";

// Empty if the marks would name any kernel of the graph.
std::string_view why_incomplete(const GraphKernels* graph) {
  if (graph == nullptr) return {};
  if (!graph->is_known) return "kspy does not know its graph's kernels";
  switch (graph->probing) {
    case wire::Probing::kProbed: return {};
    case wire::Probing::kCannotChange:
      return "its graph allocates memory, or the GPU may launch or update it, so its kernels have no marks";
    case wire::Probing::kNoRoom: return "other graphs have taken all the marks for kernels";
    default: return "kspy could not add marks to its graph";
  }
}

void count(Coverage& coverage, std::string_view why_unchecked, const Launch& launch, std::uint64_t launches) {
  if (why_unchecked.empty()) return coverage.add_checked(launches);
  std::string example;
  if (launch.kernel) {
    example = fmt::format("launch {}, {}", launch.seq, launch.kernel->name.label);
  } else if (launch.is_in_graph()) {
    example = fmt::format("replay {} of graph {}", launch.graph.replay, launch.graph.id);
  }
  coverage.add_unchecked(why_unchecked, {std::move(example)}, launches);
}

Sighting sight_stray_copy(const Launch& call) {
  return {.launch = call,
          .state = Unended::kUnknown,
          .reason = "it copies or sets memory that had been freed, and has no mark",
          .is_copy = true};
}

Sighting sight_kernel(const Launch& replay, const GraphKernels::Kernel& kernel, std::string_view state,
                      std::string_view reason) {
  Sighting seen{.launch = kernel.launch,
                .state = state,
                .reason = reason,
                .replay = replay.origin,
                .added_by = kernel.added_by};
  seen.launch.event.call = replay.event.call;
  seen.launch.time_us = replay.time_us;
  seen.launch.seq += replay.seq;
  seen.launch.graph = replay.graph;
  seen.launch.graph.node = kernel.launch.graph.node;
  return seen;
}

}  // namespace

// A later launch's mark counts only for one that is known to have had the place before it.
std::optional<Progress> StreamProgress::read_mark(std::uint64_t position, bool has_had_mark) const {
  if (pinned_ == nullptr) return std::nullopt;
  const std::uint64_t mark = pinned_->mark_at(position);
  const auto progress = static_cast<Progress>(mark & wire::kProgressBits);
  const std::uint64_t owner = mark & ~wire::kProgressBits;
  if (progress < Progress::kWaiting || progress > Progress::kEnded) return std::nullopt;
  if (owner == position) return progress;
  const bool is_later = has_had_mark && owner > position && (owner - position) % wire::kRingBytes == 0;
  return is_later ? std::optional(Progress::kEnded) : std::nullopt;
}

std::optional<Progress> StreamProgress::progress_of(const Work& work) const {
  return work.is_open || work.is_marked ? read_mark(work.position, work.is_marked) : std::nullopt;
}

bool StreamProgress::has_node_marks(const Work& work) const {
  return pinned_ != nullptr && work.graph && why_incomplete(work.graph.get()).empty();
}

std::size_t StreamProgress::count_node_marks(const Work& work) const {
  if (!has_node_marks(work)) return 0;
  std::size_t written = 0;
  for (const GraphKernels::Kernel& kernel : work.graph->kernels) {
    const auto& [begun, ended] = pinned_->node_marks[kernel.mark];
    written += (begun == work.position ? 1 : 0) + (ended == work.position ? 1 : 0);
  }
  return written;
}

// A launch that blocks returns its own fault. Any other returns that of an earlier launch, and does not run.
bool StreamProgress::is_refused(const Work& work) const {
  return work.launch.status != 0 && !(launches_block_ && wire::is_fault(work.launch.status));
}

bool StreamProgress::is_in_context(const LaneKey& key, std::uint64_t context) const {
  const auto known = contexts_.find(key.first);
  return known == contexts_.end() || known->second == context;
}

StreamProgress::Lane& StreamProgress::push(const LaneKey& key, Work work) {
  Lane& lane = lanes_[key];
  // A thread is in one call at a time, so the end of this one was lost.
  if (!lane.queue.empty() && lane.queue.back().is_open) close(lane, 0);
  bytes_ += work.bytes;
  lane.queue.push_back(std::move(work));
  return lane;
}

// For a mark that the GPU will never write. Its place would stay taken, and each exit would wait for it.
void StreamProgress::give_up_mark(std::uint64_t position) {
  if (read_mark(position, false)) pinned_->mark_at(position) = wire::mark_of(position, Progress::kEnded);
}

void StreamProgress::add(const wire::Event& event, const Launch& launch,
                         const std::shared_ptr<const GraphKernels>& graph) {
  const std::uint64_t launches = !graph || !graph->is_known ? 1 : graph->kernels.size();
  const bool is_open = event.state != wire::SlotState::kDone;
  const LaneKey key{launch.event.call.stream, launch.event.call.tid};
  const bool follows_lost = std::exchange(has_lost_latest_, false);
  if (!is_open && has_faulted_ && wire::is_fault(event.status)) return give_up_mark(event.position);
  // Most launches have ended by now, and need no copy.
  if (!is_open && event.status == 0 && read_mark(event.position, false) == Progress::kEnded &&
      !lanes_.contains(key))
    return count(coverage_, why_incomplete(graph.get()), launch, launches);
  if (bytes_ > kMaxHeldBytes) {
    has_lost_latest_ = true;
    return count(coverage_, "64 MB of earlier launches had not ended", launch, launches);
  }

  Work work{.position = event.position,
            .launch = launch,
            .graph = graph,
            .launches = launches,
            .bytes = sizeof(Work) + launch.footprint(),
            .is_open = true,
            .follows_lost = follows_lost};
  // Of the replays that share the kernels, the first pays for them.
  if (graph && graph.use_count() <= 2) work.bytes += graph->bytes;
  Lane& lane = push(key, std::move(work));
  if (is_open) {
    open_[event.position] = key;
  } else {
    close(lane, event.status);
  }
  retire(lane);
  if (lane.queue.empty()) lanes_.erase(key);
}

void StreamProgress::add_stray_copy(std::uint64_t position, const Launch& copy) {
  const LaneKey key{copy.event.call.stream, copy.event.call.tid};
  if (copy.is_in_graph()) {
    const auto lane = lanes_.find(key);
    if (lane != lanes_.end() && !lane->second.queue.empty() && lane->second.queue.back().position == position)
      lane->second.queue.back().has_stray_copy = true;
  } else if (bytes_ <= kMaxHeldBytes) {
    retire(push(key, {.position = position, .launch = copy, .bytes = sizeof(Work), .has_stray_copy = true}));
  }
}

// A refused launch stays while it has a mark, since that shows whether the stream has come to the next one.
void StreamProgress::close(Lane& lane, std::uint16_t status) {
  Work& work = lane.queue.back();
  open_.erase(work.position);
  work.is_open = false;
  work.is_marked = read_mark(work.position, false).has_value();
  work.launch.status = status;
  if (!is_refused(work)) return;
  work.launches = 0;
  if (work.is_marked) return;
  bytes_ -= work.bytes;
  lane.queue.pop_back();
}

void StreamProgress::on_return(std::uint64_t position, std::uint16_t status) {
  const auto open = open_.find(position);
  if (open != open_.end() && status != wire::kStatusUnfinished) close(lanes_.at(open->second), status);
}

void StreamProgress::fail_open_call(std::uint32_t tid, std::uint16_t status) {
  const auto open = std::ranges::find(open_, tid, [](const auto& each) { return each.second.second; });
  if (open != open_.end()) on_return(open->first, status);
}

void StreamProgress::set_context(std::uint64_t stream, std::uint64_t context) {
  // The first streams of a job tend to stay, and the later ones to come and go.
  if (contexts_.size() >= kMaxStreams)
    contexts_.erase(std::next(contexts_.begin(), kMaxStreams / 2), contexts_.end());
  contexts_[stream] = context;
}

void StreamProgress::drop_first(Lane& lane, std::string_view why_unchecked) {
  const Work& work = lane.queue.front();
  count(coverage_, why_unchecked, work.launch, work.launches);
  if (work.is_open) open_.erase(work.position);
  bytes_ -= work.bytes;
  lane.queue.pop_front();
}

void StreamProgress::retire(Lane& lane) {
  const auto why_unchecked = [&](const Work& work) {
    return work.is_open || work.is_marked ? why_incomplete(work.graph.get()) : kNoMark;
  };
  // A launch without a mark has ended once a later one has begun.
  for (std::size_t unsure = 0; unsure < lane.queue.size();) {
    const std::optional<Progress> progress = progress_of(lane.queue[unsure]);
    if (!progress && unsure < kMaxCandidates) {
      ++unsure;
    } else if (!progress) {
      lane.omitted += lane.queue.front().launches;
      drop_first(lane, lane.queue.front().is_marked ? kOverwritten : kNoMark);
    } else if (*progress < Progress::kBegun) {
      return;
    } else {
      for (; unsure > 0; --unsure) drop_first(lane, why_unchecked(lane.queue.front()));
      lane.omitted = 0;
      if (*progress == Progress::kBegun) return;
      drop_first(lane, why_unchecked(lane.queue.front()));
    }
  }
}

void StreamProgress::note_idle(std::uint64_t position, std::optional<std::uint64_t> stream,
                               std::uint64_t context) {
  for (auto& [key, lane] : lanes_) {
    const auto known = contexts_.find(key.first);
    if (stream ? key.first != *stream : known == contexts_.end() || known->second != context) continue;
    retire(lane);
    while (!lane.queue.empty() && lane.queue.front().position < position && !lane.queue.front().is_open &&
           !progress_of(lane.queue.front())) {
      drop_first(lane, lane.queue.front().is_marked ? kOverwritten : kNoMark);
      lane.omitted = 0;
    }
  }
}

std::optional<std::int64_t> StreamProgress::look(const std::function<std::int64_t()>& now_us) {
  std::optional<std::int64_t> oldest_us;
  for (auto& [key, lane] : lanes_) {
    retire(lane);
    if (lane.queue.empty() || lane.queue.front().is_reported) continue;
    const Work& first = lane.queue.front();
    const decltype(lane.seen) seen{first.position, progress_of(first), first.is_open,
                                   count_node_marks(first)};
    if (std::exchange(lane.seen, seen) != seen || lane.since_us == 0) lane.since_us = now_us();
    oldest_us = std::min(oldest_us.value_or(INT64_MAX), lane.since_us);
  }
  std::erase_if(lanes_, [](const auto& each) { return each.second.queue.empty(); });
  return oldest_us;
}

// Of a graph that is queued, only the first kernel is of interest.
void StreamProgress::sight_all(const Work& work, std::string_view state, std::string_view reason,
                               std::vector<Sighting>& seen) {
  if (!work.graph || work.graph->kernels.empty()) {
    if (!work.graph || !work.graph->is_known || work.graph->has_hidden_kernels)
      seen.push_back({work.launch, state, reason});
    return;
  }
  const std::span<const GraphKernels::Kernel> kernels = work.graph->kernels;
  const std::size_t room = kMaxCandidates - std::min(seen.size(), kMaxCandidates - 1);
  const std::size_t shown = state == Unended::kQueued ? 1 : std::min(kernels.size(), room);
  for (const GraphKernels::Kernel& kernel : kernels.first(shown))
    seen.push_back(sight_kernel(work.launch, kernel, state, reason));
  (state == Unended::kQueued ? seen.back().queued : seen.back().omitted) = kernels.size() - shown;
  if (work.graph->has_hidden_kernels && state != Unended::kQueued)
    seen.push_back({work.launch, state, reason});
}

void StreamProgress::sight_nodes(const Work& work, std::vector<Sighting>& seen) const {
  const std::size_t seen_before = seen.size();
  const GraphKernels::Kernel* next = nullptr;
  std::uint64_t not_begun = 0;
  for (const GraphKernels::Kernel& kernel : work.graph->kernels) {
    const auto& [begun, ended] = pinned_->node_marks[kernel.mark];
    if (ended == work.position) continue;
    if (begun != work.position) {
      if (not_begun++ == 0) next = &kernel;
    } else if (seen.size() < seen_before + kMaxCandidates) {
      seen.push_back(sight_kernel(work.launch, kernel, Unended::kRunning, {}));
    } else {
      ++seen.back().omitted;
    }
  }
  if (work.has_stray_copy) seen.push_back(sight_stray_copy(work.launch));
  if (work.graph->has_hidden_kernels) {
    seen.push_back({work.launch, seen.size() > seen_before ? Unended::kUnknown : Unended::kInGraph,
                    "its graph has a node, such as a conditional one, whose kernels kspy cannot see"});
  } else if (seen.size() == seen_before && next != nullptr) {
    seen.push_back(sight_kernel(work.launch, *next, Unended::kQueued, "its graph waits for something else"));
    --not_begun;
  }
  if (seen.size() > seen_before) seen.back().queued = not_begun;
}

// For the first work of a lane that has not ended, and has a mark or an open call.
void StreamProgress::sight_first(const Work& work, std::optional<Progress> progress, bool is_held_up,
                                 std::vector<Sighting>& seen) const {
  if (!progress || progress == Progress::kWaiting || is_held_up) {
    sight_all(work, Unended::kQueued,
              progress ? "its stream waits for something else" : "its call has not returned", seen);
  } else if (has_node_marks(work)) {
    sight_nodes(work, seen);
  } else if (work.is_open && !launches_block_) {
    // The driver may still be loading the kernel, or waiting for room in its queue.
    sight_all(work, Unended::kUnknown, "its call has not returned", seen);
  } else if (progress == Progress::kNext && (work.follows_lost || !seen.empty())) {
    sight_all(work, Unended::kUnknown, "kspy cannot tell whether the launch before it has ended", seen);
  } else {
    sight_all(work, work.graph ? Unended::kInGraph : Unended::kRunning, why_incomplete(work.graph.get()),
              seen);
  }
}

// `seen` is empty at first.
void StreamProgress::sight_lane(const Lane& lane, std::vector<Sighting>& seen) const {
  bool is_held_up = false, has_found = false;
  std::optional<std::int64_t> followed_us;
  for (const Work& work : lane.queue) {
    const std::optional<Progress> progress = progress_of(work);
    if (work.is_reported || progress == Progress::kEnded) continue;
    if (has_found) {
      if (!seen.empty()) seen.back().queued += work.launches;
      if (!followed_us) followed_us = work.launch.time_us;
    } else if (is_refused(work)) {
      is_held_up = true;
    } else if (work.has_stray_copy && !work.graph) {
      seen.push_back(sight_stray_copy(work.launch));
    } else if (!progress && !work.is_open) {
      sight_all(work, Unended::kUnknown, work.is_marked ? kOverwritten : kNoMark, seen);
    } else {
      has_found = true;
      sight_first(work, progress, is_held_up, seen);
    }
  }
  if (!seen.empty()) seen.front().omitted += lane.omitted;
  for (Sighting& each : seen) {
    each.since_us = lane.since_us;
    each.followed_us = followed_us;
  }
}

std::vector<Sighting> StreamProgress::sightings(std::optional<std::uint64_t> context) const {
  std::map<std::uint64_t, std::vector<Sighting>> by_stream;
  for (const auto& [key, lane] : lanes_) {
    if (context && !is_in_context(key, *context)) continue;
    std::vector<Sighting> seen;
    sight_lane(lane, seen);
    std::ranges::move(seen, std::back_inserter(by_stream[key.first]));
  }
  std::vector<Sighting> all;
  for (auto& [stream, seen] : by_stream) {
    // What other threads have queued on the stream only adds to the count.
    const auto is_queued = [](const Sighting& each) { return each.state == Unended::kQueued; };
    std::ranges::stable_sort(seen, {},
                             [&](const Sighting& each) { return is_queued(each) ? each.launch.seq + 1 : 0; });
    for (Sighting& each : seen) {
      if (is_queued(each) && &each != seen.data()) {
        all.back().queued += 1 + each.queued;
      } else {
        all.push_back(std::move(each));
      }
    }
  }
  return all;
}

void StreamProgress::note_fault() {
  has_faulted_ = true;
  for (auto& [key, lane] : lanes_) {
    for (Work& work : lane.queue) work.is_reported = true;
  }
}

void StreamProgress::forget(std::uint64_t context) {
  has_faulted_ = false;
  for (auto& [key, lane] : lanes_) {
    if (!is_in_context(key, context)) continue;
    retire(lane);
    while (!lane.queue.empty()) {
      give_up_mark(lane.queue.front().position);
      drop_first(lane, lane.queue.front().is_reported ? check::kStoppedByFault : check::kNotEnded);
    }
  }
}

Coverage StreamProgress::coverage() const {
  Coverage all = coverage_;
  for (const auto& [key, lane] : lanes_) {
    for (const Work& work : lane.queue) {
      const std::string_view why_not_ended = work.is_reported ? check::kStoppedByFault : check::kNotEnded;
      count(all, work.is_open || work.is_marked ? why_not_ended : kNoMark, work.launch, work.launches);
    }
  }
  return all;
}

}  // namespace kspy::collect
