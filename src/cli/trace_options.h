// The options of a trace, which `kspy run` and a bare preload share.
#pragma once

#include <CLI/CLI.hpp>

#include "collect/options.h"

namespace kspy::cli {

// Each can also be given as a variable: --max-size as KSPY_MAX_SIZE.
void add_trace_options(CLI::App& parser, collect::TraceOptions& options);

// The few of them that `kspy debug` has.
void add_debug_selection(CLI::App& parser, collect::TraceOptions& options);

}  // namespace kspy::cli
