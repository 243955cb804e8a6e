#include "collect/kernels/declaration.h"

#include <algorithm>
#include <set>

#include "binary/kernel_name.h"

namespace kspy::collect {
namespace {

using binary::is_among;
using SourceTokens = std::span<const std::string_view>;

std::string without_comments(std::string_view source) {
  std::string code;
  for (std::size_t at = 0; at < source.size();) {
    const bool is_line = source.substr(at).starts_with("//");
    if (!is_line && !source.substr(at).starts_with("/*")) {
      code += source[at++];
      continue;
    }
    const std::string_view end = is_line ? "\n" : "*/";
    at = std::min(source.find(end, at + 2), source.size()) + end.size();
    code += ' ';
  }
  return code;
}

// It is passed by value, but its const marks an input, as a pointer's does.
bool is_cupy_array(SourceTokens tokens) { return is_among("CArray", tokens); }

DeclaredParam read_declared(SourceTokens tokens, const std::set<std::string_view>& macros) {
  std::vector<std::string_view> words;
  const bool leads_to_data = is_among("*", tokens) || is_cupy_array(tokens);
  for (const std::string_view token : tokens) {
    if (token == "=") break;
    const bool is_about_copy =
        token == "const" && (!leads_to_data || (!words.empty() && words.back() == "*"));
    if (!is_about_copy && !is_among(token, {"__restrict__", "__restrict", "__grid_constant__", "volatile"}))
      words.push_back(token);
  }
  if (words.empty() || is_among(words.back(), {"]", ")"})) return {};
  DeclaredParam param;
  if (words.size() > 1 && binary::is_word(words.back()[0]) &&
      !is_among(words.back(), {"char", "short", "int", "long", "double"})) {
    param.name = words.back();
    words.pop_back();
  }
  for (const std::string_view word : words) {
    if (macros.contains(word)) return {"", param.name};
    const char last = param.type.empty() ? ' ' : param.type.back();
    if (last == ',' || (binary::is_word(last) && binary::is_word(word[0]))) param.type += ' ';
    param.type += word;
  }
  return param;
}

// `tokens` begin behind the opening parenthesis.
std::vector<DeclaredParam> read_declared_list(SourceTokens tokens, const std::set<std::string_view>& macros) {
  std::vector<DeclaredParam> params;
  std::size_t depth = 0, start = 0;
  for (std::size_t at = 0; at < tokens.size() && !is_among(tokens[at], {"#", ";", "{"}); ++at) {
    if (depth == 0 && is_among(tokens[at], {",", ")"})) {
      params.push_back(read_declared(tokens.subspan(start, at - start), macros));
      if (tokens[at] == ")") return params;
      start = at + 1;
    }
    if (is_among(tokens[at], {"(", "<"})) ++depth;
    if (is_among(tokens[at], {")", ">"}) && depth > 0) --depth;
  }
  return {};
}

}  // namespace

std::vector<DeclaredParam> declared_params(std::string_view source, std::string_view kernel) {
  constexpr std::size_t kMaxSourceBytes = std::size_t{4} << 20;
  if (source.size() > kMaxSourceBytes) return {};
  const std::string code = without_comments(source);
  const std::vector<std::string_view> tokens = binary::essential_tokens(code);
  std::set<std::string_view> macros;
  std::vector<DeclaredParam> found;
  bool is_in_kernels_head = false;
  for (std::size_t at = 0; at + 1 < tokens.size(); ++at) {
    if (tokens[at] == "define") macros.insert(tokens[at + 1]);
    if (is_among(tokens[at], {"__global__", ";", "{"})) is_in_kernels_head = tokens[at] == "__global__";
    if (!is_in_kernels_head || tokens[at] != kernel || tokens[at + 1] != "(") continue;
    std::vector<DeclaredParam> params = read_declared_list(SourceTokens(tokens).subspan(at + 2), macros);
    if (params.empty() || (!found.empty() && params != found)) return {};
    found = std::move(params);
    // The list has been read, so the search stays linear.
    while (at + 2 < tokens.size() && !is_among(tokens[at + 1], {";", "{"})) ++at;
  }
  return found;
}

}  // namespace kspy::collect
