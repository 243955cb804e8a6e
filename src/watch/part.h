// What one option does around a watched call. A new option is a file with a Part, which Watcher's constructor
// adds. The parts share each wait, because a waiting thread takes only one answer.
#pragma once

#include <fmt/format.h>

#include "watch/device_reader.h"
#include "watch/scans.h"

namespace kspy::watch {

struct WatchedCall {
  const wire::WatchEvent& event;
  DeviceReader device;
  std::span<Launch> launches;  // Several for a graph replay, and none for a copy or a memset.
  const Graph* graph;          // Null unless the call is a graph replay.
  bool wants_part = false;     // A Part sets it to have the next part of a split graph run.

  void skip(const std::string& reason) const {
    for (Launch& launch : launches) launch.observe().skipped = reason;
  }

  // The launch whose pointers can be read, if there is one. A GEMM has its operands read instead.
  const Launch* launch_to_read() const {
    if (launches.empty() || launches.front().is_in_graph() || launches.front().gemm) return nullptr;
    if (launches.front().has_arguments()) return &launches.front();
    skip("its arguments are not known");
    return nullptr;
  }
};

// A cuBLAS call. Its selected launches stay out of the log until it has ended.
struct WatchedGemm {
  std::shared_ptr<Gemm> gemm;
  std::vector<Launch> launches;
  std::optional<decode::Array> c;  // As it was before the call.
};

// The scans around one call, which the parts share.
struct CallScans : ScanRequest {
  CallScans(const WatchedCall& call, bool has_queue);

  std::vector<std::size_t> step_by_launch;
  std::string_view why_impossible;  // Empty if the call can be scanned.
};

class Part {
 public:
  virtual ~Part() = default;

  // At the start of a call that has a selected launch.
  virtual void plan_scans(WatchedCall& /*call*/, CallScans& /*scans*/) {}
  // Follows at once. The job is null if there was nothing to scan, or no room.
  virtual void take_job(const std::shared_ptr<const ScanQueue::Job>& /*job*/) {}
  // The thread has its answer, so work that is done now does not hold it up.
  virtual void catch_up() {}

  // The stream is idle, and the call has a selected launch or is a copy or a memset.
  virtual void before(WatchedCall& /*call*/) {}
  virtual void after(WatchedCall& /*call*/) {}
  // Comes between those two, each time that `wants_part` was set. The wait may have failed.
  virtual void between_parts(WatchedCall& /*call*/) {}
  // After a fault, leaves only those of the call's launches that may have been running.
  virtual void narrow(std::span<Launch>& /*suspects*/) {}
  // Either of these can take the place of after(), and miss() that of before() too.
  virtual void miss(WatchedCall& /*call*/, const std::string& /*reason*/) {}
  virtual void on_refusal(const WatchedCall& /*call*/) {}

  // The first comes only for a GEMM that has a `c`, and the second only for one with a selected launch.
  virtual void before_gemm(WatchedGemm& /*call*/, DeviceReader& /*device*/) {}
  virtual void after_gemm(WatchedGemm& /*call*/, DeviceReader& /*device*/) {}

  // Sees each launch, selected or not, on its way to the log.
  virtual void on_launch(const Launch& /*launch*/) {}
  // Work that kspy does not wait for, such as a collective, may be running from now on.
  virtual void on_unwatched_work() {}

  // As in collect::Observer.
  virtual void on_memory(const wire::MemoryEvent& /*event*/) {}
  virtual void on_transfer(const BoundTransfer& /*transfer*/, const wire::Call& /*call*/,
                           bool /*is_in_graph*/) {}
  virtual void on_texture(std::uint64_t /*handle*/) {}
  virtual void on_blind_spot() {}
  virtual void on_outputs() {}
  virtual void on_flush() {}
  virtual bool is_holding() const { return false; }
  virtual void finish() {}
  virtual void add_scanned(collect::Coverage& /*total*/) const {}
  virtual void add_guarded(collect::Coverage& /*total*/) const {}
};

std::unique_ptr<Part> make_hashes(TraceState& trace);
std::unique_ptr<Part> make_small_capture(TraceState& trace);
std::unique_ptr<Part> make_pointer_values(const TraceState& trace);
// `scans` is null if the process has no pinned area.
std::unique_ptr<Part> make_finite_check(TraceState& trace, ScanQueue* scans);
std::unique_ptr<Part> make_bounds_check(TraceState& trace, ScanQueue* scans);

constexpr std::string_view kNoRoomForScans = "there was no room for its scans";

// For a launch that got no scans.
std::string why_unwatched(const Launch& launch);
// Counts the launch as checked if there is no reason.
void count_launch(collect::Coverage& coverage, const Launch& launch, std::string_view reason);
// What a finding says of the launch.
record::Named name_of(TraceState& trace, const Launch& launch);

// A collective's partner on another GPU may be launched by this very thread, once this call returns.
inline bool is_collective(const Launch& launch) {
  const std::string& name = launch.kernel->name.name;
  return name.starts_with("nccl") || name.find("nvshmem") != std::string::npos;
}

}  // namespace kspy::watch
