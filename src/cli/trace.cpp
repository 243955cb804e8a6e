// The commands that start a trace, steer one, or say whether this machine can make one.
#include "analyze/launch_text.h"
#include "analyze/print.h"
#include "analyze/summary.h"
#include "base/messages.h"
#include "base/subprocess.h"
#include "cli/help.h"
#include "cli/option_group.h"
#include "launcher/launcher.h"
#include "log/secrets.h"

namespace kspy::cli {
namespace {

// The collector shows its own records under --print, in findings and in its final report.
void settle(collect::TraceOptions& options) {
  options.settle();
  options.readers = {analyze::live_printer(), analyze::progress_text, analyze::short_summary,
                     analyze::launch_text};
}

// The option is only for the help: split_off_program fills the result.
std::shared_ptr<std::vector<std::string>> add_program(CLI::App* parser) {
  parser->add_option("CMD")
      ->description("The program and its arguments. kspy's options end at its name")
      ->expected(1, -1);
  return std::make_shared<std::vector<std::string>>();
}

}  // namespace

std::string without_secrets(std::string_view text) {
  // The colon of "/etc/passwd: Permission denied" gives nothing a value.
  const std::size_t colon = std::min(text.rfind(": "), text.size());
  return log::mask_secrets_in(text.substr(0, colon)) + log::mask_secrets_in(text.substr(colon));
}

Command add_run(CLI::App& app) {
  auto options = std::make_shared<collect::TraceOptions>();
  CLI::App* parser = app.add_subcommand("run", "Record the kernel launches of a program and its descendants");
  add_trace_options(*parser, *options);
  const auto program = add_program(parser);
  parser->footer(
      "With no -o, records go to stdout if it is a pipe or a file, and the program's own stdout moves to "
      "stderr. "
      "At a terminal, or if stdout is also stderr (nohup, sbatch, 2>&1), they go to a new kspy-*.jsonl.\n\n"
      R"(Each option is also a variable: --max-size is KSPY_MAX_SIZE, and a flag takes 1.

Examples:
  kspy run python train.py | jq .label
  kspy run --tensors --time -o log.jsonl.zst python train.py
  kspy run --kernel 'axpy<float>' --count 10 --kill ./app
  kspy run --locate --last 1000 -o crash.jsonl python train.py
  kspy run --check-finite -o log.jsonl python train.py
  kspy run --gemm --values matrices -o log.jsonl python train.py
  kspy run --capture norm --kernel rmsnorm --count 1 python train.py)");
  const auto run = [=] {
    warn_of_mistyped_variables(*parser);
    settle(*options);
    // kspy.trace() looks for this variable, since it must not pause a run that was to be recorded whole.
    options->paused ? setenv("KSPY_PAUSED", "1", 1) : unsetenv("KSPY_PAUSED");
    if (program->empty())
      throw std::invalid_argument("run needs a program to trace, as in: kspy run python train.py");
    warn_of_late_option(*parser, *program, false);
    try {
      const int status = launcher::run_traced(*options, *program);
      // It is how argparse and most other parsers end for an option that they do not know.
      if (status == 2) warn_of_late_option(*parser, *program, true);
      return status;
    } catch (const CannotRun& error) {
      say_text(without_secrets(error.what()) + log::mask_secrets_in(advice_on_program(program->front())));
      return error.exit_status();
    }
  };
  return {parser, run, 125, program};
}

// libkspy.so starts it under a bare preload.
Command add_collect(CLI::App& app) {
  auto options = std::make_shared<collect::TraceOptions>();
  CLI::App* parser = add_hidden(app, "collect");
  // First, since the variables that follow may name files relative to that folder.
  const auto change_folder = [](const std::string& path) { std::ignore = chdir(path.c_str()); };
  parser->add_option_function<std::string>("--directory", change_folder)->required();
  add_trace_options(*parser, *options);
  const CLI::Option* keep_existing = parser->add_flag("--keep-existing");
  return plain_command(parser, [=] {
    warn_of_mistyped_variables(*parser);
    settle(*options);
    if (*keep_existing) options->force = false;
    launcher::collect_preloaded(*options);
  });
}

Command add_ctl(CLI::App& app) {
  static const std::map<std::string, wire::Purpose> actions = {{"pause", wire::Purpose::kPause},
                                                               {"resume", wire::Purpose::kResume},
                                                               {"dump", wire::Purpose::kDump},
                                                               {"where", wire::Purpose::kWhere}};
  auto pid = std::make_shared<pid_t>();
  auto action = std::make_shared<std::string>();
  CLI::App* parser =
      app.add_subcommand("ctl", "Pause, resume or dump a running trace, or ask where its GPU is");
  check_with(add_argument(parser, "PID", *pid, "The process id of kspy run, or of a traced process"),
             [](const std::string& text) {
               if (actions.contains(text))
                 throw std::invalid_argument("it comes first, as in: kspy ctl 1234 " + text);
               whole_number(text, 1, INT_MAX);
             });
  limit_to(
      add_argument(parser, "ACTION", *action,
                   "pause or resume the recording, dump what --last has kept, or print where each stream is"),
      "pause|resume|dump|where");
  parser->footer(R"(Examples:
  kspy ctl 1234 dump

To trace ten seconds of a server:
  kspy run --paused -o log.jsonl python serve.py &
  kspy ctl $! resume; sleep 10; kspy ctl $! pause

To see where a job hangs:
  kspy run --locate --last 1000 -o log.jsonl python train.py &
  kspy ctl $! where)");
  return plain_command(parser, [=] { launcher::steer_trace(*pid, actions.at(*action)); });
}

Command add_debug(CLI::App& app) {
  auto options = std::make_shared<collect::TraceOptions>();
  auto request = std::make_shared<launcher::DebugRequest>();
  CLI::App* parser = app.add_subcommand("debug", "Stop inside a kernel in cuda-gdb");
  add_debug_selection(*parser, *options);
  parser->add_option("--ex", request->commands, "A debugger command to run once it has stopped. Repeatable")
      ->type_name("COMMAND")
      ->allow_extra_args(false);
  parser->add_flag("--batch", request->is_batch, "Quit after those commands");
  const auto program = add_program(parser);
  parser->footer(R"(What NVRTC compiles gets -G, so that its source and variables can be seen.

Examples:
  kspy debug --kernel clamp_rows python clamp.py
  kspy debug --kernel 'axpy<float>' --skip 9 --batch --ex 'info args' ./app)");
  const auto run = [=] {
    if (program->empty())
      throw std::invalid_argument("debug needs a program, as in: kspy debug --kernel axpy ./app");
    return launcher::run_debugger(*options, *program, *request);
  };
  return {parser, run, 2, program};
}

Command add_doctor(CLI::App& app) {
  CLI::App* parser =
      app.add_subcommand("doctor", "Say what this machine supports, and how to get what is missing");
  const CLI::Option* json = parser->add_flag("--json")->description("Print JSON Lines");
  parser->footer("Example:\n  kspy doctor --json | jq 'select(.ok | not)'");
  return plain_command(parser, [=] { launcher::print_diagnosis(json->count() > 0); });
}

}  // namespace kspy::cli
