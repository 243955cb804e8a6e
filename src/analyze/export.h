// `kspy export`. Each function writes to stdout, and throws if a log cannot be read.
#pragma once

#include "analyze/filter.h"

namespace kspy::analyze {

// A trace for Perfetto, written as the logs are read.
void print_timeline(const std::vector<std::string>& logs, const LogQueries& queries);

// A picture for Graphviz, which also has the nodes that the chosen launches read from.
void print_dot(const std::vector<std::string>& logs, const LogQueries& queries);

// The document that docs/records.md describes. Only the queries for a process count, and it throws if more
// than one is chosen.
void print_plan(const std::vector<std::string>& logs, const LogQueries& queries);

}  // namespace kspy::analyze
