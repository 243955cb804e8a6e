#include "collect/timing.h"

#include "base/messages.h"

namespace kspy::collect {
namespace {

using wire::TimingState;

// Copies of graphs that are never instantiated must not gather for ever.
constexpr std::size_t kMaxCopies = 1'000'000;

std::string_view reason_for(TimingState state) {
  switch (state) {
    case TimingState::kRunning: return "";
    case TimingState::kNoCupti: return "CUPTI was not found";
    case TimingState::kTaken: return "another tool, or the program's own profiler, has CUPTI";
    case TimingState::kExited: return "the process was exiting";
    default: return "CUPTI refused to start";
  }
}

std::uint64_t shape_of(std::uint32_t grid_x, std::uint32_t block_x) {
  return std::uint64_t{grid_x} << 32 | block_x;
}

}  // namespace

wire::TickSource best_tick_source() {
  const std::string source =
      read_proc_file("/sys/devices/system/clocksource/clocksource0/current_clocksource");
  return source == "tsc\n" ? wire::TickSource::kTsc : wire::TickSource::kMonotonic;
}

TickClock::TickClock(wire::TickSource source)
    : source_(source),
      first_(sample()),
      latest_(first_),
      unix_offset_ns_(now_ns(CLOCK_REALTIME) - now_ns()) {}

TickClock::Sample TickClock::sample() const {
  // A sample is only as good as its two readings are close, and a thread can be preempted between them.
  constexpr std::uint64_t kCloseEnough = 1000;
  for (int attempt = 0;; ++attempt) {
    const std::uint64_t before = wire::read_ticks(source_);
    const std::int64_t ns = now_ns();
    const std::uint64_t gap = wire::read_ticks(source_) - before;
    if (gap < kCloseEnough || attempt == 8) return {before + gap / 2, ns};
  }
}

std::int64_t TickClock::synchronize(std::int64_t attended_ns) {
  const Sample earlier = std::exchange(latest_, sample());
  if (latest_.ns - earlier.ns > attended_ns) unattended_ns_ += latest_.ns - earlier.ns - attended_ns;
  if (latest_.ticks > first_.ticks) {
    ns_per_tick_ =
        static_cast<double>(latest_.ns - first_.ns) / static_cast<double>(latest_.ticks - first_.ticks);
  }
  return latest_.ns;
}

std::int64_t TickClock::exact_unix_us(std::uint64_t ticks) const {
  // Bounded, so that an overwritten event cannot drag all later times along.
  const double since_latest =
      std::clamp(static_cast<double>(static_cast<std::int64_t>(ticks - latest_.ticks)) * ns_per_tick_,
                 static_cast<double>(first_.ns - latest_.ns), double{kSecond});
  return unix_us(latest_.ns + static_cast<std::int64_t>(since_latest));
}

void GpuTimes::Call::take(const wire::KernelTime& kernel, const GpuTime& time) {
  const std::uint64_t shape = shape_of(kernel.grid_x, kernel.block_x);
  if (const auto own = by_node.find(kernel.node_id); own != by_node.end()) {
    // Kernels that the GPU launches itself come under their parent's number.
    if (own->second.shape != shape) return;
    *own->second.time = time;
    by_node.erase(own);
  } else if (const auto alike = in_children.find(kernel.name_hash ^ shape); alike != in_children.end()) {
    auto& [launches, times] = alike->second;
    times.emplace_back(time).is_inferred = true;
    if (times.size() < launches.size()) return;
    std::ranges::sort(times, {}, &GpuTime::start_ns);
    for (std::size_t index = 0; index < launches.size(); ++index) *launches[index] = times[index];
    in_children.erase(alike);
  }
}

void GpuTimes::Call::give_up(std::string_view reason) const {
  for (const auto& [node, expected] : by_node) expected.time->give_up(reason);
  for (const auto& [key, alike] : in_children) {
    for (const std::shared_ptr<GpuTime>& time : alike.launches) time->give_up(reason);
  }
}

// False once all the call's launches have been written without a time, or dropped.
bool GpuTimes::Call::is_wanted() const {
  const auto is_held = [](const std::shared_ptr<GpuTime>& time) { return time.use_count() > 1; };
  return std::ranges::any_of(by_node, [&](const auto& entry) { return is_held(entry.second.time); }) ||
         std::ranges::any_of(in_children, [&](const auto& entry) {
           return std::ranges::any_of(entry.second.launches, is_held);
         });
}

void GpuTimes::apply(const wire::TimingEvent& event) {
  why_untimed_ = reason_for(event.state);
  if (event.state == TimingState::kRunning) return;
  while (!unclaimed_.empty()) begin_call(unclaimed_.begin()->first);
  for (const auto& [correlation, call] : std::exchange(claimed_, {})) call.give_up(why_untimed_);
  if (event.state == TimingState::kExited) return;
  say("process {} goes on without GPU times: {}{}", pid_, why_untimed_,
      event.state == TimingState::kNoCupti   ? ". Put the folder of libcupti on LD_LIBRARY_PATH"
      : event.state == TimingState::kRefused ? fmt::format(", with its status {}", event.status)
                                             : "");
}

void GpuTimes::begin_call(std::uint32_t tid) {
  if (const auto earlier = unclaimed_.extract(tid)) earlier.mapped().give_up("CUPTI did not report the call");
}

std::shared_ptr<GpuTime> GpuTimes::expect(const Launch& launch, std::uint64_t cupti_node) {
  auto time = std::make_shared<GpuTime>();
  const std::uint64_t shape = shape_of(launch.event.shape.grid[0], launch.event.shape.block[0]);
  const std::uint32_t tid = launch.event.call.tid;
  if (!why_untimed_.empty()) {
    time->give_up(why_untimed_);
  } else if (launch.is_in_graph() && cupti_node == 0) {
    const std::size_t name_hash = std::hash<std::string_view>()(launch.kernel->name.mangled);
    unclaimed_[tid].in_children[name_hash ^ shape].launches.push_back(time);
  } else {
    unclaimed_[tid].by_node[cupti_node] = {time, shape};
  }
  return time;
}

void GpuTimes::claim(const wire::CorrelationEvent& event) {
  if (auto call = unclaimed_.extract(event.tid)) claimed_[event.correlation] = std::move(call.mapped());
  if (claimed_.size() < sweep_at_) return;
  std::erase_if(claimed_, [](const auto& entry) { return !entry.second.is_wanted(); });
  sweep_at_ = 2 * claimed_.size() + 64;
}

void GpuTimes::add_times(wire::Bytes bytes, std::int64_t monotonic_to_unix_ns) {
  for (std::uint64_t left = wire::take<std::uint64_t>(bytes).value(); left > 0; --left) {
    const auto kernel = wire::take<wire::KernelTime>(bytes);
    if (!kernel) return;
    const auto call = claimed_.find(kernel->correlation);
    if (call == claimed_.end()) continue;
    // Unsigned, so that an overwritten event cannot overflow.
    const auto start_ns =
        static_cast<std::uint64_t>(kernel->start_ns) + static_cast<std::uint64_t>(monotonic_to_unix_ns);
    call->second.take(*kernel,
                      {false, "", static_cast<std::int64_t>(start_ns & INT64_MAX), kernel->duration_ns});
  }
}

void GpuTimes::add_copy(const wire::NodeCopyEvent& event) {
  if (copies_.size() > kMaxCopies) copies_.clear();
  copies_[event.original] = event.copy_id;
}

std::uint64_t GpuTimes::take_node_id(std::uint64_t node) {
  const auto entry = copies_.extract(node);
  return entry ? entry.mapped() : 0;
}

}  // namespace kspy::collect
