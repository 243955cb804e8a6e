// The order among the nodes of one graph, as chains of nodes that each depend on the one before.
#pragma once

#include <unordered_map>
#include <vector>

#include "wire/waits.h"

namespace kspy::collect {

class Branches {
 public:
  static constexpr std::size_t kMaxBranches = 64;

  // As in a `work` record.
  struct Place {
    std::uint32_t branch = 0, place = 0;
    std::vector<std::uint32_t> follows;
  };

  // Takes the handles of the nodes that it depends on, which have all been added.
  void add(const wire::EdgesEvent& node, std::span<const std::uint64_t> dependencies) {
    waits_outside_ = waits_outside_ || node.waits_outside != 0;
    signals_outside_ = signals_outside_ || node.signals_outside != 0;
    if (is_too_wide()) return;
    Place added{.place = static_cast<std::uint32_t>(places_.size() + 1),
                .follows = std::vector<std::uint32_t>(ends_.size())};
    for (const std::uint64_t dependency : dependencies) {
      const auto before = places_.find(dependency);
      if (before == places_.end()) continue;
      const auto& [branch, place, follows] = before->second;
      for (std::size_t each = 0; each < follows.size(); ++each)
        added.follows[each] = std::max(added.follows[each], follows[each]);
      added.follows[branch] = std::max(added.follows[branch], place);
    }
    while (added.branch < ends_.size() && added.follows[added.branch] != ends_[added.branch]) ++added.branch;
    if (added.branch == ends_.size()) ends_.emplace_back();
    ends_[added.branch] = added.place;
    places_.insert_or_assign(node.node, std::move(added));
  }

  // All zeros if the graph is one chain, or has to be taken for one.
  Place place_of(std::uint64_t node) const {
    const auto found = ends_.size() > 1 && !is_too_wide() ? places_.find(node) : places_.end();
    return found != places_.end() ? found->second : Place();
  }

  bool is_too_wide() const { return ends_.size() > kMaxBranches; }
  bool waits_outside() const { return waits_outside_; }
  bool signals_outside() const { return signals_outside_; }

 private:
  std::unordered_map<std::uint64_t, Place> places_;  // By node.
  std::vector<std::uint32_t> ends_;                  // The last place of each branch.
  bool waits_outside_ = false, signals_outside_ = false;
};

}  // namespace kspy::collect
