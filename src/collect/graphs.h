// The executable graphs of one process, as they are now.
#pragma once

#include <list>
#include <unordered_map>

#include "collect/launch.h"
#include "wire/annotations.h"

namespace kspy::collect {

struct GraphNode {
  wire::GraphNodeEvent event;
  bool is_enabled = true;
  Launch launch;  // If the node is a kernel.
  BoundTransfer transfer;
  std::uint64_t cupti_node = 0;
  std::shared_ptr<const HloOperation> added_by;  // Known only outside child graphs.

  wire::NodeKind kind() const { return event.kind; }
  // It counts among the graph's kernels, since it is one or may hide some.
  bool has_number() const {
    using enum wire::NodeKind;
    return kind() != kChild && kind() != kTransfer && kind() != kForeign;
  }
};

// The enabled kernels of a graph at one time. Replays share it until the graph or its buffers change.
struct GraphKernels {
  struct Kernel {
    Launch launch;           // Its `seq` counts from the replay's first kernel.
    std::uint32_t mark = 0;  // Among the node marks, if the graph is probed.
    std::shared_ptr<const HloOperation> added_by;
  };

  bool is_known = false;
  bool has_hidden_kernels = false;  // As in a conditional node.
  wire::Probing probing = wire::Probing::kNotAsked;
  std::vector<Kernel> kernels;
  std::size_t bytes = 0;
};

// By their handles.
struct NodeEdges {
  std::uint64_t node = 0;
  std::vector<std::uint64_t> dependencies;
};

struct Graph {
  std::uint32_t id = 0;
  std::uint64_t replays = 0;
  std::vector<GraphNode> nodes;
  // Only in a small capture. In the order of `nodes`, but it has empty nodes too, and a child follows its
  // own.
  std::vector<NodeEdges> edges;
  std::unordered_map<std::uint64_t, std::size_t> index_by_handle;
  bool is_stale = false;  // An update could not be matched to its nodes.
  bool has_conditional = false;
  wire::Probing probing = wire::Probing::kNotAsked;
  std::uint32_t first_mark = 0;
  // Some node's buffer is not as it was when the graph was built, as of this BufferMap::graph_epoch().
  bool has_changed_buffers = false;
  std::uint64_t epoch = 0;
  std::shared_ptr<const GraphKernels> kernels;  // See GraphTable::kernels_of.
};

// What was known about each launch when a stream captured it. By the time its graph is instantiated,
// PyTorch has freed the graph's intermediate tensors, and the cuBLAS call around it is long over.
class GraphCaptures {
 public:
  void add(const Launch& launch);
  void name_node(const wire::GraphCaptureEvent& event);

  // Gives `node` what was known about the earliest launch with its kernel and arguments, or about the launch
  // that it took before. False if there is none.
  bool recall(Launch& node, std::uint64_t handle);

 private:
  struct Known {
    std::size_t contents = 0;  // A hash of the kernel and the arguments.
    Origin origin;
    std::vector<Binding> bindings;
    std::shared_ptr<Gemm> gemm;
    std::size_t bytes = 0;
  };

  const Known* take(std::size_t contents, std::uint64_t handle);

  std::unordered_map<std::uint32_t, Known> latest_by_thread_;  // These two have only origins.
  std::unordered_map<std::uint64_t, Known> origins_;  // By node. A clone's or a child's are not here.
  std::unordered_map<std::size_t, std::list<Known>> by_contents_;
  std::size_t bytes_ = 0;
  std::unordered_map<std::uint64_t, Known> by_node_;  // A graph can be instantiated again.
  std::size_t node_bytes_ = 0;
};

class GraphTable {
 public:
  explicit GraphTable(BufferMap& buffers) : buffers_(buffers) {}

  // Nodes gather until the change that they belong to. A kernel has the bindings of its graph capture.
  void stage(GraphNode node);
  void stage_edges(std::uint64_t graph, NodeEdges edges) { staged_edges_[graph].push_back(std::move(edges)); }
  void apply(const wire::GraphEvent& event);
  Graph* find(std::uint64_t graph);

  // Finds out whether the graph `has_changed_buffers`. If so, refresh() must update each node's copy.
  void begin_replay(Graph& graph);
  void refresh(Launch& launch) const;
  void refresh(BoundTransfer& transfer) const;
  // As of the latest begin_replay().
  const std::shared_ptr<const GraphKernels>& kernels_of(Graph& graph) const;

 private:
  BufferMap& buffers_;
  std::unordered_map<std::uint64_t, Graph> graphs_;
  std::unordered_map<std::uint64_t, std::vector<GraphNode>> staged_;
  std::unordered_map<std::uint64_t, std::vector<NodeEdges>> staged_edges_;
  std::uint32_t last_id_ = 0;
};

}  // namespace kspy::collect
