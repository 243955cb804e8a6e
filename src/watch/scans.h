// The collector's side of wire/scan.h: it says what the GPU is to scan, shares out the room for that, and
// reads the tallies.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "base/arena.h"
#include "base/ranges.h"
#include "record/view.h"
#include "wire/events.h"
#include "wire/pinned.h"

namespace kspy::watch {

using record::element_type_named, record::View;

// The two sorts of bad value.
enum Sort : std::uint8_t { kNan, kInfinity };
constexpr std::array kSorts = {kNan, kInfinity};
template <typename T>
using BySort = std::array<T, kSorts.size()>;

// A wire::Tally. Places are in bytes from the region's address.
struct Tallied {
  static constexpr std::uint64_t kNowhere = UINT64_MAX;

  BySort<std::uint64_t> count{}, fresh{};
  BySort<std::uint64_t> first{kNowhere, kNowhere}, first_fresh{kNowhere, kNowhere};
  std::uint64_t replaced_nans = 0, negative_infinities = 0, end_of_bad = 0;
  std::uint64_t checksum = 0, bad_checksum = 0;
  std::optional<double> min, max;  // Of the finite values.

  Tallied() = default;
  Tallied(const wire::Tally& tally, decode::Scalar format);

  bool has_bad() const { return end_of_bad > 0; }
  std::uint64_t first_bad() const { return std::min(first[kNan], first[kInfinity]); }
  // How many surely were not there before the kernel.
  std::uint64_t written(Sort sort) const { return fresh[sort] + (sort == kNan ? replaced_nans : 0); }
};

// The view's elements, in the order of memory and each once. Nothing if the GPU cannot scan them.
std::optional<wire::ScanRegion> scan_region_of(std::uint64_t address, const View& view);
// Has the scan after the kernel tell new bad values from old ones.
void add_filter(wire::ScanRegion& region);

constexpr std::uint64_t round_up(std::uint64_t number, std::uint64_t unit) {
  return (number + unit - 1) / unit * unit;
}

// What the parts want scanned around one call. A step is a kernel. The regions must last until the job is
// submitted.
struct ScanRequest {
  struct Piece {
    std::size_t step;
    std::span<const wire::ScanRegion> regions;
  };

  std::size_t steps = 1;
  std::vector<Piece> pieces;

  // Returns the number for Job::results_of.
  std::size_t add(std::size_t step, std::span<const wire::ScanRegion> regions) {
    pieces.push_back({step, regions});
    return pieces.size() - 1;
  }
};

class ScanQueue {
 public:
  // A thread's jobs on one stream. They finish in order.
  using LaneId = std::pair<std::uint64_t, std::uint32_t>;

  struct Result {
    wire::Tally before, after;
    bool is_unreadable;
  };

  struct Job {
    LaneId lane;
    std::uint32_t offset = 0;  // For wire::Order::scan_job.
    wire::ScanJob header{};
    wire::ScanState state = wire::ScanState::kPlanned;
    std::vector<Result> results;  // Once it is done, one for each region of each step.
    std::vector<std::pair<std::uint32_t, std::uint32_t>> pieces;  // The first result of each, and how many.
    bool has_branches = false;                                    // Once it is done, as in wire::ScanJob.
    bool is_in_way = false;                                       // It is to read memory that is being freed.
    bool is_revoked = false;
    bool keeps_room =
        false;  // The word that revokes it may yet be written, and must not land in a later job.

    std::span<const Result> results_of(std::size_t piece) const {
      return std::span(results).subspan(pieces[piece].first, pieces[piece].second);
    }
    // For a job that has come to another state than kDone.
    std::string_view why_not_done() const {
      return is_revoked ? "memory that it was to scan was freed before it ended"
                        : "the process could not queue its scans";
    }
  };

  explicit ScanQueue(wire::PinnedArea& area) : area_(area) {}

  // If there is no room, this waits for earlier jobs, but not for a stream that is stuck. Null if no room
  // comes.
  std::shared_ptr<const Job> submit(const wire::Call& call, const ScanRequest& request);
  // Takes in the jobs that have finished.
  void harvest();
  // The job's stream has finished nothing for wire::kWaitLimit.
  bool is_stuck(const Job& job) const { return is_stuck(job.lane); }

  void note_free(ByteRange freed);
  // The unfinished jobs that are to read freed memory, but for those of the lane in which the free is
  // ordered.
  std::vector<Job*> in_way_of_free(const LaneId& ordered);
  // The job's results will not count. The process must still tell the GPU.
  void revoke(Job& job);

 private:
  struct Lane {
    std::deque<std::shared_ptr<Job>> jobs;
    std::uint32_t pinned_bytes = 0, device_bytes = 0;
    std::int64_t moved_ns = 0;
  };

  bool is_stuck(const LaneId& id) const;
  bool reserve(Job& job);
  bool await_room(Job& job);
  void write(Job& job, const ScanRequest& request, std::uint32_t most_bits) const;
  bool take_results(Job& job) const;
  wire::ScanJob& header_of(const Job& job) const;
  std::span<wire::ScanRegion> regions_of(const Job& job) const;

  wire::PinnedArea& area_;
  Arena pinned_{sizeof area_.scans}, device_{wire::kScanMemoryBytes};
  std::map<LaneId, Lane> lanes_;  // Those that have jobs.
};

}  // namespace kspy::watch
