// Graphs can be built, read back and instantiated. Most updates only have to succeed.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "mock.h"

struct Node {
  int type = 0;
  std::vector<Node*> dependencies;
  Graph* graph = nullptr;
  KernelNodeParams launch{};
  std::vector<std::string> values;
  std::vector<void*> pointers;
  Graph* child = nullptr;
  Fill fill{};
  std::map<int, std::array<char, 64>> attributes = {};
};

struct Step {
  const Node* node;
  std::vector<std::size_t> after;  // Earlier steps.
};

struct Graph {
  std::vector<Node*> nodes;
  std::vector<Step> in_order = {};  // Of an executable graph, with its children's nodes.
};

namespace {

constexpr int kMemsetNode = 2;
constexpr int kChildNode = 4;
constexpr int kEmptyNode = 5;

Node* add_node(Graph* graph, int type, Node** dependencies, std::size_t count) {
  return graph->nodes.emplace_back(new Node{type, {dependencies, dependencies + count}, graph});
}

void keep_params(Node& node, KernelNodeParams launch) {
  if (launch.function == nullptr) launch.function = launch.kernel;
  for (const kspy::binary::Param& param : launch.function->params) {
    const void* value = launch.params != nullptr ? launch.params[node.values.size()]
                                                 : static_cast<char*>(launch.extra[1]) + param.offset;
    node.values.emplace_back(static_cast<const char*>(value), param.size);
  }
  for (std::string& value : node.values) node.pointers.push_back(value.data());
  node.launch = launch;
  node.launch.params = node.pointers.data();
  node.launch.extra = nullptr;
}

Result list(const std::vector<Node*>& nodes, Node** out, std::size_t* count) {
  if (out != nullptr) std::copy_n(nodes.begin(), std::min(*count, nodes.size()), out);
  *count = nodes.size();
  return 0;
}

// A child graph's own step comes behind those of its nodes.
void add_in_order(const Graph& graph, const std::vector<std::size_t>& outer, std::vector<Step>& order) {
  std::map<const Node*, std::size_t> added;
  const auto is_added = [&](const Node* node) { return added.contains(node); };
  for (std::size_t before = SIZE_MAX; std::exchange(before, added.size()) != added.size();) {
    for (const Node* node : graph.nodes) {
      if (is_added(node) || !std::ranges::all_of(node->dependencies, is_added)) continue;
      Step step{node, outer};
      for (const Node* dependency : node->dependencies) step.after.push_back(added[dependency]);
      const std::size_t first_inner = order.size();
      if (node->type == kChildNode) add_in_order(*node->child, step.after, order);
      for (std::size_t inner = first_inner; inner < order.size(); ++inner) step.after.push_back(inner);
      added[node] = order.size();
      order.push_back(std::move(step));
    }
  }
}

// Runs all that does not depend on a kernel that faults or goes on. Returns whether that was everything.
bool run_steps(const std::vector<Step>& steps, std::vector<bool>& has_run) {
  Result fault = 0;
  for (std::size_t index = 0; index < steps.size(); ++index) {
    const auto& [node, after] = steps[index];
    if (has_run[index] ||
        !std::ranges::all_of(after, [&](std::size_t each) -> bool { return has_run[each]; }))
      continue;
    const Result outcome = node->type == 0 ? outcome_of(node->launch) : 0;
    if (outcome != 0 && outcome != kNotReady) fault = outcome;
    if (outcome != 0) continue;
    has_run[index] = true;
    if (node->type == 0) run_kernel(node->launch);
    if (node->type == 0)
      tool.on_kernel({node->launch.function->name.c_str(), node->launch.grid.x, node->launch.block.x, node});
    if (node->type == kMemsetNode) fill(node->fill);
  }
  if (fault != 0) kernel_fault = fault;
  return std::ranges::count(has_run, false) == 0;
}

}  // namespace

void capture_launch(Stream& stream, const KernelNodeParams& launch) {
  stream.last_captured =
      add_node(stream.capture, 0, &stream.last_captured, stream.last_captured != nullptr ? 1 : 0);
  keep_params(*stream.last_captured, launch);
}

void capture_fill(Stream& stream, const Fill& it) {
  stream.last_captured =
      add_node(stream.capture, kMemsetNode, &stream.last_captured, stream.last_captured != nullptr ? 1 : 0);
  stream.last_captured->fill = it;
}

void queue_kernel(const Stream& stream, const KernelNodeParams& launch) {
  if (!is_held_up(stream) && outcome_of(launch) == 0) return run_kernel(launch);
  const auto node = std::make_shared<Node>();
  keep_params(*node, launch);
  enqueue(stream, [node] {
    const Result outcome = outcome_of(node->launch);
    if (outcome == 0) run_kernel(node->launch);
    if (outcome != 0 && outcome != kNotReady) kernel_fault = outcome;
    return outcome == 0;
  });
}

void queue_graph(const Stream& stream, const Graph& executable) {
  enqueue(stream,
          [steps = executable.in_order, has_run = std::vector<bool>(executable.in_order.size())]() mutable {
            return run_steps(steps, has_run);
          });
}

extern "C" {

Result cuGraphMemsetNodeGetParams(const Node* node, Fill* it) { return *it = node->fill, 0; }
Result cuGraphExecMemsetNodeSetParams(Graph*, Node* node, const Fill* it) { return node->fill = *it, 0; }

Result cuGraphCreate(Graph** graph, unsigned) { return *graph = new Graph(), 0; }
Result cuGraphDestroy(Graph* graph) { return delete graph, 0; }

Result cuStreamBeginCapture_v2(Stream* stream, int) {
  stream_of(stream).last_captured = nullptr;
  return cuGraphCreate(&stream_of(stream).capture, 0);
}
Result cuStreamGetCaptureInfo_v3(Stream* stream, int* status, void*, void*, Node*** latest, void*,
                                 std::size_t* count) {
  *status = stream_of(stream).capture != nullptr ? 1 : 0;
  *latest = &stream_of(stream).last_captured;
  return *count = **latest != nullptr ? 1 : 0, 0;
}
Result cuStreamEndCapture(Stream* stream, Graph** graph) {
  return *graph = std::exchange(stream_of(stream).capture, nullptr), 0;
}

Result cuGraphAddKernelNode_v2(Node** node, Graph* graph, Node** dependencies, std::size_t count,
                               const KernelNodeParams* launch) {
  keep_params(*(*node = add_node(graph, 0, dependencies, count)), *launch);
  return 0;
}
Result cuGraphAddMemsetNode(Node** node, Graph* graph, Node** dependencies, std::size_t count,
                            const Fill* it) {
  return (*node = add_node(graph, kMemsetNode, dependencies, count))->fill = *it, 0;
}
Result cuGraphAddEmptyNode(Node** node, Graph* graph, Node** dependencies, std::size_t count) {
  return *node = add_node(graph, kEmptyNode, dependencies, count), 0;
}
Result cuGraphAddChildGraphNode(Node** node, Graph* graph, Node** dependencies, std::size_t count,
                                const Graph* child) {
  *node = add_node(graph, kChildNode, dependencies, count);
  (*node)->child = new Graph(*child);
  return 0;
}
Result cuGraphAddDependencies(Graph*, Node** from, Node** to, std::size_t count) {
  for (std::size_t edge = 0; edge < count; ++edge) to[edge]->dependencies.push_back(from[edge]);
  return 0;
}
Result cuGraphRemoveDependencies(Graph*, Node** from, Node** to, std::size_t count) {
  for (std::size_t edge = 0; edge < count; ++edge) std::erase(to[edge]->dependencies, from[edge]);
  return 0;
}
// The node stays for the executable graphs that have it.
Result cuGraphDestroyNode(Node* node) {
  std::erase(node->graph->nodes, node);
  for (Node* other : node->graph->nodes) std::erase(other->dependencies, node);
  return 0;
}
Result mock_add_node(Graph* graph, int type) { return add_node(graph, type, nullptr, 0), 0; }
Result mock_add_last_node(Graph* graph, int type) {
  return add_node(graph, type, &graph->nodes.back(), 1), 0;
}

Result cuGraphKernelNodeSetAttribute(Node* node, int id, const std::array<char, 64>* value) {
  return node->attributes[id] = *value, 0;
}
Result cuGraphKernelNodeGetAttribute(Node* node, int id, std::array<char, 64>* value) {
  return *value = node->attributes[id], 0;
}

Result cuGraphGetNodes(const Graph* graph, Node** nodes, std::size_t* count) {
  return list(graph->nodes, nodes, count);
}
Result cuGraphNodeGetType(const Node* node, int* type) { return *type = node->type, 0; }
Result cuGraphNodeGetDependencies(const Node* node, Node** nodes, std::size_t* count) {
  return list(node->dependencies, nodes, count);
}
Result cuGraphNodeGetDependencies_v2(const Node* node, Node** nodes, void*, std::size_t* count) {
  return list(node->dependencies, nodes, count);
}
Result cuGraphKernelNodeGetParams_v2(const Node* node, KernelNodeParams* launch) {
  return *launch = node->launch, 0;
}
Result cuGraphChildGraphNodeGetGraph(const Node* node, Graph** child) { return *child = node->child, 0; }

std::atomic<int> mock_instantiated_edges = 0;
Result cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph) {
  for (Node* node : graph->nodes) {
    tool.on_instantiation(node);
    mock_instantiated_edges += static_cast<int>(node->dependencies.size());
  }
  *executable = new Graph(*graph);
  return add_in_order(*graph, {}, (*executable)->in_order), 0;
}
Result cuGraphInstantiateWithParams(Graph** executable, const Graph* graph) {
  return cuGraphInstantiateWithFlags(executable, graph);
}
Result cuGraphInstantiate_v2(Graph** executable, const Graph* graph) {
  return cuGraphInstantiateWithFlags(executable, graph);
}
// Unless the thread's mode is relaxed, this call breaks a graph capture in any other thread.
std::atomic<int> mock_unrelaxed_destroys = 0;
static thread_local int capture_mode = 0;
Result cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
Result cuGraphExecDestroy(Graph* executable) {
  constexpr int kRelaxed = 2;
  if (capture_mode != kRelaxed) ++mock_unrelaxed_destroys;
  return cuGraphDestroy(executable);
}

Result cuGraphExecUpdate_v2(const Graph* executable, const Graph* graph) {
  constexpr Result kUpdateFailure = 910;
  return executable->nodes.size() == graph->nodes.size() ? 0 : kUpdateFailure;
}
Result cuGraphExecKernelNodeSetParams_v2() { return 0; }
Result cuGraphExecChildGraphNodeSetParams() { return 0; }
Result cuGraphExecNodeSetParams() { return 0; }
Result cuGraphNodeSetEnabled() { return 0; }
}
