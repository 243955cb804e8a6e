// One process of a log: the findings that its run stored, joined with those that the checks make of its
// records now. Either may lack some, after a cut, a filter or an older kspy.
#pragma once

#include <set>

#include "check/checks.h"

namespace kspy::check {

class LoggedProcess final : public record::Stage {
 public:
  // What its records say of how far it was checked.
  struct Facts {
    std::vector<std::string> options;
    std::map<std::string, record::Coverage> coverage;  // By option.
    std::uint64_t launches = 0;
    std::uint64_t findings = 0;  // By its `end`.
    bool has_begun = false, has_ended = false;
    bool has_left_out_error = false;
    std::set<std::string> caps;  // The messages about floods of findings.
  };

  LoggedProcess(const record::Record& first, const LaunchText& launch_text);

  // Whether a check may compare this launch's arguments, which are slow to read.
  bool wants_arguments(const record::Launch& launch) const {
    return !checks_ || checks_->wants_promptly(launch.has_failed());
  }

  void take(const record::Record& record) override;
  // No record will follow. The findings have views of this object.
  std::vector<record::Finding> finish();

  const Facts& facts() const { return facts_; }
  std::string name() const { return record::name_of_process(heading()); }

 private:
  record::Record heading() const { return {record::Finding::kType, id_, host_, pid_, rank_}; }
  void store(const record::Finding& finding);
  void finish_checks();

  const LaunchText& launch_text_;
  std::string id_, host_;
  std::int64_t pid_;
  std::optional<std::uint32_t> rank_;
  Facts facts_;
  std::unique_ptr<Checks> checks_;  // Until its `end`.
  std::map<std::pair<std::uint64_t, std::string>, record::Finding>
      stored_;                                    // By id, or message if jq dropped that.
  std::map<std::string, record::Finding> rerun_;  // By fingerprint.
};

}  // namespace kspy::check
