#include "check/report.h"

#include <fmt/ranges.h>

#include "base/text.h"
#include "record/health.h"

namespace kspy::check {
namespace {

// "0-3, 6". `ranks` are in order.
std::string ranks_text(const std::vector<std::uint32_t>& ranks) {
  constexpr std::size_t kMaxRuns = 16;
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size() && runs.size() <= kMaxRuns; first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  if (runs.size() > kMaxRuns) runs.back() = "...";
  return fmt::format("{}", fmt::join(runs, ", "));
}

std::string processes_text(const record::Finding& finding) {
  if (finding.processes <= 1) return record::name_of_process(finding);
  return fmt::format("{} processes{}, first {}", finding.processes,
                     finding.ranks.size() > 1 ? " of ranks " + ranks_text(finding.ranks) : "",
                     record::name_of_process(finding));
}

// "launch 12, divide". Empty if nothing is named.
std::string short_name(const record::Named& named) {
  if (!named.seq) return subject_of(named);
  return fmt::format("launch {}{}{}", *named.seq, named.label.empty() ? "" : ", ", named.label);
}

std::string heading_of(const record::Named& named) {
  std::string heading = short_name(named);
  const auto add = [&](const std::string& part) { heading += (heading.empty() ? "" : ", ") + part; };
  if (named.stream) add(fmt::format("on stream {}", *named.stream));
  if (named.graph) {
    const std::string node = named.graph->node ? fmt::format("as kernel {} ", *named.graph->node) : "";
    add(fmt::format("{}in replay {} of graph {}", node, named.graph->replay, named.graph->id));
  }
  return heading;
}

std::string frame_text(const record::Frame& frame) {
  const std::string place = frame.line != 0 || frame.path.empty()
                                ? fmt::format("{}:{}", frame.file, frame.line)
                                : fmt::format("{}+{:#x}", frame.path, frame.offset);
  return frame.function.empty() ? place : frame.function + " at " + place;
}

void add_call_lines(std::vector<std::string>& lines, const record::Named& named) {
  if (!named.call.empty()) lines.push_back("    " + named.call);
  if (!named.layer.empty()) lines.push_back("    in layer " + named.layer);
  if (named.frames.empty() && !named.caller.empty()) lines.push_back("    at " + named.caller);
  for (std::size_t index = 0; index < named.frames.size(); ++index)
    lines.push_back(fmt::format("    #{} {}", index, frame_text(named.frames[index])));
}

}  // namespace

std::string subject_of(const record::Named& named) {
  // PyTorch has a kernel that is labelled copy<...>.
  const bool is_transfer = !named.seq && (named.label == "copy" || named.label == "memset");
  return is_transfer ? "a " + named.label : named.label;
}

std::string with_commas(std::uint64_t number) {
  std::string digits = std::to_string(number);
  for (std::size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return digits;
}

std::vector<std::string> report_lines(const record::Finding& finding) {
  std::vector<std::string> lines = {
      fmt::format("{}: {}: {}", finding.severity, finding.kind, finding.message),
      fmt::format("  {}in {}", finding.count > 1 ? fmt::format("{} times ", finding.count) : "",
                  processes_text(finding))};
  if (const std::string heading = heading_of(finding); !heading.empty()) lines.push_back("  " + heading);
  add_call_lines(lines, finding);
  for (const std::string& detail : finding.details) lines.push_back("  " + detail);
  for (const record::Related& related : finding.related) {
    const std::string heading = heading_of(related);
    lines.push_back(
        fmt::format("  {}{}{}{}", related.role, heading.empty() ? "" : ": ", heading,
                    related.count > 1 ? fmt::format(", and {} more like it", related.count - 1) : ""));
    add_call_lines(lines, related);
  }
  if (finding.unlisted > 0) lines.push_back(fmt::format("  and {} more", finding.unlisted));
  if (!finding.remedy.empty()) lines.push_back("  What to try: " + finding.remedy);
  if (!finding.call.empty() && finding.caller.empty())
    lines.emplace_back("  kspy run --stack shows the line that launched it");
  if (!finding.frames.empty() && finding.frames[0].line == 0 && !finding.frames[0].path.empty())
    lines.emplace_back("  Build it with -g to see the line that launched it");
  for (std::string& line : lines) line = printable(line);
  return lines;
}

std::string one_line(const record::Finding& finding, bool names_process) {
  std::string line = finding.severity + ": " + finding.kind;
  if (const std::string name = short_name(finding); !name.empty()) line += " in " + name;
  if (!finding.caller.empty()) line += ", at " + finding.caller;
  if (finding.count > 1) line += fmt::format(", {} times", finding.count);
  if (names_process) line += " (" + processes_text(finding) + ")";
  return printable(line + ": " + finding.message);
}

std::string tensor_text(std::string_view parameter, const record::Buffer& buffer,
                        const record::Tensor& tensor) {
  const std::string_view name = tensor.name.empty() ? parameter : tensor.name;
  std::string text = fmt::format("buf{}", buffer.id);
  if (buffer.offset > 0) text += fmt::format("+{}", buffer.offset);
  if (!name.empty()) text = fmt::format("{} ({})", name, text);
  if (!tensor.dtype.empty()) text += " " + tensor.dtype;
  return tensor.shape ? fmt::format("{}[{}]", text, fmt::join(*tensor.shape, ", ")) : text;
}

std::string count_text(std::uint64_t errors, std::uint64_t advice) {
  const std::string of_errors = counted(errors, "error", "errors");
  const std::string of_advice = counted(advice, "piece of advice", "pieces of advice");
  return advice == 0 ? of_errors : errors == 0 ? of_advice : of_errors + " and " + of_advice;
}

std::string describe_coverage(const record::Coverage& coverage, bool has_verb) {
  std::vector<record::Unchecked> rows = coverage.unchecked;
  std::ranges::stable_sort(rows, std::greater(), &record::Unchecked::count);
  std::uint64_t total = coverage.checked;
  std::string unended, reasons;
  for (const auto& [count, reason, example] : rows) {
    total += count;
    const std::string named =
        example.empty() ? "" : fmt::format(" ({}{})", count > 1 ? "such as " : "", example);
    if (reason == kStoppedByFault) {
      unended += fmt::format(". {} did not end, because of the fault", count);
    } else if (reason == kNotEnded) {
      unended += fmt::format(". {} had not ended{}", count, named);
    } else {
      reasons += fmt::format("{}{} because {}{}", reasons.empty() ? ". Unchecked, wholly or in part: " : "; ",
                             count, reason, named);
    }
  }
  const std::string share = fmt::format("{} of {}", coverage.checked, counted(total, "launch", "launches"));
  return printable((has_verb ? coverage.option + " checked " + share : share + ", with " + coverage.option) +
                   unended + reasons);
}

}  // namespace kspy::check
