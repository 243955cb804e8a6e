#include "shim/probes/scans.h"

#include "shim/probes/graph_probes.h"
#include "shim/probes/tally.h"

namespace kspy::shim {
namespace {

bool may_read(const wire::ScanRegion& region) {
  if (region.kind != wire::ScanKind::kGuard)
    return is_readable(region.address) && is_readable(region.last_byte());
  // The driver does not know the bytes by which it rounded an allocation up. The host may write managed
  // memory at any time.
  return std::ranges::all_of(std::array{region.address, region.last_byte()}, [](std::uint64_t byte) {
    const std::uint64_t address = byte / wire::kAllocationGrain * wire::kAllocationGrain;
    return is_readable(address) && !is_managed(address);
  });
}

class Scans {
 public:
  Scans(const ProbeContext& probes, wire::ScanJob& job, CUstream stream, std::uint64_t cell)
      : probes_(probes),
        job_(job),
        stream_(stream),
        cell_(cell != 0 ? cell + offsetof(GraphCell, scan_job) : 0),
        on_device_(probes.scan_memory + job.device_offset),
        on_host_(probes.address_of(&job)) {}

  CUresult begin() {
    const OwnWork own_work;
    const InContext in_context(probes_.context);
    for (std::uint32_t step = 0; step < job_.steps; ++step) {
      const Step regions(&job_, step);
      std::for_each(regions.begin, regions.end, [&](wire::ScanRegion& region) { look_at(region); });
    }
    const std::uint32_t all_chunks = (job_.bytes + job_.filter_bytes) / sizeof(Chunk);
    const CUresult status = launch(probes_.begin_scans, blocks_for(all_chunks), wire::kScanThreads,
                                   on_device_, on_host_, chunks(), all_chunks, cell_);
    if (status == CUDA_SUCCESS) is_whole_ = scan(false) == CUDA_SUCCESS;
    return status;
  }

  // The GPU has the job by now, so only the GPU can give it back.
  void end() {
    constexpr unsigned kCopyThreads = 1024;
    const OwnWork own_work;
    const InContext in_context(probes_.context);
    is_whole_ = is_whole_ && scan(true) == CUDA_SUCCESS;
    const wire::ScanState state = is_whole_ ? wire::ScanState::kDone : wire::ScanState::kNotScanned;
    launch(probes_.end_scans, 1, kCopyThreads, on_host_, on_device_, chunks(), cell_, state);
  }

 private:
  std::uint32_t chunks() const { return job_.bytes / sizeof(Chunk); }

  unsigned blocks_for(std::uint64_t chunks) const {
    return static_cast<unsigned>(
        std::min<std::uint64_t>((chunks + wire::kScanThreads - 1) / wire::kScanThreads, probes_.scan_blocks));
  }

  void look_at(wire::ScanRegion& region) {
    region.is_unreadable = !may_read(region);
    for (const bool is_after : {false, true}) {
      if (is_due(region, is_after)) raise_to(blocks_[is_after ? 1 : 0], blocks_for(Rows(region).chunks()));
    }
  }

  // A graph has its own nodes for this.
  CUresult scan(bool is_after) {
    const unsigned blocks = blocks_[is_after ? 1 : 0];
    if (cell_ != 0 || blocks == 0) return CUDA_SUCCESS;
    return launch(probes_.scan, blocks, wire::kScanThreads, on_device_, std::uint64_t{0}, 0U,
                  is_after ? 1U : 0U);
  }

  CUresult launch(CUfunction kernel, unsigned blocks, unsigned threads, auto... arguments) const {
    std::array<void*, sizeof...(arguments)> params = {&arguments...};
    const CUresult status =
        driver().launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream_, params.data(), nullptr);
    if (status != CUDA_SUCCESS) report_probe_failure("launch a scan", status);
    return status;
  }

  const ProbeContext& probes_;
  wire::ScanJob& job_;
  CUstream stream_;
  std::uint64_t cell_, on_device_, on_host_;
  std::array<unsigned, 2> blocks_{};  // Before and after the launch.
  bool is_whole_ = false;
};

}  // namespace

std::int32_t scan_around(const wire::RingWriter& ring, std::uint64_t position, std::uint32_t job_offset,
                         CUstream stream, CUgraphExec graph, FunctionRef<std::int32_t> real) {
  auto& job = *reinterpret_cast<wire::ScanJob*>(&ring.pinned()->scans[job_offset]);
  const auto without_scans = [&] {
    std::atomic_ref(job.state).store(wire::ScanState::kNotScanned);
    return real();
  };
  const ProbeContext* probes = probe_context_of(ring, call_at(ring, position), stream);
  if (probes == nullptr) return without_scans();
  const ReplayOrder replay(graph, *probes, stream);
  if (graph != nullptr && replay.cell() == 0) return without_scans();
  job.has_branches = replay.has_branches();
  std::atomic_ref(job.probes).store(number_of(probes));
  Scans scans(*probes, job, stream, replay.cell());
  if (scans.begin() != CUDA_SUCCESS) return without_scans();
  const std::int32_t result = real();
  scans.end();
  return result;
}

CUresult start_revoking(const wire::RingWriter& ring, std::uint64_t job_offset, CUstream& stream) {
  auto& job = *reinterpret_cast<wire::ScanJob*>(&ring.pinned()->scans[job_offset]);
  const auto* probes = reinterpret_cast<const ProbeContext*>(std::atomic_ref(job.probes).load());
  if (probes == nullptr) return CUDA_SUCCESS;
  const OwnWork own_work;
  const std::uint64_t flag = probes->scan_memory + job.device_offset + offsetof(wire::ScanJob, is_revoked);
  return driver().write_value(stream = probes->stream, flag, 1, CU_STREAM_WRITE_VALUE_DEFAULT);
}

}  // namespace kspy::shim
