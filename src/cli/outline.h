// The command line as the parser has it. The help, the man page and the completions are made from this, and
// cannot drift.
#pragma once

#include <CLI/CLI.hpp>

namespace kspy::cli {

struct Option {
  std::vector<std::string> names;  // With their dashes. A positional argument has none.
  std::string value;               // Such as FILE. Empty for a flag.
  std::vector<std::string> choices;
  std::string description;
  std::string group;
  std::string variable;
  bool is_required = false;
  bool repeats = false;

  bool is_positional() const { return names.empty(); }
};

inline Option outline_of(const CLI::Option& option) {
  Option outline{.description = option.get_description(),
                 .group = CLI::detail::to_lower(option.get_group()) == "options" ? "" : option.get_group(),
                 .variable = option.get_envname(),
                 .is_required = option.get_required() || option.get_name() == "CMD",
                 .repeats = option.get_items_expected_max() > 1 ||
                            option.get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll};
  for (const std::string& name : option.get_snames()) outline.names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) outline.names.push_back("--" + name);
  if (!outline.is_positional() && option.get_items_expected_min() == 0) return outline;
  const std::string type = option.get_type_name();
  if (type.find('|') != std::string::npos) outline.choices = CLI::detail::split(type, '|');
  outline.value = outline.is_positional() ? option.get_name() : type;
  if (outline.value.empty()) outline.value = "VALUE";
  return outline;
}

inline std::vector<const CLI::App*> commands_of(const CLI::App& app) {
  return app.get_subcommands([](const CLI::App* command) { return !command->get_group().empty(); });
}

inline std::vector<Option> options_of(const CLI::App& command) {
  std::vector<Option> options;
  for (const CLI::Option* option : command.get_options()) options.push_back(outline_of(*option));
  return options;
}

// In the order of their first use, after the one that has no title.
inline std::vector<std::string> groups_of(const CLI::App& command) {
  std::vector<std::string> groups = {""};
  for (const Option& option : options_of(command)) {
    if (std::ranges::count(groups, option.group) == 0) groups.push_back(option.group);
  }
  return groups;
}

// What follows [OPTIONS] in a usage line, with each option as `spell` gives it.
inline std::string arguments_of(const CLI::App& command, std::string (*spell)(const Option&)) {
  std::string required;
  std::string positionals;
  for (const Option& option : options_of(command)) {
    const std::string word = spell(option) + (option.is_positional() && option.repeats ? "..." : "");
    if (option.is_positional()) {
      positionals += option.is_required ? " " + word : " [" + word + "]";
    } else if (option.is_required) {
      required += " " + word;
    }
  }
  return required + positionals;
}

}  // namespace kspy::cli
