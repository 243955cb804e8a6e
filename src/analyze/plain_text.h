// Text from files and logs, made safe to print.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kspy::analyze {

// Without their LF or CRLF.
std::vector<std::string_view> split_lines(std::string_view text);

// As log::printable, but tabs stay.
std::string printable_line(std::string_view line);

// Lines end in LF.
void write_lines(std::string_view text);

}  // namespace kspy::analyze
