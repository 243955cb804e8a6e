// --check-finite and --check-inf, for one process. It has the GPU scan around each launch, and judges the
// launches in their order when the tallies have come.
#include <variant>

#include "base/system.h"
#include "watch/finite/sources.h"
#include "watch/part.h"

namespace kspy::watch {
namespace {

// Of the launches that wait. Past this, the oldest goes unchecked.
constexpr std::size_t kMaxWaitingBytes = 128'000'000;

// A launch, from its call until its verdict.
struct Step {
  Launch launch;
  std::shared_ptr<Plan> plan;
  std::shared_ptr<const ScanQueue::Job> job;
  std::size_t piece = 0;  // Of the job.
  std::string why_unscanned;
  bool has_returned = false;
  bool is_retold = false;  // A later step stands for the same call.
  bool is_crowded = false;
  std::size_t bytes = 0;
  Verdict verdict;

  Scanned scanned() const {
    if (!job || !why_unscanned.empty()) return {launch, *plan, {}};
    return {launch, *plan, job->results_of(piece)};
  }
  bool uses_workspace() const {
    return std::ranges::count(plan->targets, Target::kWorkspace, &Target::content) > 0;
  }
};
using SharedStep = std::shared_ptr<Step>;

// The launches of one operator or GEMM. They pass data to each other through workspaces.
struct Work {
  const void* owner = nullptr;
  std::vector<SharedStep> steps;
  std::size_t judged = 0;
};
using WorkByOwner = std::unordered_map<const void*, std::shared_ptr<Work>>;

// What happens to memory between launches. With neither, kernels may have run unseen.
struct Interlude {
  std::uint64_t next_seq;
  std::variant<std::monostate, Buffer, BoundTransfer> event;
};

bool is_given(const Launch& launch, std::uint64_t address) {
  return std::ranges::any_of(launch.bindings,
                             [&](const Binding& each) { return launch.word_at(each.offset) == address; });
}

// The step that did the arithmetic for the latest one's outputs. cuBLAS and cuDNN end with a kernel that only
// adds up or converts what another has left in the workspace.
const SharedStep& maker_in(std::span<const SharedStep> steps) {
  const Step& latest = *steps.back();
  std::optional<std::uint64_t> source;
  if (latest.launch.gemm) source = latest.launch.gemm->a->address();
  for (const Target& target : latest.launch.gemm ? std::span<Target>() : latest.plan->targets) {
    const bool is_input = target.content == Target::kFloats && target.is_read;
    if (is_input || (target.content == Target::kWorkspace && std::exchange(source, target.address)))
      return steps.back();
  }
  const auto was_given = [&](const SharedStep& step) {
    return source && step->launch.observation && is_given(step->launch, *source);
  };
  const auto candidates = steps | std::views::reverse | std::views::drop(latest.launch.gemm ? 0 : 1);
  const auto found = std::ranges::find_if(candidates, was_given);
  return found != candidates.end() ? *found : steps.back();
}

// The float tensors of the operator in whose buffers none of these launches has a pointer.
std::vector<const collect::SeenTensor*> unseen_tensors(const collect::OperatorCall& call,
                                                       std::span<const SharedStep> steps) {
  std::vector<std::uint64_t> buffers;
  for (const SharedStep& step : steps) {
    for (const Target& target : step->plan->targets) buffers.push_back(target.buffer.id);
  }
  std::ranges::sort(buffers);
  std::vector<const collect::SeenTensor*> unseen;
  for (const collect::SeenTensor& seen : call.tensors) {
    if (seen.buffer_id != 0 && !std::ranges::binary_search(buffers, seen.buffer_id) &&
        holds_floats(seen.tensor))
      unseen.push_back(&seen);
  }
  return unseen;
}

std::vector<record::Scan> scans_of(std::span<const SharedStep> sources, const Step& latest) {
  constexpr std::size_t kMostOutputs = 4, kMostScans = 12;
  std::vector<record::Scan> scans;
  describe_scans(latest.scanned(), true, scans);
  scans.resize(std::min(scans.size(), kMostOutputs));
  std::vector<record::Scan> inputs;
  for (const SharedStep& step : sources) describe_scans(step->scanned(), false, inputs);
  if (scans.size() + inputs.size() > kMostScans)
    std::ranges::stable_partition(inputs,
                                  [](const record::Scan& scan) { return scan.nans + scan.infinities > 0; });
  for (record::Scan& input : inputs) {
    const auto is_same = [&](const record::Scan& other) {
      return !other.is_output && other.buffer.id == input.buffer.id &&
             other.buffer.offset == input.buffer.offset;
    };
    if (scans.size() < kMostScans && std::ranges::none_of(scans, is_same)) scans.push_back(std::move(input));
  }
  return scans;
}

class FiniteCheck final : public Part {
 public:
  FiniteCheck(TraceState& trace, ScanQueue* scans) : trace_(trace), scans_(scans) {}

  void plan_scans(WatchedCall& call, CallScans& scans) override {
    WorkByOwner of_replay;
    for (std::size_t index = 0; index < call.launches.size(); ++index) {
      Launch& launch = call.launches[index];
      if (launch.is_selected) launch.observe().awaits_verdict = true;
      const SharedStep step = add_step(launch, launch.is_in_graph() ? of_replay : work_);
      if (const SharedStep earlier = std::exchange(unreturned_[launch.seq], step))
        earlier->has_returned = earlier->is_retold = true;
      step->why_unscanned = launch.is_selected ? std::string(scans.why_impossible) : why_unwatched(launch);
      step->plan = plan_of(launch, call.graph);
      if (!step->why_unscanned.empty() || step->plan->regions.empty()) continue;
      step->piece = scans.add(scans.step_by_launch[index], step->plan->regions);
      planned_.push_back(step);
    }
  }

  void take_job(const std::shared_ptr<const ScanQueue::Job>& job) override {
    for (const SharedStep& step : planned_) {
      step->job = job;
      if (job) {
        look_for_crowding(step);
      } else {
        step->why_unscanned = kNoRoomForScans;
      }
    }
    planned_.clear();
  }

  void on_launch(const Launch& launch) override {
    next_seq_ = std::max(next_seq_, launch.seq + 1);
    if (launch.is_graph_capture()) return;
    SharedStep step;
    if (const auto planned = unreturned_.extract(launch.seq)) {
      step = planned.mapped();
    } else {
      step = add_step(launch, work_);
      step->why_unscanned = why_unwatched(launch);
      step->plan = plan_of(launch, nullptr);
    }
    step->has_returned = true;
    step->launch.status = launch.status;
  }

  void on_memory(const wire::MemoryEvent& event) override {
    if (event.change == wire::MemoryChange::kFreeRefused) return;
    for (const Buffer& buffer : trace_.buffers.changed()) {
      if (buffer.is_freed) {
        last_writer_by_buffer_.erase(buffer.id);
      } else {
        interludes_.push_back({trace_.filter.next_seq(), buffer});
      }
    }
  }

  void on_transfer(const BoundTransfer& transfer, const wire::Call& call, bool /*is_in_graph*/) override {
    if (call.capturing == 0) interludes_.push_back({trace_.filter.next_seq(), transfer});
  }

  void on_blind_spot() override { interludes_.push_back({trace_.filter.next_seq(), {}}); }

  void catch_up() override { judge_ready(false); }

  void on_flush() override {
    judge_ready(false);
    sources_.decide(waiting_.empty() ? trace_.clock.attended_us() : waiting_.front().first->launch.read_us);
  }

  bool is_holding() const override {
    return std::ranges::any_of(waiting_, [](const auto& each) { return each.first->launch.is_selected; });
  }

  void finish() override {
    judge_ready(true);
    sources_.finish();
  }

  void add_scanned(collect::Coverage& total) const override { total.add(coverage_); }

 private:
  struct GraphPlans {
    std::uint64_t epoch = 0;
    std::unordered_map<std::uint32_t, std::shared_ptr<Plan>> by_node;
  };

  std::shared_ptr<Plan> plan_of(const Launch& launch, const Graph* graph) {
    constexpr std::size_t kMostGraphs = 256;
    if (!launch.is_selected) return left_out_;
    if (graph == nullptr) return std::make_shared<Plan>(planner_.plan(launch));
    if (graph_plans_.size() > kMostGraphs) graph_plans_.clear();
    GraphPlans& plans = graph_plans_[graph->id];
    if (std::exchange(plans.epoch, graph->epoch) != graph->epoch) plans.by_node.clear();
    std::shared_ptr<Plan>& plan = plans.by_node[launch.graph.node];
    if (!plan) plan = std::make_shared<Plan>(planner_.plan(launch));
    return plan;
  }

  SharedStep add_step(const Launch& launch, WorkByOwner& by_owner) {
    const auto step =
        std::make_shared<Step>(Step{.launch = launch, .bytes = sizeof(Step) + launch.footprint()});
    // A launch that holds its time keeps --time waiting for it.
    step->launch.time = nullptr;
    const void* owner = launch.gemm ? static_cast<const void*>(launch.gemm.get()) : operator_of(launch);
    std::shared_ptr<Work> alone;
    std::shared_ptr<Work>& work = owner != nullptr ? by_owner[owner] : alone;
    if (!work) work = std::make_shared<Work>(Work{owner});
    work->steps.push_back(step);
    waiting_.emplace_back(step, work);
    waiting_bytes_ += step->bytes;
    next_seq_ = std::max(next_seq_, launch.seq + 1);
    return step;
  }

  // A pointer of unknown length takes in what another stream or thread writes behind it meanwhile.
  void look_for_crowding(const SharedStep& step) {
    for (const Target& target : step->plan->targets) {
      if (target.view || target.is_const || target.formats.empty()) continue;
      const SharedStep other = std::exchange(last_writer_by_buffer_[target.buffer.id], step).lock();
      if (!other || other->job->lane == step->job->lane) continue;
      scans_->harvest();
      const bool is_same_stream = other->job->lane.first == step->job->lane.first;
      if (other->job->state != wire::ScanState::kPlanned || (is_same_stream && other->has_returned)) continue;
      const auto is_shared = [&](const Target& theirs) {
        return !theirs.is_const && theirs.range().overlaps(target.range());
      };
      if (std::ranges::any_of(other->plan->targets, is_shared)) other->is_crowded = step->is_crowded = true;
    }
  }

  // Why the step cannot be judged yet. Empty if it can.
  static std::string_view what_it_awaits(const Step& step) {
    const Launch& launch = step.launch;
    if (!step.has_returned) return "its call had not returned";
    if (launch.status != 0 || !step.why_unscanned.empty()) return {};
    if (launch.gemm && !launch.gemm->has_returned && !launch.is_in_graph())
      return "its GEMM had not returned";
    if (step.job && step.job->state == wire::ScanState::kPlanned) return "the GPU had not finished it";
    return !launch.gemm && launch.awaits_outputs() ? "its operator had not returned" : "";
  }

  // Why there is no more waiting for the step. Empty if there is.
  std::string_view why_impatient(const Step& step, const Work& work, bool is_ending) const {
    if (is_ending) return "when the trace ended";
    if (waiting_bytes_ > kMaxWaitingBytes) return "when 128 MB of later launches were waiting";
    const bool is_on_gpu = step.job && step.job->state == wire::ScanState::kPlanned;
    const std::int64_t idle_us = trace_.clock.attended_us() - work.steps.back()->launch.read_us;
    const bool is_late = is_on_gpu ? scans_->is_stuck(*step.job) : idle_us > wire::kWaitLimit / 1000;
    return is_late ? "after 10 s" : "";
  }

  void judge_ready(bool is_ending) {
    if (scans_ != nullptr) scans_->harvest();
    for (; !waiting_.empty(); waiting_.pop_front()) {
      const auto& [step, work] = waiting_.front();
      if (step->has_returned && step->launch.observation && !step->launch.observation->fault.empty())
        step->why_unscanned = "the GPU failed in it";
      if (const std::string_view awaited = what_it_awaits(*step); !awaited.empty()) {
        const std::string_view when = why_impatient(*step, *work, is_ending);
        if (when.empty()) return take_interludes(step->launch.seq);
        step->why_unscanned = fmt::format("{} {}", awaited, when);
      }
      take_interludes(step->launch.seq);
      waiting_bytes_ -= step->bytes;
      judge_next(*work);
    }
    // A graph's copies come before its launches are known.
    take_interludes(is_ending ? UINT64_MAX : next_seq_);
  }

  void take_interludes(std::uint64_t next_seq) {
    for (; !interludes_.empty() && interludes_.front().next_seq <= next_seq; interludes_.pop_front()) {
      const auto& [seq, event] = interludes_.front();
      if (const auto* buffer = std::get_if<Buffer>(&event)) {
        writers_.add_buffer(*buffer);
      } else if (const auto* transfer = std::get_if<BoundTransfer>(&event)) {
        take_transfer(*transfer, seq);
      } else {
        writers_.add_unwatched(seq);
      }
    }
  }

  void take_transfer(const BoundTransfer& transfer, std::uint64_t next_seq) {
    const bool is_to_host = transfer.destination_buffer ? transfer.destination_buffer->is_host()
                                                        : transfer.destination.is_host != 0;
    writers_.add(transfer, next_seq);
    if (!is_to_host || !transfer.source_buffer || transfer.is_empty()) return;
    for (const std::shared_ptr<Writer>& writer :
         writers_.starting_in({transfer.source.address, transfer.size}))
      sources_.on_host_read(*writer);
  }

  Verdict judge_alone(Step& step, bool is_last) {
    const std::uint16_t status = step.launch.status;
    if (status != 0 || step.is_retold) {
      step.why_unscanned = status == wire::kStatusUnfinished ? "the process ended inside it" : "it failed";
      return {.why_unchecked = step.why_unscanned};
    }
    if (step.why_unscanned.empty() && step.job && step.job->state != wire::ScanState::kDone)
      step.why_unscanned = step.job->why_not_done();
    if (!step.launch.awaits_outputs()) step.plan->settle(step.launch);
    if (step.plan->may_write_anywhere) writers_.add_unwatched(step.launch.seq);
    Verdict verdict = judge_.judge(step.scanned(), is_last);
    if (!step.why_unscanned.empty()) verdict.why_unchecked = verdict.doubt = step.why_unscanned;
    verdict.is_crowded = step.is_crowded;
    if (step.is_crowded)
      verdict.leave_out("another thread's or stream's launch had the same buffer meanwhile");
    if (!verdict.why_unchecked.empty() && is_tried_by_xla(step.launch))
      verdict.why_unchecked = "XLA's autotuner ran it, on data of its own";
    return verdict;
  }

  // An operator may reach its tensors through a table of pointers, or copy them into its workspace.
  void compare_with_operator(const Work& work, Step& step) {
    const collect::OperatorCall* call = operator_of(step.launch);
    if (call == nullptr || step.launch.gemm || !step.why_unscanned.empty()) return;
    Verdict& verdict = step.verdict;
    const bool has_all = work.steps.size() == call->launches;
    const bool has_ended = has_all && work.judged == work.steps.size() && !call->has_helpers;
    if (!has_ended && !verdict.has_written()) return;
    if (!has_all && step.uses_workspace() && verdict.doubt.empty())
      verdict.doubt = "it uses a workspace, which another launch may have filled";
    for (const collect::SeenTensor* seen : unseen_tensors(*call, work.steps)) {
      if (has_ended && !seen->access.empty() && seen->access != record::Argument::kRead) {
        if (verdict.why_unchecked.empty())
          verdict.why_unchecked = "kspy found no pointer to an output of its operator";
        verdict.changes.push_back({Change::kMaybeBadWrite, seen->range});
      }
      if (seen->access != record::Argument::kWrite && verdict.has_written() && verdict.doubt.empty() &&
          !writers_.is_clean(seen->range))
        verdict.doubt = "kspy found no pointer to an input of its operator";
    }
  }

  void judge_next(Work& work) {
    const std::span<const SharedStep> so_far = std::span(work.steps).first(++work.judged);
    const SharedStep& step = so_far.back();
    const bool is_last = work.judged == work.steps.size();
    Verdict& verdict = step->verdict = judge_alone(*step, is_last);
    // The steps whose inputs count. A GEMM's later kernels may have overwritten c.
    std::span<const SharedStep> sources = so_far.last(1);
    if (step->launch.gemm && so_far.size() > 1) {
      sources = so_far.first(1);
      verdict.bad_inputs.clear();
      verdict.take_inputs_of(so_far.front()->verdict);
    } else if ((verdict.has_written() || verdict.may_have_written) && step->uses_workspace()) {
      sources = so_far;
      for (const SharedStep& earlier : so_far.first(so_far.size() - 1))
        verdict.take_inputs_of(earlier->verdict);
    }
    compare_with_operator(work, *step);
    if (is_last || !step->launch.gemm) {
      const SharedStep& maker = verdict.has_written() ? maker_in(so_far) : step;
      // The launch alone, since a step's verdict leads to the earlier ones.
      const bool is_kept = verdict.has_written() || !verdict.bad_inputs.empty() ||
                           (!verdict.why_unchecked.empty() && !verdict.changes.empty());
      const SharedLaunch launch =
          is_kept ? std::make_shared<const Launch>(maker->launch) : SharedLaunch(maker, &maker->launch);
      judge_.apply(verdict, sources_.follow(launch, verdict, [&] { return scans_of(sources, *step); }));
    }
    if (is_last) release(work);
  }

  void release(const Work& work) {
    for (const SharedStep& step : work.steps) {
      const Launch& launch = step->launch;
      const std::string& own_reason = step->verdict.why_unchecked;
      const std::string& reason =
          own_reason.empty() && launch.gemm ? work.steps.back()->verdict.why_unchecked : own_reason;
      if (launch.observation && std::exchange(launch.observation->awaits_verdict, false) &&
          launch.observation->skipped.empty())
        launch.observation->skipped = reason;
      if (!step->is_retold) count_launch(coverage_, launch, reason);
    }
    if (const auto open = work_.find(work.owner); open != work_.end() && open->second.get() == &work)
      work_.erase(open);
  }

  TraceState& trace_;
  ScanQueue* scans_;
  Planner planner_{trace_.buffers};
  LastWriters writers_;
  Judge judge_{writers_, trace_.options.check_infinities};
  Sources sources_{trace_, judge_, writers_};
  collect::Coverage coverage_;

  std::deque<std::pair<SharedStep, std::shared_ptr<Work>>> waiting_;
  std::vector<SharedStep> planned_;  // They await their job.
  std::size_t waiting_bytes_ = 0;
  std::deque<Interlude> interludes_;
  std::uint64_t next_seq_ = 0;                                // Behind the latest launch's.
  std::unordered_map<std::uint64_t, SharedStep> unreturned_;  // By seq.
  WorkByOwner work_;                                          // Outside graphs.
  std::unordered_map<std::uint32_t, GraphPlans> graph_plans_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Step>> last_writer_by_buffer_;
  std::shared_ptr<Plan> left_out_ =
      std::make_shared<Plan>(Plan{.may_write_anywhere = true, .is_settled = true});
};

}  // namespace

std::unique_ptr<Part> make_finite_check(TraceState& trace, ScanQueue* scans) {
  return std::make_unique<FiniteCheck>(trace, scans);
}

}  // namespace kspy::watch
