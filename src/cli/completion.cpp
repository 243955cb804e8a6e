// `kspy completion`: scripts that complete the command line in bash and zsh.
#include <fmt/ranges.h>

#include "base/messages.h"
#include "cli/option_group.h"
#include "cli/outline.h"

namespace kspy::cli {
namespace {

// What each shell offers for a value.
struct Offer {
  std::string bash;
  std::string zsh;
};

Offer offer_for(const Option& option) {
  const std::string choices = CLI::detail::join(option.choices, " ");
  if (!choices.empty()) return {"'" + choices + "'", "(" + choices + ")"};
  if (option.value == "CMD") return {":program", "_normal"};
  if (option.value == "DIR") return {":folders", "_files -/"};
  if (option.value == "PID") return {":processes", "_pids"};
  if (option.value == "FILE" || (option.is_positional() && option.value != "KERNEL"))
    return {":files", "_files"};
  return {":nothing", " "};
}

constexpr const char* kBashFunctions = R"bash(
_kspy_offer() {
  local word=$2 process
  case $1 in
    :nothing) ;;
    :files) compopt -o default ;;
    :folders) compopt -o dirnames ;;
    :processes) for process in /proc/"$word"*; do [[ ${process#/proc/} == *[!0-9]* ]] || COMPREPLY+=("${process#/proc/}"); done ;;
    *) mapfile -t COMPREPLY < <(compgen -W "$1" -- "$word") ;;
  esac
}

# The program's name is word $1. bash-completion, if it is loaded, knows the program's own arguments.
_kspy_program() {
  if declare -F _command_offset >/dev/null; then
    _command_offset "$1"
  elif (($1 == COMP_CWORD)) && [[ ${COMP_WORDS[$1]} != */* ]]; then
    mapfile -t COMPREPLY < <(compgen -c -- "${COMP_WORDS[$1]}")
  else
    compopt -o default
  fi
}

# bash also splits at the likes of = and ::. This joins what no blank parts, up to the word being completed.
_kspy_words() {
  local line=$COMP_LINE index
  for ((index = 0; index <= COMP_CWORD; index++)); do
    if ((index == 0)) || [[ $line == [[:space:]]* ]]; then starts[++last]=$index; fi
    words[last]+=${COMP_WORDS[index]}
    line=${line#*"${COMP_WORDS[index]}"}
  done
}

_kspy() {
  local word=$2 options="" rest=:nothing positionals=() index position=0 awaited='' before
  local words=() starts=() last=-1 redirection='^[0-9&]*[<>]+([^(]|$)'
  local -A values=()
  COMPREPLY=()
  _kspy_words
  if ((last == 1)); then
    _kspy_describe ''
    _kspy_offer "$options" "$word"
    return
  fi
  _kspy_describe "${words[1]-}"
  for ((index = 2; index < last; index++)); do
    before=${words[index]}
    if [[ $awaited ]]; then
      awaited=''
    elif [[ $before =~ $redirection ]]; then
      [[ ${BASH_REMATCH[1]} ]] || awaited=:files
    elif [[ $before == -- ]]; then
      options=''
    elif [[ $options && $before == -?* ]]; then
      # In a run of letters, such as -fo, the first that takes a value takes the rest or the next word.
      while [[ $before == -[!-]?* && ! ${values[${before:0:2}]-} ]]; do before=-${before:2}; done
      awaited=${values[$before]-}
    elif [[ ${positionals[position]-} == :program ]]; then
      _kspy_program "${starts[index]}"
      return
    else
      ((++position))
    fi
  done
  if [[ $awaited ]]; then
    _kspy_offer "$awaited" "$word"
  elif [[ ${words[last]} =~ $redirection ]]; then
    _kspy_offer :files "$word"
  elif [[ $options && ${words[last]} == --*=* ]]; then
    _kspy_offer "${values[${words[last]%%=*}]-:nothing}" "$word"
  elif [[ $options && $word == -* ]]; then
    _kspy_offer "$options" "$word"
  elif [[ ${positionals[position]-} == :program ]]; then
    _kspy_program "${starts[last]}"
  else
    _kspy_offer "${positionals[position]-$rest}" "$word"
  fi
}

complete -F _kspy kspy
)bash";

std::string bash_case(const CLI::App* command) {
  std::vector<std::string> names;
  std::vector<std::string> values;
  std::vector<std::string> positionals;
  std::string rest = ":nothing";
  for (const Option& option : options_of(*command)) {
    if (option.is_positional()) positionals.push_back(offer_for(option).bash);
    if (option.is_positional() && option.repeats) rest = offer_for(option).bash;
    for (const std::string& name : option.names) {
      names.push_back(name);
      if (!option.value.empty()) values.push_back(fmt::format("[{}]={}", name, offer_for(option).bash));
    }
  }
  return fmt::format("    {})\n      options='{}'\n      values=({})\n      positionals=({}) rest={} ;;\n",
                     command->get_name(), fmt::join(names, " "), fmt::join(values, " "),
                     fmt::join(positionals, " "), rest);
}

// For the inside of a single-quoted specification.
std::string zsh_text(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::string_view("[]:\\").find(c) != std::string_view::npos) escaped += '\\';
    escaped += c == '\'' ? R"('\'')" : std::string(1, c);
  }
  return escaped;
}

std::string zsh_case(const CLI::App* command) {
  std::string specifications;
  std::string_view switches = "-s -S";
  for (const Option& option : options_of(*command)) {
    const std::string_view star = option.repeats ? "*" : "";
    const bool is_program = option.value == "CMD";
    const std::string value =
        fmt::format("{}{}:{}", is_program ? ":::" : ":", zsh_text(option.value), offer_for(option).zsh);
    if (option.is_positional()) specifications += fmt::format(" \\\n        '{}{}'", star, value);
    if (is_program) switches = "-s -S -A '-*'";
    for (const std::string& name : option.names) {
      const bool is_flag = option.value.empty();
      const std::string_view joint = name.starts_with("--") ? "=" : "+";
      specifications += fmt::format(" \\\n        '{}{}{}[{}]{}'", star, name, is_flag ? "" : joint,
                                    zsh_text(option.description), is_flag ? "" : value);
    }
  }
  return fmt::format("    {})\n      _arguments {} :{} ;;\n", command->get_name(), switches, specifications);
}

std::string bash_completion(const CLI::App& app) {
  std::string names;
  std::string cases;
  for (const CLI::App* command : commands_of(app)) {
    names += command->get_name() + " ";
    cases += bash_case(command);
  }
  return fmt::format(R"(# Made by kspy completion bash.

_kspy_describe() {{
  case $1 in
    '') options='{}--help --version' ;;
{}  esac
}}
{})",
                     names, cases, kBashFunctions);
}

// For a file on the fpath, or to be sourced.
std::string zsh_completion(const CLI::App& app) {
  std::string names;
  std::string cases;
  for (const CLI::App* command : commands_of(app)) {
    names += fmt::format("      '{}:{}'\n", command->get_name(), zsh_text(command->get_description()));
    cases += zsh_case(command);
  }
  return fmt::format(R"(#compdef kspy
# Made by kspy completion zsh.

_kspy() {{
  if ((CURRENT == 2)); then
    local commands=(
{}      '--help:Describe the commands' '--version:Print the version'
    )
    _describe command commands
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{}  esac
}}

if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _kspy "$@"; else compdef _kspy kspy; fi
)",
                     names, cases);
}

}  // namespace

Command add_completion(CLI::App& app) {
  auto shell = std::make_shared<std::string>();
  CLI::App* parser = app.add_subcommand("completion", "Print the script that completes kspy's command line");
  limit_to(add_argument(parser, "SHELL", *shell, "The shell that is to read it"), "bash|zsh");
  parser->footer("Examples:\n  source <(kspy completion bash)\n  kspy completion zsh > ~/.zfunc/_kspy");
  return plain_command(
      parser, [shell, &app] { write_out(*shell == "bash" ? bash_completion(app) : zsh_completion(app)); });
}

}  // namespace kspy::cli
