// Splits a command line into words as a shell would, and quotes words for one.
#include "base/shell.h"

#include <algorithm>
#include <cctype>
#include <utility>

namespace kspy {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
constexpr std::string_view kOperators = "&|;<>";

bool is_one_of(char c, std::string_view marks) { return marks.find(c) != std::string_view::npos; }
bool is_at(std::string_view rest, std::string_view marks) {
  return !rest.empty() && is_one_of(rest[0], marks);
}

char take(std::string_view& rest) {
  const char c = rest[0];
  rest.remove_prefix(1);
  return c;
}

// Takes a word, up to a blank or an operator outside quotes. Sets `needs_shell` if only a shell can read it.
std::string take_word(std::string_view& rest, bool& needs_shell) {
  std::string word;
  char quote = '\0';
  while (!rest.empty() && (quote != '\0' || !(is_at(rest, kBlanks) || is_at(rest, kOperators)))) {
    const char c = take(rest);
    const bool can_escape = quote == '\0' ? !rest.empty() : quote == '"' && is_at(rest, "\"\\$`");
    if (quote == '\0' && is_one_of(c, "'\"")) {
      quote = c;
    } else if (quote != '\0' && c == quote) {
      quote = '\0';
    } else if (c == '\\' && can_escape) {
      word += take(rest);
    } else {
      needs_shell |= quote != '\'' && is_one_of(c, "$`");
      word += c;
    }
  }
  needs_shell |= quote != '\0';
  return word;
}

std::string quote_word(const std::string& word) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || is_one_of(c, "_-+=/.,:@%");
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string text = "'";
  for (const char c : word) text += c == '\'' ? "'\\''" : std::string(1, c);
  return text + "'";
}

}  // namespace

std::vector<ShellCommand> split_commands(std::string_view line) {
  std::vector<ShellCommand> commands(1);
  bool needs_shell = false;
  while (!line.empty()) {
    ShellCommand& command = commands.back();
    if (is_at(line, kBlanks)) {
      take(line);
    } else if (is_at(line, "&|;")) {
      take(line);
      if (!command.words.empty()) commands.emplace_back();
    } else if (is_at(line, "<>")) {
      take(line);
      if (is_at(line, ">&")) take(line);
      while (is_at(line, kBlanks)) take(line);
      take_word(line, needs_shell);
    } else {
      std::string word = take_word(line, needs_shell);
      const bool is_descriptor = (word == "1" || word == "2") && is_at(line, ">");
      if (!is_descriptor) command.words.push_back(std::move(word));
      command.needs_shell |= std::exchange(needs_shell, false);
    }
  }
  if (commands.back().words.empty()) commands.pop_back();
  return commands;
}

std::string join_words(const Words& words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + quote_word(word);
  return line;
}

}  // namespace kspy
