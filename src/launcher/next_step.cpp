#include "launcher/next_step.h"

#include <glob.h>

#include <filesystem>

#include "base/shell.h"

namespace kspy::launcher {
namespace {

// A path that begins with a dash would be taken for an option.
std::string as_argument(const std::string& path) {
  return path.empty() ? "" : join_words({path.starts_with('-') ? "./" + path : path});
}

bool finds_exactly(const std::string& pattern, const std::vector<std::string>& paths) {
  glob_t found{};
  const bool is_same =
      glob(pattern.c_str(), 0, nullptr, &found) == 0 &&
      std::ranges::is_permutation(std::span(found.gl_pathv, found.gl_pathc), paths,
                                  [](std::string_view a, std::string_view b) { return a == b; });
  globfree(&found);
  return is_same;
}

// With a star for the part in which they differ. Empty if that would find other files.
std::string pattern_for(const std::vector<std::string>& paths) {
  std::string start = paths.front();
  for (const std::string& path : paths) start.erase(std::ranges::mismatch(start, path).in1, start.end());
  std::string end = paths.front().substr(start.size());
  for (const std::string& path : paths) {
    while (!std::string_view(path).substr(start.size()).ends_with(end)) end.erase(0, 1);
  }
  if (!finds_exactly(start + '*' + end, paths)) return "";
  return (start.empty() ? "./" : as_argument(start)) + '*' + (end.empty() ? "" : join_words({end}));
}

// log.pftrace for log.jsonl.zst, unless that file is there already.
std::string timeline_name(const std::string& log) {
  std::string stem = std::filesystem::path(log).filename();
  stem.resize(std::min(stem.find(".jsonl"), stem.size()));
  std::string name = stem + ".pftrace";
  std::error_code ignored;
  for (int number = 2; std::filesystem::exists(name, ignored); ++number)
    name = stem + "-" + std::to_string(number) + ".pftrace";
  return name;
}

}  // namespace

bool can_read_again(const collect::TraceOptions& options, const std::vector<std::string>& logs) {
  const auto is_file = [](const std::string& name) {
    std::error_code ignored;
    return std::filesystem::is_regular_file(name, ignored);
  };
  return !logs.empty() && options.output != "-" && !options.output.starts_with("/dev/") &&
         std::ranges::all_of(logs, is_file);
}

std::string as_arguments(const std::vector<std::string>& logs) {
  constexpr std::size_t kMaxNamed = 4;
  std::string words = logs.size() > kMaxNamed ? pattern_for(logs) : "";
  if (!words.empty()) return words;
  for (const std::string& log : logs) words += (words.empty() ? "" : " ") + as_argument(log);
  return words;
}

std::string next_step(const collect::TraceOptions& options, const std::vector<std::string>& logs,
                      std::span<const record::Finding> findings, bool was_summary_cut) {
  if (!can_read_again(options, logs)) return "";
  const std::string named = as_arguments(logs);
  if (!findings.empty()) return "To read the findings: kspy check " + named;
  if (!options.capture.empty()) return "To run it again: kspy replay " + as_argument(options.capture);
  if (!options.checks().empty()) return "To see what was checked: kspy check " + named;
  // The first rows of the summary have just been shown.
  if (options.time) {
    return "For a timeline in Perfetto: kspy export --format perfetto " + named + " > " +
           as_argument(timeline_name(logs.size() == 1 ? logs.front() : "run"));
  }
  if (!options.code.empty() && logs.size() == 1) return "To list the saved kernels: kspy kernels " + named;
  const bool has_details = options.ops || options.stack || options.shows_data();
  return (was_summary_cut && !has_details ? "To see every kernel: kspy summary "
                                          : "To see each launch: kspy print ") +
         named;
}

}  // namespace kspy::launcher
