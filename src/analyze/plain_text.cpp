#include "analyze/plain_text.h"

#include "analyze/output.h"
#include "log/text.h"

namespace kspy::analyze {

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    lines.push_back(line.substr(0, line.size() - (line.ends_with('\r') ? 1 : 0)));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

std::string printable_line(std::string_view line) {
  std::string safe;
  for (std::size_t tab = line.find('\t'); tab != std::string_view::npos; tab = line.find('\t')) {
    safe += log::printable(line.substr(0, tab)) + '\t';
    line.remove_prefix(tab + 1);
  }
  return safe + log::printable(line);
}

void write_lines(std::string_view text) {
  for (const std::string_view line : split_lines(text)) write_out(printable_line(line) + '\n');
}

}  // namespace kspy::analyze
