#include "collect/origin/hlo.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <numeric>

#include "binary/bytes.h"
#include "wire/annotations.h"

namespace kspy::collect {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

// Types of less than a byte are left out, since strides cannot describe them.
constexpr auto kHloTypes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"pred", "bool"},
    {"s8", "int8"},
    {"s16", "int16"},
    {"s32", "int32"},
    {"s64", "int64"},
    {"u8", "uint8"},
    {"u16", "uint16"},
    {"u32", "uint32"},
    {"u64", "uint64"},
    {"f16", "float16"},
    {"bf16", "bfloat16"},
    {"f32", "float32"},
    {"f64", "float64"},
    {"c64", "complex64"},
    {"c128", "complex128"},
    {"f8e5m2", "float8_e5m2"},
    {"f8e4m3fn", "float8_e4m3fn"},
    {"f8e5m2fnuz", "float8_e5m2fnuz"},
    {"f8e4m3fnuz", "float8_e4m3fnuz"},
    {"f8e8m0fnu", "float8_e8m0fnu"},
});

bool skip(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

// Takes the text before `end`, and drops that too. Nothing if there is no `end`.
std::optional<std::string_view> take_until(std::string_view& text, std::string_view end) {
  const std::size_t at = text.find(end);
  if (at == kNowhere) return std::nullopt;
  return std::exchange(text, text.substr(at + end.size())).substr(0, at);
}

// The same for an `end` that is outside any parentheses.
std::optional<std::string_view> take_balanced(std::string_view& text, char end) {
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == end && depth == 0) return std::exchange(text, text.substr(at + 1)).substr(0, at);
    depth += text[at] == '(' ? 1 : text[at] == ')' ? -1 : 0;
  }
  return std::nullopt;
}

std::optional<std::uint64_t> take_number(std::string_view& text) {
  const auto number = binary::leading_number<std::uint64_t>(text);
  while (number && !text.empty() && binary::is_digit(text.front())) text.remove_prefix(1);
  return number;
}

// Takes `1,2,3` and the bracket that closes it.
std::optional<std::vector<std::uint64_t>> take_numbers(std::string_view& text, std::string_view closing) {
  std::vector<std::uint64_t> numbers;
  while (!skip(text, closing)) {
    const auto number = numbers.empty() || skip(text, ",") ? take_number(text) : std::nullopt;
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

// Every fifth has a comment before it, as in `/*index=5*/x`.
std::vector<std::string_view> items_of(std::string_view list) {
  std::vector<std::string_view> items;
  while (!list.empty()) {
    const std::optional<std::string_view> before_comma = take_until(list, ", ");
    std::string_view item = before_comma ? *before_comma : std::exchange(list, {});
    take_until(item, "*/");
    items.push_back(item);
  }
  return items;
}

// A layout lists the axes from the fastest to the slowest.
std::optional<std::vector<std::int64_t>> strides_of(const std::vector<std::uint64_t>& shape,
                                                    const std::vector<std::uint64_t>& layout) {
  std::vector<std::uint64_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(axes, layout)) return std::nullopt;
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t stride = 1;
  for (const std::uint64_t axis : layout) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, shape[axis], &stride)) return std::nullopt;
  }
  return strides;
}

// `f32[32,64]{1,0}`. A dynamic size or a tiled layout leaves only the type.
record::Tensor read_array(std::string_view text) {
  constexpr std::size_t kMaxRank = 64;
  text.remove_prefix(std::min(text.find_first_not_of('('), text.size()));
  const std::string_view type_name = take_until(text, "[").value_or("");
  const auto* type = std::ranges::find(kHloTypes, type_name, [](const auto& each) { return each.first; });
  if (type == kHloTypes.end()) return {};
  record::Tensor tensor{std::string(type->second)};
  const auto shape = take_numbers(text, "]");
  const auto layout = skip(text, "{") ? take_numbers(text, "}") : std::vector<std::uint64_t>();
  if (shape && layout && shape->size() <= kMaxRank) tensor.strides = strides_of(*shape, *layout);
  if (tensor.strides) tensor.shape = shape;
  return tensor;
}

// The axes of an array of a convolution, by their letters in `dim_labels`. Doubles do not overflow.
using AxisSizes = std::map<char, double>;

std::optional<AxisSizes> axes_of(const record::Tensor& array, std::string_view labels) {
  if (!array.shape || array.shape->size() != labels.size()) return std::nullopt;
  AxisSizes sizes;
  for (std::size_t axis = 0; axis < labels.size(); ++axis)
    sizes[labels[axis]] = static_cast<double>((*array.shape)[axis]);
  return sizes;
}

// From `size=3x3 pad=1_1x0_1`, for one axis. The two numbers of a padding are added.
double in_window(std::string_view window, std::string_view key, std::size_t axis, double otherwise) {
  if (!take_until(window, key)) return otherwise;
  window = window.substr(0, window.find(' '));
  for (; axis > 0; --axis) take_until(window, "x");
  const auto first = static_cast<double>(take_number(window).value_or(0));
  return first + (skip(window, "_") ? static_cast<double>(take_number(window).value_or(0)) : 0);
}

// XLA writes `<module>` as HTML.
std::string from_html(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    if (skip(text, "&lt;")) {
      plain += '<';
    } else if (skip(text, "&gt;")) {
      plain += '>';
    } else {
      plain += text.front();
      text.remove_prefix(1);
    }
  }
  return plain;
}

// Takes `FILE:LINE:COLUMN[FUNCTION] `, of which the column and the function may be absent.
std::optional<record::Frame> take_frame(std::string_view& text) {
  for (std::size_t colon = text.find(':'); colon != kNowhere; colon = text.find(':', colon + 1)) {
    std::string_view rest = text.substr(colon + 1);
    const std::optional<std::uint64_t> line = take_number(rest);
    if (!line || *line > INT32_MAX || (skip(rest, ":") && !take_number(rest))) continue;
    const std::string_view function = skip(rest, "[") ? take_until(rest, "]").value_or("") : "";
    if (!rest.empty() && !skip(rest, " ")) continue;
    return record::Frame{.function = from_html(function),
                         .file = from_html(std::exchange(text, rest).substr(0, colon)),
                         .line = static_cast<std::int64_t>(*line)};
  }
  return std::nullopt;
}

// A line's dashes give its depth. The innermost frame of a stack is followed by the end of its `op_name`.
// The other stacks can be from anywhere: XLA shares one addition among all the sums of a module.
std::vector<record::Frame> stack_in_tree(std::string_view tree, std::string_view op_name) {
  std::vector<record::Frame> path, best;
  std::size_t best_match = 0;
  while (std::optional<std::string_view> line = take_until(tree, "\n")) {
    if (line->empty()) continue;
    const std::size_t depth = line->find_first_not_of('-');
    if (depth == 0 || depth > path.size() + 1 || depth > wire::kMaxFrames) break;
    std::string_view rest = line->substr(depth + 1);
    std::optional<record::Frame> frame = take_frame(rest);
    if (!frame) break;
    path.resize(depth - 1);
    path.push_back(std::move(*frame));
    const bool is_innermost = !rest.empty() || !tree.starts_with(std::string(depth + 1, '-'));
    const std::size_t match = rest.size();
    if (is_innermost && op_name.ends_with(from_html(rest)) &&
        (match > best_match || (match == best_match && path.size() > best.size()))) {
      best = path;
      best_match = match;
    }
  }
  return best;
}

// A transformation wraps the name of the next scope, as in `transpose(jvp(MLP))`.
std::string_view without_transformations(std::string_view scope) {
  while (scope.ends_with(')') && (skip(scope, "jvp(") || skip(scope, "transpose(") || skip(scope, "vmap(")))
    scope.remove_suffix(1);
  return scope;
}

// JAX opens scopes too: for calls such as `jit(relu)`, for control flow, and for an einsum's formula.
bool is_scope_of_jax(std::string_view before, std::string_view scope, std::string_view after) {
  constexpr auto kOwn = std::to_array<std::string_view>(
      {"while", "checkpoint", "rematted_computation", "remat", "remat2", "closed_call", "core_call",
       "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "custom_lin", "shard_map"});
  const auto is_branch = [](std::string_view name) {
    return name.starts_with("branch_") && name.ends_with("_fun");
  };
  return std::ranges::count(kOwn, scope) > 0 || scope.find_first_of("(,>") != kNowhere || is_branch(scope) ||
         (before == "while" && (scope == "body" || scope == "cond" || scope == "body_pred")) ||
         (scope == "cond" && is_branch(after));
}

}  // namespace

std::string_view HloLine::quoted(std::string_view key) const {
  std::string_view rest = attributes;
  if (!take_until(rest, fmt::format("{}=\"", key))) return "";
  for (std::size_t at = 0; at < rest.size(); at += rest[at] == '\\' ? 2 : 1) {
    if (rest[at] == '"') return rest.substr(0, at);
  }
  return "";
}

std::vector<record::Tensor> HloLine::constrained_operands() const {
  std::string_view rest = attributes;
  std::vector<record::Tensor> arrays;
  if (!take_until(rest, "operand_layout_constraints={")) return arrays;
  for (const std::string_view item : items_of(rest) | std::views::take(operands.size()))
    arrays.push_back(read_array(item));
  return arrays;
}

bool HloLine::has_source() const {
  return attributes.find("stack_frame_id=") != kNowhere || attributes.find("source_line=") != kNowhere;
}

std::optional<HloLine> read_hlo_line(std::string_view line) {
  line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
  skip(line, "ROOT ");
  const auto name = take_until(line, " = ");
  const auto shape = take_balanced(line, ' ');
  const auto opcode = take_until(line, "(");
  const auto operands = take_balanced(line, ')');
  if (!name || !shape || !opcode || !operands) return std::nullopt;
  HloLine parsed{*name, *opcode, line, items_of(*operands)};
  std::ranges::transform(items_of(*shape), std::back_inserter(parsed.results), read_array);
  return parsed;
}

std::optional<std::uint64_t> most_elements_of_convolution(const HloLine& line,
                                                          std::span<const record::Tensor, 2> known) {
  const std::string_view target = line.quoted("custom_call_target");
  std::string_view rest = line.attributes;
  const auto window = take_until(rest, "window={") ? take_until(rest, "}, dim_labels=") : std::nullopt;
  const auto x_labels = take_until(rest, "_"), w_labels = take_until(rest, "->"),
             y_labels = take_until(rest, ",");
  if (!target.starts_with("__cudnn$conv") || !window || !x_labels || !w_labels || !y_labels ||
      line.results.empty() || window->find('-') != kNowhere || window->find("lhs_dilate") != kNowhere ||
      rest.starts_with(" batch_group_count"))
    return std::nullopt;
  const double groups =
      skip(rest, " feature_group_count=") ? static_cast<double>(take_number(rest).value_or(1)) : 1;

  // The input, the filter and the output of the forward convolution.
  const bool gives_x = target.ends_with("BackwardInput"), gives_w = target.ends_with("BackwardFilter");
  const record::Tensor& result = line.results[0];
  std::optional<AxisSizes> x = axes_of(gives_x ? result : known[0], *x_labels);
  std::optional<AxisSizes> w = axes_of(gives_w ? result : known[1], *w_labels);
  std::optional<AxisSizes> y = axes_of(gives_x ? known[0] : gives_w ? known[1] : result, *y_labels);
  if ((x ? 1 : 0) + (w ? 1 : 0) + (y ? 1 : 0) < 2) return std::nullopt;
  const double batch = (x ? *x : *y)['b'];
  const double inputs = x ? (*x)['f'] : (*w)['i'] * groups, outputs = y ? (*y)['f'] : (*w)['o'];
  double in_x = batch * inputs, in_w = inputs * outputs / std::max(groups, 1.0), in_y = batch * outputs;
  for (std::size_t axis = 0; axis + 2 < x_labels->size(); ++axis) {
    const auto label = static_cast<char>('0' + axis);
    const double size = in_window(*window, "size=", axis, 1),
                 stride = std::max(in_window(*window, "stride=", axis, 1), 1.0);
    const double padding = in_window(*window, "pad=", axis, 0);
    // The input counts with its padding, since a kernel may be given a pointer to where that would begin.
    in_x *= x ? (*x)[label] + padding
              : (*y)[label] * stride + (size - 1) * in_window(*window, "rhs_dilate=", axis, 1);
    in_w *= size;
    in_y *= y ? (*y)[label] : ((*x)[label] + padding - 1) / stride + 1;
  }
  const double most = std::max({in_x, in_w, in_y});
  return most < 0x1p48 ? std::optional(static_cast<std::uint64_t>(std::max(most, 0.0)) + 1) : std::nullopt;
}

std::vector<record::Tensor> parameters_of(std::string_view computation, std::size_t count) {
  std::map<std::uint64_t, record::Tensor> by_number;
  while (const std::optional<std::string_view> text = take_until(computation, "\n")) {
    std::optional<HloLine> line = read_hlo_line(*text);
    if (!line || line->opcode != "parameter" || line->operands.size() != 1) continue;
    const std::optional<std::uint64_t> number = take_number(line->operands[0]);
    if (number && *number < count)
      by_number[*number] = line->results.size() == 1 ? line->results[0] : record::Tensor();
  }
  if (by_number.size() != count) return {};
  std::vector<record::Tensor> parameters;
  parameters.reserve(count);
  for (auto& [number, tensor] : by_number) parameters.push_back(std::move(tensor));
  return parameters;
}

std::vector<record::Frame> traced_frames(std::string_view common, std::string_view tree,
                                         std::string_view op_name) {
  // HLO escapes the quotes in a name, and the tree does not.
  std::string unescaped(op_name);
  std::erase(unescaped, '\\');
  const std::vector<record::Frame> inner = stack_in_tree(tree, unescaped);
  if (inner.empty()) return {};
  std::vector<record::Frame> frames;
  while (std::optional<std::string_view> line = take_until(common, "\n")) {
    if (std::optional<record::Frame> frame = take_frame(*line)) frames.push_back(std::move(*frame));
  }
  frames.insert(frames.end(), inner.begin(), inner.end());
  return frames;
}

std::string layer_in(std::string_view op_name) {
  // XLA joins the names of operations that it has merged.
  op_name = op_name.substr(0, op_name.find(';'));
  // It begins with `jit(...)`, unless it is an argument's name, and ends with the primitive.
  std::vector<std::string_view> parts;
  while (const auto part = take_balanced(op_name, '/')) parts.push_back(*part);
  if (parts.empty() || !parts[0].ends_with(')')) return "";
  parts.push_back(op_name);

  // A backward pass can repeat the scopes since the latest call: before a checkpoint, and for a custom_vjp.
  std::vector<std::string_view> names;
  std::size_t call_start = 0;
  bool is_backward = false;
  for (std::size_t index = 1; index + 1 < parts.size(); ++index) {
    const std::string_view scope = without_transformations(parts[index]), next = parts[index + 1];
    is_backward = is_backward || parts[index].find("transpose(") != kNowhere;
    if (call_start < names.size() && parts[index] == fmt::format("transpose({})", names[call_start]))
      names.resize(call_start);
    if (is_scope_of_jax(without_transformations(parts[index - 1]), scope, next)) {
      call_start = names.size();
    } else if (!scope.empty()) {
      names.push_back(scope);
    }
    const auto since_call = std::span(names).subspan(call_start);
    const std::size_t half = since_call.size() / 2;
    if (is_backward && (next == "checkpoint" || next == "remat2") &&
        std::ranges::equal(since_call.first(half), since_call.subspan(half)))
      names.resize(call_start + half);
  }
  std::string layer = fmt::format("{}", fmt::join(names, "."));
  std::ranges::replace(layer, '/', '.');
  return layer;
}

}  // namespace kspy::collect
