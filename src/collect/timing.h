// The times of a process's launches: when each was made, and when it ran on the GPU.
#pragma once

#include <unordered_map>

#include "base/system.h"
#include "collect/launch.h"
#include "wire/annotations.h"
#include "wire/events.h"

namespace kspy::collect {

// The time-stamp counter, if the kernel itself keeps time by that counter.
wire::TickSource best_tick_source();

// Turns a traced process's ticks into Unix time. It follows the monotonic clock, which is set against the
// wall clock once.
class TickClock {
 public:
  explicit TickClock(wire::TickSource source);

  // Call before converting recent ticks. Returns the monotonic time in nanoseconds. Since the last call, the
  // collector has attended to the process for at most `attended_ns`.
  std::int64_t synchronize(std::int64_t attended_ns = INT64_MAX);

  // As of synchronize(), which a slow reader of the log can leave far in the past.
  std::int64_t now_us() const { return unix_us(latest_.ns); }
  std::int64_t present_us() const { return unix_us(now_ns()); }
  std::int64_t unix_us(std::int64_t monotonic_ns) const { return (monotonic_ns + unix_offset_ns_) / 1000; }

  // For a limit on how long an event is waited for. It stands still while the collector is held up, since the
  // event may then be unread, or the program be waiting for the collector.
  std::int64_t attended_us() const { return unix_us(latest_.ns - unattended_ns_); }

  std::int64_t unix_offset_ns() const { return unix_offset_ns_; }
  std::int64_t exact_unix_us(std::uint64_t ticks) const;
  // Never earlier than the last answer, so that times rise in the order of the ring.
  std::int64_t to_unix_us(std::uint64_t ticks) { return last_us_ = std::max(last_us_, exact_unix_us(ticks)); }

 private:
  struct Sample {
    std::uint64_t ticks;
    std::int64_t ns;
  };

  Sample sample() const;

  wire::TickSource source_;
  Sample first_;
  Sample latest_;
  double ns_per_tick_ = 1;
  std::int64_t unix_offset_ns_;
  std::int64_t unattended_ns_ = 0;
  std::int64_t last_us_ = 0;
};

// Matches CUPTI's times to the launches.
class GpuTimes {
 public:
  explicit GpuTimes(int pid) : pid_(pid) {}

  void apply(const wire::TimingEvent& event);

  // Call for each launch or replay, and then `expect` for its kernels. In a graph with children that means
  // all of them, recorded or not.
  // `cupti_node` is 0 outside a graph, in a child graph, and where CUPTI has not named the node.
  void begin_call(std::uint32_t tid);
  std::shared_ptr<GpuTime> expect(const Launch& launch, std::uint64_t cupti_node);
  void claim(const wire::CorrelationEvent& event);
  void add_times(wire::Bytes bytes, std::int64_t monotonic_to_unix_ns);
  bool awaits_any() const {
    const auto is_wanted = [](const auto& call) { return call.second.is_wanted(); };
    return std::ranges::any_of(unclaimed_, is_wanted) || std::ranges::any_of(claimed_, is_wanted);
  }

  void add_copy(const wire::NodeCopyEvent& event);
  // CUPTI's id for the copy that has just been made of this node, or 0.
  std::uint64_t take_node_id(std::uint64_t node);

 private:
  struct Expected {
    std::shared_ptr<GpuTime> time;
    std::uint64_t shape;
  };

  // The driver moves a child graph's nodes into its parent, and CUPTI does not say which became which. Those
  // of one kernel and shape are given that kernel's times in the order in which they started.
  struct Lookalikes {
    std::vector<std::shared_ptr<GpuTime>> launches;
    std::vector<GpuTime> times;
  };

  struct Call {
    std::unordered_map<std::uint64_t, Expected> by_node;  // Node 0 outside a graph.
    std::unordered_map<std::uint64_t, Lookalikes> in_children;

    void take(const wire::KernelTime& kernel, const GpuTime& time);
    void give_up(std::string_view reason) const;
    bool is_wanted() const;
  };

  int pid_;
  std::string_view why_untimed_ = "CUPTI had not been started";  // Empty while it runs.
  std::unordered_map<std::uint32_t, Call> unclaimed_;            // By thread.
  std::unordered_map<std::uint32_t, Call> claimed_;              // By correlation.
  std::size_t sweep_at_ = 0;
  std::unordered_map<std::uint64_t, std::uint64_t> copies_;  // Their ids, by original.
};

}  // namespace kspy::collect
