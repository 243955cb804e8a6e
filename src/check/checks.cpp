#include "check/checks.h"

namespace kspy::check {

Checks::Checks(LaunchText launch_text) : findings_(std::move(launch_text)) {
  others_.push_back(make_nan_check(findings_));
  others_.push_back(make_stray_write_check(findings_));
  prompt_.push_back(make_fault_check(findings_));
  prompt_.push_back(make_hang_check(findings_));
  prompt_.push_back(make_refusal_check(findings_));
}

// These would cost every other run some time for each launch.
void Checks::add_optional_checks(const record::Process& process) {
  if (std::ranges::count(process.checks, kCheckOption) == 0) return;
  for (const auto make : {make_stale_pointer_check, make_race_check, make_idle_check, make_late_load_check})
    others_.push_back(make(findings_));
}

record::Coverage Checks::coverage() const {
  for (const std::unique_ptr<Check>& check : others_) {
    if (const record::Coverage* coverage = check->coverage()) return *coverage;
  }
  return {};
}

void Checks::finish() {
  for (const List* checks : {&prompt_, &others_}) {
    for (const std::unique_ptr<Check>& check : *checks) check->finish();
  }
}

}  // namespace kspy::check
