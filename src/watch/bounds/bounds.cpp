// --check-bounds, for one process. It has the GPU compare each launch's guards before and after it, and
// blames the launch for a change that no other work can have made.
#include "watch/bounds/overruns.h"
#include "watch/part.h"

namespace kspy::watch {
namespace {

// The collector hears of a copy, or of a launch that it does not watch, only when that may have run. A
// suspect waits this long for such news.
constexpr std::int64_t kGraceUs = 1'000'000;
constexpr std::size_t kMostSuspects = 10'000;
// A copy is reported after its call, and writes at least this fast.
constexpr std::int64_t kCopyLeadUs = 20'000, kCopiedBytesPerUs = 1000;
constexpr std::uint64_t kGuardBytesOfGraph = wire::kScanMemoryBytes / 3;

constexpr std::string_view kCrowded =
    "memory beside its own changed while other work may have been writing there";

// A launch whose guards have changed.
struct Suspect {
  SharedWork work;
  std::vector<Breach> breaches;
  std::vector<SharedWork> others;  // They may have run at the same time.
  std::string_view why_partial;
  bool has_unseen_company = false;
  std::int64_t found_us = 0;  // By TickClock::attended_us().
};

class BoundsCheck final : public Part {
 public:
  BoundsCheck(TraceState& trace, ScanQueue* scans) : trace_(trace), scans_(scans) {}

  void plan_scans(WatchedCall& call, CallScans& scans) override {
    take_ended(false);
    for (std::size_t index = 0; index < call.launches.size(); ++index) {
      const Launch& launch = call.launches[index];
      if (!launch.is_selected) continue;
      const auto work =
          std::make_shared<LaneWork>(LaneWork{.call = launch.event.call,
                                              .guards = guards_of(launch, call),
                                              .launch = std::make_unique<Launch>(launch),
                                              .why_unscanned = std::string(scans.why_impossible)});
      // A launch that holds its time keeps --time waiting for it.
      work->launch->time = nullptr;
      work->may_follow_pointers =
          std::ranges::count(work->guards->regions, wire::ScanKind::kPointers, &wire::ScanRegion::kind) > 0;
      if (work->why_unscanned.empty() && !work->guards->regions.empty())
        work->piece = scans.add(scans.step_by_launch[index], work->guards->regions);
      planned_.push_back(work);
    }
  }

  void take_job(const std::shared_ptr<const ScanQueue::Job>& job) override {
    // What was seen to end while they were planned is earlier, even within one microsecond.
    const std::int64_t now_us = trace_.clock.now_us() + 1;
    for (const SharedWork& work : planned_) {
      work->begun_us = now_us;
      if (work->why_unscanned.empty() && !work->guards->regions.empty()) {
        work->job = job;
        if (!job) work->why_unscanned = kNoRoomForScans;
      }
      // The earlier one is the same call, which the runtime has made again.
      if (const SharedWork earlier = std::exchange(unreturned_[work->launch->seq], work)) {
        earlier->returned_us = now_us;
        earlier->launch = nullptr;
      } else {
        ++unjudged_;
      }
      lanes_.add(work);
    }
    planned_.clear();
  }

  void on_launch(const Launch& launch) override {
    if (launch.is_graph_capture()) return;
    if (is_collective(launch)) overruns_.note_collective();
    if (const auto planned = unreturned_.extract(launch.seq)) {
      planned.mapped()->returned_us = trace_.clock.now_us();
      if (Launch* kept = planned.mapped()->launch.get()) kept->status = launch.status;
      return;
    }
    count_launch(coverage_, launch, launch.status != 0 ? "it failed" : why_unwatched(launch));
    if (launch.status == 0) add_unwatched({.call = launch.event.call, .begun_us = launch.time_us});
  }

  void on_transfer(const BoundTransfer& transfer, const wire::Call& call, bool /*is_in_graph*/) override {
    const wire::TransferSide& destination = transfer.destination;
    if (call.capturing != 0 || transfer.is_empty() || destination.is_host != 0 || destination.array != 0)
      return;
    if (!transfer.destination_buffer && !transfer.is_memset() && transfer.size % sizeof(void*) == 0)
      overruns_.note_variable();
    const ByteRange range = transfer.range_of(destination);
    const auto lead_us = kCopyLeadUs + static_cast<std::int64_t>(range.size / kCopiedBytesPerUs);
    add_unwatched({.call = call,
                   .guards = std::make_shared<Guards>(Guards{.reach = {range}}),
                   .is_transfer = true,
                   .begun_us = trace_.clock.exact_unix_us(call.ticks) - lead_us});
  }

  void on_blind_spot() override {
    blind_until_us_ = trace_.clock.now_us() + kGraceUs;
    for (Suspect& suspect : suspects_) suspect.has_unseen_company = true;
  }

  void on_memory(const wire::MemoryEvent& /*event*/) override {
    if (unjudged_ == 0) return;
    for (const Buffer& buffer : trace_.buffers.changed()) overruns_.note_change(buffer);
  }

  void on_flush() override {
    take_ended(false);
    judge_suspects(trace_.clock.attended_us() - kGraceUs);
  }

  bool is_holding() const override { return unjudged_ > 0; }

  void finish() override {
    take_ended(true);
    judge_suspects(INT64_MAX);
    overruns_.finish();
  }

  void add_guarded(collect::Coverage& total) const override { total.add(coverage_); }

 private:
  struct GraphGuards {
    std::uint64_t epoch = 0;
    std::unordered_map<std::uint32_t, std::shared_ptr<const Guards>> by_node;
  };

  std::shared_ptr<const Guards> guards_of(const Launch& launch, const WatchedCall& call) {
    constexpr std::size_t kMostGraphs = 256;
    has_cupy_ |= launch.kernel->name.name.starts_with("cupy_");
    const auto plan = [&] {
      const std::uint64_t budget =
          std::clamp(kGuardBytesOfGraph / call.launches.size(), kLeastGuardBytes, kMostGuardBytes);
      Guards guards = plan_guards(launch, trace_.buffers, budget);
      if (has_cupy_ &&
          std::ranges::any_of(guards.anchors, [](const Anchor& each) { return !each.buffer.is_tensor; }))
        guards.why_partial = "kspy sees no arrays in CuPy's pool";
      return std::make_shared<const Guards>(std::move(guards));
    };
    if (call.graph == nullptr) return plan();
    if (graph_guards_.size() > kMostGraphs) graph_guards_.clear();
    GraphGuards& known = graph_guards_[call.graph->id];
    if (std::exchange(known.epoch, call.graph->epoch) != call.graph->epoch) known.by_node.clear();
    std::shared_ptr<const Guards>& guards = known.by_node[launch.graph.node];
    if (!guards) guards = plan();
    return guards;
  }

  void add_unwatched(LaneWork told) {
    told.returned_us = trace_.clock.now_us();
    const auto work = std::make_shared<LaneWork>(std::move(told));
    for (Suspect& suspect : suspects_ | std::views::reverse) {
      if (suspect.work->ended_us < work->begun_us) break;
      if (suspect.work->may_meet(*work)) suspect.others.push_back(work);
    }
    lanes_.add(work);
  }

  void take_ended(bool is_ending) {
    // The marks come first, since each follows its launch's scans.
    const std::vector<SharedWork> ended =
        lanes_.take_ended(is_ending ? nullptr : trace_.channel.pinned(), trace_.clock.now_us());
    if (ended.empty()) return;
    if (scans_ != nullptr) scans_->harvest();
    for (const SharedWork& work : ended) {
      if (work->launch) examine(work);
    }
    overruns_.forget_changes_before(lanes_.forget());
    judge_suspects(INT64_MIN);
  }

  static std::string_view why_no_results(const LaneWork& work) {
    if (work.launch->status == wire::kStatusUnfinished) return "the process ended inside it";
    if (work.launch->status != 0) return "it failed";
    if (!work.job) return work.why_unscanned;
    if (work.job->state == wire::ScanState::kPlanned)
      return "the GPU had not finished it when the trace ended";
    return work.job->state == wire::ScanState::kDone ? "" : work.job->why_not_done();
  }

  // Sets whether the launch `may_follow_pointers`. Returns why its guards do not tell all.
  std::string_view read_tables(LaneWork& work, std::span<const ScanQueue::Result> results) const {
    std::string_view why_partial = work.guards->why_partial;
    work.may_follow_pointers = false;
    for (std::size_t index = 0; index < results.size(); ++index) {
      const auto& maxima = results[index].before.maxima;
      const bool is_unreadable = results[index].is_unreadable;
      if (work.guards->regions[index].kind == wire::ScanKind::kGuard) {
        if (is_unreadable) why_partial = "memory at a pointer or beside it is managed, or another GPU's";
        continue;
      }
      work.may_follow_pointers =
          work.may_follow_pointers || is_unreadable || maxima[wire::Tally::kGreatest] != 0;
      if (trace_.buffers.find(maxima[wire::Tally::kGreatest]) != nullptr ||
          trace_.buffers.find(~maxima[wire::Tally::kLeast]) != nullptr)
        why_partial = "it may write through pointers that are in memory";
    }
    return why_partial;
  }

  void examine(const SharedWork& work) {
    if (const std::string_view reason = why_no_results(*work); !reason.empty() || !work->job)
      return conclude(*work, reason.empty() ? work->guards->why_partial : reason);
    const std::span<const ScanQueue::Result> results = work->job->results_of(work->piece);
    Suspect suspect{.work = work, .why_partial = read_tables(*work, results)};
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (results[index].after.sums[wire::Tally::kChangedBytes] > 0)
        suspect.breaches.push_back(
            overruns_.describe(*work, work->guards->regions[index], results[index].after));
    }
    if (suspect.breaches.empty()) return conclude(*work, suspect.why_partial);
    suspect.others = lanes_.beside(*work);
    // That is how most guards change, and it need not wait for further news.
    const auto is_explained = [&](const Breach& breach) {
      return std::ranges::any_of(suspect.others,
                                 [&](const SharedWork& other) { return breach.is_in_reach_of(*other); });
    };
    if (std::ranges::all_of(suspect.breaches, is_explained)) return conclude(*work, kCrowded);
    suspect.has_unseen_company = work->begun_us <= blind_until_us_ || !lanes_.knows_all_beside(*work);
    suspect.found_us = trace_.clock.attended_us();
    suspects_.push_back(std::move(suspect));
  }

  void judge_suspects(std::int64_t found_by_us) {
    for (; !suspects_.empty() &&
           (suspects_.front().found_us <= found_by_us || suspects_.size() > kMostSuspects);
         suspects_.pop_front())
      judge(suspects_.front());
  }

  void judge(const Suspect& suspect) {
    const auto strength = [](const Breach* each) {
      return std::tuple(each->facts.doubt.empty(), each->is_at_edge(), each->facts.changed_bytes);
    };
    std::string_view why_partial = suspect.why_partial;
    const Breach* plainest = nullptr;
    for (const Breach& breach : suspect.breaches) {
      const auto is_by = [&](const SharedWork& other) { return breach.may_be_by(*other); };
      if (std::ranges::any_of(suspect.others, is_by) ||
          (suspect.has_unseen_company && !breach.is_in_padding)) {
        why_partial = kCrowded;
      } else if (!breach.excuse.empty()) {
        why_partial = breach.excuse;
      } else if (plainest == nullptr || strength(&breach) > strength(plainest)) {
        plainest = &breach;
      }
    }
    if (plainest != nullptr) overruns_.report(*suspect.work->launch, *plainest);
    conclude(*suspect.work, why_partial);
  }

  void conclude(LaneWork& work, std::string_view why_unchecked) {
    count_launch(coverage_, *work.launch, why_unchecked);
    work.launch = nullptr;
    work.job = nullptr;
    --unjudged_;
  }

  TraceState& trace_;
  ScanQueue* scans_;
  Lanes lanes_;
  Overruns overruns_{trace_};
  collect::Coverage coverage_;

  std::vector<SharedWork> planned_;                           // They await their job.
  std::unordered_map<std::uint64_t, SharedWork> unreturned_;  // By seq.
  std::deque<Suspect> suspects_;
  std::size_t unjudged_ = 0;
  bool has_cupy_ = false;
  std::int64_t blind_until_us_ = 0;  // Work that kspy cannot see may run until then.
  std::unordered_map<std::uint32_t, GraphGuards> graph_guards_;
};

}  // namespace

std::unique_ptr<Part> make_bounds_check(TraceState& trace, ScanQueue* scans) {
  return std::make_unique<BoundsCheck>(trace, scans);
}

}  // namespace kspy::watch
