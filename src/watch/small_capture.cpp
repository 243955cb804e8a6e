// --capture with a selection. Only the selected launches wait, and each becomes a step that brings its own
// memory: what it can reach, and little else.
#include "collect/order/uses.h"
#include "watch/capture.h"
#include "watch/graph_split.h"
#include "watch/reach.h"

namespace kspy::watch {
namespace {

constexpr const char* kHashRemedy = "--hash captures all memory";

std::uint64_t total_size(const std::vector<ByteRange>& ranges) {
  std::uint64_t total = 0;
  for (const ByteRange& range : ranges) total += range.size;
  return total;
}

void append(std::vector<ByteRange>& all, const std::vector<ByteRange>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

// Has a call stand for one of its graph's kernels, for as long as it lives.
class OneKernel {
 public:
  OneKernel(WatchedCall& call, std::size_t index)
      : call_(call),
        all_(std::exchange(call.launches, call.launches.subspan(index, 1))),
        graph_(std::exchange(call.graph, nullptr)) {}
  OneKernel(const OneKernel&) = delete;
  OneKernel& operator=(const OneKernel&) = delete;
  ~OneKernel() {
    call_.launches = all_;
    call_.graph = graph_;
  }

 private:
  WatchedCall& call_;
  std::span<Launch> all_;
  const Graph* graph_;
};

class SmallCapture final : public Part {
 public:
  explicit SmallCapture(TraceState& trace) : trace_(trace), capture_(std::in_place, trace, mirror_) {}

  void before(WatchedCall& call) override try {
    is_split_ = false;
    first_suspect_ = 0;
    end_of_suspects_ = SIZE_MAX;
    if (!capture_ || call.launches.empty()) return;
    if (call.graph == nullptr) return begin_step(call, nullptr);
    // CUDA would have this replay wait for the last, and its parts would not.
    const auto last = stream_by_graph_.find(call.graph->id);
    if (last != stream_by_graph_.end() && last->second != call.launches.front().event.call.stream)
      return take_whole_graph(call, "its last replay was on another stream");
    GraphSplit split = split_graph(call, trace_.options);
    if (!split.why_not.empty()) return take_whole_graph(call, split.why_not);
    parts_ = std::move(split.parts);
    call.wants_part = is_split_ = true;
  } catch (const CannotRead& error) {
    give_up(call, error.what());
  }

  void between_parts(WatchedCall& call) override try {
    const std::int32_t status = call.event.status;
    if (!capture_) return;
    if (call.graph == nullptr) throw CannotRead("a graph was destroyed while it ran");
    if (status == wire::kNotSplit) {
      is_split_ = false;
      return take_whole_graph(call,
                              "it has an event or the like, spans contexts, or the driver refused its parts");
    }
    // A part without a selected launch comes before one that is such a launch.
    const std::size_t end = parts_.front() ? *parts_.front() + 1 : parts_.at(1).value_or(0);
    if (status == 0) first_suspect_ = end;
    if (wire::is_fault(status)) end_of_suspects_ = end;
    if (const std::optional<std::size_t> ended = parts_.front()) {
      const OneKernel kernel(call, *ended);
      if (status == 0) end_step(call);
      if (wire::is_fault(status))
        end_in_fault(call,
                     collect::status_name(wire::Api::kCuGraphLaunch, static_cast<std::uint16_t>(status)));
    }
    if (status != 0) throw CannotRead("in a graph, " + describe_failure(status));
    parts_.pop_front();
    if (parts_.empty()) return;
    if (const std::optional<std::size_t> next = parts_.front()) {
      const Launch* previous = *next > 0 ? &call.launches[*next - 1] : nullptr;
      const OneKernel kernel(call, *next);
      begin_step(call, previous);
    }
    call.wants_part = true;
  } catch (const CannotRead& error) {
    give_up(call, error.what());
  }

  void narrow(std::span<Launch>& suspects) override {
    const std::size_t end = std::min(end_of_suspects_, suspects.size());
    if (is_split_ && first_suspect_ < end) suspects = suspects.subspan(first_suspect_, end - first_suspect_);
  }

  void after(WatchedCall& call) override try {
    if (call.launches.empty() || (capture_ && is_split_)) return;
    if (!reach_) throw CannotRead("its starting state is not known");
    if (call.graph == nullptr && call.launches.front().is_in_graph())
      throw CannotRead("a graph was destroyed while it ran");
    end_step(call);
  } catch (const CannotRead& error) {
    give_up(call, error.what());
  }

  void miss(WatchedCall& call, const std::string& reason) override try {
    if (reach_ && !fault_in(call).empty()) end_in_fault(call, fault_in(call));
    const auto collective = std::ranges::find_if(call.launches, is_collective);
    if (capture_ && collective != call.launches.end())
      capture_->add_obstacle(capture_->obstacle_of(*collective));
    if (!call.launches.empty() || call.event.status == wire::kNoTurn) give_up(call, reason);
  } catch (const CannotRead& error) {
    give_up(call, error.what());
  }

  void on_refusal(const WatchedCall& /*call*/) override { drop_step(); }

  void on_launch(const Launch& launch) override {
    const std::uint64_t stream = launch.event.call.stream;
    if (launch.is_graph_capture()) return;
    has_several_streams_ |= std::exchange(last_stream_, stream).value_or(stream) != stream;
    if (launch.gemm) gemm_by_thread_[launch.event.call.tid] = launch.gemm->id;
    if (launch.is_in_graph()) stream_by_graph_[launch.graph.id] = stream;
  }

  void on_memory(const wire::MemoryEvent& event) override {
    if (capture_ && event.change == wire::MemoryChange::kContextGone) capture_->forget_variables();
  }

  void on_texture(std::uint64_t handle) override {
    if (capture_) capture_->add_texture(handle);
  }

  void finish() override {
    if (capture_) capture_->finish();
  }

 private:
  void take_whole_graph(WatchedCall& call, std::string_view why) {
    collect::say_once("whole_graph",
                      fmt::format("the capture has all of graph {}, because {}", call.graph->id, why));
    begin_step(call, nullptr);
  }

  // `previous` is the kernel before these in their graph.
  void begin_step(WatchedCall& call, const Launch* previous) {
    drop_step();
    reach_.emplace(trace_.buffers, mirror_);
    for (const Launch& launch : call.launches) {
      const std::uint64_t last_gemm = previous == nullptr ? gemm_by_thread_[launch.event.call.tid]
                                      : previous->gemm    ? previous->gemm->id
                                                          : 0;
      if (!launch.kernel->uses && launch.has_arguments() && !collect::is_explained(launch))
        trace_.kernels.read_uses(*launch.kernel);
      reach_->add(launch, launch.gemm && launch.gemm->id != last_gemm);
      append(variables_, capture_->variables_of(*launch.kernel, call.device));
      previous = &launch;
    }
    if (call.graph != nullptr) {
      for (const collect::GraphNode& node : call.graph->nodes) reach_->add(node.transfer);
    }
    // Variables outlast a step, so the capture needs only their changes.
    variables_ = united(std::move(variables_));
    const std::vector<ByteRange> runs = mirror_.refresh(variables_, call.device, max_bytes()).runs;
    capture_->add_contents(join_runs(runs, trace_.buffers, {}), mirror_);
    reach_->add_pointers_in(variables_);
    reach_->follow(call.device, max_bytes());
    capture_->prepare(call);
    before_ = mirror_;
  }

  void end_step(WatchedCall& call) {
    std::vector<ByteRange> ranges = reach_->mirrored();
    append(ranges, variables_);
    const std::vector<ByteRange> runs = mirror_.refresh(ranges, call.device, max_bytes()).runs;
    const std::vector<ByteRange> changed = join_runs(runs, trace_.buffers, pointers_of(call.launches));
    describe_writes(changed, call, trace_.buffers, mirror_, true);

    record::Step step = capture_->step_of(call);
    if (const std::optional<std::uint64_t> address = reach_->find_change_outside(call.device)) {
      const std::string cause = fmt::format("memory changed near {:#x}, outside the tensors of {}", *address,
                                            call.launches.front().kernel->name.label);
      mark_unhashed(call.launches, cause);
      capture_->add_obstacle(fmt::format("{} ({})", cause, kHashRemedy));
    }
    std::vector<ByteRange> saved = add_inputs(call, runs, step);
    append(saved, variables_);
    saved = united(std::move(saved));
    // What follows a row is another tensor's.
    std::vector<ByteRange> checks;
    for (const ByteRange& start : capture_->checks_of(call.launches)) {
      if (const std::vector<ByteRange> parts = cut_down({start}, saved); !parts.empty())
        checks.push_back(parts.front());
    }
    capture_->add_step(std::move(step), cut_down(changed, saved), checks);
    drop_step();
  }

  void end_in_fault(WatchedCall& call, const std::string& error) {
    record::Step step = capture_->step_of(call);
    step.fault = error;
    add_inputs(call, {}, step);
    capture_->add_step(std::move(step));
    drop_step();
  }

  // A kernel may go beyond its tensor, so the rest of a buffer is saved too while the capture stays small.
  std::vector<Lead> widened_leads(std::uint64_t result_bytes) {
    std::vector<Lead> leads = reach_->leads();
    std::vector<ByteRange> tensors;
    tensors.reserve(leads.size());
    for (const Lead& lead : leads) tensors.push_back({lead.span.address, lead.tensor_bytes});
    spare_bytes_ += total_size(united(std::move(tensors)));
    spare_bytes_ -= std::min(spare_bytes_, result_bytes);
    const auto rest_of = [](const Lead& lead) { return lead.buffer.size - total_size(united(lead.used)); };
    std::ranges::stable_sort(leads, {}, rest_of);
    std::set<ByteRange> whole;
    for (Lead& lead : leads) {
      if (!whole.contains(lead.buffer.range())) {
        if (!lead.is_read_whole() || rest_of(lead) > spare_bytes_) continue;
        spare_bytes_ -= rest_of(lead);
        whole.insert(lead.buffer.range());
      }
      lead = {.buffer = lead.buffer, .tensor_bytes = lead.tensor_bytes};
    }
    return leads;
  }

  // A run of changes may bridge the gap between two rows of a view.
  std::vector<ByteRange> without_idle_gaps(const std::vector<ByteRange>& runs) const {
    RangeMap<bool> used;
    for (const Lead& lead : reach_->leads()) {
      for (const ByteRange& range : lead.used) used.assign(range.address, range.end(), true);
    }
    std::vector<ByteRange> kept;
    for (const ByteRange& run : runs) {
      for (const auto& [piece, is_used] : used.pieces(run)) {
        if (is_used || mirror_.hash_of(piece) != before_.hash_of(piece)) kept.push_back(piece);
      }
    }
    return kept;
  }

  // Writes the step's regions and what they held before it, and returns the ranges that this has saved.
  // `runs` are what the step has changed, and are saved wherever they lie.
  std::vector<ByteRange> add_inputs(const WatchedCall& call, const std::vector<ByteRange>& runs,
                                    record::Step& step) {
    std::vector<ByteRange> saved = without_idle_gaps(cut_down(runs, reach_->regions()));
    std::vector<ByteRange> regions = saved;
    std::set<std::string> lacking;
    const std::string& label = call.launches.front().kernel->name.label;
    const std::vector<std::uint64_t> pointers = pointers_of(call.launches);
    for (const Lead& lead : widened_leads(total_size(saved))) {
      const bool is_pointed_into = std::ranges::any_of(pointers, [&](std::uint64_t pointer) {
        return pointer != lead.buffer.address && lead.span.overlaps({pointer, 1});
      });
      const std::uint64_t likely_pool = std::uint64_t{1} << (is_pointed_into ? 22 : 30);
      if (lead.tensor_bytes == 0 && !lead.buffer.is_tensor && lead.span == lead.buffer.range() &&
          lead.span.size > likely_pool) {
        collect::say_once(
            "whole_pool",
            fmt::format(
                "the capture has all of an allocation of {} MB, because nothing says how much of it {} uses",
                lead.span.size / 1'000'000, label));
      }
      append(saved, lead.used);
      regions.push_back(lead.span);
      if (lead.used != std::vector{lead.buffer.range()}) {
        lacking.insert(fmt::format("the rest of a buffer in which its tensor lies ({})", kHashRemedy));
      } else if (has_several_streams_ && !lead.buffer.is_tensor) {
        lacking.insert("what other streams wrote meanwhile (--hash waits for them)");
      }
    }
    for (const Lead& lead : reach_->unreadable()) {
      if (!lead.is_stored) capture_->add_obstacle(label + " points to memory that its GPU cannot read");
      lacking.insert("memory that its GPU cannot read");
    }
    step.not_held.insert(step.not_held.end(), lacking.begin(), lacking.end());
    step.buffers.clear();
    for (const ByteRange& region : united(std::move(regions))) {
      capture_->add_region(region, {}, {}, dtype_behind_table(region, pointers));
      step.buffers.push_back(describe(region));
    }
    saved = united(std::move(saved));
    capture_->add_contents(saved, before_);
    return saved;
  }

  // No argument gives the type of a tensor that only a stored pointer leads to.
  std::string dtype_behind_table(ByteRange region, const std::vector<std::uint64_t>& pointers) const {
    const Buffer* buffer = trace_.buffers.find(region.address);
    const auto is_inside = [&](std::uint64_t pointer) { return region.overlaps({pointer, 1}); };
    if (buffer == nullptr || !buffer->is_tensor || std::ranges::any_of(pointers, is_inside)) return "";
    const std::optional<collect::SeenTensor> seen = trace_.tensors.tensor_at(region.address, *buffer);
    return seen ? seen->tensor.dtype : "";
  }

  void drop_step() {
    reach_.reset();
    variables_.clear();
    before_ = {};
  }

  void give_up(WatchedCall& call, const std::string& reason) {
    for (Launch& launch : call.launches) {
      if (launch.is_selected && !launch.observe().writes) mark_unhashed({&launch, 1}, reason);
    }
    if (capture_) capture_->cut(reason);
    capture_.reset();
    drop_step();
  }

  std::uint64_t max_bytes() const { return trace_.options.max_capture; }

  TraceState& trace_;
  MemoryMirror mirror_;
  std::optional<CaptureWriter> capture_;  // Empty once the capture has been cut.
  std::uint64_t spare_bytes_ = std::uint64_t{512} << 10;

  // Of the step that is under way.
  std::optional<Reach> reach_;
  std::vector<ByteRange> variables_;
  MemoryMirror before_;

  // Of the graph replay that is under way.
  bool is_split_ = false;
  GraphParts parts_;                                            // From the one that is running on.
  std::size_t first_suspect_ = 0, end_of_suspects_ = SIZE_MAX;  // Among its launches, should it fault.

  std::optional<std::uint64_t> last_stream_;
  bool has_several_streams_ = false;
  std::unordered_map<std::uint32_t, std::uint64_t> gemm_by_thread_, stream_by_graph_;  // The latest.
};

}  // namespace

std::unique_ptr<Part> make_small_capture(TraceState& trace) { return std::make_unique<SmallCapture>(trace); }

}  // namespace kspy::watch
