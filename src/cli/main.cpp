// Parses the command line, runs one command, and turns what it throws into a message and an exit status.
#include <iostream>

#include "base/messages.h"
#include "binary/kernel_query.h"
#include "cli/command.h"
#include "cli/help.h"

namespace kspy::cli {
namespace {

constexpr const char* kExamples = R"(Examples:
  kspy run --tensors -o log.jsonl python train.py && kspy print log.jsonl
  kspy run --check --locate -o log.jsonl python train.py; kspy check log.jsonl
  kspy run python train.py | jq
  LD_PRELOAD=/path/to/lib/libkspy.so KSPY_OUTPUT=log.jsonl python train.py

kspy COMMAND --help describes a command.)";

// Moves the program's words out of the parser's way, which would read `[a,b]` as a list. Returns
// how many words are kspy's own.
int split_off_program(const Command& command, int argc, char** argv) {
  int own = 2;
  for (; own < argc && argv[own][0] == '-' && argv[own] != std::string_view("--"); ++own) {
    // In a run of letters, such as -fo, the first that takes a value takes the rest or the next word.
    std::string word = argv[own];
    const auto takes_value = [&](const std::string& name) {
      const CLI::Option* option = command.parser->get_option_no_throw(name);
      return option != nullptr && option->get_items_expected_min() > 0;
    };
    while (word.size() > 2 && word[1] != '-' && !takes_value(word.substr(0, 2))) word.erase(1, 1);
    const bool takes_next = takes_value(word) && own + 1 < argc;
    warn_of_misread_option(*command.parser, argv[own], takes_next ? argv[own + 1] : "");
    if (takes_next) ++own;
  }
  const bool has_separator = own < argc && argv[own] == std::string_view("--");
  command.program->assign(argv + own + (has_separator ? 1 : 0), argv + argc);
  return own;
}

void list_choices(const binary::Ambiguity& ambiguity) {
  constexpr std::size_t kMaxListed = 20;
  const std::size_t count = ambiguity.choices.size();
  say("{}", ambiguity.what());
  for (std::size_t index = 0; index < std::min(count, kMaxListed); ++index)
    say("  {}", ambiguity.choices[index]);
  if (count > kMaxListed) say("  and {} more", count - kMaxListed);
}

// In the order of the help.
std::vector<Command> add_commands(CLI::App& app) {
  std::vector<Command> commands;
  const auto add_group = [&](const std::string& title, std::initializer_list<Command> group) {
    for (const Command& command : group) commands.emplace_back(command).parser->group(title);
  };
  add_group("Trace a program", {add_run(app), add_ctl(app), add_debug(app)});
  add_group("Read logs", {add_print(app), add_summary(app), add_check(app), add_diff(app), add_export(app)});
  add_group("See a kernel's code", {add_kernels(app), add_show(app)});
  add_group("Run launches again, from kspy run --capture", {add_replay(app), add_extract(app)});
  add_group("Set up", {add_doctor(app), add_completion(app)});
  add_group("", {add_collect(app), add_man_page(app), add_records(app), add_schema(app)});
  return commands;
}

int dispatch(int argc, char** argv) {
  CLI::App app("kspy: strace for CUDA kernels", "kspy");
  app.formatter_fn(
      [](const CLI::App* command, const auto& /*name*/, auto /*mode*/) { return help_of(*command); });
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", "kspy " KSPY_VERSION)->description("Print the version");
  app.require_subcommand(0, 1);
  const std::vector<Command> commands = add_commands(app);
  app.footer(kExamples);
  // With no command, the help is shown.
  Command chosen{&app, [&] {
                   std::cerr << app.help();
                   return 2;
                 }};
  for (const Command& command : commands) {
    if (argc > 1 && command.parser->get_name() == argv[1]) {
      chosen = command;
    } else {
      // CLI11 checks the variables of every subcommand, used or not, unless that waits for its own parsing.
      command.parser->parse_complete_callback([] {});
    }
  }
  const auto shown = [&](const std::string& message) {
    return chosen.program ? without_secrets(message) : message;
  };
  try {
    app.parse(chosen.program ? split_off_program(chosen, argc, argv) : argc, argv);
    const int status = chosen.run();
    flush_out();
    return status;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    say_text(shown(explain(error, *chosen.parser, {argv + 1, argv + argc})));
  } catch (const binary::Ambiguity& ambiguity) {
    list_choices(ambiguity);
  } catch (const std::bad_alloc&) {
    say_text("out of memory");
  } catch (const std::exception& error) {
    say_text(shown(error.what()));
  }
  return chosen.error_status;
}

}  // namespace
}  // namespace kspy::cli

int main(int argc, char** argv) { return kspy::cli::dispatch(argc, argv); }
