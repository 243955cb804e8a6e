// The subcommands. Each only connects its options to the code that does the work.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "collect/options.h"

namespace kspy::cli {

struct Command {
  CLI::App* parser = nullptr;
  std::function<int()> run;
  int error_status = 2;

  // For a command that runs a program: receives that program's words, which the parser never sees.
  std::shared_ptr<std::vector<std::string>> program = nullptr;
};

// For a command that exits 0 unless it throws.
inline Command plain_command(CLI::App* parser, const std::function<void()>& run) {
  return {parser, [run] {
            run();
            return 0;
          }};
}

// A subcommand with no group stays out of the help.
inline CLI::App* add_hidden(CLI::App& app, const std::string& name) {
  return app.add_subcommand(name)->group("");
}

// A positional argument that must be given.
template <typename Value>
CLI::Option* add_argument(CLI::App* parser, const std::string& name, Value& value, const std::string& help) {
  return parser->add_option(name, value, help)->required()->type_name("");
}

// Each can also be given as a variable: --max-size as KSPY_MAX_SIZE.
void add_trace_options(CLI::App& parser, collect::TraceOptions& options);
// The few of them that `kspy debug` has.
void add_debug_selection(CLI::App& parser, collect::TraceOptions& options);

// For an error that may quote the traced program's command.
std::string without_secrets(std::string_view text);

Command add_run(CLI::App& app);
Command add_collect(CLI::App& app);
Command add_ctl(CLI::App& app);
Command add_print(CLI::App& app);
Command add_summary(CLI::App& app);
Command add_check(CLI::App& app);
Command add_kernels(CLI::App& app);
Command add_show(CLI::App& app);
Command add_debug(CLI::App& app);
Command add_diff(CLI::App& app);
Command add_replay(CLI::App& app);
Command add_extract(CLI::App& app);
Command add_export(CLI::App& app);
Command add_doctor(CLI::App& app);
Command add_completion(CLI::App& app);
Command add_man_page(CLI::App& app);
Command add_records(CLI::App& app);
Command add_schema(CLI::App& app);

}  // namespace kspy::cli
