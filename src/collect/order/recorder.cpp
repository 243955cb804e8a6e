#include "collect/order/recorder.h"

#include "collect/process_trace.h"
#include "collect/status_names.h"
#include "collect/tensors/values.h"

namespace kspy::collect {
namespace {

using record::Sync;
using record::Work;

constexpr std::size_t kMaxQueued = 20'000;
// A thread that is cancelled in a wait is never seen to leave it.
constexpr std::size_t kMaxOpenWaits = 4096;

bool is_asynchronous(const wire::WaitEvent& wait) {
  return wait.function.text().find("Async") != std::string_view::npos;
}

bool is_pageable(const wire::TransferSide& side, const std::optional<Buffer>& buffer) {
  return side.is_host != 0 && !buffer;
}

bool is_on_host(const wire::TransferSide& side, const std::optional<Buffer>& buffer) {
  return side.is_host != 0 || (buffer && buffer->is_host());
}

// A call that stands for all devices.
wire::WaitEvent for_all_streams(wire::WaitEvent call) {
  call.call.stream = wire::kUnknownStream;
  call.call.device = wire::kUnknownDevice;
  call.call.stream_kind = wire::StreamKind::kUnknown;
  return call;
}

Work work_of(const Uses& uses) {
  Work work;
  work.skipped = uses.skipped;
  work.continues_op = uses.continues_op;
  work.polls = uses.polls;
  work.signals = uses.signals;
  return work;
}

}  // namespace

template <typename... Arguments>
void OrderRecorder::post(const std::shared_ptr<OperatorCall>& call,
                         void (OrderRecorder::*write)(const Arguments&...),
                         const std::type_identity_t<Arguments>&... arguments) {
  if (queue_.empty() && !(call && call->is_open)) return (this->*write)(arguments...);
  queue_.push_back({call, trace_.clock.attended_us(), [=, this] { (this->*write)(arguments...); }});
  if (queue_.size() > kMaxQueued) release();
}

void OrderRecorder::release(std::int64_t waited_since_us) {
  for (; !queue_.empty(); queue_.pop_front()) {
    const Waiting& first = queue_.front();
    if (first.call && first.call->is_open && first.since_us > waited_since_us && queue_.size() <= kMaxQueued)
      return;
    first.write();
  }
}

const StackDefinition& OrderRecorder::define(const std::shared_ptr<Stack>& stack, const Launch* launch) {
  if (!stack->definition)
    trace_.prepare_stack(launch != nullptr ? *launch
                                           : Launch{.time_us = trace_.clock.now_us(), .origin = {stack}});
  trace_.log.define_for_checks(stack->definition, trace_.writes_order());
  return *stack->definition;
}

std::optional<record::Site> OrderRecorder::site_of(const std::shared_ptr<Stack>& stack) {
  if (!stack) return std::nullopt;
  const StackDefinition& definition = define(stack);
  return record::Site{definition.caller, definition.id};
}

void OrderRecorder::fill(record::Ordered& record, const wire::Call& call, const std::shared_ptr<Stack>& stack,
                         const Launch* launch) {
  constexpr std::array<std::string_view, 4> kKinds = {
      "", record::Ordered::kLegacy, record::Ordered::kBlocking, record::Ordered::kNonBlocking};
  const std::optional<record::GraphPlace> graph = record.graph;
  fill_call(record, call, {});
  record.graph = graph;
  record.serial = serial_++;
  record.stream_kind = kKinds[static_cast<std::size_t>(call.stream_kind) % kKinds.size()];
  if (!stack) return;
  const StackDefinition& definition = define(stack, launch);
  record.caller = definition.caller;
  record.stack_id = definition.id;
}

void OrderRecorder::add_uses(Work& work, std::vector<BoundUse> uses) {
  work.uses.reserve(uses.size());
  for (BoundUse& use : uses) {
    Buffer& buffer = use.bound;
    // A graph that frees its own memory allocates it again for each replay.
    buffer.is_freed &= !(buffer.is_graph_owned && work.graph);
    use.buffer = buffer.describe(std::max(use.address(), buffer.address));
    if (buffer.is_freed && buffer.lifetime) {
      use.allocated_by = site_of(buffer.lifetime->allocated_by);
      use.freed_by = site_of(buffer.lifetime->freed_by);
    }
    const Buffer* owner = buffer.is_freed && work.graph ? trace_.buffers.find(use.address()) : nullptr;
    if (owner != nullptr && !owner->is_freed && owner->id > buffer.id && owner->lifetime)
      use.reused_by = site_of(owner->lifetime->allocated_by).value_or(record::Site());
    work.uses.push_back(std::move(use));
  }
}

void OrderRecorder::write_work(const Work& given, const Launch& launch) {
  Work work = given;
  fill(work, launch.event.call, launch.origin.stack, &launch);
  work.api = api_name(launch.event.call.api);
  work.seq = launch.seq;
  work.label = launch.kernel->name.label;
  if (launch.origin.tensors) work.layer = launch.origin.tensors->layer;
  trace_.log.add_order(trace_.log.author().sign(work, launch.time_us), trace_.writes_order(), &launch);
}

void OrderRecorder::write_launch(const Launch& launch) {
  Uses uses = uses_of(launch, launch.event.call.stream, trace_.buffers);
  Work work = work_of(uses);
  work.is_new_kernel = !std::exchange(launch.kernel->has_run, true);
  add_uses(work, std::move(uses.known));
  write_work(work, launch);
}

template <typename Record>
void OrderRecorder::write_call(const Record& given, const wire::WaitEvent& call,
                               const std::shared_ptr<Stack>& stack) {
  Record record = given;
  fill(record, call.call, stack);
  record.api = call.function.text();
  if constexpr (std::is_same_v<Record, Work>) record.label = record.is_on_host ? record.api : record.label;
  record.op = call.op.text();
  trace_.log.add_order(trace_.log.author().sign(record, trace_.clock.exact_unix_us(call.call.ticks)),
                       trace_.writes_order());
}

// The module may be gone by the time that the launch is written.
void OrderRecorder::read_code(const Launch& launch) {
  if (!launch.kernel->uses && launch.has_arguments() && !is_explained(launch))
    trace_.kernels.read_uses(*launch.kernel);
}

// An operator is known only from its first launch on, but a library may begin with copies on streams of its
// own.
void OrderRecorder::note_early_copy(const wire::WaitEvent& copy) {
  if (copy.op.text().empty()) return;
  if (early_copies_.size() >= kMaxOpenWaits) early_copies_.clear();
  EarlyCopies& known = early_copies_[copy.call.tid];
  const std::shared_ptr<Stack> stack = trace_.origins.stack_of(copy.call.tid, copy.stack);
  known = {stack, known.stack == stack && known.stream != copy.call.stream ? wire::kUnknownStream
                                                                           : copy.call.stream};
}

void OrderRecorder::note_first_stream(const Launch& launch) {
  const auto copies = early_copies_.extract(launch.event.call.tid);
  OperatorCall* call = launch.origin.tensors ? launch.origin.tensors->call.get() : nullptr;
  if (call == nullptr || call->stream) return;
  call->stream = launch.event.call.stream;
  if (copies && copies.mapped().stack == launch.origin.stack && copies.mapped().stream != call->stream)
    call->stream = call->first_lane = copies.mapped().stream;
}

void OrderRecorder::on_launch(const Launch& launch) {
  read_code(launch);
  note_first_stream(launch);
  if (launch.is_graph_capture()) return void(launch.kernel->has_run = true);
  devices_.insert(launch.event.call.device);
  const std::shared_ptr<OperatorCall> call = launch.origin.tensors ? launch.origin.tensors->call : nullptr;
  std::optional<std::vector<Binding>> bindings = better_bindings_of(launch, trace_.buffers);
  if (!bindings) return post(call, &OrderRecorder::write_launch, launch);
  Launch suspect = launch;
  suspect.bindings = std::move(*bindings);
  post(call, &OrderRecorder::write_launch, suspect);
}

void OrderRecorder::post_sync(const wire::WaitEvent& call, std::string_view action,
                              std::optional<std::uint64_t> wait_ns) {
  Sync sync;
  sync.action = action;
  sync.wait_ns = wait_ns;
  if (call.awaited == wire::Awaited::kEvent) sync.event = record::Address(call.handle);
  post(nullptr, &OrderRecorder::write_call<Sync>, sync, call,
       trace_.origins.stack_of(call.call.tid, call.stack));
}

// The waits are those of "API synchronization behavior", in CUDA's reference.
std::vector<BoundUse> OrderRecorder::uses_of_copy(const BoundTransfer& transfer,
                                                  const wire::Call& call) const {
  std::vector<BoundUse> uses = uses_of(transfer).known;
  const OperatorCall* op = trace_.tensors.open_call(call.tid);
  for (BoundUse& use : uses) {
    const std::optional<SeenTensor> seen = trace_.tensors.tensor_at(use.address(), use.bound);
    if (seen && seen->range == ByteRange{use.address(), use.size}) {
      use.name = name_of(*seen);
      use.is_pytorchs = true;
    }
    // The operator's launches have claimed all of its tensors for their own stream.
    if (op != nullptr && op->stream.value_or(call.stream) != call.stream) use.extent = record::Use::kMaybe;
  }
  return uses;
}

void OrderRecorder::on_transfer(const BoundTransfer& transfer, const wire::Call& call) {
  const auto open = waits_.find(call.tid);
  if (open == waits_.end()) return;
  const wire::WaitEvent& wait = open->second;
  devices_.insert(call.device);
  note_early_copy(wait);
  const bool is_copy = !transfer.is_memset(), is_blocking = !is_asynchronous(wait);
  const bool is_to_host = is_on_host(transfer.destination, transfer.destination_buffer);
  const bool is_from_host = is_copy && is_on_host(transfer.source, transfer.source_buffer);
  const bool is_to_pageable = is_pageable(transfer.destination, transfer.destination_buffer);
  const bool is_staged = !is_to_host && is_pageable(transfer.source, transfer.source_buffer);
  // A copy between two GPUs waits for both, and both wait for it.
  const bool may_be_between_gpus = is_copy && !is_to_host && !is_from_host &&
                                   (devices_.size() > 1 || wait.function.text().ends_with("Peer"));
  Work work;
  work.label = transfer.kind();
  if (is_copy && is_to_host) work.transfer = Work::kToHost;
  if (is_staged) work.transfer = Work::kFromPageable;
  if ((is_blocking && is_copy && (is_to_host || is_from_host)) || is_staged || is_to_pageable)
    work.wait_ns = nanoseconds_between(wait.call.ticks, call.ticks);
  // The host can spin on one word of pinned memory. Under PyTorch, kspy would see it do so.
  work.signals = is_to_host && transfer.destination_buffer && wait.op.text().empty() &&
                 transfer.range_of(transfer.destination).size <= sizeof(std::uint64_t);
  add_uses(work, uses_of_copy(transfer, call));
  if (is_blocking && (may_be_between_gpus || is_staged))
    post_sync(is_staged ? wait : for_all_streams(wait), Sync::kSynchronize);
  post(nullptr, &OrderRecorder::write_call<Work>, work, wait, trace_.origins.stack_of(call.tid, wait.stack));
  if (is_blocking ? may_be_between_gpus || is_to_host || (is_from_host && !is_staged)
                  : is_to_pageable || (is_to_host && is_from_host))
    post_sync(wait, Sync::kSynchronize);
}

std::uint64_t OrderRecorder::nanoseconds_between(std::uint64_t first_ticks, std::uint64_t last_ticks) const {
  const std::int64_t first_us = trace_.clock.exact_unix_us(first_ticks),
                     last_us = trace_.clock.exact_unix_us(last_ticks);
  return last_us > first_us ? (static_cast<std::uint64_t>(last_us) - static_cast<std::uint64_t>(first_us)) %
                                  (std::uint64_t{1} << 40) * 1000
                            : 0;
}

void OrderRecorder::on_wait_end(const wire::WaitEndEvent& event) {
  const auto ended = waits_.extract(event.tid);
  if (!ended || event.status != 0 || ended.mapped().awaited == wire::Awaited::kTransfer) return;
  post_sync(ended.mapped(), Sync::kSynchronize, nanoseconds_between(ended.mapped().call.ticks, event.ticks));
}

void OrderRecorder::post_host_work(const wire::WaitEvent& call, std::vector<BoundUse> uses) {
  if (uses.empty()) return;
  Work work;
  work.is_on_host = true;
  add_uses(work, std::move(uses));
  post(nullptr, &OrderRecorder::write_call<Work>, work, call,
       trace_.origins.stack_of(call.call.tid, call.stack));
}

void OrderRecorder::on_host_operator(const wire::OrderEvent& event, wire::Bytes tensors) {
  std::vector<BoundUse> uses;
  const auto add = [&](wire::Bytes bytes, std::string_view access) {
    ValueReader reader(bytes, trace_.buffers, 0);
    while (!reader.is_done()) reader.next(access);
    for (const SeenTensor& tensor : reader.tensors) {
      if (std::optional<BoundUse> use = pinned_use_of(tensor, trace_.buffers))
        uses.push_back(std::move(*use));
    }
  };
  add(wire::take_part(tensors, event.handle * sizeof(std::int64_t)), record::Argument::kWrite);
  const std::size_t read_words = wire::take<std::size_t>(tensors).value_or(0);
  add(wire::take_part(tensors, read_words * sizeof(std::int64_t)), record::Argument::kRead);
  post_host_work({.call = event.call, .stack = event.stack, .function = event.function}, std::move(uses));
}

void OrderRecorder::on_order(const wire::OrderEvent& event) {
  using enum wire::OrderCall;
  const bool has_event =
      event.order == kRecordEvent || event.order == kWaitEvent || event.order == kEventDone;
  const wire::WaitEvent call{.call = event.call,
                             .handle = event.handle,
                             .function = event.function,
                             .awaited = has_event ? wire::Awaited::kEvent : wire::Awaited::kStream};
  if (event.order != kAllocate && event.order != kFree) {
    return post_sync(call, event.order == kRecordEvent  ? Sync::kRecordEvent
                           : event.order == kWaitEvent  ? Sync::kWaitEvent
                           : event.order == kWaitUnseen ? Sync::kWaitUnseen
                           : event.order == kSignal     ? Sync::kSignal
                                                        : Sync::kSynchronize);
  }
  const Buffer* buffer = trace_.buffers.find_allocation(event.handle);
  if (buffer == nullptr || !buffer->lifetime || buffer->address != event.handle) return;
  if (event.order == kAllocate) buffer->lifetime->is_stream_ordered = true;
  Work work;
  work.label = event.order == kAllocate ? Work::kAllocation : Work::kFree;
  add_uses(work, {write_of(*buffer)});
  post(nullptr, &OrderRecorder::write_call<Work>, work, call,
       event.order == kAllocate ? buffer->lifetime->allocated_by
                                : trace_.origins.stack_of(event.call.tid, event.stack));
}

void OrderRecorder::on_event(const wire::Event& event) {
  using enum wire::EventKind;
  wire::Bytes bytes = event.payload;
  if (event.kind == kWaitEnd) return on_wait_end(wire::take<wire::WaitEndEvent>(bytes).value());
  if (event.kind == kOrder) {
    if (const auto order = wire::take<wire::OrderEvent>(bytes))
      order->order == wire::OrderCall::kHostUse ? on_host_operator(*order, bytes) : on_order(*order);
  } else if (const auto wait = wire::take<wire::WaitEvent>(bytes);
             wait && event.kind == kWait && waits_.size() < kMaxOpenWaits) {
    // A free waits for all streams, unless the memory is from a stream-ordered pool.
    const Buffer* freed = trace_.buffers.find_allocation(wait->handle);
    const bool is_from_pool = freed != nullptr && freed->lifetime && freed->lifetime->is_stream_ordered;
    if (wait->awaited == wire::Awaited::kFree) {
      if (is_asynchronous(*wait) || wait->handle == 0) return;
      if (is_from_pool) return post_host_work(*wait, {write_of(*freed)});
    }
    waits_[wait->call.tid] = *wait;
  }
}

void OrderRecorder::change_memory(const wire::MemoryEvent& event) {
  using enum wire::MemoryChange;
  std::shared_ptr<Stack> stack = trace_.origins.stack_of(event.tid, event.stack);
  if (event.change != kFreed && event.change != kTensorFreed && event.change != kUnmapped) {
    trace_.buffers.apply(event, std::make_shared<Lifetime>(Lifetime{std::move(stack)}));
  } else {
    trace_.buffers.apply(event);
    for (const Buffer& buffer : trace_.buffers.changed()) {
      if (buffer.lifetime) buffer.lifetime->freed_by = stack;
    }
  }
}

void OrderRecorder::on_graph(const wire::GraphEvent& event) {
  if (event.change == wire::GraphChange::kInstantiated) {
    graphs_[event.graph] = {std::move(staged_[event.graph])};
    staged_.erase(event.graph);
  } else if (event.change == wire::GraphChange::kDestroyed) {
    graphs_.erase(event.graph);
  } else if (const auto graph = graphs_.find(event.graph); graph != graphs_.end()) {
    graph->second.uses.clear();
  }
}

void OrderRecorder::begin_replay(const wire::GraphLaunchEvent& replay, const GraphPlace& place) {
  replay_ = {replay.call, place, &graphs_[replay.graph], trace_.origins.of(replay.call.tid).stack};
  if (replay_.order->branches.waits_outside()) post_sync(call_of_replay(), Sync::kWaitUnseen);
}

wire::WaitEvent OrderRecorder::call_of_replay() const {
  return {.call = replay_.call, .function = wire::FunctionName::of(api_name(wire::Api::kCuGraphLaunch))};
}

void OrderRecorder::on_node(const GraphNode& node, const Launch* launch) {
  Branches::Place place = replay_.order->branches.place_of(node.event.node);
  const auto [known, is_new] = replay_.order->uses.try_emplace(&node);
  if (is_new && launch != nullptr) {
    // XLA's nodes have their origin only in a replay.
    const Launch& captured = launch->origin.hlo ? *launch : node.launch;
    read_code(captured);
    known->second = uses_of(captured, place.branch, trace_.buffers);
  } else if (is_new) {
    known->second = uses_of(node.transfer);
  }
  Work work = work_of(known->second);
  work.graph = {replay_.place.id, replay_.place.replay};
  work.branch = place.branch;
  work.place = place.place;
  work.follows = std::move(place.follows);
  work.replayed_by = site_of(replay_.stack);
  if (replay_.order->branches.is_too_wide())
    work.skipped = "its graph has over 64 branches, which are not compared with each other";
  std::vector<BoundUse> uses = known->second.known;
  for (BoundUse& use : uses)
    use.bound = trace_.buffers.revisit(use.bound, std::max(use.address(), use.bound.address));
  add_uses(work, std::move(uses));
  if (launch != nullptr) {
    work.graph->node = launch->graph.node;
    return post(nullptr, &OrderRecorder::write_work, work, *launch);
  }
  work.label = node.transfer.kind();
  post(nullptr, &OrderRecorder::write_call<Work>, work, call_of_replay(), replay_.stack);
}

void OrderRecorder::end_replay() {
  if (replay_.order->branches.signals_outside()) post_sync(call_of_replay(), Sync::kSignal);
  replay_ = {};
}

}  // namespace kspy::collect
