#include "collect/process_trace.h"

#include "base/messages.h"
#include "check/limits.h"
#include "collect/kernels/refusals.h"
#include "collect/status_names.h"
#include "wire/settings.h"

namespace kspy::collect {
namespace {

constexpr std::int64_t kPendingAfterUs = 100'000;

// For the events that fit the smallest slot, and so are always whole.
template <typename Event>
Event small(wire::Bytes bytes) {
  return wire::take<Event>(bytes).value();
}

// Unlike its id, a buffer's first use does not depend on the order of allocation.
void note_first_uses(const Launch& launch, const BufferMap& buffers) {
  for (const Binding& binding : launch.bindings) {
    if (binding.buffer.first_use != UINT64_MAX) continue;
    binding.buffer.first_use = launch.seq;
    if (const Buffer* buffer = buffers.find(launch.word_at(binding.offset))) buffer->first_use = launch.seq;
  }
  if (launch.kernel->is_selected) return;
  // A kernel that --kernel leaves out is not decoded, so any word may be a pointer.
  wire::Bytes bytes = launch.params;
  while (const auto word = wire::take<std::uint64_t>(bytes)) {
    if (const Buffer* buffer = buffers.find(*word))
      buffer->first_use = std::min(buffer->first_use, launch.seq);
  }
}

bool has_lost_memory(const BoundTransfer& transfer, const BufferMap& buffers) {
  const auto is_lost = [&](const wire::TransferSide& side, const std::optional<Buffer>& buffer) {
    return buffer && !buffer->is_graph_owned && !buffers.is_mapped(transfer.range_of(side));
  };
  return !transfer.is_empty() && (is_lost(transfer.destination, transfer.destination_buffer) ||
                                  is_lost(transfer.source, transfer.source_buffer));
}

bool was_refused(const wire::Event& event) {
  return event.state == wire::SlotState::kDone && event.status != 0;
}

// Each replay of a GEMM is a GEMM of its own.
class ReplayedGemms {
 public:
  std::shared_ptr<Gemm> of(const Gemm& captured, std::uint64_t& last_id) {
    std::shared_ptr<Gemm>& gemm = gemms_[&captured];
    if (!gemm) {
      gemm = std::make_shared<Gemm>(captured);
      gemm->id = ++last_id;
      gemm->skip("");
    }
    return gemm;
  }

 private:
  std::map<const Gemm*, std::shared_ptr<Gemm>> gemms_;
};

void count_wait(const Launch& launch, Coverage& coverage) {
  const Observation* seen = launch.observation.get();
  if (launch.was_awaited || (seen != nullptr && !seen->fault.empty())) return coverage.add_checked();
  if (!launch.is_selected) return coverage.add_unchecked("the filters or a pause left it out", {});
  std::string_view reason = launch.status != 0 ? "it failed" : "kspy was not watching";
  if (launch.status == wire::kStatusUnfinished) reason = "the process ended inside it";
  if (seen != nullptr && !seen->skipped.empty()) reason = seen->skipped;
  coverage.add_unchecked(reason, {fmt::format("launch {}, {}", launch.seq, launch.kernel->name.label)});
}

}  // namespace

void TraceState::add_notice(std::string_view kind, std::string_view message,
                            std::optional<record::Module> module) {
  if (!notices.emplace(message).second) return;
  say_once(kind, message);
  add(record::Notice{
      .kind = std::string(kind), .message = std::string(message), .module = std::move(module)});
}

void TraceState::prepare_records(const Launch& launch) {
  if (launch.kernel->definition.id == 0) kernels.prepare_record(launch, log.author());
  prepare_stack(launch);
}

void TraceState::prepare_stack(const Launch& launch) {
  if (launch.origin.stack && !launch.origin.stack->definition)
    origins.stacks().prepare_record(launch, log.author());
}

void TraceState::change_memory(const wire::MemoryEvent& event) {
  if (event.change == wire::MemoryChange::kContextGone) locator->on_context_gone(event.context);
  order ? order->change_memory(event) : buffers.apply(event);
  observer->on_memory(event);
  if (!records_memory()) return;
  for (const Buffer& buffer : buffers.changed()) {
    record::BufferChange change;
    change.seq = filter.next_seq();
    change.value = record::Address(buffer.address);
    change.buffer.emplace(buffer.describe(buffer.address)).freed = false;
    if (event.change == wire::MemoryChange::kFreeRefused) {
      add(record::FreeRefused{change});
    } else {
      buffer.is_freed ? add(record::Free{change}) : add(record::Alloc{change});
    }
  }
}

void TraceState::add_transfer(const BoundTransfer& transfer, const wire::Call& call,
                              const GraphPlace& graph) {
  observer->on_transfer(transfer, call, graph.id != 0);
  if (!records_memory() || call.capturing != 0) return;
  record::TransferCall record{{}, transfer.describe()};
  fill_call(record, call, graph);
  record.seq = filter.next_seq();
  if (record.graph) record.graph->node.reset();
  const std::int64_t time_us = clock.to_unix_us(call.ticks);
  transfer.is_memset() ? log.add(record::Memset{record}, time_us) : log.add(record::Copy{record}, time_us);
}

ProcessTrace::ProcessTrace(const ProcessInfo& process, const TraceOptions& options,
                           const Destination& destination, TickClock& clock, Channel& channel)
    : state_{.process = process,
             .options = options,
             .clock = clock,
             .channel = channel,
             .log = ProcessLog(process, options, destination.sink, clock.now_us()),
             .values = SavedFiles(destination.stores.values, *destination.sink),
             .kernels = KernelCatalog(options, {destination.stores.code, *destination.sink})},
      times_(process.pid) {
  state_.locator = std::make_unique<Locator>(state_, [this] {
    std::vector<const Launch*> launches;
    launches.reserve(open_calls_.size());
    for (const auto& [position, call] : open_calls_) launches.push_back(&call.launches.front());
    return launches;
  });
  if (options.check) state_.order = std::make_unique<OrderRecorder>(state_);
  if (options.paused) state_.add(record::Pause());
}

void ProcessTrace::on_lost_slot() {
  state_.log.add_lost();
  locator().streams().add_lost();
}

void ProcessTrace::on_event(const wire::Event& event) {
  using enum wire::EventKind;
  if (event.kind == kLaunch) return on_launch(event);
  if (event.state == wire::SlotState::kWriting) return on_lost_slot();
  wire::Bytes bytes = event.payload;
  switch (event.kind) {
    case kReturn: return on_return(small<wire::ReturnEvent>(bytes));
    case kLimits: return on_limits(bytes);
    case kWatch: return on_watch(small<wire::WatchEvent>(bytes));
    case kGraphLaunch: return on_replay(event);
    case kGraphNode: return on_graph_node(bytes);
    case kGraph: return on_graph(small<wire::GraphEvent>(bytes));
    case kGraphCapture: return graph_captures_.name_node(small<wire::GraphCaptureEvent>(bytes));
    case kKernel: return on_kernel(bytes);
    case kImageFile:
    case kImageLoader:
    case kImageBytes:
    case kImageTriton:
    case kImageGone: return state_.kernels.images().apply(event.kind, bytes);
    case kCompilation: return state_.kernels.compilations().add(small<wire::CompilationEvent>(bytes).image);
    case kMemory: return state_.change_memory(small<wire::MemoryEvent>(bytes));
    case kCall: return decode_call(bytes, state_);
    case kTransfer:
      if (const auto transfer = wire::take<wire::TransferEvent>(bytes))
        on_transfer({transfer->transfer, state_.buffers}, transfer->call, event.position);
      return;
    case kGemm:
      if (const auto gemm = wire::take<wire::GemmEvent>(bytes))
        gemm_by_thread_[gemm->tid] = std::make_shared<Gemm>(++last_gemm_id_, *gemm, state_.buffers);
      return;
    case kGemmEnd:
      if (const auto& gemm = gemm_by_thread_[small<wire::GemmEndEvent>(bytes).tid]) gemm->has_returned = true;
      return;
    case kStack: return state_.origins.stacks().define(bytes);
    case kOrigin: return state_.origins.apply(bytes);
    case kXlaText: return state_.origins.xla().add_text(bytes);
    case kXlaScope: return state_.origins.apply_xla_scope(bytes);
    case kXlaNode: return state_.origins.apply_xla_node(small<wire::XlaNodeEvent>(bytes));
    case kScope: return state_.tensors.enter(bytes);
    case kOutputs:
      state_.tensors.leave(bytes);
      if (state_.order) state_.order->release();
      return state_.observer->on_outputs();
    case kForward: return state_.tensors.note_forward(bytes);
    case kTensorName: return state_.tensors.add_name(bytes);
    case kWorkspace: return state_.tensors.add_workspace(small<wire::WorkspaceEvent>(bytes));
    case kTiming: return times_.apply(small<wire::TimingEvent>(bytes));
    case kCorrelation: return times_.claim(small<wire::CorrelationEvent>(bytes));
    case kNodeCopy: return times_.add_copy(small<wire::NodeCopyEvent>(bytes));
    case kTimes: return times_.add_times(bytes, state_.clock.unix_offset_ns());
    case kSteer: return on_steer(bytes);
    case kDriver: return on_driver(small<wire::DriverEvent>(bytes));
    case kLoadFailure: return on_load_failure(bytes);
    case kNotice: return on_notice(bytes);
    case kEdges: return on_edges(bytes);
    case kOrder: return state_.order ? state_.order->on_event(event) : void();
    case kWait:
    case kWaitEnd:
      if (state_.order) state_.order->on_event(event);
      [[fallthrough]];
    case kFault:
    case kStream:
    case kClosing: return locator().on_event(event);
    default: return on_lost_slot();
  }
}

// Sets all of `launch`. False if the bytes are no whole launch.
bool ProcessTrace::read_launch(wire::Bytes bytes, Launch& launch) const {
  const auto event = wire::take<wire::LaunchEvent>(bytes);
  if (!event || event->param_bytes > bytes.size()) return false;
  launch.clear();
  launch.event = *event;
  launch.kernel = state_.kernels.find(event->kernel);
  launch.params.assign(bytes.data(), bytes.data() + event->param_bytes);
  launch.attributes = read_launch_attributes(bytes.subspan(event->param_bytes), event->attribute_count);
  return true;
}

void ProcessTrace::bind(Launch& launch) const {
  if (launch.has_arguments())
    launch.kernel->arguments->bind(launch.arguments(), state_.buffers, launch.bindings);
}

void ProcessTrace::on_launch(const wire::Event& event) {
  if (event.state == wire::SlotState::kDone && event.status == wire::kStatusSuperseded) return;
  Launch& launch = launch_;
  if (!read_launch(event.payload, launch)) return on_lost_slot();
  const std::uint32_t tid = launch.event.call.tid;
  if (launch.has_flag(wire::kInGemm)) launch.gemm = gemm_by_thread_[tid];
  launch.time_us = state_.clock.to_unix_us(launch.event.call.ticks);
  launch.origin = state_.origins.of(tid);
  if (state_.options.tensors) launch.origin.tensors = state_.tensors.scope_of(tid);
  if (launch.origin.hlo) launch.origin = state_.origins.with_hlo(launch.origin);
  if (state_.options.time) times_.begin_call(tid);
  const auto earlier = superseded_.extract(tid);
  bind(launch);
  if (launch.origin.tensors) state_.tensors.recall(launch, !earlier.empty());
  if (earlier) {
    state_.filter.readmit(launch, earlier.mapped());
  } else {
    state_.filter.admit(launch);
  }
  if (launch.is_graph_capture()) {
    graph_captures_.add(launch);
  } else {
    note_first_uses(launch, state_.buffers);
    if (state_.options.locate) locator().streams().add(event, launch);
    if (!launch.is_selected && !state_.order) launch.bindings.clear();
  }
  submit(launch, event);
}

void ProcessTrace::submit(Launch& launch, const wire::Event& event, std::uint64_t cupti_node) {
  if (launch.kernel->may_launch_from_device && !mentioned_.contains("device_launch")) {
    add_blind_spot(
        "device_launch",
        "kernels marked may_launch_from_device can launch others from the GPU, which the host cannot see");
  }
  if (launch.is_selected) state_.prepare_records(launch);
  launch.read_us = state_.clock.attended_us();
  if (state_.options.time && launch.is_selected && !launch.is_graph_capture())
    launch.time = times_.expect(launch, cupti_node);
  if (event.state == wire::SlotState::kDetached) {
    open_calls_[event.position].launches.push_back(launch);
  } else {
    deliver(launch, event.state == wire::SlotState::kDone ? event.status : wire::kStatusUnfinished);
  }
  // GpuTimes stops waiting for a time once no launch holds it.
  launch.time = nullptr;
}

void ProcessTrace::deliver(Launch& launch, std::uint16_t status) {
  const bool has_faulted =
      launch.observation && launch.observation->fault_status != 0 && !launch.is_in_graph();
  launch.status = has_faulted ? launch.observation->fault_status : status;
  if (launch.wait) launch.wait->until_us = state_.seen_alive_us();
  if (state_.options.sync && !launch.is_graph_capture()) count_wait(launch, synced_);
  if (state_.order && !launch.is_in_graph() && (status == 0 || status == wire::kStatusUnfinished))
    state_.order->on_launch(launch);
  if (!state_.observer->holds(launch)) state_.log.add(launch);
}

void ProcessTrace::on_limits(wire::Bytes bytes) {
  const auto event = wire::take<wire::LimitsEvent>(bytes);
  const auto call = event ? open_calls_.find(event->position) : open_calls_.end();
  if (call == open_calls_.end()) return;
  Launch& launch = call->second.launches.front();
  launch.limits = read_limits(*event, *launch.kernel, state_.kernels.images());
  // The finding names its line, even if the filters leave it out.
  state_.prepare_stack(launch);
}

void ProcessTrace::on_return(const wire::ReturnEvent& event) {
  locator().streams().on_return(event.position, event.status);
  const auto call = open_calls_.extract(event.position);
  if (!call) return;
  for (Launch& launch : call.mapped().launches) {
    if (event.status == wire::kStatusSuperseded) {
      superseded_[launch.event.call.tid] = launch;
    } else {
      deliver(launch, event.status);
    }
  }
}

// Writes a `pending` record for each call that began by then.
void ProcessTrace::announce_open_calls(std::int64_t until_us, bool again) {
  for (auto& [position, call] : open_calls_) {
    if ((call.is_announced && !again) || call.launches.front().time_us > until_us) continue;
    const auto first = std::ranges::find(call.launches, true, &Launch::is_selected);
    // A captured launch has no `seq`, which a `pending` record needs, and no `launch` follows it.
    if (first != call.launches.end() && !first->is_graph_capture()) state_.log.add_pending(*first);
    call.is_announced = true;
  }
}

bool ProcessTrace::has_unfinished_launch() const {
  const auto has_selected = [](const auto& call) {
    return std::ranges::any_of(call.second.launches, &Launch::is_selected);
  };
  return std::ranges::any_of(open_calls_, has_selected) ||
         std::ranges::any_of(superseded_, [](const auto& call) { return call.second.is_selected; }) ||
         state_.observer->is_holding() || state_.log.awaits_outputs() || times_.awaits_any();
}

void ProcessTrace::on_watch(const wire::WatchEvent& event) {
  if (event.position == wire::kWatchedGemm)
    return state_.observer->watch_gemm(event, gemm_by_thread_[event.tid]);
  if (event.position == wire::kWatchedTransfer) return state_.observer->watch_transfer(event);
  if (event.moment == wire::Moment::kEnd)
    locator().streams().on_return(event.position, static_cast<std::uint16_t>(event.status));
  const auto call = open_calls_.find(event.position);
  state_.observer->watch_launch(event,
                                call != open_calls_.end() ? call->second.launches : std::span<Launch>());
}

void ProcessTrace::on_transfer(const BoundTransfer& transfer, const wire::Call& call, std::uint64_t position,
                               const GraphPlace& graph) {
  if (state_.options.locate && call.capturing == 0 && has_lost_memory(transfer, state_.buffers)) {
    locator().streams().add_stray_copy(
        position, {.event = {call}, .time_us = state_.clock.to_unix_us(call.ticks), .graph = graph});
  }
  if (state_.order && graph.id == 0) state_.order->on_transfer(transfer, call);
  state_.add_transfer(transfer, call, graph);
}

void ProcessTrace::on_replay(const wire::Event& event) {
  const auto replayed = small<wire::GraphLaunchEvent>(event.payload);
  const std::int64_t time_us = state_.clock.to_unix_us(replayed.call.ticks);
  if (state_.options.time) times_.begin_call(replayed.call.tid);
  Graph* graph = state_.graphs.find(replayed.graph);
  if (state_.options.locate && replayed.call.capturing == 0) locate_replay(graph, replayed, time_us, event);
  if (graph != nullptr && !graph->is_stale) return replay(*graph, replayed, time_us, event);
  if (!was_refused(event) && !filter().is_paused())
    add_blind_spot("unknown_graph", "a graph was replayed whose kernels kspy does not know");
}

void ProcessTrace::locate_replay(Graph* graph, const wire::GraphLaunchEvent& replayed, std::int64_t time_us,
                                 const wire::Event& event) {
  const bool is_known = graph != nullptr && !graph->is_stale;
  if (is_known) state_.graphs.begin_replay(*graph);
  const Launch shared{.event = {replayed.call},
                      .time_us = time_us,
                      .seq = filter().next_seq(),
                      .graph = graph != nullptr ? GraphPlace{graph->id, 0, graph->replays} : GraphPlace(),
                      .origin = state_.origins.of(replayed.call.tid)};
  locator().streams().add(
      event, shared, is_known ? state_.graphs.kernels_of(*graph) : std::make_shared<const GraphKernels>());
}

// Turns a graph replay into its launches, copies and memsets.
void ProcessTrace::replay(Graph& graph, const wire::GraphLaunchEvent& replayed, std::int64_t time_us,
                          const wire::Event& event) {
  using enum wire::NodeKind;
  const wire::Call& call = replayed.call;
  GraphPlace place{graph.id, 0, call.capturing == 0 ? graph.replays++ : graph.replays, replayed.graph};
  const Origin origin = state_.origins.of(call.tid);
  const bool times_all = state_.options.time && !filter().is_paused() &&
                         std::ranges::count(graph.nodes, kChild, &GraphNode::kind) > 0;
  state_.graphs.begin_replay(graph);
  OrderRecorder* order = call.capturing == 0 && !was_refused(event) ? state_.order.get() : nullptr;
  if (order != nullptr) order->begin_replay(replayed, place);
  const auto note_order = [order](const GraphNode& node, const Launch* launch) {
    if (order != nullptr) order->on_node(node, launch);
  };
  ReplayedGemms gemms;
  const GraphNode* outermost = graph.nodes.data();  // The node at hand, or the child graph that it is in.
  const auto replay_kernel = [&](const GraphNode& node) {
    Launch& launch = launch_ = node.launch;
    launch.event.call = call;
    launch.time_us = time_us;
    launch.graph = place;
    state_.origins.take_replay(launch.origin, origin, outermost->added_by);
    if (launch.gemm) launch.gemm = gemms.of(*launch.gemm, last_gemm_id_);
    if (graph.has_changed_buffers) state_.graphs.refresh(launch);
    state_.filter.admit(launch);
    note_order(node, &launch);
    if (times_all && !launch.is_selected) times_.expect(launch, node.cupti_node);
    submit(launch, event, node.cupti_node);
  };
  const auto replay_transfer = [&](const GraphNode& node) {
    BoundTransfer transfer = node.transfer;
    if (graph.has_changed_buffers) state_.graphs.refresh(transfer);
    note_order(node, nullptr);
    on_transfer(transfer, call, event.position, place);
  };
  for (const GraphNode& node : graph.nodes) {
    if (node.event.depth == 0) outermost = &node;
    if (node.kind() == kTransfer && node.is_enabled) replay_transfer(node);
    if (!node.has_number()) continue;
    if (node.kind() != kKernel) add_unseen_node(node.kind(), place);
    if (node.kind() == kKernel && node.is_enabled) replay_kernel(node);
    ++place.node;
  }
  if (order != nullptr) order->end_replay();
}

void ProcessTrace::add_unseen_node(wire::NodeKind kind, const GraphPlace& place) {
  if (filter().is_paused() || filter().has_counted_all()) return;
  if (kind == wire::NodeKind::kConditional) {
    add_blind_spot("conditional_node", "the GPU decides whether and how often this node's kernels run",
                   place);
  } else if (kind == wire::NodeKind::kOfUnknownType) {
    add_blind_spot("unknown_graph",
                   "a graph has a node of a type that kspy does not know, which may run kernels", place);
  } else {
    add_blind_spot("unknown_graph", "the driver did not describe this node", place);
  }
}

void ProcessTrace::on_graph_node(wire::Bytes bytes) {
  GraphNode node{wire::take<wire::GraphNodeEvent>(bytes).value()};
  const std::uint64_t cupti_node = times_.take_node_id(node.event.node);
  node.cupti_node = node.event.depth == 0 ? cupti_node : 0;
  if (node.event.depth == 0) node.added_by = state_.origins.xla().take_node(node.event.node);
  if (node.kind() == wire::NodeKind::kTransfer) {
    node.transfer = {wire::take<wire::Transfer>(bytes).value_or(wire::Transfer()), state_.buffers};
  } else if (node.kind() == wire::NodeKind::kKernel) {
    if (!read_launch(bytes, node.launch)) {
      node.event.kind = wire::NodeKind::kUnreadable;
    } else if (!graph_captures_.recall(node.launch, node.event.node)) {
      bind(node.launch);
    }
  }
  state_.graphs.stage(std::move(node));
}

void ProcessTrace::on_graph(const wire::GraphEvent& event) {
  state_.graphs.apply(event);
  if (state_.order) state_.order->on_graph(event);
  const Graph* graph = state_.graphs.find(event.graph);
  if (graph == nullptr || event.device_launchable == 0) return;
  add_blind_spot("device_graph",
                 fmt::format("graph {} can be launched from the GPU, which the host cannot see", graph->id));
}

void ProcessTrace::on_kernel(wire::Bytes bytes) {
  if (const auto check = state_.kernels.define(bytes, state_.channel)) state_.add(*check);
  if (const auto event = wire::take<wire::KernelEvent>(bytes))
    kernel_matches_.note(state_.options, state_.kernels.find(event->id)->name);
  if (const std::string misfit = state_.kernels.take_misfit(); !misfit.empty())
    state_.add_notice("layouts", misfit);
  if (const std::string why = state_.kernels.take_triton_notice(); !why.empty())
    state_.add_notice("triton", why);
}

void ProcessTrace::on_steer(wire::Bytes bytes) {
  const wire::SteerEvent event = wire::take<wire::SteerEvent>(bytes).value();
  const std::int64_t time_us = state_.clock.to_unix_us(event.ticks);
  if (event.action != wire::Steering::kMark)
    return set_paused(event.action == wire::Steering::kPause, time_us);
  const std::string name(binary::as_text(bytes).substr(0, event.name_size));
  state_.log.add(record::Mark{{.seq = filter().next_seq()}, event.tid, name}, time_us);
}

void ProcessTrace::set_paused(bool paused, std::int64_t time_us) {
  if (paused == filter().is_paused()) return;
  state_.filter.set_paused(paused);
  const record::Between place{.seq = filter().next_seq()};
  paused ? state_.log.add(record::Pause{place}, time_us) : state_.log.add(record::Resume{place}, time_us);
}

void ProcessTrace::set_paused(bool paused) {
  set_paused(paused, state_.clock.now_us());
  state_.log.flush(state_.clock.now_us(), state_.clock.attended_us());
}

void ProcessTrace::on_driver(const wire::DriverEvent& event) {
  const std::string status =
      status_name(wire::Api::kCuLaunchKernel, static_cast<std::uint16_t>(event.init_status));
  if (event.init_status != 0) driver_failure_ = status;
  state_.add(record::Driver{.status = status, .cuda = wire::cuda_version_name(event.version)});
}

void ProcessTrace::on_load_failure(wire::Bytes bytes) {
  const std::optional<record::Module> module = read_load_failure(bytes, state_.kernels.images());
  if (!module) return;
  const std::string message = check::describe_load_failure(*module);
  if (first_blind_spot_.empty()) first_blind_spot_ = message;
  state_.add_notice("load_failure", message, module);
}

void ProcessTrace::on_notice(wire::Bytes bytes) {
  const wire::NoticeEvent event = wire::take<wire::NoticeEvent>(bytes).value();
  const std::string text(binary::as_text(bytes));
  const std::string kind = text.substr(0, event.kind_size);
  const std::string message = text.substr(kind.size(), event.message_size);
  if (event.is_blind_spot == 0) return state_.add_notice(kind, message);
  say_blind_spot(kind, message);
  add_blind_spot(kind, message);
}

void ProcessTrace::add_blind_spot(std::string_view kind, std::string_view message, const GraphPlace& graph) {
  state_.observer->on_blind_spot();
  if (first_blind_spot_.empty()) first_blind_spot_ = message;
  if (!mentioned_.contains(kind)) say_blind_spot(kind, message);
  // A flight recorder has no room for the same news at every graph replay.
  if (!mentioned_.emplace(kind).second && state_.options.last > 0 && !mentioned_.emplace(message).second)
    return;
  record::BlindSpot spot{{.kind = std::string(kind), .message = std::string(message)}};
  if (graph.id != 0) spot.graph = {graph.id, graph.replay, graph.node};
  state_.add(std::move(spot));
}

void ProcessTrace::flush() {
  if (state_.order) state_.order->release(state_.clock.attended_us() - kLongestOperatorUs);
  state_.observer->on_flush();
  if (const std::string& first = state_.tensors.first_unreadable(); !first.empty()) {
    state_.add_notice(
        "tensors",
        "--tensors cannot describe sparse, nested, quantized or meta tensors, or a subclass that "
        "wraps others. Those have less detail. The first: " +
            first);
  }
  for (const std::string& cause : state_.kernels.images().take_failures()) {
    state_.add_notice("image_lost",
                      cause + ". Some kernels lack the types and the code that it would have given");
  }
  // While records are held back, a call is announced in the next dump.
  if (!state_.log.is_holding()) announce_open_calls(state_.clock.now_us() - kPendingAfterUs, false);
  state_.log.flush(state_.clock.now_us(), state_.clock.attended_us());
}

void ProcessTrace::release_held(std::string_view why_untimed) {
  if (state_.order) state_.order->release(INT64_MAX);
  state_.log.release_last();
  announce_open_calls(INT64_MAX, state_.options.last > 0);
  state_.log.release_untimed(why_untimed);
}

void ProcessTrace::on_edges(wire::Bytes bytes) {
  const auto event = wire::take<wire::EdgesEvent>(bytes).value();
  NodeEdges edges{event.node};
  for (bytes = wire::take_part(bytes, event.count * sizeof event.node); !bytes.empty();)
    edges.dependencies.push_back(wire::take<std::uint64_t>(bytes).value());
  if (state_.order) state_.order->on_edges(event, edges.dependencies);
  if (state_.options.has_small_capture()) state_.graphs.stage_edges(event.graph, std::move(edges));
}

void ProcessTrace::write_coverage(bool is_last) {
  const auto add = [&](record::Coverage coverage) {
    state_.log.add_fact(state_.log.author().sign(coverage, state_.clock.now_us()), is_last);
  };
  const auto write = [&](const Coverage& coverage, std::string_view option) {
    add(coverage.as_record(option));
  };
  if (state_.options.check) add(state_.log.order_coverage());
  if (state_.options.locate) write(locator().streams().coverage(), check::kLocateOption);
  if (state_.options.sync) write(synced_, check::kSyncOption);
  if (state_.options.check_finite) write(state_.observer->scanned(), check::kFiniteOption);
  if (state_.options.check_infinities) write(state_.observer->scanned(), check::kInfinityOption);
  if (state_.options.check_bounds) write(state_.observer->guarded(), check::kBoundsOption);
}

void ProcessTrace::dump(std::string_view why_untimed) {
  state_.observer->on_flush();
  release_held(why_untimed);
  locator().dump();
  write_coverage(false);
  state_.log.dump();
}

Outcome ProcessTrace::finish(std::optional<Ending> ending) {
  const bool has_ended = ending == Ending::kExit || ending == Ending::kGone;
  // A program whose reader has gone runs on, and a long kernel of its is no hang.
  if (ending || sink().state() != log::SinkState::kBroken)
    locator().finish(has_ended, ending == Ending::kExit);
  if (has_ended) {
    for (auto& [thread, launch] : std::exchange(superseded_, {})) deliver(launch, wire::kStatusUnfinished);
    while (!open_calls_.empty()) on_return({open_calls_.begin()->first, wire::kStatusUnfinished});
  }
  state_.observer->finish();
  release_held("the trace ended before its time had come");
  write_coverage(true);
  state_.log.end(ending, state_.clock.now_us());
  return {.counts = state_.log.counts(),
          .recorded_by_label = state_.log.recorded_by_label(),
          .driver_failure = driver_failure_,
          .scanned = state_.observer->scanned(),
          .guarded = state_.observer->guarded(),
          .ordered = Coverage::of(state_.log.order_coverage()),
          .findings = state_.log.findings(),
          .has_operators = state_.origins.has_seen_operators(),
          .range_names = state_.origins.range_names(),
          .layers = state_.filter.layers(),
          .kernel_matches = kernel_matches_,
          .is_cut_short = !ending || ending == Ending::kDamaged,
          .blind_spot = first_blind_spot_};
}

}  // namespace kspy::collect
