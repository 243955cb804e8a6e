// What was known about each launch when a stream captured it. By the time its graph is instantiated,
// PyTorch has freed the graph's intermediate tensors, and the cuBLAS call around it is long over.
#pragma once

#include <list>
#include <optional>
#include <unordered_map>

#include "collect/kernel.h"

namespace kspy::collect {

class CapturedLaunches {
 public:
  void add(const Launch& launch);

  // The earliest one with the node's kernel and arguments, or the one that this node took before.
  std::optional<HeldLaunch> take(const Launch& node, std::uint64_t handle);

 private:
  std::unordered_map<std::size_t, std::list<HeldLaunch>> by_contents_;
  std::size_t bytes_ = 0;
  std::unordered_map<std::uint64_t, HeldLaunch> by_node_;  // A graph can be instantiated again.
  std::size_t node_bytes_ = 0;
};

}  // namespace kspy::collect
