// Hooks on the calls that make, change and launch an executable graph. The driver cannot read one back, so
// the collector is sent its nodes whenever they change, and a graph launch is one small event.
#pragma once

#include "shim/hooks/launches.h"
#include "shim/hooks/memory.h"
#include "shim/hooks/transfers.h"
#include "shim/probes/graph_probes.h"

namespace kspy::shim {

// A graph capture turns a launch's programmatic serialization into the type of the edge that leads to it.
inline bool has_programmatic_edge(CUgraphNode node) {
  return std::ranges::count(edges_into(node), CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, &CUgraphEdgeData::type) >
         0;
}

// Such an edge lets two kernels run side by side, and the first may be waiting for the second.
inline bool has_launch_order_edge(CUgraphNode node) {
  return std::ranges::count(edges_into(node), CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
                            &CUgraphEdgeData::from_port) > 0;
}

// For a node whose contents kspy cannot read.
inline wire::NodeKind kind_of_other(CUgraphNodeType type) {
  constexpr int kMemcpyBatch = 14;
  constexpr int kFabricCopyBatch = 18;
  switch (static_cast<int>(type)) {
    case CU_GRAPH_NODE_TYPE_CONDITIONAL: return wire::NodeKind::kConditional;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
    case CU_GRAPH_NODE_TYPE_MEMSET:
    case kMemcpyBatch:
    case kFabricCopyBatch:
      report_untraced_copies("a graph's node that is a batch, or that the driver did not describe,");
      return wire::NodeKind::kForeign;
    case CU_GRAPH_NODE_TYPE_HOST:
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL:
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT:
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP: return wire::NodeKind::kForeign;
    default: return wire::NodeKind::kOfUnknownType;
  }
}

inline bool only_orders(CUgraphNodeType type) {
  return type == CU_GRAPH_NODE_TYPE_EMPTY || type == CU_GRAPH_NODE_TYPE_WAIT_EVENT ||
         type == CU_GRAPH_NODE_TYPE_EVENT_RECORD;
}

inline bool waits_outside(int type) {
  return type == CU_GRAPH_NODE_TYPE_WAIT_EVENT || type == CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT ||
         type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP;
}

inline bool signals_outside(int type) {
  return type == CU_GRAPH_NODE_TYPE_EVENT_RECORD || type == CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL ||
         type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP || type == CU_GRAPH_NODE_TYPE_HOST;
}

inline std::optional<wire::Transfer> read_transfer(CUgraphNode node, CUgraphNodeType type) {
  CUDA_MEMCPY3D copy{};
  CUDA_MEMSET_NODE_PARAMS memset{};
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY && driver().copy_params(node, &copy) == CUDA_SUCCESS)
    return copy_3d(&copy);
  if (type == CU_GRAPH_NODE_TYPE_MEMSET && driver().memset_params(node, &memset) == CUDA_SUCCESS)
    return fill_node(&memset);
  return std::nullopt;
}

template <typename Params>
LaunchRequest node_request(const Params& params) {
  const void* function = params.func;
  if constexpr (requires { params.kern; }) {
    if (function == nullptr) function = params.kern;
  }
  return {Api::kCuGraphLaunch, function, shape_in(params), nullptr, params.kernelParams, params.extra};
}

struct GraphSize {
  const void* handle;
  std::atomic<std::uint64_t> kernels = 1;
};
inline constinit HandleMap<GraphSize> graph_sizes;

// How many kernel nodes the graph was instantiated with, or 1 if the process was not traced then. This takes
// no lock.
inline std::uint64_t kernels_in(CUgraphExec executable) {
  const GraphSize* size = graph_sizes.find(executable);
  return size != nullptr ? size->kernels.load(std::memory_order_relaxed) : 1;
}

// Sends nodes, and then the change that applies them to an executable graph.
class GraphSnapshot {
 public:
  GraphSnapshot(wire::RingWriter& ring, CUgraphExec executable) : ring_(ring), executable_(executable) {}

  void add_graph(CUgraph graph, std::uint32_t depth = 0) {
    const std::optional<Nodes> nodes = in_dependency_order(graph);
    if (!nodes) return add_other(nullptr, depth, wire::NodeKind::kUnreadable);
    for (CUgraphNode node : *nodes) add_node(node, depth);
  }

  void add_kernel(CUgraphNode node, const LaunchRequest& request, std::uint32_t depth = 0) {
    ++kernels_;
    const Kernel kernel = driver_kernel(ring_, request.function);
    const wire::GraphNodeEvent event = node_event(node, depth, wire::NodeKind::kKernel);
    const wire::Slot slot = ring_.reserve(wire::EventKind::kGraphNode,
                                          sizeof event + launch_event_size(kernel) + request.listed_bytes());
    if (!slot) return;
    std::memcpy(ring_.payload(slot), &event, sizeof event);
    write_launch_header(ring_.payload(slot) + sizeof event, {}, kernel, request);
    write_launch_params(ring_.payload(slot) + sizeof event, kernel, request);
    ring_.publish(slot, wire::SlotState::kDone);
  }

  void add_transfer(CUgraphNode node, const wire::Transfer& transfer, std::uint32_t depth = 0) {
    ring_.send(wire::EventKind::kGraphNode, node_event(node, depth, wire::NodeKind::kTransfer),
               wire::bytes_of(transfer));
  }

  // A child graph's first nodes depend on `outer`, and its own node on all of its nodes, which this returns.
  Nodes add_edges(CUgraph graph, const Nodes& outer = {}) {
    Nodes nodes = in_dependency_order(graph).value_or(Nodes());
    for (CUgraphNode node : nodes) {
      Nodes before = dependencies_of(node).value_or(Nodes());
      if (before.empty()) before = outer;
      const int type = type_of(node);
      if (CUgraph child = nullptr;
          type == CU_GRAPH_NODE_TYPE_GRAPH && driver().child_graph(node, &child) == CUDA_SUCCESS)
        std::ranges::copy(add_edges(child, before), std::back_inserter(before));
      ring_.send(wire::EventKind::kEdges,
                 wire::EdgesEvent{number_of(executable_), number_of(node), size_of(before),
                                  static_cast<std::uint8_t>(waits_outside(type)),
                                  static_cast<std::uint8_t>(signals_outside(type))},
                 before);
    }
    return nodes;
  }

  // Applies what has been added, to `node` or to the whole graph.
  void commit(wire::GraphChange change, CUgraphNode node = nullptr) {
    note_changed_graph(executable_);
    ring_.send(wire::EventKind::kGraph, wire::GraphEvent{number_of(executable_), number_of(node), change, 0});
  }

  void commit_instantiation(bool device_launchable, const Instantiation& made) {
    graph_sizes.find_or_add(ColdSection(), executable_).kernels = kernels_;
    note_new_graph(ring_, executable_, kernels_, needs_own_launch_ || device_launchable);
    ring_.send(wire::EventKind::kGraph,
               wire::GraphEvent{number_of(executable_), 0, wire::GraphChange::kInstantiated,
                                static_cast<std::uint8_t>(device_launchable), made.probing, made.first_mark});
  }

 private:
  wire::GraphNodeEvent node_event(CUgraphNode node, std::uint32_t depth, wire::NodeKind kind) const {
    return {number_of(executable_), number_of(node), depth, kind};
  }

  void add_other(CUgraphNode node, std::uint32_t depth, wire::NodeKind kind) {
    ring_.send(wire::EventKind::kGraphNode, node_event(node, depth, kind));
  }

  void add_node(CUgraphNode node, std::uint32_t depth) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    CUDA_KERNEL_NODE_PARAMS_v2 params{};
    CUgraph child = nullptr;
    if (driver().node_type(node, &type) != CUDA_SUCCESS ||
        (type == CU_GRAPH_NODE_TYPE_KERNEL && driver().node_params(node, &params) != CUDA_SUCCESS) ||
        (type == CU_GRAPH_NODE_TYPE_GRAPH && driver().child_graph(node, &child) != CUDA_SUCCESS)) {
      add_other(node, depth, wire::NodeKind::kUnreadable);
    } else if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      LaunchRequest request = node_request(params);
      const std::vector<CUlaunchAttribute> attributes = attributes_of(node);
      request.apply(attributes);
      if (has_programmatic_edge(node)) request.flags |= wire::kProgrammatic;
      add_kernel(node, request, depth);
    } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
      add_other(node, depth, wire::NodeKind::kChild);
      add_graph(child, depth + 1);
    } else if (const std::optional<wire::Transfer> transfer = read_transfer(node, type)) {
      add_transfer(node, *transfer, depth);
    } else if (!only_orders(type)) {
      add_other(node, depth, kind_of_other(type));
    }
    if (!ring_.collector().takes_turns) return;
    CUcontext current = current_context();
    needs_own_launch_ |= (only_orders(type) && type != CU_GRAPH_NODE_TYPE_EMPTY) ||
                         has_launch_order_edge(node) || (params.ctx != nullptr && params.ctx != current);
  }

  wire::RingWriter& ring_;
  CUgraphExec executable_;
  std::uint64_t kernels_ = 0;
  bool needs_own_launch_ = false;
};

inline CUresult instantiate_with_flags(Real real, CUgraphExec* executable, CUgraph graph, cuuint64_t flags) {
  const bool device_launchable = (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0;
  const Instantiation made = instantiate_with_probes(real.call, executable, graph, device_launchable);
  return if_succeeded(made.result, real.null_means, [&](Succeeded call) {
    report_memory({number_of(graph), 0, wire::MemoryChange::kInstantiated, number_of(*executable)});
    GraphSnapshot snapshot(call.ring, *executable);
    snapshot.add_graph(graph);
    if (call.ring.collector().records_order || call.ring.collector().takes_turns) snapshot.add_edges(graph);
    snapshot.commit_instantiation(device_launchable, made);
  });
}

inline CUresult instantiate_graph(Real real, CUgraphExec* executable, CUgraph graph) {
  return instantiate_with_flags(real, executable, graph, 0);
}

inline CUresult instantiate_with_params(Real real, CUgraphExec* executable, CUgraph graph,
                                        CUDA_GRAPH_INSTANTIATE_PARAMS* params) {
  return params != nullptr ? instantiate_with_flags(real, executable, graph, params->flags) : real();
}

// `Contents` is a child graph, or points to the parameters of a kernel, a copy or a memset.
template <typename Contents>
void update_node(Succeeded call, CUgraphExec executable, CUgraphNode node, Contents contents) {
  GraphSnapshot snapshot(call.ring, executable);
  if constexpr (std::is_same_v<Contents, CUgraph>) {
    snapshot.add_graph(contents);
  } else if constexpr (requires { contents->func; }) {
    snapshot.add_kernel(node, node_request(*contents));
  } else if constexpr (requires { contents->elementSize; }) {
    snapshot.add_transfer(node, fill_node(contents));
  } else {
    snapshot.add_transfer(node, copy_3d(contents));
  }
  snapshot.commit(wire::GraphChange::kUpdated, node);
}

// For a whole graph or a child. `blamed` are the nodes that the call names if it fails.
inline CUresult replace_graph(Real real, CUgraphExec executable, CUgraphNode child_node, CUgraph graph,
                              std::initializer_list<CUgraphNode*> blamed = {}) {
  return if_succeeded(update_with_probes(real.call, executable, child_node, graph, blamed), real.null_means,
                      [&](Succeeded call) { update_node(call, executable, child_node, graph); });
}

inline CUresult update_graph_v1(Real real, CUgraphExec executable, CUgraph graph, CUgraphNode* error_node) {
  return replace_graph(real, executable, nullptr, graph, {error_node});
}

inline CUresult update_graph(Real real, CUgraphExec executable, CUgraph graph,
                             CUgraphExecUpdateResultInfo* info) {
  if (info == nullptr) return replace_graph(real, executable, nullptr, graph);
  return replace_graph(real, executable, nullptr, graph, {&info->errorNode, &info->errorFromNode});
}

inline CUresult update_child(Real real, CUgraphExec executable, CUgraphNode node, CUgraph graph) {
  return replace_graph(real, executable, node, graph);
}

inline CUresult update_any_node(Real real, CUgraphExec executable, CUgraphNode node,
                                CUgraphNodeParams* params) {
  if (params != nullptr && params->type == CU_GRAPH_NODE_TYPE_GRAPH)
    return replace_graph(real, executable, node, params->graph.graph);
  return if_succeeded(real(), real.null_means, [&](Succeeded call) {
    if (params->type == CU_GRAPH_NODE_TYPE_KERNEL) update_node(call, executable, node, &params->kernel);
    if (params->type == CU_GRAPH_NODE_TYPE_MEMCPY)
      update_node(call, executable, node, &params->memcpy.copyParams);
    if (params->type == CU_GRAPH_NODE_TYPE_MEMSET) update_node(call, executable, node, &params->memset);
  });
}

inline void enable_node(Succeeded call, CUgraphExec executable, CUgraphNode node, unsigned enabled) {
  GraphSnapshot(call.ring, executable)
      .commit(enabled != 0 ? wire::GraphChange::kEnabled : wire::GraphChange::kDisabled, node);
}

// Reports before the real call. After it, another thread may already have been given the handle.
inline void destroy_graph(Before, CUgraphExec executable) {
  // The next graph with this handle may be made after the tracing has ended, and must not inherit the size.
  if (GraphSize* size = graph_sizes.find(executable)) size->kernels = 1;
  forget_probes(executable);
  report_memory({0, 0, wire::MemoryChange::kExecutableGone, number_of(executable)});
  if (wire::RingWriter* ring = active_ring())
    GraphSnapshot(*ring, executable).commit(wire::GraphChange::kDestroyed);
}

template <DefaultStream Default>
CUresult launch_graph(CUresult (*real)(CUgraphExec, CUstream), CUgraphExec executable, CUstream stream) {
  wire::RingWriter* ring = this_thread.in_driver ? nullptr : active_ring();
  if (ring == nullptr) {
    if (!this_thread.in_driver) count_missed(kernels_in(executable));
    return real(executable, stream);
  }
  ring->prefetch_head();
  driver();
  note_origin(*ring);
  const wire::GraphLaunchEvent event{
      describe_call(*ring, Api::kCuGraphLaunch, explicit_stream(stream, Default)), number_of(executable)};
  const wire::Slot slot = ring->reserve(wire::EventKind::kGraphLaunch, sizeof event);
  yield_to_exit();
  if (slot) {
    std::memcpy(ring->payload(slot), &event, sizeof event);
    ring->publish(slot, wire::SlotState::kInCall);
  } else {
    count_missed(kernels_in(executable));
  }
  const CUresult result = call_driver(*ring, slot, {.graph = executable}, explicit_stream(stream, Default),
                                      [&] { return real(executable, stream); });
  finish_call(*ring, slot, result);
  ring->pad(kernels_in(executable));
  return result;
}

}  // namespace kspy::shim
