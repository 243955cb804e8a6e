#include "analyze/operation.h"

#include <fmt/ranges.h>

#include <charconv>

#include "analyze/tensor_text.h"
#include "record/writer.h"

namespace kspy::analyze {
namespace {

using record::Argument;
using record::NamedValue;

// An optimizer's kernel has hundreds of tensors. A launch's arrays are cut if they have more pointers than
// this.
constexpr std::ptrdiff_t kMaxPointersInArrays = 8;

// ATen's structs that say only how threads find their elements or their random numbers.
constexpr auto kPlumbingTypes = std::to_array<std::string_view>(
    {"OffsetCalculator<", "at::native::ReduceConfig", "at::native::memory::", "at::PhiloxCudaState"});
// A pointer's name that says no more than its place in the line.
constexpr auto kPlainRoles =
    std::to_array<std::string_view>({"address", "addresses", "data", "dst", "input", "output", "src"});
// Options of an operator or of Triton that the tensors or the launch's shape show already.
constexpr auto kEvidentOptions = std::to_array<std::string_view>(
    {"device", "layout", "memory_format", "pin_memory", "num_ctas", "num_warps"});
// ATen's flags that are true by default, so that a reader would take a missing one for true.
constexpr auto kUsuallyTrue = std::to_array<std::string_view>(
    {"center", "compute_uv", "compute_v", "count_include_pad", "full_matrices", "include_self", "largest",
     "left", "pivot", "some", "sorted", "unbiased", "upper"});
// ATen's scalars that are operands, so that `false` is a value and no flag that is off.
constexpr auto kScalarOperands = std::to_array<std::string_view>(
    {"element", "fill_value", "max", "min", "other", "s", "scalar", "self", "test_element", "value"});
// How far past its workspace a library is taken to lay out its arrays.
constexpr std::uint64_t kMaxBytesPastWorkspace = std::uint64_t{1} << 20;

bool is_one_of(std::string_view name, std::span<const std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// A pointer or a scalar, at any depth of the arguments.
struct Leaf {
  const Argument* self;
  const Argument* parent;  // Null for a parameter.

  // It is a word of a struct that is not decoded, so it may be stale, or a copy of another.
  bool is_scanned() const { return parent != nullptr && parent->hex && self->inferred; }

  bool is_in_array() const { return parent != nullptr && !parent->hex && self->name.empty(); }
  std::ptrdiff_t index() const { return self - parent->members->data(); }

  bool is_in_functor() const {
    return parent != nullptr &&
           parent->type.substr(0, parent->type.find('<')).find("Functor") != std::string_view::npos;
  }

  // A struct with one member, such as a tensor map, lends its own name.
  std::string_view role() const {
    if (!self->name.empty() && !is_one_of(self->name, kPlainRoles)) return self->name;
    const bool is_lent = parent != nullptr && parent->members->size() == 1 && parent->hex;
    return is_lent ? parent->name : "";
  }
};

struct Leaves {
  std::vector<Leaf> pointers, scalars;

  void add(const std::vector<Argument>& arguments, const Argument* parent) {
    for (const Argument& each : arguments) {
      const auto is_its_type = [&](std::string_view start) { return each.type.starts_with(start); };
      if (each.buffer || each.tensor) {
        pointers.push_back({&each, parent});
      } else if (each.members) {
        if (std::ranges::none_of(kPlumbingTypes, is_its_type)) add(*each.members, &each);
      } else if (record::is_set(each.value) || (each.values && parent == nullptr)) {
        scalars.push_back({&each, parent});
      }
    }
  }
};

bool has_any_tensor(const std::vector<Argument>& arguments) {
  return std::ranges::any_of(arguments, [](const Argument& each) {
    return each.tensor || (each.members && has_any_tensor(*each.members));
  });
}

bool holds_tensors(const NamedValue& value) {
  return value.tensor || (value.members && std::ranges::any_of(*value.members, holds_tensors));
}

bool is_same_place(const std::optional<record::Buffer>& a, const std::optional<record::Buffer>& b) {
  return a && b && a->id == b->id && a->offset == b->offset;
}

// Its tensor's name, or else its buffer.
std::string pointer_name(const Argument& pointer) {
  const record::Tensor* tensor = pointer.tensor.get();
  const std::string place = pointer.buffer ? buffer_text(*pointer.buffer) : "";
  std::string name = place;
  if (tensor != nullptr && !tensor->name.empty()) {
    const bool needs_place =
        pointer.buffer && (pointer.buffer->freed || (!tensor->shape && pointer.buffer->offset != 0));
    name = printable(tensor->name) + (needs_place ? '(' + place + ')' : "");
  }
  // A word that is the address of a known tensor is no longer a guess.
  return pointer.inferred && (tensor == nullptr || tensor->inferred) ? name + '?' : name;
}

std::string pointer_text(const Argument& pointer) {
  std::string name = pointer_name(pointer);
  if (pointer.workspace) name = fmt::format("{} {}", record::name_of<Argument>(&Argument::workspace), name);
  const std::string type = pointer.tensor ? type_text(*pointer.tensor) : "";
  return name + (name.empty() || type.empty() ? "" : " ") + type;
}

std::string operand_text(const record::Operand& operand) {
  record::Tensor tensor{.dtype = operand.dtype, .strides = operand.strides, .name = operand.name};
  if (!operand.shape.empty()) tensor.shape = operand.shape;
  return pointer_text({.buffer = operand.buffer, .tensor = std::make_shared<record::Tensor>(tensor)});
}

// The operands of a grouped call or of a pointer array are tables of addresses, and not matrices.
bool has_matrices(const record::Gemm* gemm) {
  return gemm != nullptr && gemm->m && gemm->a && gemm->b && gemm->result && !gemm->a->pointer_array;
}

// ATen's members end in an underscore.
std::string_view plain_name(std::string_view name) {
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

bool is_neutral_factor(std::string_view name, std::string_view text) {
  return text == "1" && (name == "alpha" || name == "beta");
}

// For an operator's argument or a Triton kernel's constant.
bool goes_without_saying(std::string_view name, std::string_view text) {
  return text == "None" || is_one_of(name, kEvidentOptions) || (name == "enable_fp_fusion" && text == "true");
}

bool is_integer(const Argument& scalar) {
  const auto has_word = [&](std::string_view word) {
    return scalar.type.find(word) != std::string_view::npos;
  };
  // JSON writes 1.0 as 1.
  return std::holds_alternative<std::int64_t>(scalar.value) && !has_word("float") && !has_word("double");
}

std::string argument_scalar_text(const Argument& scalar) {
  std::vector<std::string> items;
  if (scalar.values) std::ranges::transform(*scalar.values, std::back_inserter(items), scalar_text);
  if (scalar.truncated && scalar.values) items.emplace_back("...");
  const std::string text =
      scalar.values ? fmt::format("{{{}}}", fmt::join(items, ", ")) : scalar_text(scalar.value);
  return scalar.inferred ? text + '?' : text;
}

// A foreach operator has a scalar for each tensor, and mostly the same.
std::string foreach_value_text(const NamedValue& value) {
  if (!value.values || value.values->size() < 2 ||
      std::ranges::count(*value.values, value.values->front()) < std::ssize(*value.values))
    return value_text(value);
  return fmt::format("[{} x {}{}]", value_text({.value = value.values->front()}), value.values->size(),
                     value.truncated ? ", ..." : "");
}

std::uint64_t address_in(const Argument& pointer) {
  std::uint64_t address = 0;
  const auto* text = std::get_if<std::string_view>(&pointer.value);
  if (text != nullptr && text->starts_with("0x"))
    std::from_chars(text->begin() + 2, text->end(), address, 16);
  return address;
}

bool lies_past(const Argument& pointer, const Argument& workspace) {
  if (!workspace.workspace || !workspace.buffer) return false;
  const std::uint64_t end = address_in(workspace) - workspace.buffer->offset + workspace.buffer->size;
  return address_in(pointer) - end < kMaxBytesPastWorkspace;
}

class OperationBuilder {
 public:
  OperationBuilder(const record::KernelCall& launch, const LineContext& context)
      : launch_(launch), context_(context) {}

  Operation build(const std::vector<Argument>* arguments) {
    if (arguments != nullptr) leaves_.add(*arguments, nullptr);
    drop_copies();
    const std::size_t past_workspace = drop_places_past_workspaces();
    drop_places_in_workspaces();
    has_shapes_ = std::ranges::any_of(
        leaves_.pointers, [](const Leaf& each) { return each.self->tensor && each.self->tensor->shape; });
    operation_.is_operator = launch_.op_args && !launch_.op.value_or("").empty();
    operation_.has_gemm = has_matrices(launch_.gemm.get());
    if (operation_.has_gemm) add_gemm(*launch_.gemm);
    choose_indices();
    add_pointers();
    if (past_workspace > 0) operation_.used.push_back(fmt::format("{} past the workspace", past_workspace));
    if (operation_.is_operator) {
      add_operator_arguments(unseen_operands(launch_, arguments));
    } else if (!operation_.has_gemm) {
      add_kernel_scalars();
    }
    add_constants(operation_.is_operator ? operation_.of_kernel : operation_.given);
    return std::move(operation_);
  }

 private:
  // cuBLAS's structs hold each address several times, and perhaps only once as a tensor map.
  void drop_copies() {
    std::set<std::tuple<std::uint64_t, std::uint64_t, bool>> seen;
    const auto is_new = [&](const Leaf& each, bool has_tensor) {
      const std::optional<record::Buffer>& buffer = each.self->buffer;
      return !buffer || seen.emplace(buffer->id, buffer->offset, has_tensor).second;
    };
    for (const Leaf& each : leaves_.pointers) {
      if (!each.is_scanned() && each.self->tensor) is_new(each, true);
      if (!each.is_scanned() || each.self->tensor) is_new(each, false);
    }
    std::erase_if(leaves_.pointers, [&](const Leaf& each) {
      return each.is_scanned() && !is_new(each, each.self->tensor != nullptr);
    });
  }

  // Where a library keeps its counters and flags tells nobody anything, so one pointer stands for them all.
  void drop_places_in_workspaces() {
    const auto is_workspace = [](const Leaf& each) { return each.self->workspace && each.self->buffer; };
    std::set<std::uint64_t> shown;
    for (const Leaf& each : leaves_.pointers) {
      if (is_workspace(each) && each.self->tensor) shown.insert(each.self->buffer->id);
    }
    std::erase_if(leaves_.pointers, [&](const Leaf& each) {
      return is_workspace(each) && !each.self->tensor && each.is_scanned() &&
             !shown.insert(each.self->buffer->id).second;
    });
  }

  // cuSOLVER works out where each of its arrays would lie, also those that it has asked for no room for. The
  // tensor that was once there has nothing to do with the launch. Returns how many it dropped.
  std::size_t drop_places_past_workspaces() {
    const auto is_in_freed = [](const Leaf& each) { return each.self->buffer && each.self->buffer->freed; };
    if (launch_.graph || !launch_.op.value_or("").starts_with("aten::") ||
        std::ranges::none_of(leaves_.pointers, is_in_freed))
      return 0;
    const std::vector<Leaf> all = leaves_.pointers;
    return std::erase_if(leaves_.pointers, [&](const Leaf& each) {
      const Argument& pointer = *each.self;
      const bool is_operand = pointer.tensor && pointer.tensor->shape;
      return is_in_freed(each) && pointer.buffer->offset != 0 && !is_operand && !is_wanted(pointer) &&
             std::ranges::any_of(all, [&](const Leaf& other) { return lies_past(pointer, *other.self); });
    });
  }

  void add_gemm(const record::Gemm& gemm) {
    operation_.given.push_back(operand_text(*gemm.a) + " @ " + operand_text(*gemm.b));
    operation_.written.push_back(operand_text(*gemm.result));
    for (const auto& [role, operand] : operands_of(gemm)) {
      if (operand != &*gemm.a && operand != &*gemm.b && operand != &*gemm.result)
        operation_.given.push_back(with_role(role, operand_text(*operand)));
      const std::optional<record::Buffer>& place = operand->buffer;
      std::erase_if(leaves_.pointers,
                    [&](const Leaf& each) { return is_same_place(each.self->buffer, place); });
    }
    const auto add = [&](std::string_view name, const std::string& text, std::string_view usual) {
      if (text != usual && text != "null") operation_.given.push_back(with_role(name, text));
    };
    using record::Gemm;
    if (!operation_.is_operator) {
      add(record::name_of<Gemm>(&Gemm::alpha), record::json_of(gemm.alpha), "1");
      add(record::name_of<Gemm>(&Gemm::beta), record::json_of(gemm.beta), "0");
    }
    if (!gemm.epilogue.empty() && gemm.epilogue != "bias")
      add(record::name_of<Gemm>(&Gemm::epilogue), printable(gemm.epilogue), "none");
  }

  bool is_wanted(const Argument& pointer) const {
    return std::ranges::any_of(context_.wanted, [&](const record::TensorQuery& query) {
      return query.matches(pointer.tensor ? pointer.tensor->name : "",
                           pointer.buffer ? std::optional(pointer.buffer->id) : std::nullopt);
    });
  }

  // An optimizer's arrays run side by side, so one index shows a weight with its gradient and its state.
  void choose_indices() {
    if (std::ranges::count_if(leaves_.pointers, &Leaf::is_in_array) <= kMaxPointersInArrays) return;
    for (const Leaf& each : leaves_.pointers) {
      if (each.is_in_array() && is_wanted(*each.self)) shown_indices_.insert(each.index());
    }
    if (shown_indices_.empty()) shown_indices_.insert(0);
  }

  // Lists the pointers whose access passes `test`.
  void list_pointers(std::vector<std::string>& list, const auto& test) const {
    std::size_t left_out = 0;
    for (const Leaf& each : leaves_.pointers) {
      const Argument& pointer = *each.self;
      if (!test(pointer.access)) continue;
      if (!shown_indices_.empty() && each.is_in_array() && !shown_indices_.contains(each.index())) {
        ++left_out;
        continue;
      }
      const bool has_type_already = &list == &operation_.written && pointer.access == Argument::kReadWrite;
      std::string text =
          has_type_already ? pointer_name(pointer) : with_role(each.role(), pointer_text(pointer));
      // A kernel that works in place has its tensor twice, but `x * x` does have two operands.
      if (pointer.access == Argument::kRead || std::ranges::count(list, text) == 0)
        list.push_back(std::move(text));
    }
    if (left_out > 0) list.push_back(fmt::format("{} more", left_out));
  }

  void add_pointers() {
    const auto is_read = [](std::string_view access) {
      return access == Argument::kRead || access == Argument::kReadWrite;
    };
    const auto is_written = [](std::string_view access) {
      return access == Argument::kWrite || access == Argument::kReadWrite;
    };
    const auto is_unknown = [&](std::string_view access) { return !is_read(access) && !is_written(access); };
    // In an operator's parentheses, a pointer would pass for one of its inputs.
    const bool tells_apart = operation_.is_operator || operation_.has_gemm ||
                             !std::ranges::all_of(leaves_.pointers, is_unknown,
                                                  [](const Leaf& each) { return each.self->access; });
    list_pointers(operation_.given, is_read);
    list_pointers(operation_.written, is_written);
    list_pointers(tells_apart ? operation_.used : operation_.given, is_unknown);
  }

  // The layer has the rest of the name. That of a copy of an argument is the argument's, with no primitive.
  void add_primitive(std::string_view name) {
    name = name.substr(0, name.find(';'));
    if (name.starts_with("jit(") && !name.ends_with(')'))
      operation_.given.push_back(with_role("primitive", printable(name.substr(name.rfind('/') + 1))));
  }

  void add_operator_arguments(const std::vector<const NamedValue*>& unseen) {
    for (const NamedValue& each : *launch_.op_args) {
      if (holds_tensors(each) && std::ranges::count(unseen, &each) == 0) continue;
      if (const std::string_view name = jax_name_in(each); !name.empty()) {
        add_primitive(name);
        continue;
      }
      const std::string text = launch_.op.value_or("").starts_with("aten::_foreach_")
                                   ? foreach_value_text(each)
                                   : value_text(each);
      const bool is_off = text == "[]" || (text == "false" && !is_one_of(each.name, kUsuallyTrue) &&
                                           !is_one_of(each.name, kScalarOperands));
      if (!is_off && !is_neutral_factor(each.name, text) && !goes_without_saying(each.name, text))
        operation_.given.push_back(with_role(each.name, text));
    }
  }

  bool is_evident_stride(std::string_view name) const {
    return has_shapes_ && name.find("stride") != std::string_view::npos;
  }

  void add_kernel_scalars() {
    for (const Leaf& each : leaves_.scalars) {
      const std::string_view name = plain_name(each.self->name);
      const std::string text = argument_scalar_text(*each.self);
      if (text == "0x0" || is_evident_stride(name) || is_neutral_factor(name, text)) continue;
      // Most members of a large struct are unused, or repeat the shapes.
      const bool is_size = is_integer(*each.self) && name.find("mask") == std::string_view::npos;
      const bool is_dull = text == "0" || text == "false" || (has_shapes_ && is_size);
      if (each.parent == nullptr || each.is_in_functor() || !is_dull)
        operation_.given.push_back(with_role(name, text));
    }
  }

  void add_constants(std::vector<std::string>& list) const {
    for (const NamedValue& each : context_.constants) {
      const std::string text = value_text(each);
      if (!goes_without_saying(each.name, text) && !is_evident_stride(each.name))
        list.push_back(with_role(each.name, text));
    }
  }

  const record::KernelCall& launch_;
  const LineContext& context_;
  Leaves leaves_;
  bool has_shapes_ = false;
  std::set<std::ptrdiff_t> shown_indices_;  // Of each array. Empty if none is cut.
  Operation operation_;
};

bool speaks_of_tensors(const record::KernelCall& launch, const std::vector<Argument>* arguments,
                       const LineContext& context) {
  if (launch.op_args && !launch.op.value_or("").empty()) return true;
  const record::Gemm* gemm = launch.gemm.get();
  if (has_matrices(gemm) && !(gemm->a->name.empty() && gemm->b->name.empty())) return true;
  return arguments != nullptr && (launch.layer || !context.constants.empty() || has_any_tensor(*arguments));
}

}  // namespace

std::string Operation::text() const {
  std::string text = fmt::format("({})", fmt::join(given, ", "));
  if (!written.empty()) text += fmt::format(" -> {}", fmt::join(written, ", "));
  if (!used.empty()) text += fmt::format(" using {}", fmt::join(used, ", "));
  return text;
}

std::string_view jax_name_in(const NamedValue& value) {
  const auto* text = std::get_if<std::string>(&value.value);
  return text != nullptr && value.name == "op_name" ? std::string_view(*text) : "";
}

std::vector<const NamedValue*> unseen_operands(const record::KernelCall& launch,
                                               const std::vector<Argument>* arguments) {
  if (!launch.op_args || has_matrices(launch.gemm.get())) return {};
  Leaves leaves;
  if (arguments != nullptr && !launch.gemm) leaves.add(*arguments, nullptr);
  if (std::ranges::any_of(leaves.pointers, [](const Leaf& each) { return !each.self->access.empty(); }))
    return {};
  std::vector<const NamedValue*> operands;
  for (const NamedValue& each : *launch.op_args) {
    // Each of an optimizer's kernels has only a few tensors of its operator's lists.
    if (each.tensor || (leaves.pointers.empty() && holds_tensors(each))) operands.push_back(&each);
  }
  return operands;
}

std::optional<Operation> operation_of(const record::KernelCall& launch,
                                      const std::vector<Argument>* arguments, const LineContext& context) {
  if (!speaks_of_tensors(launch, arguments, context)) return std::nullopt;
  return OperationBuilder(launch, context).build(arguments);
}

}  // namespace kspy::analyze
