#include "shim/watch/graph_parts.h"

#include "shim/state/graph_nodes.h"

namespace kspy::shim {
namespace {

CUresult add_kernel(CUgraphNode& added, CUgraph graph, const Nodes& before, const wire::PartNode& node,
                    wire::Bytes rest) {
  wire::Bytes attributes = wire::take_part(rest, node.attribute_count * sizeof(wire::LaunchAttribute));
  wire::Bytes offsets = wire::take_part(rest, node.param_count * sizeof(std::uint32_t));
  std::vector<void*> params;
  while (const auto offset = wire::take<std::uint32_t>(offsets))
    params.push_back(const_cast<std::byte*>(rest.data() + *offset));
  const void* function = reinterpret_cast<const void*>(node.function);
  if (void* module = nullptr; driver().function.owner(&module, function) != CUDA_SUCCESS)
    driver().kernel_function(&function, function);
  const auto& [grid, block, cluster, shared_bytes, priority] = node.shape;
  const CUDA_KERNEL_NODE_PARAMS_v2 launch{static_cast<CUfunction>(const_cast<void*>(function)),
                                          grid[0],
                                          grid[1],
                                          grid[2],
                                          block[0],
                                          block[1],
                                          block[2],
                                          shared_bytes,
                                          params.data()};
  CUresult result = driver().add_kernel_node(&added, graph, before.data(), before.size(), &launch);
  for (std::optional<wire::LaunchAttribute> each;
       result == CUDA_SUCCESS && (each = wire::take<wire::LaunchAttribute>(attributes));) {
    CUlaunchAttributeValue value{};
    std::memcpy(&value, each->value.data(), sizeof each->value);
    result = driver().set_node_attribute(added, static_cast<int>(each->id), &value);
  }
  return result;
}

CUresult add_transfer(CUgraphNode& added, CUgraph graph, const Nodes& before,
                      const wire::Transfer& transfer) {
  if (transfer.is_empty()) return driver().add_empty_node(&added, graph, before.data(), before.size());
  CUcontext context = current_context();
  const wire::TransferSide &to = transfer.destination, &from = transfer.source;
  // The driver does not tell such a node's context. It was another if this one cannot reach the memory.
  const auto is_near = [](const wire::TransferSide& side) {
    return side.is_host != 0 || is_readable(side.address);
  };
  if (!is_near(to) || (!transfer.is_memset() && !is_near(from))) return CUDA_ERROR_INVALID_CONTEXT;
  const auto pitch_of = [&](const wire::TransferSide& side) { return std::max(side.pitch, transfer.size); };
  if (transfer.is_memset()) {
    const CUDA_MEMSET_NODE_PARAMS fill{to.address,
                                       pitch_of(to),
                                       transfer.value,
                                       transfer.element_size,
                                       transfer.size / transfer.element_size,
                                       transfer.rows};
    return driver().add_memset_node(&added, graph, before.data(), before.size(), &fill, context);
  }
  const auto type_of = [](const wire::TransferSide& side) {
    return side.is_host != 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  };
  const auto height_of = [&](const wire::TransferSide& side) {
    return std::max(side.slice_pitch / pitch_of(side), transfer.rows);
  };
  const CUDA_MEMCPY3D copy{.srcMemoryType = type_of(from),
                           .srcHost = reinterpret_cast<const void*>(from.address),
                           .srcDevice = from.address,
                           .srcPitch = pitch_of(from),
                           .srcHeight = height_of(from),
                           .dstMemoryType = type_of(to),
                           .dstHost = reinterpret_cast<void*>(to.address),
                           .dstDevice = to.address,
                           .dstPitch = pitch_of(to),
                           .dstHeight = height_of(to),
                           .WidthInBytes = transfer.size,
                           .Height = transfer.rows,
                           .Depth = transfer.slices};
  return driver().add_copy_node(&added, graph, before.data(), before.size(), &copy, context);
}

}  // namespace

// CUDA frees a graph that is still running once it has ended.
GraphParts::~GraphParts() {
  if (parts_.empty()) return;
  const KeepErrno keep_errno;
  const RelaxedCaptureMode relaxed;  // Or this would break another thread's graph capture.
  for (CUgraphExec part : parts_) {
    if (part != nullptr) driver().destroy_executable(part);
  }
}

bool GraphParts::instantiate() {
  CUresult result = CUDA_SUCCESS;
  std::size_t next = 0;
  // The node that starts a part ends the one before, which is how the first can be empty.
  while (result == CUDA_SUCCESS && next < nodes_.size()) {
    CUgraph graph = nullptr;
    Nodes added;
    if (driver().create_graph(&graph, 0) != CUDA_SUCCESS) return false;
    for (const std::size_t start = next; result == CUDA_SUCCESS && next < nodes_.size(); ++next) {
      wire::Bytes bytes = nodes_[next];
      const wire::PartNode node = wire::take<wire::PartNode>(bytes).value_or(wire::PartNode());
      if (node.starts_part && (parts_.empty() || next != start)) break;
      wire::Bytes numbers = wire::take_part(bytes, node.dependency_count * sizeof(std::uint32_t));
      Nodes before;
      while (const auto number = wire::take<std::uint32_t>(numbers)) {
        if (*number >= start && *number < next) before.push_back(added[*number - start]);
      }
      result = node.function != 0 ? add_kernel(added.emplace_back(), graph, before, node, bytes)
                                  : add_transfer(added.emplace_back(), graph, before, node.transfer);
    }
    CUgraphExec part = nullptr;
    if (result == CUDA_SUCCESS && !added.empty()) result = driver().instantiate(&part, graph, 0);
    parts_.push_back(result == CUDA_SUCCESS ? part : nullptr);
    driver().destroy_graph(graph);
  }
  return result == CUDA_SUCCESS;
}

std::int32_t GraphParts::launch_next(CUstream stream) {
  if ((next_ == 0 && !instantiate()) || next_ >= parts_.size()) return wire::kNotSplit;
  CUgraphExec part = parts_[next_];
  const CUresult result = part != nullptr ? driver().launch_graph(part, stream) : CUDA_SUCCESS;
  if (result != CUDA_SUCCESS) return result;
  ++next_;
  has_begun_ = has_begun_ || part != nullptr;
  return CUDA_SUCCESS;
}

CUresult GraphParts::launch_rest(CUstream stream) {
  while (next_ < parts_.size()) {
    const std::int32_t status = launch_next(stream);
    // The program's own launch would have returned before the fault, which its next call reports.
    if (status != CUDA_SUCCESS) return wire::is_fault(status) ? CUDA_SUCCESS : static_cast<CUresult>(status);
  }
  return CUDA_SUCCESS;
}

}  // namespace kspy::shim
