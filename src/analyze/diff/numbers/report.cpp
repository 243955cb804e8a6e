// `kspy diff --rtol --atol`: the first tensor whose numbers part, and each layer's error, in words or JSON.
#include <fmt/ranges.h>

#include "analyze/diff/diff.h"
#include "analyze/diff/numbers/pairs.h"
#include "analyze/tensor_text.h"
#include "log/line_reader.h"
#include "record/writer.h"

namespace kspy::analyze::numbers {
namespace {

using record::kAlways, record::kIfSet;

struct Site {
  std::string_view process;
  std::int64_t pid = 0;
  std::uint64_t rank = 0, seq = 0;
  std::string_view label, op, layer, caller, argument;
  record::Tensor tensor;

  static constexpr void fields(auto& field) {
    field("process", &Site::process, kAlways);
    field("pid", &Site::pid, kAlways);
    field("rank", &Site::rank, kAlways);
    field("seq", &Site::seq, kAlways);
    field("label", &Site::label, kAlways);
    field("op", &Site::op, kIfSet);
    field("layer", &Site::layer, kIfSet);
    field("caller", &Site::caller, kIfSet);
    field("argument", &Site::argument, kIfSet);
    field("tensor", &Site::tensor, kAlways);
  }
};

struct Errors {
  double max_absolute = 0, max_relative = 0, norm_relative = 0;

  void raise_to(const decode::Comparison& found) {
    max_absolute = std::max(max_absolute, found.max_absolute);
    max_relative = std::max(max_relative, found.max_relative);
    norm_relative = std::max(norm_relative, found.norm_relative);
  }

  static constexpr void fields(auto& field) {
    field("max_absolute_error", &Errors::max_absolute, kAlways);
    field("max_relative_error", &Errors::max_relative, kAlways);
    field("norm_relative_error", &Errors::norm_relative, kAlways);
  }
};

struct Parting : Errors {
  std::string_view kind = "numbers";
  Site a, b;
  std::uint64_t elements = 0, differing = 0;
  std::vector<std::uint64_t> index;
  double in_a = 0, in_b = 0;

  static constexpr void fields(auto& field) {
    field("kind", &Parting::kind, kAlways);
    field("a", &Parting::a, kAlways);
    field("b", &Parting::b, kAlways);
    field("elements", &Parting::elements, kAlways);
    field("differing", &Parting::differing, kAlways);
    Errors::fields(field);
    field("worst_index", &Parting::index, kAlways);
    field("in_a", &Parting::in_a, kAlways);
    field("in_b", &Parting::in_b, kAlways);
  }
};

// Outputs in a row that have one layer. Outside any, they have one operator or kernel.
struct LayerRow : Errors {
  std::string_view layer, label;
  bool is_backward = false;
  std::uint64_t seq = 0, compared = 0, differences = 0;

  static constexpr void fields(auto& field) {
    field("layer", &LayerRow::layer, kIfSet);
    field("label", &LayerRow::label, kIfSet);
    field("backward", &LayerRow::is_backward, kIfSet);
    field("seq", &LayerRow::seq, kAlways);
    field("compared", &LayerRow::compared, kAlways);
    field("differences", &LayerRow::differences, kAlways);
    Errors::fields(field);
  }
};

struct Doubt {
  std::string_view reason;
  std::string message;
  std::uint64_t tensors = 0;
  std::optional<Site> first;

  static constexpr void fields(auto& field) {
    field("reason", &Doubt::reason, kAlways);
    field("message", &Doubt::message, kAlways);
    field("tensors", &Doubt::tensors, kIfSet);
    field("first", &Doubt::first, kIfSet);
  }
};

struct Report {
  bool same = false, is_one_compiled = false;
  std::string_view verdict;
  double rtol = 0, atol = 0;
  std::uint64_t compared = 0, differences = 0, intermediates = 0;
  std::vector<std::string_view> not_compared;
  std::vector<Doubt> unchecked;
  std::optional<Parting> first;
  std::vector<LayerRow> layers;

  static constexpr void fields(auto& field) {
    field("same", &Report::same, kAlways);
    field("verdict", &Report::verdict, kAlways);
    field("rtol", &Report::rtol, kAlways);
    field("atol", &Report::atol, kAlways);
    field("compared", &Report::compared, kAlways);
    field("differences", &Report::differences, kAlways);
    field("intermediates", &Report::intermediates, kAlways);
    field("not_compared", &Report::not_compared, kAlways);
    field("unchecked", &Report::unchecked, kAlways);
    field("first", &Report::first, kIfSet);
    field("layers", &Report::layers, kAlways);
  }
};

Site site_of(const Process& process, const Output& output) {
  return {process.id, process.pid,  process.rank,  output.seq,      output.label,
          output.op,  output.layer, output.caller, output.argument, output.tensor};
}

Parting parting_of(const Pair& pair, Half a, Half b) {
  const decode::Comparison& found = pair.comparison;
  Parting parting{.a = site_of(a.process, *pair.a),
                  .b = site_of(b.process, *pair.b),
                  .elements = found.count,
                  .differing = found.differing,
                  .index = pair.a->view.shape,
                  .in_a = found.worst_expected,
                  .in_b = found.worst_actual};
  parting.raise_to(found);
  std::uint64_t rest = found.worst.value_or(0);
  for (std::uint64_t& extent : parting.index | std::views::reverse)
    extent = std::exchange(rest, rest / extent) % extent;
  return parting;
}

void add_doubt(const Pair& pair, Half half, Report& report) {
  using enum Pair::Outcome;
  Doubt doubt{"unpaired",
              fmt::format("only {} has them, and no output that agrees comes from them", half.side.name)};
  if (pair.outcome == kMissing) doubt = {"no_values", pair.why_missing};
  if (pair.outcome == kUntyped)
    doubt = {"untyped", "their bytes differ, and their type is not known. Add --tensors, or a layout"};
  if (pair.outcome == kStale)
    doubt = {"stale", "they differ only where neither launch changed them. Select the earlier launches too"};
  auto known = std::ranges::find(report.unchecked, doubt.message, &Doubt::message);
  if (known == report.unchecked.end()) {
    doubt.first = site_of(half.process, pair.either());
    known = report.unchecked.insert(known, std::move(doubt));
  }
  ++known->tensors;
}

void add_to_layers(const Pair& pair, std::vector<LayerRow>& rows) {
  const Output& output = *pair.a;
  LayerRow row{.layer = output.layer, .is_backward = output.is_backward, .seq = output.seq};
  if (output.layer.empty()) row.label = output.op.empty() ? output.label : output.op;
  const auto key_of = [](const LayerRow& each) {
    return std::tuple(each.layer, each.label, each.is_backward);
  };
  if (rows.empty() || key_of(rows.back()) != key_of(row)) rows.push_back(row);
  ++rows.back().compared;
  rows.back().differences += pair.outcome == Pair::Outcome::kParts ? 1 : 0;
  rows.back().raise_to(pair.comparison);
}

// The layers are those of the process that parts first.
void add_processes(Half a, Half b, decode::Tolerance tolerance, Report& report) {
  using enum Pair::Outcome;
  std::optional<Parting> first;
  std::vector<LayerRow> layers;
  report.is_one_compiled |= is_one_compiled(a, b);
  for (const Pair& pair : pair_outputs(a, b, tolerance)) {
    if (pair.outcome > kIntermediate) add_doubt(pair, pair.a != nullptr ? a : b, report);
    report.intermediates += pair.outcome == kIntermediate ? 1 : 0;
    if (pair.outcome > kParts) continue;
    ++report.compared;
    add_to_layers(pair, layers);
    if (pair.outcome != kParts) continue;
    ++report.differences;
    if (!first) first = parting_of(pair, a, b);
  }
  const bool is_earliest = first && (!report.first || first->a.seq < report.first->a.seq);
  if (is_earliest) report.first = std::move(first);
  if (is_earliest || report.layers.empty()) report.layers = std::move(layers);
}

Report report_of(const Side& a, const Side& b, decode::Tolerance tolerance) {
  Report report{.rtol = tolerance.relative, .atol = tolerance.absolute};
  // Two logs of one process each are compared whatever their ranks.
  const bool are_single = a.processes.size() == 1 && b.processes.size() == 1;
  const Process none;
  for (auto in_a = a.processes.begin(), in_b = b.processes.begin();
       in_a != a.processes.end() || in_b != b.processes.end();) {
    const bool has_a = in_a != a.processes.end(), has_b = in_b != b.processes.end();
    const bool takes_a = has_a && (!has_b || are_single || in_a->rank <= in_b->rank);
    const bool takes_b = has_b && (!has_a || are_single || in_b->rank <= in_a->rank);
    add_processes({a, takes_a ? *in_a++ : none}, {b, takes_b ? *in_b++ : none}, tolerance, report);
  }
  for (const Side* side : {&a, &b}) {
    for (const std::string& flaw : side->flaws)
      report.unchecked.push_back({"incomplete", side->name + " " + flaw});
  }
  const auto has = [&](auto member) {
    return std::ranges::any_of(a.processes, member) || std::ranges::any_of(b.processes, member);
  };
  if (has(&Process::trials)) report.not_compared.emplace_back("trials");
  if (has(&Process::is_filtered)) report.not_compared.emplace_back("filtered");
  if (report.compared == 0 && report.unchecked.empty())
    report.unchecked.push_back({"empty", "no launch wrote a tensor"});
  report.same = !report.first && report.unchecked.empty();
  report.verdict = report.first ? "different" : report.same ? "same" : "unknown";
  return report;
}

std::string site_text(const Site& site, bool has_ranks) {
  std::string text =
      fmt::format("{}seq {}: {}", has_ranks ? fmt::format("rank {}, ", site.rank) : "", site.seq, site.label);
  if (!site.op.empty()) text += fmt::format(" in {}", site.op);
  if (!site.caller.empty()) text += fmt::format(" at {}", site.caller);
  return printable(text);
}

std::string parting_text(const Parting& first, const Side& a, const Side& b) {
  const bool has_ranks = a.processes.size() > 1 || b.processes.size() > 1;
  const std::size_t width = std::max(printable(a.name).size(), printable(b.name).size());
  std::string text =
      fmt::format("First tensor that parts: {}{}\n", with_role(first.a.argument, tensor_text(first.a.tensor)),
                  first.a.layer.empty() ? "" : " in layer " + printable(first.a.layer));
  text += fmt::format("  A  {:{}}  {}\n", printable(a.name), width, site_text(first.a, has_ranks));
  text += fmt::format("  B  {:{}}  {}\n", printable(b.name), width, site_text(first.b, has_ranks));
  return text + fmt::format(
                    "  {} of {} differ. Greatest error {:.3g}, relative {:.3g}. The worst is at [{}]\n    A  "
                    "{:.9g}\n    B  {:.9g}\n\n",
                    first.differing, counted(first.elements, "element", "elements"), first.max_absolute,
                    first.max_relative, fmt::join(first.index, ", "), first.in_a, first.in_b);
}

// A long table keeps the rows around the first that parts, and a sample of the others.
std::string layers_text(const std::vector<LayerRow>& rows) {
  constexpr std::size_t kSampled = 30, kAround = 5;
  if (rows.empty()) return "";
  const auto first =
      static_cast<std::size_t>(std::ranges::find_if(rows, &LayerRow::differences) - rows.begin());
  const std::size_t every = (rows.size() + kSampled - 1) / kSampled;
  std::string text = fmt::format("{:>8} {:>8} {:>6} {:>10} {:>10}  LAYER\n", "SEQ", "TENSORS", "PART",
                                 "MAX ERROR", "NORM ERROR");
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const LayerRow& row = rows[index];
    if (index % every != 0 && index + 1 < rows.size() && (index + kAround < first || index > first + kAround))
      continue;
    text +=
        fmt::format("{:>8} {:>8} {:>6} {:>10.1e} {:>10.1e}  {}{}{}\n", row.seq, row.compared, row.differences,
                    row.max_absolute, row.norm_relative, printable(row.layer.empty() ? row.label : row.layer),
                    row.is_backward ? " (backward)" : "", index == first ? "  <- first" : "");
  }
  return text + (every > 1 ? fmt::format("--json has all {} rows.\n\n", rows.size()) : "\n");
}

std::string report_text(const Report& report, const Side& a, const Side& b) {
  std::string text = (report.first ? parting_text(*report.first, a, b) : "") + layers_text(report.layers);
  const std::string compared = counted(report.compared, "tensor", "tensors");
  const std::string limit = fmt::format("--rtol {} --atol {}", report.rtol, report.atol);
  if (report.first) {
    text += fmt::format("{} of {} differ by more than {}.\n", report.differences, compared, limit);
  } else if (report.same) {
    text += fmt::format("No difference beyond {} in {}.\n", limit, compared);
  } else {
    text += fmt::format("Cannot tell whether the runs differ. Within {}: {}.\n", limit, compared);
  }
  for (const Doubt& doubt : report.unchecked) {
    text += fmt::format(
        "Not checked: {}{}.{}\n",
        doubt.tensors > 0 ? counted(doubt.tensors, "tensor", "tensors") + ", as " : "",
        printable(doubt.message),
        doubt.first ? " The first is of " + site_text(*doubt.first, a.processes.size() > 1) + "." : "");
  }
  if (report.first && report.first->a.caller.empty())
    text += "Trace with --tensors and --stack to see its layer and its line.\n";
  if (report.intermediates > 0) {
    text += fmt::format("Not compared: {} that only one build has, from which come outputs that agree.\n",
                        counted(report.intermediates, "intermediate", "intermediates"));
  }
  if (report.is_one_compiled && !report.same)
    text +=
        "Only one run is compiled. Its fused kernels hold other partial results, so tensors are paired where "
        "a layer multiplies with its weight, or where their numbers agree.\n";
  for (const std::string_view what : report.not_compared)
    text += what == "trials" ? "Not compared: launches of an autotuner, or of torch.compile itself.\n"
                             : "Not compared: launches that a filter left out.\n";
  return text;
}

}  // namespace
}  // namespace kspy::analyze::numbers

namespace kspy::analyze {

Verdict print_number_diff(const DiffOptions& options) {
  const Progress progress = log::begin_reading({options.a, options.b});
  const numbers::Side a(options.a), b(options.b);
  const numbers::Report report = numbers::report_of(a, b, options.tolerance.value());
  const auto screen = Progress::step_aside();
  write_out(options.as_json ? record::json_of(report) + '\n' : numbers::report_text(report, a, b));
  flush_out();
  return report.first ? Verdict::kDifferent : report.same ? Verdict::kSame : Verdict::kUnknown;
}

}  // namespace kspy::analyze
