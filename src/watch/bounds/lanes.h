// What each thread has had under way on each stream, and when. A guard can change for any of that work.
#pragma once

#include <deque>

#include "watch/bounds/guards.h"
#include "watch/scans.h"

namespace kspy::watch {

// A launch, a copy or a memset. Its times are bounds, on the collector's clock.
struct LaneWork {
  static constexpr std::int64_t kNotYet = INT64_MAX;

  wire::Call call{};
  std::shared_ptr<const Guards> guards;  // Null if it may write anywhere.
  bool is_transfer = false;
  std::int64_t begun_us = 0, returned_us = kNotYet, ended_us = kNotYet;

  std::unique_ptr<Launch> launch;  // Of one that is still to be judged.
  std::shared_ptr<const ScanQueue::Job> job;
  std::size_t piece = 0;
  std::string why_unscanned;
  bool may_follow_pointers = false;  // Until its scans show that its memory holds none.

  bool is_wild() const { return !guards || guards->may_write_anywhere || may_follow_pointers; }

  // Whether the other can have run between the scans of this launch.
  bool may_meet(const LaneWork& other) const {
    if (other.call.stream != call.stream) return other.begun_us <= ended_us && begun_us <= other.ended_us;
    if (other.call.tid != call.tid) return other.begun_us <= returned_us && begun_us <= other.returned_us;
    return other.call.ticks == call.ticks && &other != this && job->has_branches;
  }
};
using SharedWork = std::shared_ptr<LaneWork>;

class Lanes {
 public:
  void add(SharedWork work) {
    Lane& lane = lanes_[{work->call.stream, work->call.tid}];
    lane.open.push_back(std::move(work));
    if (lane.ended.size() > kMostOfLane) {
      forgotten_until_us_ = std::max(forgotten_until_us_, lane.ended.front()->ended_us);
      lane.ended.pop_front();
    }
  }

  // The work that has ended since the last call, by the GPU's marks. Without an area, that is all of it.
  std::vector<SharedWork> take_ended(wire::PinnedArea* area, std::int64_t now_us) {
    std::vector<SharedWork> taken;
    for (auto& [id, lane] : lanes_) {
      const std::uint64_t mark = area != nullptr ? area->lane_mark(id.first, id.second).load() : UINT64_MAX;
      const auto has_ended = [&](const LaneWork& work) {
        return area == nullptr || (work.call.ticks <= mark && work.returned_us != LaneWork::kNotYet);
      };
      for (; !lane.open.empty() && (has_ended(*lane.open.front()) || lane.open.size() > kMostOfLane);
           lane.open.pop_front()) {
        if (!has_ended(*lane.open.front())) forgotten_until_us_ = now_us + wire::kWaitLimit / 1000;
        lane.open.front()->ended_us = now_us;
        taken.push_back(lane.ended.emplace_back(lane.open.front()));
      }
    }
    return taken;
  }

  // Drops the work that no open one can meet. Returns when the oldest of those began.
  std::int64_t forget() {
    std::int64_t oldest_us = LaneWork::kNotYet;
    for (const auto& [id, lane] : lanes_) {
      if (!lane.open.empty()) oldest_us = std::min(oldest_us, lane.open.front()->begun_us);
    }
    for (auto& [id, lane] : lanes_) {
      while (!lane.ended.empty() && lane.ended.front()->ended_us < oldest_us) lane.ended.pop_front();
    }
    std::erase_if(lanes_,
                  [](const auto& each) { return each.second.open.empty() && each.second.ended.empty(); });
    return oldest_us;
  }

  // The work that can have run between the scans of one that has just ended.
  std::vector<SharedWork> beside(const LaneWork& work) const {
    std::vector<SharedWork> found;
    for (const auto& [id, lane] : lanes_) {
      if (id == ScanQueue::LaneId(work.call.stream, work.call.tid) && !work.job->has_branches) continue;
      for (const std::deque<SharedWork>* list : {&lane.ended, &lane.open})
        std::ranges::copy_if(*list, std::back_inserter(found),
                             [&](const SharedWork& each) { return work.may_meet(*each); });
    }
    return found;
  }

  // False if more may have run beside the work than beside() knows.
  bool knows_all_beside(const LaneWork& work) const { return work.begun_us > forgotten_until_us_; }

 private:
  // A stream that is stuck must not keep all that is done meanwhile.
  static constexpr std::size_t kMostOfLane = 100'000;

  struct Lane {
    std::deque<SharedWork> ended, open;
  };

  std::map<ScanQueue::LaneId, Lane> lanes_;
  std::int64_t forgotten_until_us_ = 0;
};

}  // namespace kspy::watch
