#include "watch/graph_split.h"

#include "record/attributes.h"

namespace kspy::watch {
namespace {

bool can_be_rebuilt(const collect::GraphNode& node) {
  if (node.kind() == wire::NodeKind::kTransfer) return !node.transfer.has_array();
  if (node.kind() != wire::NodeKind::kKernel) return node.kind() == wire::NodeKind::kChild;
  return node.launch.event.arguments == wire::Arguments::kCopied &&
         !node.launch.has_flag(wire::kDeviceUpdatable);
}

void send_kernel(const Launch& launch, bool starts_part, DeviceReader& device) {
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
  const wire::PartNode node{.function = launch.kernel->event.handle,
                            .shape = launch.event.shape,
                            .attribute_count = static_cast<std::uint32_t>(attributes.size()),
                            .param_count = static_cast<std::uint32_t>(offsets.size()),
                            .starts_part = starts_part};
  device.add_node({wire::bytes_of(node), std::as_bytes(std::span(attributes)),
                   std::as_bytes(std::span(offsets)), launch.params});
}

}  // namespace

std::string_view why_not_split(const WatchedCall& call, const collect::TraceOptions& options) {
  if (options.locate || options.scans() || options.time)
    return "the other options need the graph's own replay";
  return std::ranges::all_of(call.graph->nodes, can_be_rebuilt) ? ""
                                                                : "kspy cannot make one of its nodes anew";
}

GraphParts split_graph(WatchedCall& call) {
  GraphParts parts(1);
  std::size_t index = 0;
  for (const collect::GraphNode& node : call.graph->nodes) {
    if (!node.is_enabled || node.kind() == wire::NodeKind::kChild) continue;
    const bool is_kernel = node.kind() == wire::NodeKind::kKernel;
    const bool is_selected = is_kernel && call.launches[index].is_selected;
    const bool starts_part = is_selected || parts.back();
    if (starts_part) parts.push_back(is_selected ? std::optional(index) : std::nullopt);
    if (is_kernel) {
      send_kernel(call.launches[index++], starts_part, call.device);
    } else {
      call.device.add_node(
          {wire::bytes_of(wire::PartNode{.transfer = node.transfer, .starts_part = starts_part})});
    }
  }
  if (!parts.back()) parts.pop_back();
  return parts;
}

}  // namespace kspy::watch
