// Runs one replay of a graph in parts, so that the collector can read memory between two of its kernels.
//
// The parts are graphs of kspy's own, with the same nodes, and with the same edges within each part. They run
// one after another. All are instantiated before any runs, so if the driver refuses one, nothing is lost.
#pragma once

#include "shim/state/driver.h"
#include "wire/watch.h"

namespace kspy::shim {

class GraphParts : Scoped {
 public:
  ~GraphParts();

  // Takes the details of an Action::kAddNode. It calls no driver, so it may serve an order.
  void add(wire::Bytes node) { nodes_.emplace_back(node.begin(), node.end()); }

  // Returns wire::kNotSplit if the parts cannot be made.
  std::int32_t launch_next(CUstream stream);

  // From now on, the program's own graph must not be launched.
  bool has_begun() const { return has_begun_; }
  CUresult launch_rest(CUstream stream);

 private:
  bool instantiate();

  std::vector<std::vector<std::byte>> nodes_;
  std::vector<CUgraphExec> parts_;  // Null for one that has no node.
  std::size_t next_ = 0;
  bool has_begun_ = false;
};

}  // namespace kspy::shim
