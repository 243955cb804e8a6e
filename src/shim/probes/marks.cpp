#include "shim/probes/marks.h"

#include "shim/probes/graph_probes.h"

namespace kspy::shim {
namespace {

using wire::Progress;

// The thread and the stream of the process's latest work, if that was a marked launch. While they stay the
// same, one launch's end is the next one's beginning, and one mark serves for both.
std::atomic<std::uint64_t> latest_lane;

constinit thread_local struct {
  CUstream stream;
  std::uint64_t lane;
} own_latest{};

std::atomic<bool> can_memsets_fault;

bool follows_own_launch(const wire::Call& call, CUstream stream) {
  const std::uint64_t lane = call.stream << 32 | call.tid;
  own_latest = {stream, lane};
  return latest_lane.load(std::memory_order_relaxed) == lane ||
         latest_lane.exchange(lane, std::memory_order_relaxed) == lane;
}

}  // namespace

[[gnu::hot]] void note_other_work() {
  // Without --locate nothing is stored, so threads do not fight over the cache line.
  if (latest_lane.load(std::memory_order_relaxed) != 0) latest_lane.store(0, std::memory_order_relaxed);
}

[[gnu::hot]] void note_memset(CUstream stream) {
  if (can_memsets_fault || own_latest.stream != stream || own_latest.lane != latest_lane) note_other_work();
}

void note_unmappable_memory() {
  if (!can_memsets_fault) can_memsets_fault = true;
}

void mark_lane(const wire::RingWriter& ring, const wire::Call& call, CUstream stream) {
  const ProbeContext* probes = probe_context_of(ring, call, stream);
  if (probes == nullptr) return;
  const OwnWork own_work;
  const std::uint64_t mark = probes->address_of(&ring.pinned()->lane_mark(call.stream, call.tid));
  const CUresult status = driver().write_value(stream, mark, call.ticks, CU_STREAM_WRITE_VALUE_DEFAULT);
  if (status != CUDA_SUCCESS) report_probe_failure("mark a stream's progress", status);
}

[[gnu::hot]] CUresult mark_around(const wire::RingWriter& ring, std::uint64_t position, CUstream stream,
                                  CUgraphExec graph, FunctionRef<CUresult> real) {
  const ProbeContext* probes = probe_context_of(ring, call_at(ring, position), stream);
  if (probes == nullptr ||
      !wire::is_free_mark(ring.pinned()->mark_at(position).load(std::memory_order_relaxed))) {
    note_other_work();
    return real();
  }
  std::atomic<std::uint64_t>& mark = ring.pinned()->mark_at(position);
  const auto write = [&](std::uint64_t address, std::uint64_t value) {
    const OwnWork own_work;
    return driver().write_value(stream, address, value, CU_STREAM_WRITE_VALUE_DEFAULT);
  };
  const bool is_next = follows_own_launch(call_at(ring, position), stream);
  mark.store(wire::mark_of(position, is_next ? Progress::kNext : Progress::kWaiting),
             std::memory_order_relaxed);
  std::optional<ReplayOrder> replay;
  if (graph != nullptr) replay.emplace(graph, *probes, stream);
  if (!is_next) write(probes->address_of(&mark), wire::mark_of(position, Progress::kBegun));
  if (replay && replay->cell() != 0) write(replay->cell() + offsetof(GraphCell, position), position);

  const CUresult result = real();

  // Also after a refusal, since the mark before it is on its way.
  const CUresult status = write(probes->address_of(&mark), wire::mark_of(position, Progress::kEnded));
  if (status != CUDA_SUCCESS && !wire::is_fault(status)) [[unlikely]] {
    mark = 0;
    note_other_work();
    if (result == CUDA_SUCCESS) report_probe_failure("mark a stream's progress", status);
  }
  return result;
}

}  // namespace kspy::shim
