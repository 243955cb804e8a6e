// Reads records into nodes, puts the nodes in order, and shares out the facts of a call among its kernels.
#include "analyze/dataflow/dataflow.h"
#include "analyze/launch_text.h"
#include "analyze/tensor_text.h"

namespace kspy::analyze::dataflow {
namespace {

// Beyond any address, and so low that a sum of two cannot overflow.
constexpr std::uint64_t kMaxAddress = std::uint64_t{1} << 60;

// Why a record cannot be a node. read_flows adds the line's number.
struct BadNode : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void lack(std::string_view field) { throw BadNode(record::lack_of(field)); }

// From the first byte to the last, of `count` things that are `stride` apart.
std::uint64_t span_of(std::uint64_t size, std::uint64_t count, std::uint64_t stride) {
  size = std::min(size, kMaxAddress);
  if (count <= 1) return size;
  return stride > kMaxAddress / (count - 1) ? kMaxAddress
                                            : std::min(size + (count - 1) * stride, kMaxAddress);
}

// In bytes, or zero if that is not known.
std::uint64_t size_of(const record::Operand& tensor) {
  // NumPy's names say the size in bits, as in bfloat16 and float8_e4m3fn.
  const std::string_view dtype = tensor.dtype;
  std::uint32_t bits = 0;
  std::from_chars(dtype.begin() + std::min(dtype.find_first_of("123456789"), dtype.size()), dtype.end(),
                  bits);
  if (tensor.shape.empty() || tensor.strides.size() < tensor.shape.size() || tensor.pointer_array) return 0;
  if (std::ranges::min(tensor.strides) < 0) return 0;
  std::uint64_t elements = 1;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis)
    elements = span_of(elements, tensor.shape[axis], tensor.strides[axis]);
  return span_of(bits / 8, elements, bits / 8);
}

std::optional<Use> use_of(const record::Pointer& pointer, Access access, std::uint64_t size = 0) {
  if (!pointer.buffer || pointer.buffer->freed) return std::nullopt;
  // Ids count from 1. Without them, all buffers would be taken for one.
  if (pointer.buffer->id == 0) lack(record::name_of<record::Buffer>(&record::Buffer::id));
  const std::uint64_t address = pointer.address();
  const std::uint64_t offset = pointer.buffer->offset;
  const Buffer buffer{{address - offset, std::min(pointer.buffer->size, kMaxAddress)},
                      pointer.buffer->id,
                      pointer.buffer->kind == record::Buffer::kTensor};
  if (address == 0 || address >= kMaxAddress || offset > address || offset >= buffer.size)
    throw BadNode("a pointer is not within its \"buffer\"");
  return Use{{address, std::min(size, buffer.size - offset)}, buffer, access};
}

Access access_of(const record::Argument& argument, const record::Launch& launch,
                 const record::Kernel& kernel) {
  const auto has_it = [&](const record::Param& bytes) {
    return argument.offset >= bytes.offset && argument.offset - bytes.offset < bytes.size;
  };
  if (argument.access == record::Argument::kRead) return Access::kRead;
  if (argument.access == record::Argument::kWrite) return Access::kWrite;
  if (argument.access == record::Argument::kReadWrite) return Access::kReadWrite;
  if (std::ranges::any_of(kernel.write_only, has_it)) return Access::kWrite;
  if (std::ranges::any_of(kernel.read_only, has_it)) return Access::kRead;
  if (argument.type.ends_with(" const*")) return Access::kRead;
  const bool has_signature = launch.demangled != launch.mangled;
  // Hardly anyone declares a Triton kernel's inputs const.
  const bool says_nothing = !kernel.constants.empty() || (!has_signature && argument.type == "void*");
  return argument.inferred || says_nothing ? Access::kUnknown : Access::kWritable;
}

void read_arguments(const std::vector<record::Argument>& arguments, const record::Launch& launch,
                    const record::Kernel& kernel, Node& node) {
  for (const record::Argument& argument : arguments) {
    if (argument.members) read_arguments(*argument.members, launch, kernel, node);
    if (!argument.buffer) continue;
    std::uint64_t address = 0;
    if (const auto* text = std::get_if<std::string_view>(&argument.value);
        text != nullptr && text->starts_with("0x"))
      std::from_chars(text->begin() + 2, text->end(), address, 16);
    std::optional<Use> use =
        use_of({record::Address{address}, argument.buffer}, access_of(argument, launch, kernel));
    if (!use) continue;
    use->param = argument.offset;
    // A whole parameter, which keeps its bytes, was passed on purpose. Only a word within one can be stale.
    use->is_guess = argument.inferred && argument.hex.value_or("").empty();
    use->tensor = argument.tensor;
    use->hash = argument.hash;
    node.uses.push_back(std::move(*use));
  }
}

void read_gemm(const record::Gemm& gemm, Node& node) {
  node.gemm_shape = gemm_shape(gemm);
  for (const auto& [name, operand] : operands_of(gemm)) {
    const bool is_written = gemm.result && operand == &*gemm.result && !operand->pointer_array;
    std::optional<Use> use = use_of(*operand, is_written ? Access::kWrite : Access::kRead, size_of(*operand));
    if (!use) continue;
    use->operand = name;
    node.operands.push_back(std::move(*use));
  }
}

void read_launch(const record::Launch& launch, const record::Kernel& kernel, Node& node) {
  node.label = launch.label;
  node.layer = layer_text(launch);
  if (launch.op_args) node.op = launch.op.value_or("");
  node.kernel_id = launch.kernel_id.value_or(0);
  node.has_failed = launch.has_failed();
  node.has_arguments = launch.args.has_value();
  if (launch.args) read_arguments(*launch.args, launch, kernel, node);
  if (launch.gemm) read_gemm(*launch.gemm, node);
  if (!launch.writes) return;
  const bool is_of_graph = launch.writes_of == "graph";
  node.is_observed = !is_of_graph;
  for (const record::Write& write : *launch.writes) {
    if (const std::optional<Use> use = use_of(write, Access::kWrite, write.size))
      node.changes.push_back({ByteRange(*use), use->buffer, write.buffer_hash, is_of_graph});
  }
}

void read_transfer(const record::Transfer& transfer, Node& node) {
  if (!transfer.destination) lack(record::name_of<record::Transfer>(&record::Transfer::destination));
  const auto add = [&](const record::Side& side, Access access) {
    const std::uint64_t slice =
        span_of(transfer.size.value_or(0), transfer.rows.value_or(1), side.pitch.value_or(0));
    const std::uint64_t size = span_of(slice, transfer.slices.value_or(1), side.slice_pitch.value_or(0));
    if (const std::optional<Use> use = use_of(side, access, size); use && size > 0) node.uses.push_back(*use);
  };
  node.has_rows = transfer.rows > 1U || transfer.slices > 1U;
  node.destination = transfer.destination->address();
  node.kind = !transfer.source                ? Kind::kMemset
              : transfer.destination->on_host ? Kind::kDownload
              : transfer.source->on_host      ? Kind::kUpload
                                              : Kind::kCopy;
  if (transfer.source && !transfer.source->on_host) add(*transfer.source, Access::kRead);
  add(*transfer.destination, Access::kWrite);
}

void give_operand(Node& kernel, const Use& operand) {
  for (Use& use : kernel.uses) {
    if (use.address != operand.address || !use.param) continue;
    const bool has_other_role = use.access != Access::kScratch && use.access != operand.access;
    use.access = has_other_role ? Access::kReadWrite : operand.access;
    use.size = std::max(use.size, operand.size);
    use.is_guess = false;
  }
  kernel.uses.push_back(operand);
}

// A GEMM's operands are facts, so any other pointer that its kernels have is workspace, or stale.
void share_out_operands(const std::vector<Node*>& kernels) {
  const std::vector<Use> operands = kernels.front()->operands;
  for (Node* kernel : kernels) {
    for (Use& use : kernel->uses) use.access = Access::kScratch;
    kernel->operands = {};
  }
  const auto result = std::ranges::find(operands, Access::kWrite, &Use::access);
  for (Use operand : operands) {
    const auto has_it = [&](const Node* kernel) {
      return std::ranges::count(kernel->uses, operand.address, &Use::address) > 0;
    };
    if (operand.access == Access::kWrite) {
      // One kernel may clear the result, the next add to it, and a third apply the bias.
      for (Node* kernel : kernels) {
        if (kernel != kernels.back() && !has_it(kernel)) continue;
        give_operand(*kernel, operand);
        operand.access = Access::kReadWrite;
      }
      continue;
    }
    // All the kernels may be handed the same struct. The first needs the factors, and the last the rest.
    const auto last = std::ranges::find_if(kernels.rbegin(), kernels.rend(), has_it);
    const auto first = std::ranges::find_if(kernels, has_it);
    const bool is_read_first = operand.operand == record::name_of<record::Gemm>(&record::Gemm::a) ||
                               operand.operand == record::name_of<record::Gemm>(&record::Gemm::b) ||
                               (result != operands.end() && result->address == operand.address);
    give_operand(first == kernels.end() ? *kernels.front() : is_read_first ? **first : **last, operand);
  }
}

// One node of a graph replay holds the changes of all. Each change goes to the first node with the nearest
// pointer at or before it that could have written it.
void share_out_changes(const std::vector<Node*>& nodes) {
  std::map<std::pair<std::uint64_t, std::uint64_t>, Node*> writers;  // By buffer and address.
  std::vector<std::pair<Node*, Change>> changes;
  for (Node* node : nodes) {
    for (const Use& use : node->uses) {
      if (use.access != Access::kRead) writers.try_emplace({use.buffer.id, use.address}, node);
    }
    if (node->is_observed) continue;
    for (Change& change : std::exchange(node->changes, {})) changes.emplace_back(node, std::move(change));
  }
  for (const auto& [holder, change] : changes) {
    const auto after = writers.upper_bound({change.buffer.id, change.address});
    const bool is_found = after != writers.begin() && std::prev(after)->first.first == change.buffer.id;
    Node* writer = is_found ? std::prev(after)->second : holder;
    // A copy's own record says what the copy wrote.
    if (writer->kind == Kind::kLaunch) writer->changes.push_back(change);
  }
}

// A GEMM and a graph replay are each one call with several kernels, and a log has facts about the whole call.
void share_out_calls(std::span<Node> nodes) {
  std::map<CallId, std::vector<Node*>> gemms;
  std::map<GraphReplay, std::vector<Node*>> graph_replays;
  for (Node& node : nodes) {
    if (node.has_failed) continue;
    if (node.gemm != 0) gemms[{node.graph_replay, node.gemm}].push_back(&node);
    if (node.is_in_graph()) graph_replays[node.graph_replay].push_back(&node);
  }
  for (const auto& [id, kernels] : gemms) share_out_operands(kernels);
  for (const auto& [id, members] : graph_replays) share_out_changes(members);
}

}  // namespace

Node outline_of(const record::Call& call) {
  if (!call.seq) lack(record::name_of<record::Launch>(&record::Call::seq));
  Node node{.seq = std::min(*call.seq, kMaxAddress)};
  if (call.graph) node.graph_replay = {call.graph->id, call.graph->replay};
  if (const auto* launch = call.as<record::Launch>(); launch != nullptr && launch->gemm)
    node.gemm = launch->gemm->id + 1;
  return node;
}

void Flow::take(record::Reader& reader, const record::Record& record) {
  const record::Call* call = as_transfer(record);
  has_copies |= call != nullptr || record.as<record::Alloc>() != nullptr;
  say_if_blind_spot(record);
  if (record.as<record::Kernel>() != nullptr) kernels_.take(record);
  if (call == nullptr) call = record.as<record::Launch>();
  if (call != nullptr) add_node(reader, *call);
}

Node Flow::read_node(const record::Call& call) const {
  Node node = outline_of(call);
  if (const auto* launch = call.as<record::Launch>()) {
    read_launch(*launch, kernels_.of(*launch), node);
  } else {
    read_transfer(static_cast<const record::TransferCall&>(call), node);
  }
  return node;
}

void read_flows(const std::vector<std::string>& logs, LogFilter& filter,
                const std::function<Flow&()>& add_flow) {
  for_each_log(logs, {.defers_arguments = true}, [&](record::Reader& reader, const std::string& path) {
    std::map<std::string, Flow*> flows;
    while (const record::Record* record = reader.next()) {
      if (!filter.takes_process_of(*record)) continue;
      Flow*& flow = flows[std::string(record->process)];
      if (flow == nullptr) {
        flow = &add_flow();
        flow->process = record->process;
        flow->log = path;
        flow->name = name_of_process(*record);
      }
      try {
        flow->take(reader, *record);
      } catch (const BadNode& error) {
        reader.fail(error.what());
      }
    }
    for (const auto& [id, flow] : flows) flow->finish();
  });
  filter.finish();
}

bool NodeStream::add(Node node) {
  if (node.order() < last_passed_) return false;
  waiting_.push_back(std::move(node));
  if (waiting_.size() >= capacity_) pass_on(false);
  return true;
}

// The last place before the window that is inside no GEMM and no graph replay.
std::size_t NodeStream::end_of_whole_calls() const {
  std::vector<std::size_t> next_of_call(waiting_.size());
  std::map<CallId, std::size_t> latest;
  for (std::size_t at = 0; at < waiting_.size(); ++at) {
    if (waiting_[at].call() == CallId()) continue;
    const std::size_t previous = std::exchange(latest.try_emplace(waiting_[at].call(), at).first->second, at);
    if (at - previous <= kMaxApart) next_of_call[previous] = at;
  }
  std::size_t end = 0;
  for (std::size_t at = 0, reach = 0; at + kWindow < waiting_.size(); ++at) {
    reach = std::max(reach, next_of_call[at]);
    if (reach <= at) end = at + 1;
  }
  return end;
}

void NodeStream::pass_on(bool is_last) {
  std::ranges::stable_sort(waiting_, {}, &Node::order);
  const std::span<Node> nodes = std::span(waiting_).first(is_last ? waiting_.size() : end_of_whole_calls());
  share_out_calls(nodes);
  for (Node& node : nodes) {
    last_passed_ = node.order();
    node.index = next_index_++;
    trace_(node);
    take_(node);
  }
  waiting_.erase(waiting_.begin(), waiting_.begin() + std::ssize(nodes));
  capacity_ = 2 * std::max(waiting_.size(), kWindow);
}

}  // namespace kspy::analyze::dataflow
