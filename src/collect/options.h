// What the user asked of a trace, by `kspy run`'s options or by KSPY_* variables.
#pragma once

#include <functional>
#include <stdexcept>

#include "check/check.h"
#include "record/queries.h"
#include "wire/ring.h"

namespace kspy::collect {

// What the collector shows people of its own records. src/analyze does the work, and src/cli hands it in.
struct Readers {
  // The line of --print for a record, or nothing. Many threads call it at once.
  std::function<std::string(const record::Record&)> print;

  // The line of `kspy ctl where` for an `unended` or a `waiting` record, given its kernel's constants.
  std::function<std::string(const record::Record&, std::span<const record::NamedValue>)> where;

  // The first lines of `kspy summary` on these logs, to be said on stderr. Throws.
  std::function<std::vector<std::string>(const std::vector<std::string>& logs, std::size_t rows)> summarize;

  check::LaunchText launch_text;
};

enum class ArgumentDetail : std::uint8_t { kNone, kShort, kFull };
// Where `--args short` cuts the lists of `op_args` and `constants`.
constexpr std::size_t kShortList = 16;

constexpr std::uint64_t kMaxLast = 1'000'000;

struct TraceOptions : record::LaunchQueries {
  std::string output;  // Empty for a new kspy-*.jsonl.
  bool force = false;
  std::optional<std::uint64_t> max_size;
  ArgumentDetail arguments = ArgumentDetail::kShort;
  bool print = false;
  Readers readers;

  bool gemm_only = false;
  std::uint64_t skip = 0;
  std::uint64_t every = 1;
  std::optional<std::uint64_t> count;
  bool kill = false;

  bool paused = false;
  std::uint64_t last = 0;  // 0 for all.

  bool stack = false;
  bool ops = false;
  bool tensors = false;
  bool time = false;

  std::vector<std::string> layout_files;  // Their contents, already checked.

  std::string values;
  std::uint64_t max_values = 10'000'000'000;
  bool is_max_values_given = false;
  bool stats = false;
  bool sync = false;
  bool locate = false;
  bool check = false;
  bool check_bounds = false;
  bool check_finite = false;
  bool check_infinities = false;
  bool check_layouts = false;

  bool memory = false;
  bool hash = false;
  std::string capture;  // It sets `output` and `code`, and without a selection `memory` and `hash`.
  bool may_rest =
      false;  // It is small, and no option needs the operators of the launches that it leaves out.
  std::uint64_t max_capture = 20'000'000'000;
  bool is_max_capture_given = false;

  std::string code;
  bool lineinfo = false;
  std::string debug_sources;  // Under kspy debug, the folder in which the debugger looks for them.

  // Sets what one option implies of others. Throws std::invalid_argument if the options contradict each
  // other.
  void settle();

  bool is_debugged() const { return !debug_sources.empty(); }
  wire::Instrumentation instrumentation() const {
    using enum wire::Instrumentation;
    return is_debugged() ? kDebugInfo : lineinfo ? kLineTables : kNone;
  }

  // The checking options that are on, as the user spells them.
  std::vector<std::string> checks() const;
  // Likewise, those that can leave out every launch.
  std::vector<std::string_view> filters() const;

  bool has_small_capture() const { return !capture.empty() && !hash; }
  bool mirrors_memory() const { return hash || !capture.empty(); }
  // Many launches wait for the collector's answer, and for nothing else.
  bool asks_often() const { return scans() || (has_small_capture() && !layers.empty()); }
  bool shows_data() const { return stats || !values.empty(); }
  bool checks_data() const { return check_finite || check_infinities; }
  bool shows_pointer_data() const { return shows_data() && arguments != ArgumentDetail::kNone; }
  bool scans() const { return checks_data() || check_bounds; }
};

}  // namespace kspy::collect
