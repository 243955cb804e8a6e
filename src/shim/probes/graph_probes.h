// Puts kspy's marks and scans, the probes, around the kernels of an executable graph.
//
// They are in the program's own graph only for the call that instantiates or updates. So the program never
// finds them there, and its handles of nodes go on serving for updates. They only add edges, which go with
// them.
#pragma once

#include "shim/probes/context.h"
#include "shim/state/graph_nodes.h"

namespace kspy::shim {

struct Instantiation {
  CUresult result = CUDA_SUCCESS;
  wire::Probing probing = wire::Probing::kNotAsked;
  std::uint32_t first_mark = 0;
};

// These two only make the real call, unless an option asks for probes.
Instantiation instantiate_with_probes(FunctionRef<CUresult> real, const CUgraphExec* executable,
                                      CUgraph graph, bool device_launchable);
// `graph` replaces the child graph of that node, or the whole if that is null. If the call fails and stores a
// probe in one of `blamed`, that gets the probe's kernel.
CUresult update_with_probes(FunctionRef<CUresult> real, CUgraphExec executable, CUgraphNode child_node,
                            CUgraph graph, std::initializer_list<CUgraphNode*> blamed);

void forget_probes(CUgraphExec executable);

// Lives around a replay and the work that sets its graph's cell. CUDA runs a graph's replays one at a time,
// on whatever streams, and this has that work wait its turn too.
class ReplayOrder : Scoped {
 public:
  ReplayOrder(CUgraphExec executable, const ProbeContext& probes, CUstream stream);
  ~ReplayOrder();

  // The address of the graph's GraphCell. 0 if `executable` is null, or has no probes in that context.
  std::uint64_t cell() const { return cell_; }
  // Some of its nodes can run side by side.
  bool has_branches() const { return has_branches_; }

 private:
  struct ProbedGraph* graph_ = nullptr;
  CUstream stream_;
  std::uint64_t cell_ = 0;
  bool has_branches_ = false;
};

}  // namespace kspy::shim
