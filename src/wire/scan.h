// A scan: the GPU counts the NaNs or the changed bytes of some memory, just before and after a kernel. The
// collector writes a ScanJob into the pinned area, and the GPU fills in its tallies. nvcc compiles this file
// too.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kspy::wire {

// Of the GPU's memory, in each context. It holds the jobs that are under way.
constexpr std::uint32_t kScanMemoryBytes = 48U << 20;
constexpr std::uint32_t kScanAlignment = 16;
constexpr std::uint32_t kScanThreads = 256;
constexpr std::uint32_t kScanBlocksInSm = 3;
constexpr std::size_t kScanAxes = 4;

// A filter tells apart the NaN that a GPU computes, any other NaN, and the two infinities. So a kernel's NaNs
// show even in memory that was full of others.
constexpr std::uint32_t kFilterClasses = 4;

// All zeros stand for no element, so that threads can join their tallies in any order.
struct Tally {
  enum Sum : std::uint8_t {
    kChecksum,  // Of all elements and their places.
    kBadChecksum,
    kNans,
    kInfinities,
    kNegativeInfinities,
    // After the kernel, with a filter: those in places that surely had no NaN before, or no such infinity.
    kNewNans,
    kNewInfinities,
    kReplacedNans,  // They are of another class than the NaN that may have been there.
    kSums,
    kChangedBytes = kNans,
  };
  // A least value is kept as its complement. A place is a byte offset from the region's address.
  enum Maximum : std::uint8_t {
    kGreatest,  // These two are finite, and are kept in the form that bits_of_order() undoes.
    kLeast,
    kFirstNan,
    kFirstInfinity,
    kFirstNewNan,  // Or replaced one.
    kFirstNewInfinity,
    kEndOfBad,  // The place behind the last NaN or infinity.
    kMaxima,
    kFirstChange = kFirstNan,
    kEndOfChanges = kEndOfBad,
  };

  std::array<std::uint64_t, kSums> sums;
  std::array<std::uint64_t, kMaxima> maxima;
};

// An order sorts floats as unsigned numbers. This gives the float's bits, at the top. Those below them mean
// nothing.
constexpr std::uint64_t bits_of_order(std::uint64_t order) {
  constexpr std::uint64_t kSign = std::uint64_t{1} << 63;
  return (order & kSign) != 0 ? order ^ kSign : ~order;
}

enum class ScanKind : std::uint8_t {
  kFloats,
  // One row, which the scan before copies to `filter_offset`, and the scan after compares with that copy.
  kGuard,
  // One row of 64-bit words. kGreatest and kLeast are of those from `least_bad` on and below `least_nan`.
  kPointers,
};

// No allocator packs its blocks closer than this, and no page is smaller.
constexpr std::uint64_t kAllocationGrain = 512;

// Rows of floats. Places are in bytes, and must be multiples of `width`.
struct alignas(kScanAlignment) ScanRegion {
  std::uint64_t address;
  std::uint64_t row_bytes;
  std::array<std::uint64_t, kScanAxes> strides;
  std::array<std::uint32_t, kScanAxes> sizes;  // Innermost first, and 1 if unused. Their product has 32 bits.

  // The least magnitudes that are not finite and that are NaN, with the float at the top.
  std::uint64_t least_bad;
  std::uint64_t least_nan;
  std::uint8_t width;  // 1, 2, 4 or 8.

  bool is_scanned_before;
  bool is_scanned_after;
  bool is_unreadable;  // The process sets it, if the driver does not say that its GPU may read all of this.

  // The scan before sets a bit for each bad element. With fewer than kFilterClasses bits for each element,
  // some share one.
  std::uint32_t filter_offset;  // From the job.
  std::uint32_t filter_bits;    // A power of 2, or 0 for no filter.
  ScanKind kind;

  Tally before;
  Tally after;

  constexpr std::uint64_t last_byte() const {
    std::uint64_t last = address + row_bytes - 1;
    for (std::size_t axis = 0; axis < kScanAxes; ++axis) last += (sizes[axis] - 1) * strides[axis];
    return last;
  }

  constexpr std::uint64_t copied_bytes() const {
    return kind == ScanKind::kGuard
               ? (last_byte() / kScanAlignment + 1 - address / kScanAlignment) * kScanAlignment
               : 0;
  }
};

enum class ScanState : std::uint32_t {
  kPlanned,
  kDone,        // The GPU has written the tallies.
  kNotScanned,  // The process could not queue the scans, and the GPU does not touch the job any more.
};

// The scans of one launch, or of each kernel of a graph's replay. It is followed by `steps` + 1 words that
// give each kernel's first region, and then by the regions. On the GPU the filters come behind those.
struct alignas(kScanAlignment) ScanJob {
  ScanState state;
  std::uint32_t steps;
  std::uint32_t bytes;          // With the regions.
  std::uint32_t filter_bytes;   // A multiple of kScanAlignment.
  std::uint32_t device_offset;  // In the scans' memory on the GPU. Likewise.

  // The process sets these two before it queues the scans.
  bool has_branches;     // Nodes of the graph can run side by side.
  std::uint64_t probes;  // Its ProbeContext.

  // Not 0 once memory that the job was to read is being freed. No scan begins after that.
  std::uint64_t is_revoked;

  static constexpr std::uint32_t regions_offset(std::uint32_t steps) {
    const std::uint32_t end = sizeof(ScanJob) + (steps + 1) * sizeof(std::uint32_t);
    return (end + kScanAlignment - 1) / kScanAlignment * kScanAlignment;
  }
};

}  // namespace kspy::wire
