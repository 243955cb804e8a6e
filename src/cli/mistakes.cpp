// Says what is wrong with a command line, and what its user may have meant.
#include <elf.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <fstream>

#include "base/messages.h"
#include "base/shell.h"
#include "base/subprocess.h"
#include "base/suggestions.h"
#include "base/text.h"
#include "cli/help.h"
#include "cli/outline.h"

namespace kspy::cli {
namespace {

// A user guesses an option by the bug. By its letters, --check-nan is nearest to --check, which finds no NaN.
constexpr auto kOptionsByBug =
    std::to_array<std::pair<const char*, const char*>>({{"nan", "--check-finite"},
                                                        {"-hang", "--locate"},
                                                        {"-fault", "--locate"},
                                                        {"-crash", "--locate"},
                                                        {"-race", "--check"},
                                                        {"-oob", "--check-bounds"},
                                                        {"-bounds", "--check-bounds"}});

template <typename Kind>
bool is_a(const CLI::ParseError& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

bool is_dashed(std::string_view word) { return word.size() > 1 && word[0] == '-' && word != "--"; }

// Without its value, which may be a secret.
std::string option_in(const std::string& word) { return word.substr(0, word.find('=')); }

bool has_option(const CLI::App& command, const std::string& name) {
  return is_dashed(name) && command.get_option_no_throw(name) != nullptr;
}

SeenNames long_options_of(const CLI::App& command) {
  SeenNames names;
  for (const Option& option : options_of(command)) {
    if (!option.is_positional()) names.add(option.names.back());
  }
  return names;
}

std::vector<std::string> commands_with(const CLI::App& app, const std::string& option) {
  std::vector<std::string> names;
  for (const CLI::App* command : commands_of(app)) {
    if (has_option(*command, option)) names.push_back(command->get_name());
  }
  return names;
}

std::string see_help(const CLI::App& command) {
  if (command.get_parent() == nullptr) return ". See kspy --help";
  // The hidden command that takes variables has those of run.
  return fmt::format(". See kspy {} --help", command.get_group().empty() ? "run" : command.get_name());
}

// The first in its help that begins with the command.
std::string example_of(const CLI::App& command) {
  const std::string notes = command.get_footer();
  for (const std::string_view line : split_lines(notes)) {
    if (line.starts_with("  kspy " + command.get_name())) return fmt::format(", as in: {}", line.substr(2));
  }
  return see_help(command);
}

bool can_run(const std::string& name) try { return !find_program(name).empty(); } catch (const CannotRun&) {
  return false;
}

std::string explain_no_command(const CLI::App& app, std::span<char* const> words) {
  const std::string word = option_in(words[0]);
  SeenNames names = long_options_of(app);
  for (const CLI::App* command : commands_of(app)) names.add(command->get_name());
  if (const auto commands = commands_with(app, word); !commands.empty())
    return fmt::format("{0} comes after the command, as in: kspy {1} {0} ...", word, commands.front());
  const std::string complaint = fmt::format("'{}' is not a command", word);
  const auto is_next = [&](const CLI::App* command) { return command->get_name() == words[1]; };
  if (word == "help" && words.size() > 1 && std::ranges::any_of(commands_of(app), is_next))
    return fmt::format("{}. Did you mean kspy {} --help?", complaint, words[1]);
  std::error_code ignored;
  if (can_run(word)) {
    const std::string near = names.did_you_mean(word);
    return fmt::format("{}{} To trace that program: kspy run {}{}", complaint, near.empty() ? "." : near,
                       join_words({word}), words.size() > 1 ? " ..." : "");
  }
  if (word.find(".jsonl") != std::string::npos || std::filesystem::exists(word + "/log.jsonl", ignored))
    return fmt::format("{}. To read that log: kspy print {}", complaint, join_words({word}));
  const std::string near = names.did_you_mean(word);
  if ((near.empty() || word.starts_with("check-")) && has_option(*app.get_subcommand("run"), "--" + word))
    return fmt::format("{}. Did you mean kspy run --{} ...?", complaint, word);
  if (!near.empty()) return complaint + near;
  for (const Option& option : options_of(*app.get_subcommand("ctl"))) {
    if (std::ranges::count(option.choices, word) > 0)
      return fmt::format("{}. Did you mean kspy ctl PID {}?", complaint, word);
  }
  return complaint + see_help(app);
}

std::string explain_unknown_option(const CLI::App& command, const std::string& name) {
  const std::string complaint = fmt::format("{} has no option {}", command.get_name(), name);
  for (const auto& [bug, option] : kOptionsByBug) {
    if (name.find(bug) != std::string::npos && has_option(command, option))
      return fmt::format("{}. Did you mean {}?", complaint, option);
  }
  if (const std::string near = long_options_of(command).did_you_mean(name); !near.empty())
    return complaint + near;
  if (name == "-o" || name == "--output") return complaint + ". It writes to stdout, so add > FILE";
  const std::vector<std::string> others = commands_with(*command.get_parent(), name);
  if (others.empty()) return complaint + see_help(command);
  return fmt::format("{}, which is for kspy {}{}", complaint, fmt::join(others, ", "), see_help(command));
}

std::string explain_missing(const CLI::App& command) {
  for (const CLI::Option* option : command.get_options()) {
    if (!option->get_required() || option->count() > 0) continue;
    const Option missing = outline_of(*option);
    const std::string choices =
        missing.choices.empty() ? "" : fmt::format(" ({})", fmt::join(missing.choices, ", "));
    return fmt::format("{} needs {}{}{}", command.get_name(), option->get_name(), choices,
                       example_of(command));
  }
  return "";
}

// CLI11 names the option before a colon.
std::string explain_count(const CLI::App& command, const std::string& message) {
  const CLI::Option* option = command.get_option_no_throw(message.substr(0, message.find(':')));
  if (option == nullptr) return "";
  if (message.ends_with("missing"))
    return fmt::format("{0} needs a value: {0} {1}", option->get_name(), outline_of(*option).value);
  return option->count() > 1 ? option->get_name() + " takes one value, so give it only once" : "";
}

}  // namespace

std::string explain(const CLI::ParseError& error, const CLI::App& command, std::span<char* const> words) {
  if (command.get_parent() == nullptr && !has_option(command, option_in(words[0])))
    return explain_no_command(command, words);
  // An unknown option comes first, since it is why another seems to be missing or a word too many.
  std::vector<std::string> left = command.remaining();
  const auto unknown = std::ranges::find_if(left, is_dashed);
  if (unknown != left.end() && command.get_parent() != nullptr)
    return explain_unknown_option(command, option_in(*unknown));
  std::erase(left, "--");
  std::string message;
  if (is_a<CLI::RequiredError>(error)) message = explain_missing(command);
  if (is_a<CLI::ArgumentMismatch>(error)) message = explain_count(command, error.what());
  if (is_a<CLI::ExtrasError>(error) && !left.empty())
    message = fmt::format("'{}' is one argument too many. Usage: {}", left.front(), usage_of(command));
  if (!message.empty()) return message;
  message = error.what();
  if (is_a<CLI::ExcludesError>(error)) return message + ". Give one of them";
  return message.ends_with('?') ? message : message + see_help(command);
}

std::string advice_on_program(const std::string& name) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(name, ignored)) {
    if (name.ends_with(".py"))
      return ". For a script, name its interpreter: kspy run python " + join_words({name});
    if (access(name.c_str(), X_OK) != 0) return ". There is a file of that name, but it is not executable";
    return name.find('/') == std::string::npos ? ". Did you mean " + join_words({"./" + name}) + "?" : "";
  }
  if (name.find('=') < name.find('/'))
    return ". Set a variable before kspy, as in: NAME=VALUE kspy run ./app";
  if (name.find(' ') < name.find('/'))
    return ". Give the program and its arguments as separate words, without quotes";
  return name.find('/') == std::string::npos ? ". It is not on the PATH" : "";
}

void refuse_program_as_log(const std::string& name) {
  // On some file systems a log is executable too.
  std::error_code ignored;
  const bool is_file_here = name.find('/') == std::string::npos && std::filesystem::exists(name, ignored);
  if (is_file_here || !can_run(name) || !std::filesystem::is_regular_file(find_program(name), ignored))
    return;
  const int first = std::ifstream(find_program(name)).get();
  if (first != ELFMAG0 && first != '#') return;
  throw std::runtime_error(
      fmt::format("{0} is a program, and kspy check reads logs. First make one, as in: "
                  "kspy run --check --locate -o log.jsonl {0} ...",
                  join_words({name})));
}

// One that is near no name is left alone: other scripts may have their own.
void warn_of_mistyped_variables(const CLI::App& command) {
  std::set<std::string> known = {"KSPY_PATIENCE"};
  for (const Option& option : options_of(command)) known.insert(option.variable);
  SeenNames names;
  for (const std::string& name : known) names.add(name);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name = option_in(*entry);
    if (!name.starts_with("KSPY_") || known.contains(name)) continue;
    if (const std::string near = names.did_you_mean(name); !near.empty())
      say("{} is ignored, since kspy has no such variable{}", name, near);
  }
}

void warn_of_misread_option(const CLI::App& command, const std::string& word, const std::string& next) {
  if (word.size() > 2 && has_option(command, word.substr(0, 2)) && has_option(command, "-" + word))
    say("{0} is read as {1} and more, since it has one dash. Did you mean -{0}?", word, word.substr(0, 2));
  if (has_option(command, next)) say("{} needs a value, so it takes {} as that", word, next);
}

void warn_of_late_option(const CLI::App& command, const std::vector<std::string>& program, bool was_refused) {
  for (const std::string& word : std::span(program).subspan(1)) {
    const std::string name = option_in(word);
    const bool is_check = name.starts_with("--check-") || name == "--locate";
    if (is_check == was_refused || name == "-h" || name == "--help" || !has_option(command, name)) continue;
    say("{0} comes after the program's name, so it is the program's option. If it is meant for kspy, put it "
        "first: kspy {1} {0} ...",
        name, command.get_name());
    return;
  }
}

}  // namespace kspy::cli
