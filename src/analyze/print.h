// `kspy print` and `--print`: one short line for each launch, mark, gap and finding.
#pragma once

#include <functional>

#include "analyze/filter.h"

namespace kspy::analyze {

// On stdout, one log after another.
void print_launches(const std::vector<std::string>& paths, const LogQueries& queries, bool shows_all);

// Gives a function that turns a record of the collector into the same line. Many threads may call it at once.
std::function<std::string(const record::Record&)> live_printer();

// For an `unended`, a `waiting` or a `fault` record, without a newline. Empty for any other.
std::string progress_text(const record::Record& record, std::span<const record::NamedValue> constants);

}  // namespace kspy::analyze
