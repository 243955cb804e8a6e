// Writes launches and their arguments for people.
#include "analyze/launch_text.h"

#include <fmt/ranges.h>

#include "analyze/tensor_text.h"
#include "record/reader.h"
#include "record/writer.h"

namespace kspy::analyze {
namespace {

// A struct or an array shows only this many items, so that a line stays short.
constexpr std::size_t kItemsShown = 8;

void write_printable(Text& line, std::string_view text) { line << printable(text); }

void write_scalar(Text& line, const record::Scalar& value) {
  const auto* text = std::get_if<std::string_view>(&value);
  text != nullptr ? write_printable(line, *text) : record::write(line, value);
}

void write_joined(Text& line, const auto& items, std::string_view separator, auto write) {
  std::string_view before;
  for (const auto& item : items) write(line << std::exchange(before, separator), item);
}

void write_braced(Text& line, const auto& items, bool shows_all, bool is_partial, auto write) {
  const std::size_t shown = shows_all ? items.size() : std::min(items.size(), kItemsShown);
  write_joined(line << '{', std::span(items).first(shown), ", ", write);
  if (is_partial || shown < items.size()) (items.empty() ? line : line << ", ") << "...";
  line << '}';
}

void write_named_argument(Text& line, const record::Argument& argument, bool shows_all) {
  if (shows_all && !argument.name.empty()) line << printable(argument.name) << '=';
  write_argument(line, argument, shows_all);
}

void write_named_value(Text& line, const record::NamedValue& value) {
  line << with_role(value.name, value_text(value, true));
}

void write_bytes(Text& line, const record::Argument& argument, bool shows_all) {
  if (!argument.hex || (argument.hex->size() > 16 && !shows_all)) {
    line << '<' << argument.size << " bytes>";
    return;
  }
  line << '<' << printable(*argument.hex);
  if (argument.truncated && shows_all) line << "... of " << argument.size << " bytes";
  line << '>';
}

// 256 for (256, 1, 1), as one would write it in a launch.
void write_dimensions(Text& line, const record::Dim3& size) {
  if (size[1] == 1 && size[2] == 1) return void(line << size[0]);
  line << '(' << size[0] << ", " << size[1];
  if (size[2] != 1) line << ", " << size[2];
  line << ')';
}

void write_kernel(Text& line, const record::KernelCall& launch) {
  write_dimensions(line << printable(launch.label) << "<<<", launch.grid);
  write_dimensions(line << ", ", launch.block);
  if (launch.shared_bytes > 0) line << ", " << launch.shared_bytes;
  line << ">>>";
}

// In parentheses, as the kernel got them.
void write_arguments(Text& line, const std::vector<record::Argument>* arguments, const LineContext& context) {
  line << '(';
  if (arguments != nullptr) {
    write_joined(line, *arguments, ", ",
                 [&](Text& text, const auto& each) { write_named_argument(text, each, context.shows_all); });
  } else {
    line << "...";
  }
  if (context.shows_all && !context.constants.empty()) {
    if (arguments == nullptr || !arguments->empty()) line << ", ";
    write_joined(line, context.constants, ", ", write_named_value);
  }
  line << ')';
}

// They name the module and the operation, and much else.
bool is_range_of_xla(std::string_view range) {
  return range.starts_with("TSL:XlaModule:") || range.starts_with("TSL:Thunk:");
}

constexpr std::string_view kBackwardPass = "backward", kRecomputedPass = "recomputed";

std::string_view pass_in_pytorch(const record::KernelCall& launch) {
  if (launch.op_parents && std::ranges::count(*launch.op_parents, record::kRecomputed) > 0)
    return kRecomputedPass;
  const bool is_backward =
      record::is_autograd_step(launch.op.value_or("")) ||
      (launch.op_parents && std::ranges::any_of(*launch.op_parents, record::is_autograd_step));
  return is_backward ? kBackwardPass : "";
}

std::string_view pass_in_jax(const record::KernelCall& launch) {
  if (!launch.op_args || launch.op_args->empty()) return "";
  std::string_view name = jax_name_in(launch.op_args->back());
  name = name.substr(0, name.find(';'));
  const auto has = [&](std::string_view text) { return name.find(text) != std::string_view::npos; };
  if (has("/rematted_computation/")) return kRecomputedPass;
  return has("/transpose(") || has("(transpose(") ? kBackwardPass : "";
}

// Says how long the launch took, and who made it. Where the operator leads the line, the kernel comes here.
void write_comment(Text& line, const record::KernelCall& launch, const std::optional<Operation>& operation,
                   bool shows_all) {
  std::string_view separator = "  // ";
  const auto next_part = [&]() -> Text& { return line << std::exchange(separator, " "); };
  if (launch.gpu_duration_ns) next_part() << duration_text(*launch.gpu_duration_ns);
  if (operation && operation->is_operator) {
    write_kernel(next_part(), launch);
    if (!operation->of_kernel.empty()) line << fmt::format("({})", fmt::join(operation->of_kernel, ", "));
  } else if (launch.op && !launch.op->empty()) {
    next_part() << printable(*launch.op);
    if (shows_all && launch.op_args) {
      write_joined(line << '(', *launch.op_args, ", ", write_named_value);
      line << ')';
    }
  }
  if (launch.ranges) {
    bool is_first = true;
    for (const std::string& range : *launch.ranges) {
      if (launch.op && !shows_all && is_range_of_xla(range)) continue;
      (std::exchange(is_first, false) ? next_part() << "in " : line << '/') << printable(range);
    }
  }
  if (launch.caller && !launch.caller->empty()) next_part() << "at " << printable(*launch.caller);
}

}  // namespace

void write_argument(Text& line, const record::Argument& argument, bool shows_all) {
  if (argument.buffer) {
    line << buffer_text(*argument.buffer);
  } else if (record::is_set(argument.value)) {
    write_scalar(line, argument.value);
  } else if (argument.values) {
    write_braced(line, *argument.values, shows_all, shows_all && argument.truncated, write_scalar);
  } else if (argument.members) {
    write_braced(line, *argument.members, shows_all, argument.hex.has_value(),
                 [&](Text& text, const auto& each) { write_named_argument(text, each, shows_all); });
    if (shows_all && argument.hex) write_bytes(line, argument, shows_all);
  } else {
    write_bytes(line, argument, shows_all);
  }
  if (argument.inferred) line << '?';
  if (argument.workspace) line << ' ' << record::name_of<record::Argument>(&record::Argument::workspace);
  if (argument.tensor) line << ' ' << tensor_text(*argument.tensor, shows_all);
  if (!argument.access.empty()) line << ' ' << printable(argument.access);
}

void write_launch(Text& line, const record::KernelCall& launch, const LineContext& context) {
  thread_local record::Parser parser;
  const auto parsed = launch.args.json.empty() ? std::nullopt : parser.read(launch.args);
  const std::vector<record::Argument>* arguments = parsed ? &*parsed : launch.args ? &*launch.args : nullptr;
  const std::optional<Operation> operation =
      context.shows_all ? std::nullopt : operation_of(launch, arguments, context);
  if (const std::string layer = layer_text(launch); !layer.empty()) line << layer << ": ";
  operation && operation->is_operator ? write_printable(line, *launch.op) : write_kernel(line, launch);
  operation ? void(line << operation->text()) : write_arguments(line, arguments, context);
  if (launch.gemm && !(operation && operation->has_gemm)) line << " gemm " << gemm_shape(*launch.gemm);
  if (launch.has_failed()) line << " = " << printable(launch.status);
  if (!launch.fault.empty())
    line << (launch.fault == "graph" ? std::string_view(" [fault in its graph]") : " [fault]");
  if (launch.wrote_nonfinite > 0)
    line << " [wrote " << launch.wrote_nonfinite << " NaN or inf, " << describe_inputs(launch) << ']';
  write_comment(line, launch, operation, context.shows_all);
}

std::string launch_text(const record::KernelCall& launch, std::span<const record::NamedValue> constants) {
  Text line;
  write_launch(line, launch, {.constants = constants});
  return std::string(line.view());
}

std::string layer_text(const record::KernelCall& launch) {
  std::string_view pass = pass_in_jax(launch);
  // Many JAX programs have no layers at all.
  if (launch.layer.value_or("").empty()) return std::string(pass);
  if (pass.empty()) pass = pass_in_pytorch(launch);
  return fmt::format("{}{}{}", printable(*launch.layer), pass.empty() ? "" : " ", pass);
}

std::string gemm_shape(const record::Gemm& gemm) {
  if (!gemm.m) return fmt::format("{} grouped", gemm.batch);
  return fmt::format("{0}{1}x{2} @ {2}x{3}", gemm.batch > 1 ? fmt::format("{} of ", gemm.batch) : "", *gemm.m,
                     gemm.k.value_or(0), gemm.n.value_or(0));
}

std::string describe_inputs(const record::Observation& launch) {
  if (launch.clean_inputs.value_or(false)) return "from inputs with none";
  std::string text = launch.clean_inputs ? "and its inputs had some" : "and its inputs may have had some";
  if (const std::optional<record::InputWriter>& writer = launch.input_writer) {
    text += writer->kind == "launch" ? ", from " : ", from a " + printable(writer->kind) + " before ";
    text += fmt::format("launch {}", writer->seq);
  }
  return text;
}

}  // namespace kspy::analyze
