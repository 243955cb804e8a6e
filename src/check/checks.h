// All the checks, for one process. To add one, declare its maker here and list it in checks.cpp.
#pragma once

#include "check/finding_list.h"

namespace kspy::check {

std::unique_ptr<Check> make_fault_check(Reporter& reporter);
std::unique_ptr<Check> make_hang_check(Reporter& reporter);
std::unique_ptr<Check> make_idle_check(Reporter& reporter);
std::unique_ptr<Check> make_late_load_check(Reporter& reporter);
std::unique_ptr<Check> make_nan_check(Reporter& reporter);
std::unique_ptr<Check> make_race_check(Reporter& reporter);
std::unique_ptr<Check> make_refusal_check(Reporter& reporter);
std::unique_ptr<Check> make_stray_write_check(Reporter& reporter);
std::unique_ptr<Check> make_stale_pointer_check(Reporter& reporter);

// In a run, most checks get the records that are written, when they are. A prompt check gets them as they are
// made, whatever the filters and the holds will do, so a launch may still lack its time and its outputs.
class Checks final : public record::Stage {
 public:
  explicit Checks(LaunchText launch_text);
  Checks(const Checks&) = delete;
  Checks& operator=(const Checks&) = delete;

  // For all checks.
  void take(const record::Record& record) override {
    take_promptly(record);
    take_written(record);
  }

  bool wants_promptly(bool has_launch_failed) const {
    return std::ranges::any_of(prompt_,
                               [&](const auto& check) { return check->wants_launch(has_launch_failed); });
  }
  void take_promptly(const record::Record& record) { give(prompt_, record); }
  void take_written(const record::Record& record) {
    if (const auto* process = record.as<record::Process>()) add_optional_checks(*process);
    give(others_, record);
  }

  // Only for the report of a finding that awaits this launch, or for the frames of a stack.
  void note(const record::Record& record) { findings_.note(record); }

  // No record will follow.
  void finish();

  // Of --check, so far.
  record::Coverage coverage() const;

  const FindingList& findings() const { return findings_; }

 private:
  using List = std::vector<std::unique_ptr<Check>>;

  void add_optional_checks(const record::Process& process);
  void give(const List& checks, const record::Record& record) {
    findings_.note(record);
    for (const std::unique_ptr<Check>& check : checks) check->take(record);
  }

  FindingList findings_;
  List prompt_, others_;
};

}  // namespace kspy::check
