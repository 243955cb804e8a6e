#include "shim/probes/graph_probes.h"

#include "shim/link/connection.h"
#include "shim/probes/node_marks.h"

namespace kspy::shim {

// Only the thread that is making a call on the executable graph uses it, as CUDA demands.
struct ProbedGraph {
  const void* handle;
  const ProbeContext* probes = nullptr;  // Null if the graph that has this handle now has none.
  std::uint32_t first_mark = 0;
  std::unordered_map<CUgraphNode, std::uint32_t> first_kernel_by_child = {};
  CUevent replayed = nullptr;
  bool is_being_replayed = false;
  bool has_branches = false;
};

namespace {

using wire::Probing;

constinit HandleMap<ProbedGraph> probed_graphs;

ProbedGraph* find_probed(CUgraphExec executable) {
  ProbedGraph* graph = executable != nullptr ? probed_graphs.find(executable) : nullptr;
  return graph != nullptr && graph->probes != nullptr ? graph : nullptr;
}

// Counts the kernels. Nothing if the driver would refuse to remove a probe again, or might.
std::optional<std::uint32_t> count_if_changeable(CUgraph graph) {
  const std::optional<Nodes> nodes = nodes_of(graph);
  if (!nodes) return std::nullopt;
  std::uint32_t kernels = 0;
  for (CUgraphNode node : *nodes) {
    const int type = type_of(node);
    CUlaunchAttributeValue updatable{};
    CUgraph child = nullptr;
    if (type < 0 || type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || type == CU_GRAPH_NODE_TYPE_MEM_FREE ||
        type > CU_GRAPH_NODE_TYPE_CONDITIONAL)
      return std::nullopt;
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
      driver().node_attribute(node, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, &updatable);
      if (updatable.deviceUpdatableKernelNode.deviceUpdatable != 0) return std::nullopt;
      ++kernels;
    } else if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
      const auto inner =
          driver().child_graph(node, &child) == CUDA_SUCCESS ? count_if_changeable(child) : std::nullopt;
      if (!inner) return std::nullopt;
      kernels += *inner;
    }
  }
  return kernels;
}

// Has the probes in a graph for as long as it lives. Kernels are numbered in the order in which the collector
// is told of them. Graphs of one topology get probes of one topology, as an update needs.
class Probes : Scoped {
 public:
  Probes(const ProbeContext& probes, std::uint32_t first_mark, std::uint32_t first_kernel, CUgraph graph)
      : probes_(probes), first_mark_(first_mark), next_kernel_(first_kernel) {
    add_to(graph);
  }

  ~Probes() {
    const KeepErrno keep_errno;
    for (const Edge& edge : bypassed_) {
      // Without this edge, only the probes keep the program's nodes in order.
      if (driver().add_edges(edge.graph, &edge.from, &edge.to, 1) != CUDA_SUCCESS) return;
    }
    for (const Added& each : added_) driver().destroy_node(each.probe);
  }

  CUresult status() const { return status_; }
  bool has_branches() const { return has_branches_; }
  const std::unordered_map<CUgraphNode, std::uint32_t>& first_kernel_by_child() const { return children_; }

  void blame_kernel(CUgraphNode& node) const {
    const auto found = std::ranges::find(added_, node, &Added::probe);
    if (found != added_.end()) node = found->kernel;
  }

 private:
  struct Added {
    CUgraphNode probe, kernel;
  };

  struct Edge {
    CUgraph graph;
    CUgraphNode from, to;
  };

  struct Place {
    CUgraphNode node;
    int type;
    Nodes dependencies;
    bool follows_kernel = false;  // It is a kernel that waits only for the kernel just before it.
    bool is_link = false;         // It has one plain edge, from a node that has no other dependent.
  };

  std::vector<Place> places_in(CUgraph graph) {
    const std::optional<Nodes> nodes = in_dependency_order(graph);
    if (!nodes) status_ = CUDA_ERROR_INVALID_VALUE;
    std::vector<Place> places;
    std::unordered_map<CUgraphNode, std::size_t> dependents;
    for (CUgraphNode node : nodes.value_or(Nodes())) {
      Place place{node, type_of(node), dependencies_of(node).value_or(Nodes())};
      for (CUgraphNode each : place.dependencies) ++dependents[each];
      const std::vector<CUgraphEdgeData> edges = edges_into(node);
      place.is_link = place.dependencies.size() == 1 &&
                      (edges.empty() || std::bit_cast<std::uint64_t>(edges.front()) == 0);
      // Such an edge lets two kernels run side by side, and the first may be waiting for the second.
      for (std::size_t index = std::min(edges.size(), place.dependencies.size()); index-- > 0;) {
        if (edges[index].from_port == CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER)
          place.dependencies.erase(place.dependencies.begin() + static_cast<std::ptrdiff_t>(index));
      }
      place.follows_kernel = place.type == CU_GRAPH_NODE_TYPE_KERNEL && !places.empty() &&
                             places.back().type == CU_GRAPH_NODE_TYPE_KERNEL &&
                             place.dependencies == Nodes{places.back().node};
      places.push_back(std::move(place));
    }
    for (Place& place : places) place.is_link = place.is_link && dependents[place.dependencies.front()] == 1;
    return places;
  }

  void add_to(CUgraph graph) {
    const std::vector<Place> places = places_in(graph);
    std::unordered_map<CUgraphNode, CUgraphNode> last_probe_by_kernel;
    for (std::size_t index = 0; index < places.size() && status_ == CUDA_SUCCESS; ++index) {
      const Place& place = places[index];
      if (index > 0 && std::ranges::count(place.dependencies, places[index - 1].node) == 0)
        has_branches_ = true;
      Nodes before = place.dependencies;
      for (CUgraphNode& node : before) {
        if (const auto probe = last_probe_by_kernel.find(node); probe != last_probe_by_kernel.end())
          node = probe->second;
      }
      if (place.type == CU_GRAPH_NODE_TYPE_KERNEL) {
        add_before(graph, place, before);
        const bool is_followed = index + 1 < places.size() && places[index + 1].follows_kernel;
        last_probe_by_kernel[place.node] = add_after(graph, place.node, is_followed);
        ++next_kernel_;
      } else if (CUgraph child = nullptr; place.type == CU_GRAPH_NODE_TYPE_GRAPH) {
        children_[place.node] = next_kernel_;
        status_ = driver().child_graph(place.node, &child);
        if (status_ == CUDA_SUCCESS) add_to(child);
      }
      for (CUgraphNode node : before) {
        if (status_ == CUDA_SUCCESS && std::ranges::count(place.dependencies, node) == 0)
          status_ = driver().add_edges(graph, &node, &place.node, 1);
      }
      if (place.is_link && before != place.dependencies)
        bypass({graph, place.dependencies.front(), place.node});
    }
  }

  // The driver takes an edge beside a probe for a branch, and that doubles the probes' cost. Only a link is
  // taken out, since putting any other edge back could change the order of a node's edges.
  void bypass(const Edge& edge) {
    if (status_ == CUDA_SUCCESS) status_ = driver().remove_edges(edge.graph, &edge.from, &edge.to, 1);
    if (status_ == CUDA_SUCCESS) bypassed_.push_back(edge);
  }

  std::uint64_t cell() const { return probes_.cell_of(first_mark_); }
  std::uint64_t marks() const {
    // An update that will be refused can have more kernels than marks.
    const std::uint32_t index = (first_mark_ + next_kernel_) % wire::kMaxProbedKernels;
    return probes_.address_of(&probes_.host_area->node_marks[index]);
  }

  void add_before(CUgraph graph, const Place& place, Nodes& last) {
    if (probes_.mark != nullptr && !place.follows_kernel)
      add(graph, place.node, last, probes_.mark, 1, 1, cell(), marks(), marks());
    add_scan(graph, place.node, last, false);
  }

  CUgraphNode add_after(CUgraph graph, CUgraphNode kernel, bool is_followed) {
    Nodes last = {kernel};
    add_scan(graph, kernel, last, true);
    const std::uint64_t ended = marks() + offsetof(wire::PinnedArea::NodeMarks, ended);
    const std::uint64_t next_begun = marks() + sizeof(wire::PinnedArea::NodeMarks);
    if (probes_.mark != nullptr)
      add(graph, kernel, last, probes_.mark, 1, 1, cell(), ended, is_followed ? next_begun : ended);
    return last.front();
  }

  void add_scan(CUgraph graph, CUgraphNode kernel, Nodes& last, bool is_after) {
    if (probes_.scan == nullptr) return;
    add(graph, kernel, last, probes_.scan, probes_.scan_blocks, wire::kScanThreads, std::uint64_t{0},
        cell() + offsetof(GraphCell, scan_job), next_kernel_, is_after ? 1U : 0U);
  }

  // Adds a probe behind `last`, which it then replaces.
  void add(CUgraph graph, CUgraphNode kernel, Nodes& last, CUfunction function, unsigned blocks,
           unsigned threads, auto... arguments) {
    if (status_ != CUDA_SUCCESS) return;
    std::array<void*, sizeof...(arguments)> params = {&arguments...};
    const CUDA_KERNEL_NODE_PARAMS_v2 launch{function, blocks, 1, 1, threads, 1, 1, 0, params.data()};
    CUgraphNode probe = nullptr;
    status_ = driver().add_kernel_node(&probe, graph, last.data(), last.size(), &launch);
    if (status_ != CUDA_SUCCESS) return;
    added_.push_back({probe, kernel});
    last = {probe};
  }

  const ProbeContext& probes_;
  std::uint32_t first_mark_;
  std::uint32_t next_kernel_;
  CUresult status_ = CUDA_SUCCESS;
  bool has_branches_ = false;
  std::vector<Added> added_;
  std::vector<Edge> bypassed_;
  std::unordered_map<CUgraphNode, std::uint32_t> children_;
};

// Also for a new graph's handle, because a context that ends takes its graphs and events with it.
void drop(CUgraphExec executable) {
  ProbedGraph* probed = find_probed(executable);
  if (probed == nullptr) return;
  ColdSection().state<NodeMarkGroups>().release(probed->first_mark);
  *probed = {executable};
}

Probing try_with_probes(const ProbeContext& context, FunctionRef<CUresult> real,
                        const CUgraphExec* executable, CUgraph graph, std::uint32_t kernels,
                        Instantiation& made) {
  const std::optional<std::uint32_t> first_mark = ColdSection().state<NodeMarkGroups>().take(kernels);
  if (!first_mark) return Probing::kNoRoom;
  const Probes probes(context, *first_mark, 0, graph);
  if (probes.status() != CUDA_SUCCESS || real() != CUDA_SUCCESS) {
    ColdSection().state<NodeMarkGroups>().release(*first_mark);
    return Probing::kFailed;
  }
  drop(*executable);
  ProbedGraph& probed = probed_graphs.find_or_add(ColdSection(), *executable);
  driver().create_event(&probed.replayed, CU_EVENT_DISABLE_TIMING);
  probed.probes = &context;
  probed.has_branches = probes.has_branches();
  probed.first_mark = made.first_mark = *first_mark;
  probed.first_kernel_by_child = probes.first_kernel_by_child();
  return Probing::kProbed;
}

}  // namespace

Instantiation instantiate_with_probes(FunctionRef<CUresult> real, const CUgraphExec* executable,
                                      CUgraph graph, bool device_launchable) {
  Instantiation made;
  const wire::RingWriter* ring = active_ring();
  if (ring != nullptr && ring->collector().probes_gpu() && graph != nullptr) {
    const KeepErrno keep_errno;
    const ProbeContext* context = current_probe_context(*ring);
    const std::optional<std::uint32_t> kernels =
        device_launchable ? std::nullopt : count_if_changeable(graph);
    made.probing = !kernels             ? Probing::kCannotChange
                   : context == nullptr ? Probing::kFailed
                                        : try_with_probes(*context, real, executable, graph, *kernels, made);
  }
  if (made.probing == Probing::kProbed) return made;
  made.result = real();
  if (made.result == CUDA_SUCCESS) drop(*executable);
  return made;
}

// This goes on when the tracing has ended, since the executable graph still has its probes.
CUresult update_with_probes(FunctionRef<CUresult> real, CUgraphExec executable, CUgraphNode child_node,
                            CUgraph graph, std::initializer_list<CUgraphNode*> blamed) {
  const ProbedGraph* probed = graph != nullptr ? find_probed(executable) : nullptr;
  if (probed == nullptr) return real();
  const auto child = probed->first_kernel_by_child.find(child_node);
  const std::uint32_t first_kernel = child != probed->first_kernel_by_child.end() ? child->second : 0;
  // Such a graph is refused with or without probes. One that is only too large gets them, because without
  // any its kernels could be taken for the executable graph's probes.
  if (!count_if_changeable(graph)) return real();
  const Probes probes(*probed->probes, probed->first_mark, first_kernel, graph);
  const CUresult result = real();
  for (CUgraphNode* node : blamed) {
    if (result != CUDA_SUCCESS && node != nullptr) probes.blame_kernel(*node);
  }
  return result;
}

void forget_probes(CUgraphExec executable) {
  const KeepErrno keep_errno;
  if (const ProbedGraph* probed = find_probed(executable)) driver().destroy_event(probed->replayed);
  drop(executable);
}

ReplayOrder::ReplayOrder(CUgraphExec executable, const ProbeContext& probes, CUstream stream)
    : stream_(stream) {
  ProbedGraph* graph = find_probed(executable);
  if (graph == nullptr || graph->probes != &probes) return;
  cell_ = probes.cell_of(graph->first_mark);
  has_branches_ = graph->has_branches;
  // A replay that is both scanned and marked comes here twice.
  if (std::exchange(graph->is_being_replayed, true)) return;
  graph_ = graph;
  const OwnWork own_work;
  driver().wait_event(stream, graph->replayed, 0);
}

ReplayOrder::~ReplayOrder() {
  if (graph_ == nullptr) return;
  const OwnWork own_work;
  driver().record_event(graph_->replayed, stream_);
  graph_->is_being_replayed = false;
}

}  // namespace kspy::shim
