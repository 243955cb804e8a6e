#include "analyze/builds/options_file.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "binary/mapped_file.h"

namespace kspy::analyze {
namespace {

// Not as a shell does it: a single quote is a plain character, and a backslash escapes anything anywhere.
Words split_words(std::string_view text) {
  Words words;
  bool is_between_words = true;
  bool is_quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (!is_quoted && std::isspace(static_cast<unsigned char>(text[at])) != 0) {
      is_between_words = true;
      continue;
    }
    if (std::exchange(is_between_words, false)) words.emplace_back();
    if (text[at] == '"') {
      is_quoted = !is_quoted;
    } else {
      words.back() += text[text[at] == '\\' && at + 1 < text.size() ? ++at : at];
    }
  }
  return words;
}

// nvcc unquotes a file's words a second time. On its command line, such a quote would stay.
std::string without_bare_quotes(const std::string& word) {
  std::string kept;
  bool is_escaped = false;
  for (const char c : word) {
    if (c != '"' || is_escaped) kept += c;
    is_escaped = c == '\\' && !is_escaped;
  }
  return kept;
}

}  // namespace

Words read_options_file(const std::filesystem::path& path) {
  if (!std::filesystem::is_regular_file(path)) {
    throw std::runtime_error("the options file " + path.native() +
                             " does not exist. Ninja keeps one only under -d keeprsp");
  }
  Words words = split_words(binary::as_text(binary::MappedFile(path).bytes()));
  std::ranges::transform(words, words.begin(), without_bare_quotes);
  return words;
}

}  // namespace kspy::analyze
