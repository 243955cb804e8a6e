#include "collect/graphs.h"

#include "binary/bytes.h"
#include "wire/waits.h"

namespace kspy::collect {
namespace {

using wire::NodeKind;

// Graph captures that are never instantiated must not gather for ever.
constexpr std::size_t kMaxCaptureBytes = std::size_t{64} << 20;
constexpr std::size_t kMaxNodeOrigins = 200'000;

// Hashes one parameter at a time, since the gaps between them hold whatever was in the ring.
std::size_t contents_of(const Launch& launch) {
  const std::hash<std::string_view> hash;
  std::size_t key = hash(launch.kernel->name.mangled);
  for (const decode::Field& field : launch.kernel->arguments->fields()) {
    key = key * 31 + hash(binary::as_text(std::span(launch.params).subspan(field.offset, field.size)));
  }
  return key;
}

// A struct's unused members hold stale pointers, so a word that a scan found there proves nothing.
bool is_word_of_struct(const Launch& launch, std::uint32_t offset) {
  bool is_word = false;
  launch.for_each_leaf([&](const decode::Field& field) {
    if (offset - field.offset < field.size) is_word = field.size > sizeof(std::uint64_t);
  });
  return is_word;
}

// Handles and the enabled state stay: later calls still name the nodes of the first graph.
bool replace_contents(std::span<GraphNode> nodes, std::vector<GraphNode>& replacements) {
  if (!std::ranges::equal(nodes, replacements, {}, &GraphNode::kind, &GraphNode::kind)) return false;
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    nodes[index].launch = std::move(replacements[index].launch);
    nodes[index].transfer = replacements[index].transfer;
  }
  return true;
}

// New parameters leave a node's attributes as they were.
bool replace_params(Launch& launch, std::vector<GraphNode>& replacements) {
  if (replacements.size() != 1 || replacements[0].kind() != NodeKind::kKernel) return false;
  const Launch before = std::exchange(launch, std::move(replacements[0].launch));
  launch.origin = before.origin;
  launch.attributes = before.attributes;
  launch.event.flags = before.event.flags;
  launch.event.shape.cluster = before.event.shape.cluster;
  launch.event.shape.priority = before.event.shape.priority;
  return true;
}

// False if the change cannot be matched to the graph's nodes.
bool change(Graph& graph, const wire::GraphEvent& event, std::vector<GraphNode>& staged) {
  graph.kernels = nullptr;
  const bool is_update = event.change == wire::GraphChange::kUpdated;
  if (event.node == 0) {
    graph.is_stale = !is_update || !replace_contents(graph.nodes, staged);
    return !graph.is_stale;
  }
  const auto index = graph.index_by_handle.find(event.node);
  // The inside of a conditional node is not listed, and every replay says so already.
  if (index == graph.index_by_handle.end()) return !is_update || graph.has_conditional;
  const auto node = graph.nodes.begin() + static_cast<std::ptrdiff_t>(index->second);
  if (!is_update) {
    node->is_enabled = event.change == wire::GraphChange::kEnabled;
    return true;
  }
  if (node->kind() == NodeKind::kKernel) return replace_params(node->launch, staged);
  if (node->kind() != NodeKind::kChild) return replace_contents({node, 1}, staged);
  const auto is_outside = [&](const GraphNode& next) { return next.event.depth <= node->event.depth; };
  return replace_contents({node + 1, std::find_if(node + 1, graph.nodes.end(), is_outside)}, staged);
}

bool has_changed_buffers(const GraphNode& node, const BufferMap& buffers) {
  bool has_changed = false;
  const auto compare = [&](const std::optional<Buffer>& buffer, std::uint64_t pointer) {
    if (!buffer) return;
    const Buffer present = buffers.revisit(*buffer, pointer);
    has_changed = has_changed || present.is_freed != buffer->is_freed || present.id != buffer->id;
  };
  compare(node.transfer.destination_buffer, node.transfer.destination.address);
  compare(node.transfer.source_buffer, node.transfer.source.address);
  for (const auto& [offset, buffer] : node.launch.bindings) compare(buffer, node.launch.word_at(offset));
  if (const Gemm* gemm = node.launch.gemm.get()) {
    for (const Operand& operand : gemm->operands) compare(operand.buffer, gemm->tensor(operand).address());
  }
  return has_changed;
}

}  // namespace

void GraphCaptures::add(const Launch& launch) {
  latest_by_thread_.erase(launch.event.call.tid);
  if (!launch.has_arguments()) return;
  if (bytes_ > kMaxCaptureBytes) *this = {};
  if (origins_.size() > kMaxNodeOrigins) origins_.clear();
  const std::size_t contents = contents_of(launch);
  latest_by_thread_[launch.event.call.tid] = {contents, launch.origin};
  by_contents_[contents].push_back(
      {contents, launch.origin, launch.bindings, launch.gemm, launch.footprint()});
  bytes_ += launch.footprint();
}

void GraphCaptures::name_node(const wire::GraphCaptureEvent& event) {
  if (auto latest = latest_by_thread_.extract(event.tid)) origins_[event.node] = std::move(latest.mapped());
}

const GraphCaptures::Known* GraphCaptures::take(std::size_t contents, std::uint64_t handle) {
  const auto found = by_contents_.find(contents);
  if (found == by_contents_.end()) {
    const auto earlier = by_node_.find(handle);
    return earlier != by_node_.end() && earlier->second.contents == contents ? &earlier->second : nullptr;
  }
  if (node_bytes_ > kMaxCaptureBytes / 2) {
    by_node_.clear();
    node_bytes_ = 0;
  }
  const Known& known = by_node_[handle] = std::move(found->second.front());
  found->second.pop_front();
  if (found->second.empty()) by_contents_.erase(found);
  bytes_ -= known.bytes;
  node_bytes_ += known.bytes;
  return &known;
}

bool GraphCaptures::recall(Launch& node, std::uint64_t handle) {
  const Known* known = node.has_arguments() ? take(contents_of(node), handle) : nullptr;
  if (known == nullptr) return false;
  const auto own = origins_.find(handle);
  node.origin =
      own != origins_.end() && own->second.contents == known->contents ? own->second.origin : known->origin;
  node.bindings = known->bindings;
  node.gemm = known->gemm;
  return true;
}

void GraphTable::stage(GraphNode node) {
  for (auto& [offset, buffer] : node.launch.bindings) {
    const std::uint64_t pointer = node.launch.word_at(offset);
    const Buffer* present = buffers_.find(pointer);
    const bool is_live = present != nullptr && !present->is_freed;
    if (buffer.is_graph_owned) {
      buffer.is_freed = false;
      // A graph that frees its own memory leaves nothing for others to use.
      if (is_live) buffers_.keep_with_graph(*present);
    } else if (is_live && buffers_.revisit(buffer, pointer).is_freed) {
      // The bindings are those of an earlier graph capture with equal arguments.
      buffer = *present;
    }
  }
  staged_[node.event.graph].push_back(std::move(node));
}

void GraphTable::apply(const wire::GraphEvent& event) {
  buffers_.note_graph();
  std::vector<GraphNode> staged = std::move(staged_[event.graph]);
  staged_.erase(event.graph);
  if (event.change == wire::GraphChange::kInstantiated) {
    Graph& graph = graphs_[event.graph] = {.id = ++last_id_,
                                           .nodes = std::move(staged),
                                           .probing = event.probing,
                                           .first_mark = event.first_mark};
    if (const auto edges = staged_edges_.extract(event.graph)) graph.edges = std::move(edges.mapped());
    for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
      graph.index_by_handle.emplace(graph.nodes[index].event.node, index);
      graph.has_conditional |= graph.nodes[index].kind() == NodeKind::kConditional;
    }
  } else if (event.change == wire::GraphChange::kDestroyed) {
    graphs_.erase(event.graph);
  } else if (Graph* graph = find(event.graph); graph != nullptr && !change(*graph, event, staged)) {
    graph->is_stale = true;
  }
}

Graph* GraphTable::find(std::uint64_t graph) {
  const auto found = graphs_.find(graph);
  return found != graphs_.end() ? &found->second : nullptr;
}

void GraphTable::begin_replay(Graph& graph) {
  if (std::exchange(graph.epoch, buffers_.graph_epoch()) == buffers_.graph_epoch()) return;
  const bool had_changed_buffers = std::exchange(graph.has_changed_buffers, false);
  for (const GraphNode& node : graph.nodes) {
    for (const Binding& binding : node.launch.bindings) {
      if (binding.buffer.is_graph_owned) buffers_.allocate_again(binding.buffer);
    }
    graph.has_changed_buffers = graph.has_changed_buffers || has_changed_buffers(node, buffers_);
  }
  if (had_changed_buffers || graph.has_changed_buffers) graph.kernels = nullptr;
}

const std::shared_ptr<const GraphKernels>& GraphTable::kernels_of(Graph& graph) const {
  if (graph.kernels) return graph.kernels;
  GraphKernels all{.is_known = true, .probing = graph.probing};
  std::uint64_t mark = graph.first_mark;
  std::uint32_t number = 0;
  const GraphNode* outermost = nullptr;
  for (const GraphNode& node : graph.nodes) {
    if (node.event.depth == 0 || outermost == nullptr) outermost = &node;
    if (!node.has_number()) continue;
    if (node.kind() == NodeKind::kKernel && node.is_enabled) {
      Launch launch = node.launch;
      launch.seq = all.kernels.size();
      launch.graph.node = number;
      if (graph.has_changed_buffers) {
        if (launch.gemm) launch.gemm = std::make_shared<Gemm>(*launch.gemm);
        refresh(launch);
      }
      all.bytes += launch.footprint();
      all.kernels.push_back({std::move(launch), static_cast<std::uint32_t>(mark), outermost->added_by});
    }
    all.has_hidden_kernels = all.has_hidden_kernels || node.kind() != NodeKind::kKernel;
    mark += node.kind() == NodeKind::kKernel ? 1 : 0;
    ++number;
    // An unreadable node may be a kernel, and have a mark.
    if (all.probing == wire::Probing::kProbed &&
        (node.kind() == NodeKind::kUnreadable || mark > wire::kMaxProbedKernels))
      all.probing = wire::Probing::kFailed;
  }
  return graph.kernels = std::make_shared<const GraphKernels>(std::move(all));
}

void GraphTable::refresh(Launch& launch) const {
  for (auto& [offset, buffer] : launch.bindings) buffer = buffers_.revisit(buffer, launch.word_at(offset));
  std::erase_if(launch.bindings, [&](const Binding& each) {
    return each.buffer.is_freed && is_word_of_struct(launch, each.offset);
  });
  if (!launch.gemm) return;
  Gemm& gemm = *launch.gemm;
  for (Operand& operand : gemm.operands) {
    if (operand.buffer) gemm.bind(operand, buffers_.revisit(*operand.buffer, gemm.tensor(operand).address()));
  }
}

void GraphTable::refresh(BoundTransfer& transfer) const {
  if (auto& buffer = transfer.destination_buffer)
    buffer = buffers_.revisit(*buffer, transfer.destination.address);
  if (auto& buffer = transfer.source_buffer) buffer = buffers_.revisit(*buffer, transfer.source.address);
}

}  // namespace kspy::collect
