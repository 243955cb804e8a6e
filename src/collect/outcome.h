// What a finished process adds to kspy's final report.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/suggestions.h"
#include "record/findings.h"
#include "record/queries.h"

namespace kspy::collect {

// The launches that a log lacks, by the `reason` of their `gap` records.
class Losses {
 public:
  void add(std::uint64_t launches, std::string_view reason) { by_reason_[std::string(reason)] += launches; }
  void add(const Losses& other);

  // A gap that holds no launch counts too.
  bool has_gaps() const { return !by_reason_.empty(); }
  // The collector never saw some launches, as against having no room for them.
  bool has_unseen() const { return by_reason_.contains("stalled") || by_reason_.contains("unreadable"); }
  const std::string& last_reason() const { return by_reason_.rbegin()->first; }
  std::uint64_t launches() const;
  // For the closing line: "the log lacks 12 launches, because it reached --max-size".
  std::string describe() const;

 private:
  std::map<std::string, std::uint64_t> by_reason_;
};

struct Counts {
  std::uint64_t recorded = 0;
  std::uint64_t filtered = 0;
  std::uint64_t lost = 0;
  std::uint64_t failed = 0;  // Among the recorded.
  std::string first_failure;
  Losses losses;
};

// How many launches an option checked, and why not the others.
class Coverage {
 public:
  // A launch to name for its reason. The one with the greatest weight is kept, and of those the first.
  struct Example {
    std::string name;
    std::uint64_t weight = 0;
  };

  static Coverage of(const record::Coverage& record);

  void add_checked(std::uint64_t count = 1) { checked_ += count; }
  void add_unchecked(std::string_view reason, Example example, std::uint64_t count = 1);
  void add(const Coverage& other);

  record::Coverage as_record(std::string_view option) const;
  // `has_seen_all` is false if kernels may have run that kspy could not even count.
  std::string describe(std::string_view option, bool has_seen_all) const;

 private:
  struct Unchecked {
    std::uint64_t count = 0;
    Example example;
  };

  std::uint64_t checked_ = 0;
  std::map<std::string, Unchecked, std::less<>> unchecked_;  // By reason.
};

using LabelCounts = std::map<std::string, std::uint64_t>;

// How --kernel and --exclude fared, so that a mistyped one can be told.
struct KernelMatches {
  std::set<std::string> queries;  // Those that matched some kernel.
  SeenNames labels;               // Of all the kernels that they were tried on.

  void note(const record::LaunchQueries& asked, const binary::KernelName& kernel);
  void add(const KernelMatches& other);
};

struct Outcome {
  Counts counts;
  LabelCounts recorded_by_label;
  std::string driver_failure;
  Coverage scanned, guarded, ordered;     // By --check-finite, --check-bounds and --check.
  std::vector<record::Finding> findings;  // They have views of the ProcessInfo.
  bool has_operators = false;
  SeenNames range_names = {};
  SeenNames layers = {};
  KernelMatches kernel_matches = {};
  bool is_cut_short = false;    // The process may have run on untraced.
  std::string blind_spot = {};  // The message of the first.
  std::string failure = {};     // Why the collector could not go on with the process.
};

}  // namespace kspy::collect
