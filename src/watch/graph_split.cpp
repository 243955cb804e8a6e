#include "watch/graph_split.h"

#include "record/attributes.h"

namespace kspy::watch {
namespace {

using collect::GraphNode;

bool can_be_rebuilt(const GraphNode& node) {
  if (node.kind() == wire::NodeKind::kTransfer) return !node.transfer.has_array();
  if (node.kind() != wire::NodeKind::kKernel) return node.kind() == wire::NodeKind::kChild;
  return node.launch.event.arguments == wire::Arguments::kCopied &&
         !node.launch.has_flag(wire::kDeviceUpdatable);
}

// One node of the parts.
struct Place {
  const GraphNode* node = nullptr;  // Null if it only orders others.
  const Launch* launch = nullptr;
  std::vector<std::uint32_t> dependencies;  // Earlier places.
  bool has_parallel = false;                // Some node neither leads to it nor follows from it.
};

// Empty if the edges do not cover the nodes.
std::vector<Place> places_of(const WatchedCall& call) {
  auto nodes = call.graph->nodes | std::views::filter([](const GraphNode& each) {
                 return each.kind() != wire::NodeKind::kChild;
               });
  auto node = nodes.begin();
  auto launch = call.launches.begin();
  std::vector<Place> places;
  std::unordered_map<std::uint64_t, std::uint32_t> number_by_handle;
  for (const auto& [handle, dependencies] : call.graph->edges) {
    Place& place = places.emplace_back();
    for (const std::uint64_t each : dependencies) {
      if (number_by_handle.contains(each)) place.dependencies.push_back(number_by_handle[each]);
    }
    number_by_handle[handle] = static_cast<std::uint32_t>(places.size() - 1);
    if (node == nodes.end() || node->event.node != handle) continue;
    if (node->is_enabled) place.node = &*node;
    if (node->is_enabled && node->kind() == wire::NodeKind::kKernel) {
      if (launch == call.launches.end()) return {};
      place.launch = &*launch++;
    }
    ++node;
  }
  return node == nodes.end() ? places : std::vector<Place>();
}

// A node has none beside it if each earlier one has a dependent up to it, and each later one a dependency
// from it on.
void find_parallel(std::vector<Place>& places) {
  std::vector<std::size_t> first_dependent(places.size(), places.size());
  for (std::size_t index = places.size(), ordered_from = SIZE_MAX; index-- > 0;) {
    places[index].has_parallel = ordered_from <= index;
    std::size_t behind_last = 0;
    for (const std::size_t each : places[index].dependencies) {
      first_dependent[each] = index;
      behind_last = std::max(behind_last, each + 1);
    }
    ordered_from = std::min(ordered_from, behind_last);
  }
  for (std::size_t index = 0, open_until = 0; index < places.size(); ++index) {
    places[index].has_parallel |= open_until > index;
    open_until = std::max(open_until, first_dependent[index]);
  }
}

// These libraries and compilers leave all order between kernels to CUDA.
bool may_wait_for_another(const Launch& launch) {
  constexpr std::array kPatient = {"at::",  "pytorch_flash::", "triton_",    "cudnn",           "cublasLt::",
                                   "nvjet", "sm80_xmma_",      "sm90_xmma_", "cutlass::Kernel2"};
  return !launch.origin.hlo && std::ranges::none_of(kPatient, [&](const char* start) {
    return launch.kernel->name.name.starts_with(start);
  });
}

void send_kernel(const Launch& launch, wire::PartNode node, wire::Bytes dependencies, DeviceReader& device) {
  constexpr std::uint32_t kCooperativeId = 2, kClusterId = 4;
  std::vector<wire::LaunchAttribute> attributes;
  if (launch.event.shape.cluster[0] != 0) attributes.push_back({kClusterId, launch.event.shape.cluster});
  if (launch.has_flag(wire::kCooperative)) attributes.push_back({kCooperativeId, {1}});
  if (launch.attributes) {
    for (const auto& [id, value] : record::cuda_attributes_of(*launch.attributes))
      attributes.push_back({id, value});
  }
  std::vector<std::uint32_t> offsets;
  offsets.reserve(launch.kernel->params.size());
  for (const binary::Param& param : launch.kernel->params) offsets.push_back(param.offset);
  node.function = launch.kernel->event.handle;
  node.shape = launch.event.shape;
  node.attribute_count = static_cast<std::uint32_t>(attributes.size());
  node.param_count = static_cast<std::uint32_t>(offsets.size());
  device.add_node({wire::bytes_of(node), dependencies, std::as_bytes(std::span(attributes)),
                   std::as_bytes(std::span(offsets)), launch.params});
}

std::string why_not_split(const WatchedCall& call, std::vector<Place>& places) {
  if (places.empty() || !std::ranges::all_of(call.graph->nodes, can_be_rebuilt))
    return "kspy cannot make one of its nodes anew";
  // A cut at a kernel with nodes beside it puts those in different parts, where one could spin for ever.
  find_parallel(places);
  const Launch *selected = nullptr, *waiting = nullptr;
  for (const Place& place : places | std::views::reverse) {
    if (!place.has_parallel || place.launch == nullptr) continue;
    if (place.launch->is_selected) selected = place.launch;
    if (may_wait_for_another(*place.launch)) waiting = place.launch;
  }
  if (selected == nullptr || waiting == nullptr) return "";
  return fmt::format("{} is on a parallel branch, and {} might wait for another branch",
                     selected->kernel->name.label, waiting == selected ? "it" : waiting->kernel->name.label);
}

}  // namespace

GraphSplit split_graph(WatchedCall& call, const collect::TraceOptions& options) {
  if (options.locate || options.scans() || options.time)
    return {.why_not = "the other options need the graph's own replay"};
  std::vector<Place> places = places_of(call);
  if (std::string why = why_not_split(call, places); !why.empty()) return {.why_not = std::move(why)};
  GraphParts parts(1);
  for (const auto& [node, launch, dependencies, has_parallel] : places) {
    const bool is_selected = launch != nullptr && launch->is_selected;
    wire::PartNode part{.dependency_count = static_cast<std::uint32_t>(dependencies.size()),
                        .starts_part = is_selected || parts.back()};
    if (part.starts_part) parts.emplace_back();
    if (is_selected) parts.back() = static_cast<std::size_t>(launch - call.launches.data());
    if (launch != nullptr) {
      send_kernel(*launch, part, std::as_bytes(std::span(dependencies)), call.device);
    } else {
      if (node != nullptr) part.transfer = node->transfer;
      call.device.add_node({wire::bytes_of(part), std::as_bytes(std::span(dependencies))});
    }
  }
  if (!parts.back()) parts.pop_back();
  return {std::move(parts)};
}

}  // namespace kspy::watch
