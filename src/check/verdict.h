// `kspy check`: the findings of any number of logs, and what was and was not checked.
#pragma once

#include "check/check.h"

namespace kspy::check {

// As exit statuses.
enum class Answer : std::uint8_t { kFine = 0, kWrong = 1, kCannotTell = 3 };

// On stdout. With `as_json`, only the findings go there. Throws if a log cannot be read.
Answer print_verdict(const std::vector<std::string>& paths, bool as_json, const LaunchText& launch_text);

}  // namespace kspy::check
