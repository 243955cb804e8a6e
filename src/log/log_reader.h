// The records of a log, as kspy wrote it or as jq, an editor or a crash left it.
#pragma once

#include <simdjson.h>

#include <map>
#include <optional>
#include <string>

#include "log/fields.h"
#include "log/line_reader.h"

namespace kspy::log {

struct ReadRecord {
  std::string_view type;
  JsonObject fields;
};

// The members throw, naming the line, on anything that is not a record.
class LogReader {
 public:
  explicit LogReader(const std::string& path, std::function<void()> before_waiting = [] {});

  // For a reader that has no use for `args`, which are most of the work of parsing.
  void skip_arguments() { skips_arguments_ = true; }

  // For a reader whose user has been told already if the log is incomplete.
  void keep_quiet() { is_quiet_ = true; }

  // Valid until the next call. At the end it says on stderr if the log is incomplete.
  std::optional<ReadRecord> next();

  bool stays_idle_until(std::chrono::steady_clock::time_point deadline) const {
    return lines_.stays_idle_until(deadline);
  }

  // A field of the last record that a command cannot do without.
  template <typename T>
  T need(JsonObject record, std::string_view key) const {
    if (const std::optional<T> value = find<T>(record, key)) return *value;
    fail_for_lack_of(key);
  }

  [[noreturn]] void fail_for_lack_of(std::string_view key) const {
    fail("the record has no valid \"" + std::string(key) + "\"");
  }

  [[noreturn]] void fail(const std::string& reason) const;

 private:
  std::optional<std::string_view> next_text();
  std::optional<std::string_view> join_indented_lines();
  std::string_view without_arguments(std::string_view text);
  std::string_view padded_join();
  void track_completeness(const ReadRecord& record);
  void report_gaps() const;

  LineReader lines_;
  simdjson::dom::parser parser_;
  std::string joined_;
  std::map<std::string, std::int64_t, std::less<>> unended_pids_;
  std::string early_end_;
  std::uint64_t lost_ = 0;
  bool is_cut_ = false;
  bool skips_arguments_ = false;
  bool is_quiet_ = false;
};

}  // namespace kspy::log
