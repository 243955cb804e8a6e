// Shares out the node marks of wire/pinned.h among executable graphs.
#pragma once

#include <map>
#include <optional>

#include "wire/pinned.h"

namespace kspy::shim {

// It goes round, because a graph that is destroyed may still be running.
class NodeMarkGroups {
 public:
  std::optional<std::uint32_t> take(std::uint32_t kernels) {
    if (kernels > wire::kMaxProbedKernels) return std::nullopt;
    // A graph with no kernel takes a group too, for its cell.
    const std::uint32_t size =
        (std::max(kernels, 1U) + wire::kKernelsInGroup - 1) / wire::kKernelsInGroup * wire::kKernelsInGroup;
    for (std::uint32_t start : {next_, 0U}) {
      for (auto taken = end_by_start_.lower_bound(start);
           taken != end_by_start_.end() && taken->first < start + size; ++taken)
        start = taken->second;
      if (size > wire::kMaxProbedKernels - start) continue;
      next_ = end_by_start_[start] = start + size;
      return start;
    }
    return std::nullopt;
  }

  void release(std::uint32_t start) { end_by_start_.erase(start); }

 private:
  std::map<std::uint32_t, std::uint32_t> end_by_start_;
  std::uint32_t next_ = 0;
};

}  // namespace kspy::shim
