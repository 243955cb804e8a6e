// What kspy's marks and scans do on a GPU. After a fault they do nothing.
#include <atomic>

#include "mock.h"
#include "shim/probes/tally.h"

namespace {

using kspy::shim::Chunk;
using kspy::wire::ScanJob;

void mark(const KernelNodeParams& launch) {
  for (const int index : {1, 2})
    *argument<std::uint64_t*>(launch, index) = *argument<std::uint64_t*>(launch, 0);
}

void begin_scans(const KernelNodeParams& launch) {
  auto* on_device = argument<Chunk*>(launch, 0);
  std::memset(on_device, 0, argument<unsigned>(launch, 3) * sizeof(Chunk));
  std::memcpy(on_device, argument<Chunk*>(launch, 1), argument<unsigned>(launch, 2) * sizeof(Chunk));
  if (auto** cell = argument<Chunk**>(launch, 4)) *cell = on_device;
}

void scan(const KernelNodeParams& launch) {
  constexpr unsigned kThreads = 3;
  auto* const* cell = argument<ScanJob* const*>(launch, 1);
  ScanJob* job = cell != nullptr ? *cell : argument<ScanJob*>(launch, 0);
  const auto step = argument<unsigned>(launch, 2);
  const bool is_after = argument<unsigned>(launch, 3) != 0;
  if (job == nullptr || step >= job->steps || job->is_revoked != 0) return;
  const kspy::shim::Step regions(job, step);
  for (auto* region = regions.begin; region != regions.end; ++region) {
    for (unsigned thread = 0; thread < kThreads && kspy::shim::is_due(*region, is_after); ++thread)
      kspy::shim::tally_region(job, *region, is_after, thread, kThreads,
                               is_after ? region->after : region->before);
  }
}

void end_scans(const KernelNodeParams& launch) {
  auto* on_host = argument<ScanJob*>(launch, 0);
  std::memcpy(on_host + 1, argument<ScanJob*>(launch, 1) + 1,
              argument<unsigned>(launch, 2) * sizeof(Chunk) - sizeof(ScanJob));
  if (auto** cell = argument<Chunk**>(launch, 3)) *cell = nullptr;
  std::atomic_ref(on_host->state).store(argument<kspy::wire::ScanState>(launch, 4));
}

}  // namespace

bool run_probe(const KernelNodeParams& launch) {
  const std::string& name = launch.function->name;
  const auto run = name == "kspy_mark"          ? mark
                   : name == "kspy_begin_scans" ? begin_scans
                   : name == "kspy_scan"        ? scan
                   : name == "kspy_end_scans"   ? end_scans
                                                : nullptr;
  if (run != nullptr && kernel_fault == 0) run(launch);
  return run != nullptr;
}

static std::atomic<int> written_values;

extern "C" {

int mock_written_values() { return written_values; }

Result cuStreamWriteValue64_v2(Stream* stream, std::uint64_t* address, std::uint64_t value) {
  ++written_values;
  if (stream_of(stream).capture != nullptr) forbidden(__func__);
  if (kernel_fault == 0) enqueue(stream_of(stream), [=] { return *address = value, true; });
  return known_fault();
}
Result cuMemHostGetDevicePointer_v2(void** on_device, void* on_host) { return *on_device = on_host, 0; }
}
