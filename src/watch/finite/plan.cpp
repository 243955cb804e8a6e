#include "watch/finite/plan.h"

#include "watch/launch_data.h"
#include "watch/part.h"

namespace kspy::watch {
namespace {

using collect::PointerTensor, collect::SeenTensor, decode::ElementType, decode::Scalar, record::Argument;

constexpr Scalar kFloat32{decode::Encoding::kFloat, 4};

void add_format(std::vector<Scalar>& formats, Scalar format) {
  if (format.encoding >= decode::Encoding::kFloat && std::ranges::count(formats, format) == 0)
    formats.push_back(format);
}

void set_floats(Target& target, Scalar format) {
  target.content = Target::kFloats;
  target.formats = {format};
}

void set_view(Target& target, View view) {
  set_floats(target, view.type.scalar);
  target.size = target.own_size = view.span_bytes();
  if (target.size == 0) target.content = Target::kNoFloats;
  target.view = std::move(view);
}

// The operator's tensor that the target lies in. At one address, an output comes first.
const SeenTensor* find_operand(const collect::OperatorCall& call, const Target& target) {
  const SeenTensor* found = nullptr;
  for (const SeenTensor& seen : call.tensors) {
    if (seen.range.address > target.address) break;
    if (seen.buffer_id != target.buffer.id || target.address >= seen.range.end()) continue;
    if (found == nullptr || seen.range.address > found->range.address) found = &seen;
  }
  return found;
}

// For a pointer whose tensor is certain, and has the view.
void take_view(Target& target, const Region& region, View view) {
  const bool has_floats = region.type.is_floating() && !region.is_inferred;
  if (!view.type.is_floating()) {
    target.content = has_floats ? Target::kUntyped : Target::kNoFloats;
  } else if (has_floats && region.has_length && region.size < view.span_bytes()) {
    set_view(target, View::flat(region.type, region.size));
    target.tensor->shape.reset();
  } else {
    set_view(target, std::move(view));
  }
}

// The memory's last tensor gives only a type, since the launch may use more of the buffer.
void take_types(Target& target, const Region& region, std::optional<ElementType> type, bool may_learn_type) {
  const bool is_remembered = type && target.tensor->shape;
  if (region.type.is_floating() && !(region.is_inferred && (may_learn_type || is_remembered))) {
    set_floats(target, region.type.scalar);
    if (region.has_length && !region.is_inferred) set_view(target, View::flat(region.type, region.size));
    if (region.is_cut) target.why_unchecked = "a tensor runs past the end of its buffer";
  } else if (type && type->is_floating() && (is_remembered || !region.is_inferred)) {
    set_floats(target, type->scalar);
  } else if (is_remembered && type->scalar.encoding != decode::Encoding::kUnsigned) {
    target.content = Target::kNoFloats;
  } else if (region.may_be_floats || region.is_inferred) {
    target.content = Target::kUntyped;
    add_format(target.formats, region.type.scalar);
  } else if (region.may_be_packed && !may_learn_type) {
    target.content = Target::kInts;
  }
}

Target pointer_target(const Launch& launch, const decode::Field& field, const Region& region,
                      PointerTensor known) {
  const bool is_xla_output = launch.origin.hlo && known.access == Argument::kWrite;
  Target target{.name = field.name,
                .offset = region.offset,
                .buffer = region.buffer,
                .address = region.address,
                .tensor = std::move(known.tensor),
                .size = region.buffer.range().end() - region.address,
                .is_const = region.is_const || known.access == Argument::kRead,
                .is_output = region.is_output || is_xla_output};
  target.is_read = target.is_const;
  target.is_whole = target.is_output;
  // Triton's code may store to only a part, as of a KV cache.
  const auto by_code = launch.kernel->access_by_offset.find(region.offset);
  if (by_code != launch.kernel->access_by_offset.end() && by_code->second == Argument::kWrite)
    target.is_output = true;
  const std::optional<ElementType> type =
      target.tensor ? element_type_named(target.tensor->dtype) : std::nullopt;
  std::optional<View> view = target.tensor ? View::of(*target.tensor, target.size) : std::nullopt;
  if (known.is_workspace) {
    target.content = Target::kWorkspace;
  } else if (view && !target.tensor->inferred) {
    take_view(target, region, std::move(*view));
  } else {
    if (view) target.own_size = view->span_bytes();
    take_types(target, region, type, launch.awaits_outputs());
  }
  return target;
}

void merge_into(std::vector<Target>& targets, Target target) {
  const auto same = std::ranges::find_if(targets, [&](const Target& other) {
    return other.address == target.address && other.content == target.content && other.view == target.view &&
           other.formats == target.formats;
  });
  if (same == targets.end()) return targets.push_back(std::move(target));
  // An operation in place is given its tensor twice.
  same->is_read = same->is_read || target.is_read || same->is_output != target.is_output;
  same->is_const = same->is_const && target.is_const;
  same->is_output = same->is_output || target.is_output;
  same->is_whole = same->is_whole || target.is_whole;
}

// Whether an output's pointer may stand for more than this one launch writes.
bool writes_in_parts(const Launch& launch, std::span<const Target> targets) {
  // ATen shares out a list of tensors among launches, and so one tensor that spans 2 GiB. Attention leaves
  // out padding, and XLA can update a slice in place.
  const auto is_in_parts = [&](const Target& target) {
    return launch.origin.hlo ? target.is_output && target.is_read : target.size >= INT32_MAX;
  };
  return launch.kernel->name.name.ends_with("multi_tensor_apply_kernel") ||
         decode::is_pytorch_attention(launch.kernel->name) || std::ranges::any_of(targets, is_in_parts);
}

// What an untyped pointer most likely holds.
std::vector<Scalar> likely_formats(const Launch& launch, std::span<const Target> targets) {
  constexpr std::size_t kMostFormats = 3;
  std::vector<Scalar> formats = {kFloat32};
  for (const Target& target : targets) {
    if (target.content == Target::kFloats) add_format(formats, target.formats.front());
  }
  if (const collect::OperatorCall* call = operator_of(launch)) {
    for (const SeenTensor& seen : call->tensors)
      add_format(formats, element_type_named(seen.tensor.dtype).value_or(ElementType()).scalar);
  }
  formats.resize(std::min(formats.size(), kMostFormats));
  return formats;
}

std::string_view name_of_operand(Operand::Field wanted) {
  std::string_view found;
  auto field = [&]<typename Member>(std::string_view name, Member member, auto...) {
    if constexpr (std::same_as<Member, Operand::Field>) found = member == wanted ? name : found;
  };
  record::Gemm::fields(field);
  return found;
}

void add_operands(Plan& plan, const Gemm& gemm) {
  plan.targets.reserve(gemm.operands.size());
  for (const Operand& operand : gemm.operands) {
    const record::Operand& given = gemm.tensor(operand);
    const bool is_result = operand.field == &Gemm::result;
    if (operand.type && !operand.type->is_floating()) continue;
    const record::Tensor tensor{given.dtype, given.shape, given.strides, given.name};
    std::optional<View> view;
    if (operand.buffer && !given.pointer_array && !given.strides.empty())
      view = View::of(tensor, operand.buffer->range().end() - given.address());
    if (!view) {
      plan.why_incomplete = "kspy does not know where an operand of its GEMM lies";
      plan.may_write_anywhere = plan.may_write_anywhere || is_result;
      continue;
    }
    set_view(plan.targets.emplace_back(Target{.name = name_of_operand(operand.field),
                                              .operand = operand.field,
                                              .buffer = *operand.buffer,
                                              .address = given.address(),
                                              .tensor = tensor,
                                              .is_read = !is_result,
                                              .is_const = !is_result,
                                              .is_output = is_result,
                                              .is_whole = is_result}),
             std::move(*view));
  }
}

void take_result(Target& target, const SeenTensor& result) {
  const std::string name = target.tensor ? target.tensor->name : "";
  target.tensor = result.tensor;
  target.tensor->name = name;
  target.own_size = result.range.size;
}

// `is_alone` says that the operator has no other launch.
void take_operand(Target& target, const SeenTensor& operand, bool is_alone) {
  target.is_result = operand.access == Argument::kWrite;
  target.is_read = target.is_read || (operand.access == Argument::kReadWrite && !target.is_output);
  const ElementType type = element_type_named(operand.tensor.dtype).value_or(ElementType());
  const auto format = std::ranges::find(target.formats, type.scalar);
  // The operator may have other views of an input.
  const bool is_own_result =
      target.is_result && operand.range.address == target.address && format != target.formats.end();
  // One number has no padding.
  if (is_own_result && is_alone && operand.range.size == type.size()) target.is_whole = true;
  if (target.view) {
    if (is_own_result && operand.range.size == target.size) take_result(target, operand);
  } else if (!type.is_floating()) {
    const bool is_at_odds = target.content == Target::kFloats;
    target.content = is_at_odds ? Target::kWorkspace : Target::kNoFloats;
  } else if (format == target.formats.end()) {
    target.content = Target::kUntyped;
  } else {
    target.content = Target::kFloats;
    target.own_format = static_cast<std::size_t>(format - target.formats.begin());
    if (is_own_result) take_result(target, operand);
  }
}

// XLA keeps large constants in its module's variables, which are no buffers.
bool lacks_only_constants(const Launch& launch, std::span<const PointerTensor> tensors) {
  const auto is_written = [](const PointerTensor& each) { return each.access != Argument::kRead; };
  const collect::HloOperation* hlo = launch.origin.hlo.get();
  return hlo != nullptr && hlo->parameters.size() == launch.kernel->params.size() &&
         std::ranges::count_if(tensors, is_written) == std::ranges::count_if(hlo->parameters, is_written);
}

}  // namespace

bool holds_floats(const record::Tensor& tensor) {
  return element_type_named(tensor.dtype).value_or(ElementType()).is_floating();
}

bool is_tried_by_xla(const Launch& launch) {
  const std::string& label = launch.kernel->name.label;
  if (label.starts_with("RedzoneAllocatorKernel") || label.starts_with("xla_fp_comparison")) return true;
  // XLA makes a module of each operation that it tries, and no range names the operation.
  const collect::Operator* op = launch.origin.op.get();
  return launch.origin.hlo && op != nullptr && !op->parents && !op->name.starts_with("jit_");
}

void Plan::settle(const Launch& launch) {
  const collect::OperatorCall* call = operator_of(launch);
  if (std::exchange(is_settled, true) || call == nullptr || launch.gemm) return;
  for (Target& target : targets) {
    if (target.content == Target::kWorkspace || target.content == Target::kNoFloats) continue;
    if (const SeenTensor* operand = find_operand(*call, target)) {
      take_operand(target, *operand, call->launches == 1);
    } else if (call->has_workspace(target.buffer)) {
      target.content = Target::kWorkspace;
    } else if (target.content == Target::kFloats) {
      target.is_temporary = std::ranges::count(call->tensors, target.buffer.id, &SeenTensor::buffer_id) == 0;
    } else if (!target.buffer.is_tensor || target.content == Target::kInts) {
      // A library keeps counters and flags in memory of its own.
      target.content = Target::kNoFloats;
    }
  }
}

// With no view, a target runs to the launch's next pointer or the end of the buffer.
void Planner::limit(Target& target, const Launch& launch) const {
  constexpr std::uint64_t kMostOfPool = std::uint64_t{256} << 20, kStartOfPool = std::uint64_t{64} << 20;
  if (launch.origin.hlo || pools_.contains(target.buffer.id)) {
    target.why_unchecked = "kspy does not know the size of a pointer's part of XLA's pool";
    target.size = 1;
    target.formats.clear();
    return;
  }
  for (const Binding& other : launch.bindings) {
    const std::uint64_t address = launch.word_at(other.offset);
    if (address > target.address) target.size = std::min(target.size, address - target.address);
  }
  const bool may_be_pool = !target.buffer.is_tensor && target.address != target.buffer.address;
  if (target.size <= (may_be_pool ? kMostOfPool : kMaxReadBytes)) return;
  target.size = kStartOfPool;
  target.why_unchecked = "only the first 64 MiB behind a pointer into a pool were scanned";
}

void Planner::add_pointers(Plan& plan, const Launch& launch) {
  const LaunchData data = data_of(launch, buffers_);
  std::vector<PointerTensor> tensors = tensors_of(launch);
  tensors.resize(launch.bindings.size());
  // An operator says itself what goes in and out, and the structs of libraries are full of stale addresses.
  if (operator_of(launch) == nullptr && !lacks_only_constants(launch, tensors))
    plan.why_incomplete = data.why_incomplete;
  plan.may_write_anywhere = !plan.why_incomplete.empty();
  plan.targets.reserve(tensors.size());
  launch.for_each_binding([&](std::size_t index, const decode::Field& field) {
    const Region& region = data.regions[index];
    if (launch.origin.hlo) pools_.insert(region.buffer.id);
    merge_into(plan.targets, pointer_target(launch, field, region, std::move(tensors[index])));
  });

  const bool is_in_parts = writes_in_parts(launch, plan.targets);
  std::vector<Scalar> likely;
  for (Target& target : plan.targets) {
    target.is_whole = target.is_whole && !is_in_parts;
    if (target.content == Target::kUntyped || target.content == Target::kInts) {
      if (likely.empty()) likely = likely_formats(launch, plan.targets);
      for (const Scalar format : likely) add_format(target.formats, format);
    }
    if (!target.view && !target.formats.empty()) limit(target, launch);
  }
}

void Planner::add_regions(Plan& plan, Target& target) const {
  const auto leave_out = [&](std::string_view reason) {
    plan.regions.resize(target.first_region);
    target.formats.clear();
    target.why_unchecked = reason;
  };
  target.first_region = plan.regions.size();
  if (target.formats.empty() || target.content == Target::kNoFloats) return target.formats.clear();
  if (target.buffer.is_host()) return leave_out("a pointer is to the host's memory");
  if (target.buffer.is_freed || !buffers_.is_mapped(target.range()))
    return leave_out("a pointer is to memory that has been freed");
  // A pointer's alignment, or a little room behind it, can rule out a guess.
  std::erase_if(target.formats, [&](Scalar format) {
    auto region =
        scan_region_of(target.address, target.view ? *target.view : View::flat({format}, target.size));
    if (!region) return true;
    const bool is_surely_overwritten = target.is_whole && target.view;
    region->is_scanned_before = target.is_read || !is_surely_overwritten;
    region->is_scanned_after = !target.is_const && target.content != Target::kInts;
    if (region->is_scanned_after && !is_surely_overwritten) add_filter(*region);
    plan.regions.push_back(*region);
    return false;
  });
  if (target.formats.empty() && target.content == Target::kFloats)
    leave_out("the scans cannot read a tensor's type or strides");
}

Plan Planner::plan(const Launch& launch) {
  Plan plan;
  if (launch.gemm) {
    add_operands(plan, *launch.gemm);
  } else if (is_collective(launch)) {
    plan = {.why_incomplete = "a collective finds its buffers on the GPU", .may_write_anywhere = true};
  } else if (!launch.has_arguments()) {
    plan = {.why_incomplete = "its arguments are not known", .may_write_anywhere = true};
  } else {
    add_pointers(plan, launch);
  }
  for (Target& target : plan.targets) add_regions(plan, target);
  if (!launch.awaits_outputs()) plan.settle(launch);
  return plan;
}

}  // namespace kspy::watch
