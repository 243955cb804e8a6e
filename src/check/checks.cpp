#include "check/checks.h"

namespace kspy::check {

Checks::Checks(LaunchText launch_text) : findings_(std::move(launch_text)) {
  others_.push_back(make_nan_check(findings_));
  others_.push_back(make_stray_write_check(findings_));
  prompt_.push_back(make_fault_check(findings_));
  prompt_.push_back(make_hang_check(findings_));
  prompt_.push_back(make_refusal_check(findings_));
}

void Checks::finish() {
  for (const List* checks : {&prompt_, &others_}) {
    for (const std::unique_ptr<Check>& check : *checks) check->finish();
  }
}

}  // namespace kspy::check
