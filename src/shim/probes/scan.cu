// The kernels of a scan. After a change here, in tally.h or in wire/scan.h, run scripts/compile-scans.sh.
#include "shim/probes/tally.h"

using kspy::shim::Chunk;
using kspy::wire::ScanJob, kspy::wire::ScanRegion, kspy::wire::Tally;

namespace {

constexpr unsigned kWarp = 32, kAllLanes = ~0U;

using Word = unsigned long long;

KSPY_DEVICE Word sum_in_warp(Word value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

KSPY_DEVICE Word maximum_in_warp(Word value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    kspy::shim::raise_to(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Each lane gives a value, and the first joins them into `total`.
KSPY_DEVICE void add_up(std::uint64_t& total, Word value) {
  value = sum_in_warp(value);
  if (threadIdx.x % kWarp == 0 && value != 0) atomicAdd(reinterpret_cast<Word*>(&total), value);
}

KSPY_DEVICE void keep_greatest(std::uint64_t& total, Word value) {
  value = maximum_in_warp(value);
  if (threadIdx.x % kWarp == 0 && value != 0) atomicMax(reinterpret_cast<Word*>(&total), value);
}

// Every warp has these three words, and so many atomics on one address would take longer than a small scan.
KSPY_DEVICE void join_finite(const Tally& own, Tally& total) {
  constexpr unsigned kWarps = kspy::wire::kScanThreads / kWarp;
  __shared__ std::array<std::array<Word, 3>, kWarps> of_warps;
  const std::array<Word, 3> of_warp = {sum_in_warp(own.sums[Tally::kChecksum]),
                                       maximum_in_warp(own.maxima[Tally::kGreatest]),
                                       maximum_in_warp(own.maxima[Tally::kLeast])};
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  if (threadIdx.x < kWarp) {
    const std::array<Word, 3> words = threadIdx.x < kWarps ? of_warps[threadIdx.x] : std::array<Word, 3>();
    add_up(total.sums[Tally::kChecksum], words[0]);
    keep_greatest(total.maxima[Tally::kGreatest], words[1]);
    keep_greatest(total.maxima[Tally::kLeast], words[2]);
  }
  __syncthreads();
}

KSPY_DEVICE void join_bad(const Tally& own, Tally& total) {
  if (__any_sync(kAllLanes, own.maxima[Tally::kEndOfBad] != 0 ? 1 : 0) == 0) return;
#pragma unroll
  for (unsigned index = Tally::kBadChecksum; index < Tally::kSums; ++index)
    add_up(total.sums[index], own.sums[index]);
#pragma unroll
  for (unsigned index = Tally::kFirstNan; index < Tally::kMaxima; ++index)
    keep_greatest(total.maxima[index], own.maxima[index]);
}

}  // namespace

// Copies a job to the GPU, and clears its filters. The nodes of a graph find it through `cell`.
extern "C" __global__ void kspy_begin_scans(Chunk* on_device, const Chunk* on_host, unsigned chunks,
                                            unsigned chunks_with_filters, Chunk** cell) {
  const unsigned first = blockIdx.x * blockDim.x + threadIdx.x;
  for (unsigned index = first; index < chunks_with_filters; index += gridDim.x * blockDim.x)
    on_device[index] = index < chunks ? on_host[index] : Chunk();
  if (first == 0 && cell != nullptr) *cell = on_device;
}

extern "C" __global__ void __launch_bounds__(kspy::wire::kScanThreads, kspy::wire::kScanBlocksInSm)
    kspy_scan(ScanJob* job, ScanJob* const* cell, unsigned step, unsigned is_after) {
  if (cell != nullptr) job = *cell;
  if (job == nullptr || step >= job->steps) return;
  // The flag can change at any time, and a block's threads must agree.
  if (__syncthreads_or(job->is_revoked != 0 ? 1 : 0) != 0) return;
  const kspy::shim::Step regions(job, step);
  const std::uint64_t first_of_block = std::uint64_t{blockIdx.x} * blockDim.x;
  for (ScanRegion* region = regions.begin; region != regions.end; ++region) {
    if (!kspy::shim::is_due(*region, is_after != 0) || first_of_block >= kspy::shim::Rows(*region).chunks())
      continue;
    Tally own{};
    kspy::shim::tally_region(job, *region, is_after != 0, first_of_block + threadIdx.x,
                             std::uint64_t{gridDim.x} * blockDim.x, own);
    Tally& total = is_after != 0 ? region->after : region->before;
    join_finite(own, total);
    join_bad(own, total);
  }
}

// One block copies the job back, so that it can set the state last.
extern "C" __global__ void kspy_end_scans(Chunk* on_host, const Chunk* on_device, unsigned chunks,
                                          Chunk** cell, kspy::wire::ScanState state) {
  for (unsigned index = threadIdx.x + sizeof(ScanJob) / sizeof(Chunk); index < chunks; index += blockDim.x)
    on_host[index] = on_device[index];
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (cell != nullptr) *cell = nullptr;
  reinterpret_cast<volatile ScanJob*>(on_host)->state = state;
}
