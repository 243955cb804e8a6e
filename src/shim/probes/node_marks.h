// Shares out the node marks of wire/pinned.h among executable graphs.
#pragma once

#include "base/arena.h"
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
    const std::optional<std::uint32_t> start = marks_.find(size);
    if (start) marks_.take(*start, size);
    return start;
  }

  void release(std::uint32_t start) { marks_.release(start); }

 private:
  Arena marks_{wire::kMaxProbedKernels};
};

}  // namespace kspy::shim
