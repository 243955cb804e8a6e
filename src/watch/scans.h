// The collector's side of wire/scan.h: it says what the GPU is to scan, shares out the room for that, and
// reads the tallies.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "watch/view.h"
#include "wire/events.h"
#include "wire/pinned.h"

namespace kspy::watch {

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
  };

  explicit ScanQueue(wire::PinnedArea& area) : area_(area) {}

  // Each step has the regions of one kernel. If there is no room, this waits for earlier jobs, but not for a
  // stream that is stuck. Null if no room comes.
  std::shared_ptr<const Job> submit(const wire::Call& call,
                                    std::span<const std::span<const wire::ScanRegion>> steps);
  // Takes in the jobs that have finished.
  void harvest();
  // The job's stream has finished nothing for wire::kWaitLimit.
  bool is_stuck(const Job& job) const { return is_stuck(job.lane); }

 private:
  // Gives out pieces in rotation.
  class Arena {
   public:
    explicit Arena(std::uint32_t size) : size_(size), free_(size) {}

    // A taker that `holds` some must leave as much free as it has, so that there is room for others.
    std::optional<std::uint32_t> find(std::uint32_t bytes, std::uint32_t holds) const;
    void take(std::uint32_t start, std::uint32_t bytes);
    void release(std::uint32_t start);

   private:
    std::uint32_t size_, free_, next_ = 0;
    std::map<std::uint32_t, std::uint32_t> end_by_start_;
  };

  struct Lane {
    std::deque<std::shared_ptr<Job>> jobs;
    std::uint32_t pinned_bytes = 0, device_bytes = 0;
    std::int64_t moved_ns = 0;
  };

  bool is_stuck(const LaneId& id) const;
  bool reserve(Job& job);
  bool await_room(Job& job);
  bool take_results(Job& job) const;
  wire::ScanRegion* regions_of(const Job& job) const;

  wire::PinnedArea& area_;
  Arena pinned_{sizeof area_.scans}, device_{wire::kScanMemoryBytes};
  std::map<LaneId, Lane> lanes_;  // Those that have jobs.
};

}  // namespace kspy::watch
