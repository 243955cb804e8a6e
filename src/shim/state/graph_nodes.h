// Reads a graph's nodes and edges from the driver.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "shim/state/driver.h"

namespace kspy::shim {

using Nodes = std::vector<CUgraphNode>;

// Calls `list_into` once for the count and once for the nodes.
template <typename List>
std::optional<Nodes> list_nodes(List list_into) {
  std::size_t count = 0;
  if (list_into(nullptr, &count) != CUDA_SUCCESS) return std::nullopt;
  Nodes nodes(count);
  if (count > 0 && list_into(nodes.data(), &count) != CUDA_SUCCESS) return std::nullopt;
  return nodes;
}

inline std::optional<Nodes> nodes_of(CUgraph graph) {
  return list_nodes(
      [graph](CUgraphNode* list, std::size_t* count) { return driver().graph_nodes(graph, list, count); });
}

// A CUgraphNodeType, perhaps of a newer CUDA, or -1.
inline int type_of(CUgraphNode node) {
  int type = -1;
  return driver().node_type(node, reinterpret_cast<CUgraphNodeType*>(&type)) == CUDA_SUCCESS ? type : -1;
}

inline std::optional<Nodes> dependencies_of(CUgraphNode node) {
  return list_nodes([node](CUgraphNode* nodes, std::size_t* count) {
    if (!driver().dependencies.exists()) return driver().dependencies_v1(node, nodes, count);
    // The driver refuses to list an edge that has data unless it can return that too.
    std::vector<CUgraphEdgeData> edges(nodes != nullptr ? *count : 0);
    return driver().dependencies(node, nodes, nodes != nullptr ? edges.data() : nullptr, count);
  });
}

// Depth first from each final node, along the edges in their own order. cuGraphExecUpdate pairs
// the nodes of two graphs by the same rule, so paired nodes get the same place in this list.
inline std::optional<Nodes> in_dependency_order(CUgraph graph) {
  const std::optional<Nodes> nodes = nodes_of(graph);
  if (!nodes) return std::nullopt;
  std::unordered_map<CUgraphNode, Nodes> unvisited;
  std::unordered_set<CUgraphNode> has_dependents;
  for (CUgraphNode node : *nodes) {
    std::optional<Nodes> dependencies = dependencies_of(node);
    if (!dependencies) return std::nullopt;
    has_dependents.insert(dependencies->begin(), dependencies->end());
    unvisited[node] = std::move(*dependencies);
  }

  struct Visit {
    CUgraphNode node;
    Nodes dependencies;
    std::size_t next = 0;
  };
  std::vector<Visit> path;
  const auto enter = [&](CUgraphNode node) {
    if (auto entry = unvisited.extract(node)) path.push_back({node, std::move(entry.mapped())});
  };
  Nodes ordered;
  for (CUgraphNode node : *nodes) {
    if (!has_dependents.contains(node)) enter(node);
    while (!path.empty()) {
      if (Visit& visit = path.back(); visit.next < visit.dependencies.size()) {
        enter(visit.dependencies[visit.next++]);
      } else {
        ordered.push_back(visit.node);
        path.pop_back();
      }
    }
  }
  return ordered;
}

// The data of the edges that lead to the node, in the order of dependencies_of. None before CUDA 12.3.
inline std::vector<CUgraphEdgeData> edges_into(CUgraphNode node) {
  std::size_t count = 0;
  if (driver().dependencies(node, nullptr, nullptr, &count) != CUDA_SUCCESS || count == 0) return {};
  Nodes nodes(count);
  std::vector<CUgraphEdgeData> edges(count);
  if (driver().dependencies(node, nodes.data(), edges.data(), &count) != CUDA_SUCCESS) return {};
  return edges;
}

}  // namespace kspy::shim
