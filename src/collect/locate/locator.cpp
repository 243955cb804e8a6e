#include "collect/locate/locator.h"

#include "check/suspects.h"
#include "collect/process_trace.h"
#include "collect/status_names.h"

namespace kspy::collect {
namespace {

using record::Occasion;

// A stream that stands still for this long may have faulted.
constexpr std::int64_t kAskEveryUs = 200'000;
// Of the records of one fault or end, a full log keeps this many.
constexpr std::size_t kKeptFacts = 8;
// A thread that is cancelled in a wait is never seen to leave it.
constexpr std::size_t kMaxWaits = 4096;

}  // namespace

Locator::Locator(TraceState& trace, OpenLaunches open_launches)
    : trace_(trace),
      open_launches_(std::move(open_launches)),
      streams_(trace.options.locate ? trace.channel.pinned() : nullptr, trace.process.launches_block),
      recorder_(trace.options.arguments, trace.process.host) {}

void Locator::read_marks() {
  streams_.look([this] { return trace_.clock.present_us(); });
}

void Locator::look() {
  const std::optional<std::int64_t> since_us = streams_.look([this] { return trace_.clock.present_us(); });
  has_work_ = since_us || !waits_.empty();
  const std::int64_t now_us = trace_.clock.present_us();
  wire::PinnedArea* pinned = trace_.channel.pinned();
  if (pinned == nullptr || !since_us || now_us - std::max(*since_us, asked_us_) < kAskEveryUs) return;
  asked_us_ = now_us;
  pinned->ask_for_faults();
}

void Locator::on_event(const wire::Event& event) {
  using enum wire::EventKind;
  wire::Bytes bytes = event.payload;
  if (event.kind == kWait) {
    const auto wait = wire::take<wire::WaitEvent>(bytes);
    if (!wait || waits_.size() >= kMaxWaits) return;
    waits_[wait->call.tid] = {*wait, event.position, trace_.clock.to_unix_us(wait->call.ticks),
                              trace_.origins.stack_of(wait->call.tid, wait->stack)};
  } else if (event.kind == kWaitEnd) {
    on_wait_end(wire::take<wire::WaitEndEvent>(bytes).value());
  } else if (event.kind == kFault) {
    if (const auto fault = wire::take<wire::FaultEvent>(bytes)) on_fault(*fault);
  } else if (event.kind == kStream) {
    const auto [stream, context] = wire::take<wire::StreamEvent>(bytes).value();
    streams_.set_context(stream, context);
  } else if (event.kind == kClosing) {
    const auto [ticks, exit_status] = wire::take<wire::ClosingEvent>(bytes).value();
    closing_ = {trace_.clock.to_unix_us(ticks), exit_status != wire::ClosingEvent::kNoExit,
                exit_status == 0 && waits_.empty() && open_launches_().empty()};
  }
}

void Locator::on_wait_end(const wire::WaitEndEvent& event) {
  const auto ended = waits_.extract(event.tid);
  if (!ended || event.status != 0) return;
  const Wait& wait = ended.mapped();
  if (wait.event.awaited == wire::Awaited::kStream)
    streams_.note_idle(wait.position, wait.event.call.stream, 0);
  if (wait.event.awaited == wire::Awaited::kContext) streams_.note_idle(wait.position, {}, wait.event.handle);
}

// `holder` has the stack.
void Locator::name_caller(record::HostCall& record, const Launch& holder) {
  if (!holder.origin.stack) return;
  trace_.prepare_stack(holder);
  record.caller = holder.origin.stack->definition->caller;
  record.stack_id = holder.origin.stack->definition->id;
}

// A slow reader of the log can keep a launch from being seen until long after it began. The marks then tell
// since when its stream has stood still. They also stand still while its call loads code, so the time counts
// only from its thread's next launch or wait.
void Locator::backdate(std::span<Sighting> sightings) const {
  const auto still_ns = sightings.empty() ? std::nullopt : trace_.channel.marks_still_since_ns();
  if (!still_ns) return;
  for (Sighting& seen : sightings) {
    const bool call_waits = trace_.process.launches_block && seen.state != record::Unended::kQueued;
    std::int64_t counts_from_us = call_waits ? seen.launch.time_us : seen.followed_us.value_or(INT64_MAX);
    const auto wait = waits_.find(seen.launch.event.call.tid);
    if (wait != waits_.end() && wait->second.since_us >= seen.launch.time_us)
      counts_from_us = std::min(counts_from_us, wait->second.since_us);
    seen.since_us = std::min(seen.since_us, std::max(counts_from_us, trace_.clock.unix_us(*still_ns)));
  }
}

void Locator::describe(std::vector<Sighting> sightings, std::string_view occasion, std::int64_t until_us,
                       const Take& take) {
  // The marks of a context that has failed or ended stand still too.
  if (occasion == Occasion::kEnd || occasion == Occasion::kDump) backdate(sightings);
  record::Unended record;
  for (Sighting& seen : sightings) {
    Launch& launch = seen.launch;
    const Launch replay{.time_us = launch.time_us, .origin = seen.replay.value_or(Origin())};
    record::HostCall replayed;
    name_caller(replayed, replay);
    if (seen.replay) trace_.origins.take_replay(launch.origin, *seen.replay, seen.added_by);
    const bool is_hidden = !launch.kernel;
    if (is_hidden) launch.kernel = trace_.kernels.find(wire::kUnknownKernel);
    launch.is_pending = true;
    launch.status = 0;
    launch.time = nullptr;
    launch.observation = nullptr;
    trace_.prepare_records(launch);
    recorder_.fill(record, launch);
    if (is_hidden) record.seq.reset();
    if (is_hidden && record.graph) record.graph->node.reset();
    if (seen.is_copy) record.label = record::Unended::kCopy;
    if (seen.is_copy && !record.graph) record.api = {};
    record.occasion = occasion;
    record.state = seen.state;
    record.reason = seen.reason;
    record.elapsed_ns = ns_between(seen.since_us, until_us);
    record.queued = seen.queued;
    record.omitted = seen.omitted;
    record.replay_caller = replayed.caller;
    record.replay_stack_id = replayed.stack_id;
    take(trace_.log.author().sign(record, launch.time_us), {&launch, &replay});
  }
}

void Locator::describe_waits(std::string_view occasion, std::int64_t until_us, const Take& take) {
  const auto add = [&](const wire::Call& call, std::string_view function, const Launch& holder,
                       std::optional<std::uint64_t> seq) {
    record::Waiting record;
    record.tid = call.tid;
    record.api = function;
    record.occasion = occasion;
    if (call.stream != wire::kUnknownStream) record.stream = call.stream;
    record.seq = seq;
    record.elapsed_ns = ns_between(holder.time_us, until_us);
    name_caller(record, holder);
    take(trace_.log.author().sign(record, holder.time_us), {&holder});
  };
  for (const auto& [tid, wait] : waits_)
    add(wait.event.call, wait.event.function.text(), {.time_us = wait.since_us, .origin = {wait.stack}}, {});
  for (const Launch* launch : open_launches_()) {
    const wire::Call& call = launch->event.call;
    // A graph's kernel has the stack of its graph capture.
    const Origin origin = launch->is_in_graph() ? trace_.origins.of(call.tid) : launch->origin;
    add(call, api_name(call.api), {.kernel = launch->kernel, .time_us = launch->time_us, .origin = origin},
        launch->is_graph_capture() ? std::nullopt : std::optional(launch->seq));
  }
}

Locator::Take Locator::into_log(std::size_t kept) {
  return [this, kept](const record::Record& record, std::initializer_list<const Launch*> launches) mutable {
    for (const Launch* launch : launches) {
      if (const auto& stack = launch->origin.stack; stack && stack->definition)
        trace_.log.define(*stack->definition, stack->definition);
    }
    if (record.as<record::Unended>() != nullptr) {
      const std::shared_ptr<const Kernel>& kernel = (*launches.begin())->kernel;
      trace_.log.define(kernel->definition, kernel);
    }
    trace_.log.add_fact(record, kept > 0);
    kept -= kept > 0 ? 1 : 0;
  };
}

void Locator::on_fault(const wire::FaultEvent& event) {
  if (!wire::is_fault(event.status)) return;
  const auto status = static_cast<std::uint16_t>(event.status);
  record::Fault record;
  record.api = event.function.text();
  if (!record.api.empty()) record.tid = event.tid;
  fault_ = record.status = status_name(
      record.api.starts_with("cuda") ? wire::Api::kCudaLaunchKernel : wire::Api::kCuLaunchKernel, status);
  record.marked = trace_.options.locate;
  streams_.fail_open_call(event.tid, status);
  read_marks();
  describe(streams_.sightings(), Occasion::kFault, trace_.clock.present_us(), into_log(kKeptFacts));
  if (record.marked) describe_waits(Occasion::kFault, trace_.clock.present_us(), into_log(0));
  streams_.note_fault();
  const Launch holder{.time_us = trace_.clock.to_unix_us(event.ticks),
                      .origin = {trace_.origins.stacks().find(event.stack)}};
  name_caller(record, holder);
  into_log(1)(trace_.log.author().sign(record, holder.time_us), {&holder});
}

void Locator::on_watched_fault(std::uint16_t status, wire::Api api, std::span<const Launch> suspects) {
  // The program's own call has reported it, or another watched one.
  if (!fault_.empty()) return;
  constexpr std::size_t kMaxSuspects = 64;
  read_marks();
  std::vector<Sighting> sightings = streams_.sightings();
  if (!trace_.options.locate && !suspects.empty()) {
    const bool is_replay = suspects.front().observation->fault == "graph";
    for (const Launch& launch : suspects.first(std::min(suspects.size(), kMaxSuspects))) {
      sightings.push_back({launch, is_replay ? record::Unended::kInGraph : record::Unended::kRunning,
                           is_replay ? check::kIsInFailedGraph : "", trace_.clock.present_us()});
    }
    sightings.back().omitted = suspects.size() - sightings.size();
  }
  describe(std::move(sightings), Occasion::kFault, trace_.clock.present_us(), into_log(kKeptFacts));
  streams_.note_fault();
  record::Fault record;
  fault_ = record.status = status_name(api, status);
  record.marked = trace_.options.locate;
  into_log(1)(trace_.log.author().sign(record, trace_.clock.now_us()), {});
}

void Locator::on_context_gone(std::uint64_t context) {
  fault_.clear();
  read_marks();
  describe(streams_.sightings(context), closing_.is_orderly ? Occasion::kExit : Occasion::kContextEnd,
           std::min(trace_.seen_alive_us(), closing_.since_us), into_log(0));
  if (!closing_.is_exit) closing_ = {};
  streams_.forget(context);
}

std::string Locator::where(const Launch* latest) {
  const ProcessInfo& process = trace_.process;
  std::string text =
      fmt::format("rank {}, {}, pid {}\n", trace_.log.author().rank, printable(process.host), process.pid);
  std::size_t lines = 0;
  const auto add_line = [&](std::string_view line) {
    text.append("  ").append(line).append("\n");
    ++lines;
  };
  const Take take = [&](const record::Record& record, std::initializer_list<const Launch*> launches) {
    const Kernel* kernel = (*launches.begin())->kernel.get();
    add_line(trace_.options.readers.where(
        record, kernel != nullptr ? kernel->constants : std::span<const record::NamedValue>()));
  };
  if (!fault_.empty()) add_line("the GPU has failed with " + fault_);
  read_marks();
  std::vector<Sighting> sightings = streams_.sightings();
  if (!trace_.options.locate && latest != nullptr)
    sightings.push_back({*latest, record::Unended::kUnknown, "it is the latest launch", latest->time_us});
  describe(std::move(sightings), Occasion::kDump, trace_.clock.present_us(), take);
  if (lines == 0 && trace_.options.locate) add_line("no stream has a launch that has not ended");
  describe_waits(Occasion::kDump, trace_.clock.present_us(), take);
  if (!trace_.options.locate)
    add_line(
        "--locate would show the launch that each stream is in, and the threads that synchronize, copy or "
        "free");
  return text;
}

void Locator::dump() {
  if (!trace_.options.locate) return;
  read_marks();
  describe(streams_.sightings(), Occasion::kDump, trace_.clock.present_us(), into_log(0));
  describe_waits(Occasion::kDump, trace_.clock.present_us(), into_log(0));
}

// The marks also stand still once the driver has let go of the GPU, so only the time before that counts.
void Locator::finish(bool has_ended, bool has_exited) {
  if (!has_ended || !trace_.options.locate) return dump();
  read_marks();
  // An exit that has never got to its end is stuck.
  if (!has_exited) closing_ = {};
  const std::string_view occasion = closing_.is_orderly ? Occasion::kExit : Occasion::kEnd;
  const std::int64_t until_us = std::min(trace_.seen_alive_us(), closing_.since_us);
  describe(streams_.sightings(), occasion, until_us, into_log(kKeptFacts));
  describe_waits(occasion, until_us, into_log(kKeptFacts));
}

}  // namespace kspy::collect
