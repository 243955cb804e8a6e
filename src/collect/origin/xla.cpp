#include "collect/origin/xla.h"

#include <filesystem>

#include "binary/bytes.h"
#include "collect/origin/hlo.h"
#include "record/view.h"

namespace kspy::collect {
namespace {

// Past this, those that are known are forgotten, so that memory does not grow with the run.
constexpr std::size_t kMaxHloOperations = 100'000;

using Frames = std::span<const record::Frame>;

bool has_line(const Stack& stack, const record::Frame& wanted) {
  // JAX can be told to shorten its paths.
  const std::filesystem::path name = std::filesystem::path(wanted.file).filename();
  return std::ranges::any_of(stack.frames, [&](const record::Frame& frame) {
    return frame.line == wanted.line && std::filesystem::path(frame.file).filename() == name;
  });
}

// XLA's frames go on past the jitted function, to the call that compiled it. But any line may run it later,
// as every eager `x + y` runs one module. So this leaves out the frames that the module's first launch had
// too, or else those before the function that the module is named for.
std::shared_ptr<Stack> stack_within_module(Frames frames, std::string_view module, const Stack* first) {
  const auto is_within = [&](const record::Frame& frame) {
    if (first != nullptr && first->is_python) return !has_line(*first, frame);
    return module == "jit_" + frame.function.substr(frame.function.rfind('.') + 1);
  };
  const Frames within(std::ranges::find_if(frames, is_within), frames.end());
  if (within.empty()) return nullptr;
  return std::make_shared<Stack>(Stack{.is_python = true, .frames = {within.rbegin(), within.rend()}});
}

// The kernels that XLA generates for a fusion take its operands and then its results. A library's do not, nor
// do the steps of a sort.
bool has_generated_kernel(const HloLine& fusion, std::string_view computation) {
  const std::string_view attributes = fusion.attributes;
  return (attributes.starts_with(", kind=kLoop") || attributes.starts_with(", kind=kInput") ||
          attributes.find(R"(:"__triton)") != std::string_view::npos) &&
         computation.find(" sort(") == std::string_view::npos && computation.size() < wire::kMaxXlaTextBytes;
}

std::optional<record::Tensor> if_typed(const record::Tensor& tensor) {
  return tensor.dtype.empty() ? std::nullopt : std::optional(tensor);
}

std::vector<PointerTensor> kernel_parameters(const HloLine& fusion, std::span<const record::Tensor> inputs) {
  std::vector<PointerTensor> parameters;
  parameters.reserve(inputs.size() + fusion.results.size());
  for (const record::Tensor& each : inputs) parameters.push_back({if_typed(each), record::Argument::kRead});
  for (const record::Tensor& each : fusion.results)
    parameters.push_back({if_typed(each), record::Argument::kWrite});
  return parameters;
}

std::uint64_t largest_bytes_of(const HloLine& line, std::vector<record::Tensor> arrays) {
  if (arrays.empty()) arrays = line.constrained_operands();
  // A sort's operands are like its results.
  if (arrays.size() != line.operands.size() && line.opcode != "sort") return 0;
  arrays.insert(arrays.end(), line.results.begin(), line.results.end());
  std::uint64_t largest = 0;
  for (const record::Tensor& array : arrays) {
    const std::optional<record::View> view = record::View::of(array, UINT64_MAX);
    if (!view) return 0;
    largest = std::max(largest, view->span_bytes());
  }
  return largest;
}

// `inputs` has one for each operand, or is empty.
auto arguments_of(const HloLine& line, std::span<const record::Tensor> inputs) {
  const auto arguments = std::make_shared<std::vector<record::NamedValue>>();
  for (std::size_t index = 0; index < line.operands.size(); ++index) {
    arguments->push_back({.name = std::string(line.operands[index]),
                          .tensor = inputs.empty() ? std::nullopt : if_typed(inputs[index])});
  }
  for (const char* key : {"custom_call_target", "op_name"}) {
    if (const std::string_view text = line.quoted(key); !text.empty())
      arguments->push_back({.name = key, .value = std::string(text)});
  }
  return arguments->empty() ? nullptr : arguments;
}

std::shared_ptr<const std::vector<std::vector<std::int64_t>>> shapes_of(
    std::span<const record::Tensor> inputs) {
  const auto shapes = std::make_shared<std::vector<std::vector<std::int64_t>>>();
  for (const record::Tensor& input : inputs) {
    if (!input.shape) return nullptr;
    shapes->emplace_back(input.shape->begin(), input.shape->end());
  }
  return shapes->empty() ? nullptr : shapes;
}

}  // namespace

void XlaTable::add_text(wire::Bytes bytes) {
  const auto event = wire::take<wire::XlaTextEvent>(bytes).value();
  const std::string_view text = binary::as_text(wire::take_part(bytes, event.size));
  const std::size_t size = text.size() + sizeof(std::string);
  if (text_bytes_ + size <= wire::kMaxBytesOfXlaTexts && texts_.emplace(event.key, text).second)
    text_bytes_ += size;
}

std::string_view XlaTable::text_of(std::uint64_t key) const {
  const auto found = texts_.find(key);
  return found != texts_.end() ? std::string_view(found->second) : std::string_view();
}

// The operations that made a convolution's operands have launched before it, and told their results.
std::uint64_t XlaTable::largest_bytes_in(std::uint64_t module, const HloLine& line,
                                         std::vector<record::Tensor> inputs) {
  if (results_.size() > kMaxHloOperations) results_.clear();
  if (line.results.size() == 1) results_[{module, std::string(line.name)}] = line.results[0];
  if (line.opcode != "custom-call" || line.operands.size() < 2)
    return largest_bytes_of(line, std::move(inputs));
  const auto result_of = [&](std::string_view name) {
    const auto found = results_.find({module, std::string(name)});
    return found != results_.end() ? found->second : record::Tensor();
  };
  const std::array known = {result_of(line.operands[0]), result_of(line.operands[1])};
  if (const std::optional<std::uint64_t> most = most_elements_of_convolution(line, known)) {
    // The operands have one type, which the result need not have.
    const std::string& dtype = (known[0].shape ? known[0] : known[1]).dtype;
    inputs.assign(line.operands.size(), {dtype, std::vector{*most}, std::vector<std::int64_t>{1}});
  }
  return largest_bytes_of(line, std::move(inputs));
}

std::shared_ptr<const HloOperation> XlaTable::read_operation(wire::Bytes ranges,
                                                             const std::shared_ptr<Stack>& stack) {
  const wire::XlaRange module = wire::take<wire::XlaRange>(ranges).value_or(wire::XlaRange());
  if (text_of(module.title).empty() || text_of(module.subject).empty()) return nullptr;
  const Stack* first_stack = first_stacks_.try_emplace(module.title, stack).first->second.get();

  std::vector<std::string> names = {std::string(text_of(module.subject))};
  wire::XlaRange innermost{};
  std::optional<HloLine> line;
  while (const auto range = wire::take<wire::XlaRange>(ranges)) {
    innermost = *range;
    line = read_hlo_line(text_of(innermost.subject));
    if (line) names.emplace_back(line->name);
  }
  const auto op = std::make_shared<Operator>(Operator::innermost_of(std::move(names)));
  auto operation = std::make_shared<HloOperation>(HloOperation{module.title, op});
  if (!line) return operation;

  const std::string_view called = text_of(innermost.called);
  const bool is_fusion = line->opcode == "fusion";
  const std::vector<record::Tensor> inputs = parameters_of(is_fusion ? called : "", line->operands.size());
  op->shapes = shapes_of(inputs);
  if (!options_.tensors) return operation;

  const std::string_view op_name = line->quoted("op_name");
  operation->layer = layer_in(op_name);
  if (line->has_source()) {
    operation->stack =
        stack_within_module(traced_frames(text_of(module.locations), text_of(innermost.locations), op_name),
                            text_of(module.subject), first_stack);
  }
  if (options_.arguments != ArgumentDetail::kNone) operation->arguments = arguments_of(*line, inputs);
  operation->is_custom_call = line->opcode == "custom-call";
  operation->largest_bytes = largest_bytes_in(module.title, *line, inputs);
  if (is_fusion && inputs.size() == line->operands.size() && has_generated_kernel(*line, called))
    operation->parameters = kernel_parameters(*line, inputs);
  return operation;
}

std::shared_ptr<const HloOperation> XlaTable::operation_in(wire::Bytes ranges,
                                                           const std::shared_ptr<Stack>& stack) {
  if (by_ranges_.size() > kMaxHloOperations) by_ranges_.clear();
  std::shared_ptr<const HloOperation>& known = by_ranges_[std::string(binary::as_text(ranges))];
  if (!known) known = read_operation(ranges, stack);
  return known;
}

void XlaTable::add_node(std::uint64_t node, std::shared_ptr<const HloOperation> operation) {
  if (by_node_.size() > kMaxHloOperations) by_node_.clear();
  by_node_[node] = std::move(operation);
}

std::shared_ptr<const HloOperation> XlaTable::take_node(std::uint64_t node) {
  const auto known = by_node_.extract(node);
  return known ? known.mapped() : nullptr;
}

}  // namespace kspy::collect
