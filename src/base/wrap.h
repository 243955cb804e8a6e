// Sentences that must fit a terminal.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace kspy {

// Breaks lines at spaces, where it can.
inline std::string wrapped(std::string_view text, std::size_t room) {
  std::string lines;
  while (text.size() > room) {
    const std::size_t space = std::min(text.rfind(' ', room), text.find(' ', room));
    if (space == std::string_view::npos) break;
    lines.append(text.substr(0, space)).push_back('\n');
    text.remove_prefix(space + 1);
  }
  return lines.append(text) + '\n';
}

}  // namespace kspy
