// Matches C++ spellings against patterns, and fills their holes in.
#include <cctype>

#include "binary/kernel_name.h"
#include "decode/layouts.h"

namespace kspy::decode {
namespace {

constexpr std::string_view kAnything = "$...";

class Matcher {
 public:
  explicit Matcher(const Spelling& spelling) : spelling_(spelling) {}

  Variables variables;

  bool match(std::span<const std::string> pattern, std::size_t at) {
    const std::vector<std::string_view>& tokens = spelling_.tokens;
    for (; !pattern.empty() && pattern[0][0] != '$'; pattern = pattern.subspan(1), ++at) {
      if (at == tokens.size() || tokens[at] != pattern[0]) return false;
    }
    if (pattern.empty()) return at == tokens.size();
    const bool is_anything = pattern[0] == kAnything;
    int depth = 0;
    for (std::size_t end = at; steps_-- > 0; ++end) {
      if (depth == 0 && (end > at || is_anything) && match(pattern.subspan(1), end))
        return bind(pattern[0], at, end);
      if (end == tokens.size()) break;
      if (std::string_view("<({[").find(tokens[end][0]) != std::string_view::npos) ++depth;
      if (std::string_view(">)}]").find(tokens[end][0]) != std::string_view::npos) --depth;
      if (depth < 0 || (depth == 0 && tokens[end] == "," && !is_anything)) break;
    }
    return false;
  }

 private:
  bool bind(const std::string& variable, std::size_t begin, std::size_t end) {
    if (variable == kAnything || variable == "$_") return true;
    const std::vector<std::string_view>& tokens = spelling_.tokens;
    const char* value_end = end < tokens.size() ? tokens[end].begin() : spelling_.text.end();
    const std::string_view value = binary::trim({tokens[begin].begin(), value_end});
    return variables.emplace(variable.substr(1), value).first->second == value;
  }

  const Spelling& spelling_;
  int steps_ = 200'000;  // Several holes in a row could otherwise take for ever.
};

}  // namespace

Spelling::Spelling(std::string_view whole) : text(whole), tokens(binary::essential_tokens(whole)) {}

TypePattern::TypePattern(std::string_view text) {
  for (const std::string_view token : binary::essential_tokens(text)) {
    const bool continues_hole =
        !tokens_.empty() && (tokens_.back() == "$" || (token == "." && tokens_.back() != kAnything &&
                                                       kAnything.starts_with(tokens_.back())));
    if (!continues_hole) tokens_.emplace_back();
    tokens_.back() += token;
  }
}

std::optional<Variables> TypePattern::match(const Spelling& spelling) const {
  Matcher matcher(spelling);
  return matcher.match(tokens_, 0) ? std::optional(std::move(matcher.variables)) : std::nullopt;
}

std::string substitute(std::string_view text, const Variables& variables) {
  // A type that names itself with many holes would grow by that factor at each level.
  constexpr std::size_t kMaxFilledBytes = std::size_t{2} << 20;
  std::string result;
  for (std::size_t hole = 0;
       result.size() < kMaxFilledBytes && (hole = text.find('$')) != std::string_view::npos;) {
    const auto* end = std::find_if_not(text.begin() + hole + 1, text.end(),
                                       [](unsigned char c) { return std::isalnum(c) != 0; });
    const auto value = variables.find(std::string_view(text.begin() + hole + 1, end));
    result.append(value != variables.end() ? std::string(text.substr(0, hole)) + value->second
                                           : std::string(text.begin(), end));
    text = {end, text.end()};
  }
  return result.append(text);
}

}  // namespace kspy::decode
