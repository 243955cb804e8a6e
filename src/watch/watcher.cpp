#include "watch/watcher.h"

#include <unordered_set>

#include "base/files.h"
#include "base/messages.h"
#include "collect/status_names.h"
#include "watch/operand_values.h"

namespace kspy::watch {
namespace {

using wire::Action;
using wire::is_fault;
using wire::Moment;

bool has_selected(std::span<const Launch> launches) {
  return std::ranges::any_of(launches, &Launch::is_selected);
}

// Operators are observed for this many launches before a selection by number. A backward launch has its layer
// from its forward pass, and few steps are as long.
constexpr std::uint64_t kLeadUp = 20'000;

// Whether it is described by more than its own operator, or Triton's arguments: by its forward pass, or by
// the operators that made its tensors, or those that a table of pointers leads to.
bool needs_other_operators(const Launch& launch) {
  const collect::TensorScope* scope = launch.origin.tensors.get();
  if (scope == nullptr || (!scope->call && scope->passed.empty())) return true;
  const collect::Operator* op = launch.origin.op.get();
  const auto may_be_table = [](const collect::SeenTensor& each) {
    return each.tensor.dtype.ends_with("int64");
  };
  return (op != nullptr && op->parents && std::ranges::any_of(*op->parents, record::is_autograd_step)) ||
         std::ranges::any_of(scope->passed, may_be_table);
}

// A copy that only becomes a graph's node needs no wait.
bool has_wait_failed(const wire::WatchEvent& event) {
  return event.moment != Moment::kEnd && event.status != 0 && event.status != wire::kStreamIsCapturing;
}

// The next step of a call that is being watched. Any failure ends the watching.
Action next_after(const wire::WatchEvent& event) {
  if (event.status != 0 || event.moment == Moment::kReadyAfter) return Action::kProceed;
  return event.moment == Moment::kEnd ? Action::kWait : Action::kFollow;
}

void save_sources(const collect::Compilation& compilation, const std::filesystem::path& folder) try {
  // The debugger falls back on a file's base name, and a base name cannot lead out of the folder.
  // The program goes last, since it matters more than a header of the same name.
  for (std::size_t index = compilation.sources.size(); index-- > 0;) {
    const auto& source = compilation.sources[index];
    write_file(folder / std::filesystem::path(source.name).filename(), source.text);
  }
} catch (const std::system_error& error) {
  say("the debugger will not find the kernel's source: {}", error.what());
}

// The symbol becomes part of a debugger's command.
bool is_plain_symbol(const std::string& symbol) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '$'; };
  return !symbol.empty() && symbol.size() < wire::kMaxReplyBytes - sizeof(wire::Order) &&
         std::ranges::all_of(symbol, is_plain);
}

// Under `kspy debug`, has the library call the function on which the debugger has a breakpoint, and puts the
// kernel's source where the debugger looks. False if the call is not the one to stop at.
bool stop_debugger(TraceState& trace, std::span<const Launch> launches, std::uint32_t request) {
  const auto wanted = std::ranges::find(launches, true, &Launch::is_selected);
  if (wanted == launches.end()) return false;
  const std::string& symbol = wanted->kernel->name.mangled;
  if (!is_plain_symbol(symbol)) {
    say("cannot set a breakpoint on the symbol '{}'", symbol);
    return false;
  }
  if (const auto compilation = trace.kernels.compilations().source_of(wanted->kernel->event.image))
    save_sources(*compilation, trace.options.debug_sources);
  trace.channel.order(request, {Action::kStopDebugger}, binary::as_bytes(symbol + '\0'));
  return true;
}

// Holds the conversation of wire/watch.h, gives each Part its turns, and reports faults itself.
class Watcher final : public collect::Observer {
 public:
  explicit Watcher(TraceState& trace) : trace_(trace), options_(trace.options) {
    if (options_.hash) parts_.push_back(make_hashes(trace));
    if (options_.has_small_capture()) parts_.push_back(make_small_capture(trace));
    if (options_.shows_pointer_data()) parts_.push_back(make_pointer_values(trace));
    if (options_.shows_data()) parts_.push_back(std::make_unique<OperandValues>(trace));
    if (wire::PinnedArea* area = trace.channel.pinned()) scans_ = std::make_unique<ScanQueue>(*area);
    if (options_.checks_data()) parts_.push_back(make_finite_check(trace, scans_.get()));
    if (options_.check_bounds) parts_.push_back(make_bounds_check(trace, scans_.get()));
  }

  void watch_launch(const wire::WatchEvent& event, std::span<Launch> launches) override {
    if (options_.is_debugged() && event.moment == Moment::kBegin &&
        stop_debugger(trace_, launches, event.request))
      return;
    const bool is_replay = !launches.empty() && launches.front().is_in_graph();
    const Graph* graph = is_replay ? trace_.graphs.find(launches.front().graph.handle) : nullptr;
    WatchedCall call{event, {trace_.channel, event.request}, launches, graph};
    // The time that kspy itself takes must not make the log give up on the operator's outputs.
    if (!launches.empty() && launches.front().awaits_outputs())
      launches.front().origin.tensors->call->awaited_since_us = 0;
    if (event.moment == Moment::kBegin && event.status == 0) return answer_begin(call);
    if (event.moment == Moment::kBetweenParts) {
      tell(&Part::between_parts, call);
      return answer(call, call.wants_part ? Action::kRunPart : Action::kFollow);
    }
    for (Launch& launch : launches)
      launch.was_awaited = event.moment == Moment::kReadyAfter && event.status == 0;
    if (event.status == wire::kWaitTimedOut) tell(&Part::on_unwatched_work);
    const bool is_transfer = event.position == wire::kWatchedTransfer;
    if (event.status == 0 && event.moment != Moment::kEnd && (is_transfer || has_selected(launches))) {
      tell(event.moment == Moment::kReadyBefore ? &Part::before : &Part::after, call);
    } else if (event.status == wire::kNoTurn || (is_transfer && has_wait_failed(event))) {
      miss(call, describe_failure(event.status));
    } else if (event.status != 0 && has_selected(launches)) {
      fail(call);
    }
    answer(call, call.wants_part ? Action::kRunPart : next_after(event));
  }

  void watch_transfer(const wire::WatchEvent& event) override {
    event.moment == Moment::kFree ? answer_free(event) : watch_launch(event, {});
  }

  void watch_gemm(const wire::WatchEvent& event, const std::shared_ptr<Gemm>& gemm) override {
    DeviceReader device(trace_.channel, event.request);
    WatchedGemm& call = gemms_[event.tid];
    if (call.gemm != gemm) release(call);
    call.gemm = gemm;
    const Action action = gemm ? step_gemm(event, call, device) : Action::kProceed;
    device.conclude(action);
    if (action != Action::kProceed) return;
    if (gemm && event.moment == Moment::kBegin) gemm->skip("the product began before the selection did");
    release(call);
    gemms_.erase(event.tid);
  }

  // A GEMM's launches wait until its operands have been read.
  bool holds(const Launch& launch) override {
    const auto call = launch.gemm && launch.is_selected ? gemms_.find(launch.event.call.tid) : gemms_.end();
    if (call == gemms_.end() || call->second.gemm != launch.gemm) {
      tell(&Part::on_launch, launch);
      return false;
    }
    call->second.launches.push_back(launch);
    return true;
  }

  bool is_holding() const override {
    return !gemms_.empty() || std::ranges::any_of(parts_, &Part::is_holding);
  }

  void on_memory(const wire::MemoryEvent& event) override {
    for (const Buffer& buffer : trace_.buffers.changed()) {
      if (scans_ && buffer.is_freed && !buffer.is_tensor) scans_->note_free(buffer.range());
    }
    tell(&Part::on_memory, event);
  }

  void on_transfer(const BoundTransfer& transfer, const wire::Call& call, bool is_in_graph) override {
    tell(&Part::on_transfer, transfer, call, is_in_graph);
  }
  void on_texture(std::uint64_t handle) override { tell(&Part::on_texture, handle); }
  void on_blind_spot() override { tell(&Part::on_blind_spot); }
  void on_outputs() override { tell(&Part::on_outputs); }
  void on_flush() override { tell(&Part::on_flush); }

  void finish() override {
    for (auto& [thread, call] : std::exchange(gemms_, {})) {
      call.gemm->skip("the process ended inside the product");
      release(call);
    }
    tell(&Part::finish);
  }

  collect::Coverage scanned() const override {
    collect::Coverage total;
    tell(&Part::add_scanned, total);
    return total;
  }

  collect::Coverage guarded() const override {
    collect::Coverage total;
    tell(&Part::add_guarded, total);
    return total;
  }

 private:
  void tell(auto hook, auto&&... arguments) const {
    for (const std::unique_ptr<Part>& part : parts_) std::invoke(hook, *part, arguments...);
  }

  bool has_log() const { return trace_.log.sink().state() == log::SinkState::kOpen; }

  // `suspects` are the launches of the call that has failed, if it can be blamed.
  void note_fault(Launch& launch, std::int32_t status, std::span<const Launch> suspects = {}) {
    if (!fault_.empty() || !is_fault(status)) return;
    const auto error = static_cast<std::uint16_t>(status);
    fault_ = "the GPU has failed with " + collect::status_name(launch.event.call.api, error);
    if (launch.is_selected) launch.observe().is_cited = true;
    trace_.locator->on_watched_fault(error, launch.event.call.api, suspects);
  }

  void miss(WatchedCall& call, const std::string& reason) {
    call.skip(reason);
    tell(&Part::miss, call, reason);
  }

  // If the process ends before it asks again, only this tells a hang from a call that was loading its code.
  void answer(WatchedCall& call, Action action, const wire::Order& order = {}) const {
    call.device.conclude(action, order);
    if (!options_.sync) return;
    const Moment moment = call.event.moment;
    // The first part of a graph begins by instantiating them all.
    const bool awaits_part = action == Action::kRunPart && moment == Moment::kBetweenParts;
    const bool call_blocks = action == Action::kFollow && trace_.process.launches_block;
    std::optional<collect::SyncWait> wait;
    if (action == Action::kWait || awaits_part || call_blocks)
      wait = {.since_us = trace_.clock.present_us(),
              .is_for_kernel = call_blocks || moment != Moment::kBegin};
    for (Launch& launch : call.launches) launch.wait = wait;
  }

  void answer_free(const wire::WatchEvent& event) {
    DeviceReader device(trace_.channel, event.request);
    const auto jobs =
        scans_ ? scans_->in_way_of_free({event.stream, event.tid}) : std::vector<ScanQueue::Job*>();
    if (event.status == 0) return device.conclude(jobs.empty() ? Action::kProceed : Action::kWait);
    for (ScanQueue::Job* job : jobs) scans_->revoke(*job);
    for (ScanQueue::Job* job : jobs) {
      job->keeps_room = !device.revoke(job->offset);
      if (job->keeps_room) break;
    }
    device.conclude(Action::kProceed);
  }

  // Returns the wire::Order::scan_job.
  std::uint32_t plan_scans(WatchedCall& call) {
    CallScans scans(call, scans_ != nullptr);
    tell(&Part::plan_scans, call, scans);
    const std::shared_ptr<const ScanQueue::Job> job =
        scans.pieces.empty() ? nullptr : scans_->submit(call.launches.front().event.call, scans);
    tell(&Part::take_job, job);
    return job ? job->offset : wire::kNoScanJob;
  }

  void answer_begin(WatchedCall& call) {
    const Action action = begin(call);
    const bool is_scanned = options_.scans() && has_selected(call.launches) &&
                            !call.launches.front().is_graph_capture() && has_log();
    const bool is_news = options_.may_rest && note_kernels(call);
    const std::uint32_t observed = needs_all_operators()      ? wire::kAllLaunches
                                   : is_news && !is_far_off() ? wire::kLaunchesAfterNews
                                                              : 0;
    answer(call, action,
           {.scan_job = is_scanned ? plan_scans(call) : wire::kNoScanJob,
            .unwatched_until = unwatched_until(call),
            .observed_launches = observed});
    tell(&Part::catch_up);
    trace_.log.release_ready();
  }

  // Each launch takes at least one cell of the ring, so its position bounds how many have come since this
  // one.
  std::uint64_t unwatched_until(const WatchedCall& call) const {
    if (!options_.has_small_capture() || call.launches.empty()) return 0;
    // The other options go on describing launches that are not selected.
    if (trace_.filter.is_over() && options_.checks().empty() && !options_.memory) return wire::kForGood;
    std::uint64_t launches = std::min<std::uint64_t>(trace_.filter.launches_until_next(), UINT32_MAX);
    // Some launch must ask in time to end the rest.
    if (is_far_off()) launches -= kLeadUp;
    return call.event.position + (1 + launches) * wire::kCellBytes;
  }

  // Returns whether the call has a kernel that has not asked before. A kernel that has not come yet most
  // likely comes with other new ones.
  bool note_kernels(const WatchedCall& call) {
    if (call.launches.size() != 1 || call.graph != nullptr) return false;
    const Launch& launch = call.launches.front();
    if (launch.kernel->is_selected && trace_.filter.is_in_place(launch)) {
      has_met_kernel_ = true;
      needs_other_operators_ |= needs_other_operators(launch);
    }
    return asked_kernels_.insert(launch.kernel->event.handle).second;
  }

  // Every launch takes the selection nearer. Under --kernel that holds only until --seq begins.
  bool counts_all_launches() const {
    return options_.kernels.empty() || trace_.filter.next_seq() < options_.seq.first;
  }

  bool is_far_off() const {
    return options_.may_rest && counts_all_launches() && trace_.filter.launches_until_next() > kLeadUp;
  }

  // A selected launch needs its operator, which begins before kspy knows the kernel. The launches near a
  // selection by number ask ever more often. Those operators that have had a selected launch never rest.
  bool needs_all_operators() const {
    constexpr std::uint64_t kFewMatches = 16, kMatchesOfStep = 2000;
    if (!options_.may_rest || counts_all_launches()) return !is_far_off();
    const bool is_counting = options_.every > 1 || trace_.filter.selected() == 0;
    if (!is_counting) return needs_other_operators_;
    return (has_met_kernel_ || options_.seq.first > 0) &&
           trace_.filter.launches_until_next() < (needs_other_operators_ ? kMatchesOfStep : kFewMatches);
  }

  // Spares later launches the question, where that is sure to have the same answer.
  Action excuse(const WatchedCall& call) const {
    const collect::LaunchFilter& filter = trace_.filter;
    // A graph's nodes keep their layers, but take each replay's ranges and XLA's module.
    const auto may_be_selected = [&](const Launch& launch) {
      return launch.kernel->is_selected &&
             (call.graph == nullptr || launch.origin.hlo || filter.is_in_layer(launch));
    };
    if (filter.is_over()) return Action::kNeverAsk;
    // Any launch may be the one to ask when the operators must wake.
    if (is_far_off()) return Action::kProceed;
    if (std::ranges::none_of(call.launches, may_be_selected)) return Action::kNeverAsk;
    if (call.graph != nullptr || filter.is_in_place(call.launches.front())) return Action::kProceed;
    return filter.is_in_layer(call.launches.front()) ? Action::kNeverAskInRanges : Action::kNeverAskInLayer;
  }

  Action begin(WatchedCall& call) {
    // Nothing may be running during another call's turn, or its writes would be charged to that call.
    const Action unselected = options_.hash && !trace_.filter.is_over() ? Action::kWait : Action::kProceed;
    if (call.launches.empty()) return unselected;
    const Launch& first = call.launches.front();
    if (first.is_graph_capture() || !has_log()) return Action::kProceed;
    const bool has_collective = std::ranges::any_of(call.launches, is_collective);
    if (has_collective) tell(&Part::on_unwatched_work);
    if (!has_selected(call.launches)) {
      if (unselected == Action::kWait) return has_collective ? Action::kProceed : Action::kWait;
      if (options_.has_small_capture()) return excuse(call);
      const bool is_left_to_gemm = options_.gemm_only && !options_.sync;
      const bool is_never_selected = trace_.filter.is_over() || !first.kernel->is_selected;
      return is_never_selected || is_left_to_gemm ? Action::kNeverAsk : Action::kProceed;
    }
    if (!options_.sync && !options_.mirrors_memory() && !options_.shows_data() && options_.scans())
      return Action::kProceed;
    if (has_collective) {
      miss(call, "waiting for a collective could hang it");
      return Action::kProceed;
    }
    if (first.is_in_graph() && options_.shows_data())
      call.skip("data cannot be read between the kernels of a graph");
    const bool has_own_data = !first.is_in_graph() && !first.gemm;
    return options_.sync || options_.mirrors_memory() || has_own_data ? Action::kWait : Action::kProceed;
  }

  // A selected launch has failed, or one of the waits around it.
  void fail(WatchedCall& call) {
    const std::int32_t status = call.event.status;
    if (call.event.moment == Moment::kReadyBefore) {
      miss(call, "before it, " + describe_failure(status));
      note_fault(call.launches.front(), status);
    } else if (is_fault(status)) {
      // The wait reports the fault, or under CUDA_LAUNCH_BLOCKING the call itself.
      std::span<Launch> suspects = call.launches;
      if (call.event.moment == Moment::kReadyAfter) tell(&Part::narrow, suspects);
      // A selected launch is a part by itself.
      const bool is_alone = suspects.size() == 1 && suspects.front().is_selected && call.launches.size() > 1;
      for (Launch& launch : suspects) {
        launch.observe().fault = launch.is_in_graph() && !is_alone ? "graph" : "kernel";
        launch.observe().fault_status = static_cast<std::uint16_t>(status);
      }
      note_fault(suspects.front(), status, suspects);
      tell(&Part::miss, call, fault_);
    } else if (call.event.moment == Moment::kReadyAfter) {
      miss(call, describe_failure(status));
    } else {
      tell(&Part::on_refusal, call);
    }
  }

  // Only `c` has to be read beforehand. The rest waits until it is known that a kernel was selected.
  Action step_gemm(const wire::WatchEvent& event, WatchedGemm& call, DeviceReader& device) {
    Gemm& gemm = *call.gemm;
    if (event.moment == Moment::kBegin) {
      if (!trace_.filter.may_select_soon() || !has_log()) return Action::kProceed;
      return gemm.c ? Action::kWait : Action::kFollow;
    }
    if (event.moment == Moment::kEnd) {
      if (event.status != 0) gemm.skip(fmt::format("cuBLAS returned status {}", event.status));
      return !gemm.is_skipped && !call.launches.empty() ? Action::kWait : Action::kProceed;
    }
    if (event.status != 0) gemm.skip(describe_failure(event.status));
    if (event.moment == Moment::kReadyBefore) {
      if (event.status == 0 && gemm.c) tell(&Part::before_gemm, call, device);
      return Action::kFollow;
    }
    if (call.launches.empty()) return Action::kProceed;
    note_fault(call.launches.back(), event.status);
    if (event.status == 0) tell(&Part::after_gemm, call, device);
    return Action::kProceed;
  }

  void release(WatchedGemm& call) {
    const WatchedGemm finished = std::exchange(call, {});
    for (const Launch& launch : finished.launches) {
      tell(&Part::on_launch, launch);
      trace_.log.add(launch);
    }
  }

  TraceState& trace_;
  const collect::TraceOptions& options_;
  std::unique_ptr<ScanQueue> scans_;  // Null if the process has no pinned area.
  std::vector<std::unique_ptr<Part>> parts_;
  std::unordered_map<std::uint32_t, WatchedGemm> gemms_;  // By thread.
  std::string fault_;                                     // Why data is missing after the first.

  std::unordered_set<std::uint64_t> asked_kernels_;  // By handle.
  bool has_met_kernel_ = false;                      // One that may be selected some time.
  bool needs_other_operators_ = false;               // For a launch of that.
};

}  // namespace

void attach(collect::ProcessTrace& trace) { trace.attach<Watcher>(); }

}  // namespace kspy::watch
