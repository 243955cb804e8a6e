// Command lines as a POSIX shell reads them. wordexp(3) will not do: it refuses `&&` and braces.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kspy {

using Words = std::vector<std::string>;

struct ShellCommand {
  Words words;               // Without their quotes, and without redirections.
  bool needs_shell = false;  // It has an expansion or an open quote, so the words are not the program's.
};

// The commands that `&&`, `||`, `;` or `|` separate.
std::vector<ShellCommand> split_commands(std::string_view line);

// Quotes only the words that need it.
std::string join_words(const Words& words);

}  // namespace kspy
