#include "collect/tensors/table.h"

#include "binary/bytes.h"
#include "collect/process_info.h"

namespace kspy::collect {
namespace {

using record::Argument;

constexpr std::size_t kMaxOperatorDepth = 4096;
// Past these, older ones are forgotten, so that memory does not grow with the run.
constexpr std::size_t kMaxForwards = 200'000;
constexpr std::size_t kMaxRemembered = 200'000;
constexpr std::size_t kMaxThreads = 1000;

std::string_view access_of(char role, std::string_view name) {
  if (role == wire::kOut) return Argument::kWrite;
  if (role == wire::kMutated) return Argument::kReadWrite;
  // The schemas of batch normalization and of cuDNN's RNNs do not say that they update these.
  const bool may_change =
      name.starts_with("running_") || name.starts_with("reserve") || name == "dropout_state";
  return may_change ? "" : Argument::kRead;
}

void sort_by_address(std::vector<SeenTensor>& tensors) {
  std::ranges::stable_sort(tensors, {}, [](const SeenTensor& each) { return each.range.address; });
}

// The innermost module that has both paths within it.
std::string_view common_path(std::string_view first, std::string_view second) {
  const auto ends_name = [](std::string_view path, std::size_t at) {
    return at == path.size() || path[at] == '.';
  };
  auto size = static_cast<std::size_t>(std::ranges::mismatch(first, second).in1 - first.begin());
  while (size > 0 && !(ends_name(first, size) && ends_name(second, size))) --size;
  return first.substr(0, size);
}

std::string_view owner_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos || name.ends_with(".grad") ? "" : name.substr(0, dot);
}

bool is_compiled(const Operator* op) {
  return op != nullptr && (record::is_compiled_region(op->name) ||
                           (op->parents && std::ranges::any_of(*op->parents, record::is_compiled_region)));
}

// For a launch of a module's forward pass. Within a backward node, a checkpoint is running that again.
void mark_if_recomputed(std::shared_ptr<const Operator>& op) {
  if (!op || !op->parents) return;
  const auto step = std::find_if(op->parents->rbegin(), op->parents->rend(), record::is_autograd_step);
  if (step == op->parents->rend()) return;
  const auto parents = std::make_shared<std::vector<std::string>>(*op->parents);
  // The node itself follows the engine's step.
  parents->emplace(parents->begin() + std::min(op->parents->rend() - step + 1, std::ssize(*parents)),
                   record::kRecomputed);
  op = std::make_shared<Operator>(Operator{op->name, parents, op->shapes, op->bytes});
}

}  // namespace

const TensorTable::Name* TensorTable::name_at(ByteRange range, std::uint64_t buffer_id) const {
  const Name* name = names_.find(range.address);
  // A flat buffer, such as a bucket of DDP's, is not its first weight.
  if (name != nullptr && range.end() > name->end) return nullptr;
  const bool holds =
      name != nullptr && name->buffer_id == buffer_id && reading_by_model_.at(name->model) == name->reading;
  return holds ? name : nullptr;
}

// The operator's own view counts, since cuDNN's RNNs get each weight and also the flat buffer that holds
// them.
const TensorTable::Name* TensorTable::name_of_pointer(const TensorScope& scope, std::uint64_t address,
                                                      const Buffer& buffer) const {
  if (name_at({address, 1}, buffer.id) == nullptr) return nullptr;
  const std::span<const SeenTensor> given =
      scope.passed.empty() && scope.call ? scope.call->tensors : scope.passed;
  const auto next =
      std::ranges::lower_bound(given, address, {}, [](const SeenTensor& each) { return each.range.address; });
  if (next != given.end() && next->range.address == address) return name_at(next->range, buffer.id);
  for (const SeenTensor& each : std::ranges::subrange(given.begin(), next)) {
    const Name* name = address < each.range.end() ? name_at(each.range, buffer.id) : nullptr;
    if (name != nullptr) return name;
  }
  const SeenTensor* seen = last_seen(address, buffer);
  return name_at(seen != nullptr ? seen->range : ByteRange{address, 1}, buffer.id);
}

// The innermost module that holds all the operator's weights, or else the kernel's. Some kernels of a GEMM
// are given none.
std::optional<std::string_view> TensorTable::owner_of_weights(const Launch& launch) const {
  const TensorScope& scope = *launch.origin.tensors;
  std::optional<std::string_view> owner;
  const auto add = [&](const Name* name) {
    if (name != nullptr) owner = common_path(owner.value_or(name->owner), name->owner);
  };
  if (scope.call) {
    for (const SeenTensor& each : scope.call->tensors) add(name_at(each.range, each.buffer_id));
  }
  if (owner) return owner;
  for (const auto& [offset, buffer] : launch.bindings)
    add(name_of_pointer(scope, launch.word_at(offset), buffer));
  return owner;
}

void TensorTable::add_name(wire::Bytes bytes) {
  const auto event = wire::take<wire::TensorNameEvent>(bytes).value();
  std::uint64_t& reading = reading_by_model_[event.model];
  if (event.is_first != 0) reading = ++readings_;
  ValueReader reader(wire::take_part(bytes, event.value_words * sizeof(std::int64_t)), buffers_, 0);
  reader.next();
  const std::vector<SeenTensor>& tensors = reader.tensors;
  const std::string_view text = binary::as_text(wire::take_part(bytes, event.name_bytes));
  // No kernel gets a meta tensor.
  if (reader.has_met_unreadable && !reader.has_met_meta && first_unreadable_.empty())
    first_unreadable_ = text;
  if (tensors.empty() || tensors[0].buffer_id == 0) return;
  const auto& [range, buffer_id, tensor, access] = tensors[0];
  Name name{std::string(text), std::string(owner_of(text)), range.end(), buffer_id, event.model, reading};
  // Tied weights have their first name.
  if (const Name* known = name_at(range, buffer_id); known != nullptr && known->reading == reading) {
    name = *known;
    name.owner = common_path(known->owner, owner_of(text));
    return names_.assign(range.address, range.end(), name);
  }
  names_.assign(range.address, range.end(), name);
  remember(tensors);
}

void TensorTable::note_forward(wire::Bytes bytes) {
  const auto event = wire::take<wire::ForwardEvent>(bytes).value();
  if (forwards_.size() > kMaxThreads) forwards_.clear();
  std::deque<Forward>& forwards = forwards_[event.first.thread];
  if (forwards.size() == kMaxForwards) forwards.pop_front();
  forwards.push_back(
      {event.first.number, std::string(binary::as_text(wire::take_part(bytes, event.layer_bytes)))});
}

std::string TensorTable::layer_of(const wire::Sequence& node) const {
  const auto found = forwards_.find(node.thread);
  if (found == forwards_.end()) return "";
  const auto after = std::ranges::upper_bound(found->second, node.number, {}, &Forward::first_node);
  return after != found->second.begin() ? std::prev(after)->layer : "";
}

// For the operator at this depth, from 1, which is `op` or one around it.
void TensorTable::note_unreadable(const Operator* op, std::size_t depth) {
  if (!first_unreadable_.empty()) return;
  if (op == nullptr) {
    first_unreadable_ = "a tensor that Triton was given";
  } else {
    const bool is_parent = op->parents && depth - 1 < op->parents->size();
    first_unreadable_ = "a tensor of " + (is_parent ? (*op->parents)[depth - 1] : op->name);
  }
}

std::vector<SeenTensor> TensorTable::read_inputs(wire::Bytes bytes, Thread& thread) {
  ValueReader reader(bytes, buffers_, 0);
  while (!reader.is_done()) reader.next();
  thread.has_unreadable_input |= reader.has_met_unreadable;
  return std::move(reader.tensors);
}

// torch.compile traces with fake tensors, within wrappers of its own. It computes their constants in earnest,
// so such an operator can allocate, and is then reported.
std::vector<SeenTensor> TensorTable::read_outputs(wire::Bytes bytes, const wire::OutputsEvent& event) {
  ValueReader reader(wire::take_part(bytes, event.output_words * sizeof(std::int64_t)), buffers_, 0);
  while (!reader.is_done()) reader.next(Argument::kWrite);
  if (reader.has_met_unreadable) {
    Thread& thread = threads_[event.tid];
    thread.is_compiling |= reader.has_met_meta;
    // The operators within one of vmap's get plain tensors, so their launches lack nothing. Those within a
    // subclass's lack its name.
    const bool lacks_detail = event.has_launched != 0 || (event.has_helpers != 0 && reader.has_met_hollow);
    if (lacks_detail && !thread.is_compiling && thread.op) note_unreadable(thread.op.get(), event.depth);
  }
  return std::move(reader.tensors);
}

// PyTorch reports a block's size as the allocator rounded it. The first tensor there tells what was asked
// for.
void TensorTable::note_made(std::span<const SeenTensor> outputs) const {
  for (const SeenTensor& output : options_.check_bounds ? outputs : std::span<const SeenTensor>()) {
    const Buffer* buffer = buffers_.find(output.range.address);
    if (buffer != nullptr && buffer->is_tensor && last_seen(buffer->address, *buffer) == nullptr &&
        last_seen(output.range.address, *buffer) == nullptr)
      buffer->made_bytes = std::max(buffer->made_bytes, output.range.end() - buffer->address);
  }
}

std::optional<SeenTensor> TensorTable::tensor_at(std::uint64_t address, const Buffer& buffer) const {
  const SeenTensor* seen = last_seen(address, buffer);
  if (seen == nullptr) return std::nullopt;
  SeenTensor named = *seen;
  if (const Name* name = name_at(seen->range, buffer.id)) named.tensor.name = name->text;
  return named;
}

void TensorTable::remember(std::span<const SeenTensor> tensors) {
  if (remembered_.size() > kMaxRemembered) remembered_ = {};
  for (const SeenTensor& each : tensors) {
    if (each.buffer_id == 0) continue;
    // Most tensors take the very place of an earlier one, whose entry serves again if no other piece shares
    // it.
    const auto earlier = remembered_.overlapping(each.range.address, each.range.end());
    if (const auto first = earlier.begin(); first != earlier.end() && first->first == each.range.address &&
                                            first->second.end == each.range.end() &&
                                            first->second.value.use_count() == 1) {
      *first->second.value = each;
    } else {
      // One that claims more than its buffer has must not take the place of its victim.
      const Buffer* buffer = options_.check_bounds ? buffers_.find(each.range.address) : nullptr;
      const std::uint64_t end =
          std::min(each.range.end(), buffer != nullptr ? buffer->range().end() : UINT64_MAX);
      remembered_.assign(each.range.address, end, std::make_shared<SeenTensor>(each));
    }
  }
}

const SeenTensor* TensorTable::last_seen(std::uint64_t address, const Buffer& buffer) const {
  const auto* entry = remembered_.find(address);
  return entry != nullptr && (*entry)->buffer_id == buffer.id ? entry->get() : nullptr;
}

// PyTorch takes a workspace straight from its allocator, or as a flat tensor of bytes.
bool TensorTable::may_be_workspace(std::uint64_t address, const Buffer& buffer) const {
  const auto is_untyped = [](const SeenTensor* seen) {
    return seen == nullptr || (seen->tensor.dtype == "uint8" && seen->tensor.shape->size() == 1);
  };
  // A pointer can lie past its tensor's end.
  return is_untyped(last_seen(address, buffer)) && is_untyped(last_seen(buffer.address, buffer)) &&
         buffers_.is_allocated_tensor(buffer);
}

// Any other allocator may hand the memory out again unseen, as XLA's does.
void TensorTable::add_workspace(const wire::WorkspaceEvent& event) {
  const Buffer* buffer = buffers_.find(event.address);
  if (buffer == nullptr || !buffer->is_tensor) return;
  if (cublas_workspaces_.size() > kMaxRemembered) cublas_workspaces_ = {};
  const std::uint64_t size = std::min(event.size, buffer->range().end() - event.address);
  cublas_workspaces_.assign(event.address, event.address + size, buffer->id);
}

std::shared_ptr<OperatorCall> TensorTable::read_call(wire::Bytes inputs, std::string_view schema,
                                                     Thread& thread) {
  // An autograd.Function may give its kernels other views of its inputs, so those are only remembered.
  if (schema.empty()) {
    remember(read_inputs(inputs, thread));
    return nullptr;
  }
  ValueReader reader(inputs, buffers_, options_.arguments == ArgumentDetail::kFull ? SIZE_MAX : kShortList);
  reader.name_of = [this](const SeenTensor& seen) {
    const Name* name = name_at(seen.range, seen.buffer_id);
    return name != nullptr ? name->text : "";
  };
  const auto arguments = std::make_shared<std::vector<record::NamedValue>>();
  for (const std::string& each : split_at_nul(schema)) {
    if (each.empty() || reader.is_done()) break;
    const std::string name = each.substr(1);
    record::NamedValue& argument = arguments->emplace_back(reader.next(access_of(each[0], name)));
    argument.name = name;
    const auto* number = std::get_if<std::int64_t>(&argument.value);
    if (number != nullptr && name.ends_with("dtype") && !dtype_of(*number).empty())
      argument.value = std::string(dtype_of(*number));
  }
  thread.has_unreadable_input |= reader.has_met_unreadable;
  remember(reader.tensors);
  sort_by_address(reader.tensors);
  const bool shows_arguments = options_.arguments != ArgumentDetail::kNone && !arguments->empty();
  return std::make_shared<OperatorCall>(
      OperatorCall{shows_arguments ? arguments : nullptr, std::move(reader.tensors), true});
}

void TensorTable::enter(wire::Bytes bytes) {
  const auto event = wire::take<wire::ScopeEvent>(bytes).value();
  const wire::Bytes inputs = wire::take_part(bytes, event.input_words * sizeof(std::int64_t));
  const wire::Bytes passed = wire::take_part(bytes, event.passed_words * sizeof(std::int64_t));
  const std::string_view schema = binary::as_text(wire::take_part(bytes, event.schema_bytes));
  const std::string_view layer = binary::as_text(wire::take_part(bytes, event.layer_bytes));
  if (threads_.size() > kMaxThreads)
    std::erase_if(threads_, [](const auto& each) { return each.second.calls.empty(); });

  Thread& thread = threads_[event.tid];
  thread.is_compiling = false;
  thread.calls.resize(std::min<std::size_t>(event.depth, kMaxOperatorDepth));
  if (event.is_new != 0 && !thread.calls.empty()) thread.calls.back() = read_call(inputs, schema, thread);
  thread.scope = std::make_shared<TensorScope>(
      TensorScope{event.node.thread != 0 ? layer_of(event.node) : std::string(layer),
                  thread.calls.empty() ? nullptr : thread.calls.back(), read_inputs(passed, thread)});
  thread.scope->is_in_forward = event.node.thread == 0 && !layer.empty();
  remember(thread.scope->passed);
  sort_by_address(thread.scope->passed);
}

void TensorTable::leave(wire::Bytes bytes) {
  const auto event = wire::take<wire::OutputsEvent>(bytes).value();
  std::vector<SeenTensor> outputs = read_outputs(bytes, event);
  note_made(outputs);
  remember(outputs);
  const auto thread = threads_.find(event.tid);
  if (thread == threads_.end() || event.depth == 0 || thread->second.calls.size() < event.depth) return;
  const std::shared_ptr<OperatorCall> call = thread->second.calls[event.depth - 1];
  thread->second.calls.resize(event.depth - 1);
  if (!call || event.has_launched == 0) return;

  // An operator can return its input, and can have resized one that it writes.
  const auto is_input = [&](const SeenTensor& output) {
    const auto same = std::ranges::equal_range(call->tensors, output.range.address, {},
                                               [](const SeenTensor& each) { return each.range.address; });
    for (SeenTensor& input : same) {
      if (input.buffer_id != output.buffer_id || input.access == Argument::kRead) continue;
      input.range = output.range;
      input.tensor = output.tensor;
    }
    return std::ranges::count(same, output.buffer_id, &SeenTensor::buffer_id) > 0;
  };
  std::erase_if(outputs, is_input);
  call->tensors.insert(call->tensors.begin(), outputs.begin(), outputs.end());
  sort_by_address(call->tensors);
  std::erase_if(call->workspaces,
                [this](const auto& each) { return buffers_.is_allocated_tensor(each.second); });
  call->is_open = false;
  call->has_helpers = event.has_helpers != 0;
}

std::shared_ptr<TensorScope> TensorTable::scope_of(std::uint32_t tid) {
  const auto thread = threads_.find(tid);
  return thread != threads_.end() && thread->second.scope ? std::exchange(thread->second.scope, nullptr)
                                                          : std::make_shared<TensorScope>();
}

void TensorTable::recall(Launch& launch, bool is_retold) {
  TensorScope& scope = *launch.origin.tensors;
  if (scope.call && !is_retold) ++scope.call->launches;
  if (const auto found = threads_.find(launch.event.call.tid); found != threads_.end()) {
    Thread& thread = found->second;
    thread.op = launch.origin.op;
    if (std::exchange(thread.has_unreadable_input, false))
      note_unreadable(thread.op.get(), thread.calls.size());
  }
  for (const auto& [offset, buffer] : launch.bindings) {
    TensorScope::Recalled recalled{launch.word_at(offset)};
    if (const SeenTensor* seen = last_seen(recalled.address, buffer)) {
      recalled.tensor =
          seen->range.address == recalled.address ? seen->tensor : record::Tensor{seen->tensor.dtype};
    }
    if (may_be_workspace(recalled.address, buffer)) {
      const std::uint64_t* id = cublas_workspaces_.find(recalled.address);
      recalled.is_given_to_cublas = id != nullptr && *id == buffer.id;
      if (scope.awaits_outputs()) scope.call->workspaces.try_emplace(buffer.id, buffer);
    }
    if (const Name* name = name_of_pointer(scope, recalled.address, buffer)) recalled.name = name->text;
    if (!buffer.is_freed && (recalled.tensor || !recalled.name.empty() || recalled.is_given_to_cublas))
      scope.recalled.push_back(std::move(recalled));
  }
  std::ranges::sort(scope.recalled, {}, &TensorScope::Recalled::address);
  // Compiled code calls no modules, but its weights tell whose work it does.
  const auto owner = is_compiled(launch.origin.op.get()) ? owner_of_weights(launch) : std::nullopt;
  if (owner && common_path(*owner, scope.layer) == scope.layer) scope.layer = *owner;
  if (scope.is_in_forward) mark_if_recomputed(launch.origin.op);
  if (launch.gemm) name_operands(*launch.gemm);
}

void TensorTable::name_operands(Gemm& gemm) const {
  for (const Operand& each : gemm.operands) {
    record::Operand& operand = gemm.tensor(each);
    if (const Name* name = each.buffer ? name_at({operand.address(), 1}, each.buffer->id) : nullptr)
      operand.name = name->text;
  }
}

}  // namespace kspy::collect
