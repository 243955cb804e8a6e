// How the options of a trace and the filters of the readers are parsed.
#pragma once

#include <charconv>

#include "base/messages.h"
#include "base/suggestions.h"
#include "cli/command.h"
#include "decode/compare.h"
#include "wire/settings.h"

namespace kspy::cli {

constexpr const char* kFilterGroup = "Which launches";

// CLI11 would read -1 as a huge number and 010 as 8, and its newer versions pass over a bad variable in
// silence.
inline std::uint64_t whole_number(const std::string& text, std::uint64_t least,
                                  std::uint64_t most = INT64_MAX) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && *end == '\0' && number >= least && number <= most) return number;
  throw std::invalid_argument(fmt::format("'{}' is not a whole number from {}{}", text, least,
                                          most < INT64_MAX ? fmt::format(" to {}", most) : " up"));
}

inline std::uint64_t byte_size(const std::string& text) {
  const std::string complaint = "'" + text + "' is not a size from 1kB up, such as 500MB or 2GiB";
  std::string bytes = text;
  try {
    if (!text.starts_with('-') && CLI::AsSizeValue(true)(bytes).empty()) return whole_number(bytes, 1000);
  } catch (const std::exception&) {
    throw std::invalid_argument(complaint);
  }
  throw std::invalid_argument(complaint);
}

// `choices` is such as "bash|zsh". Returns which of them the text is.
inline std::size_t one_of(const std::string& text, const std::string& choices) {
  std::vector<std::string> words = CLI::detail::split(choices, '|');
  const auto found = std::ranges::find(words, text);
  if (found != words.end()) return static_cast<std::size_t>(found - words.begin());
  SeenNames names;
  for (const std::string& word : words) names.add(word);
  const std::string last = words.back();
  words.pop_back();
  throw std::invalid_argument(fmt::format("'{}' is not {} or {}{}", text, CLI::detail::join(words, ", "),
                                          last, names.did_you_mean(text)));
}

// For an option that CLI11 stores by itself. `check` throws std::invalid_argument.
inline CLI::Option* check_with(CLI::Option* option, const std::function<void(const std::string&)>& check) {
  return option->check([check](const std::string& text) -> std::string {
    try {
      check(text);
      return "";
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
  });
}

inline void limit_to(CLI::Option* option, const std::string& choices) {
  check_with(option, [choices](const std::string& text) { one_of(text, choices); })->type_name(choices);
}

inline std::string variable_for(const std::string& long_name) {
  std::string variable = "KSPY_" + long_name;
  for (char& c : variable) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return variable;
}

// Adds options under one heading of the help.
struct OptionGroup {
  using Take = std::function<void(const std::string&)>;  // Throws std::invalid_argument.

  CLI::App& parser;
  std::string title;
  bool has_variables = true;

  // An error names the option, and its variable too if that is set.
  CLI::Option* parsed(const std::string& names, const char* type, const Take& take, const char* help) const {
    const auto take_all = [=, has_variables = has_variables](const CLI::results_t& texts) {
      try {
        std::ranges::for_each(texts, take);
      } catch (const std::invalid_argument& error) {
        const std::string name = names.substr(names.find("--"));
        const std::string variable = variable_for(name.substr(2));
        const bool is_set = has_variables && std::getenv(variable.c_str()) != nullptr;
        throw CLI::ValidationError(is_set ? name + " or " + variable : name, error.what());
      }
      return true;
    };
    return parser.add_option(names, take_all, help)->type_name(type)->group(title);
  }

  // CLI11's own flags take other words for yes and no than libkspy.so and the Python module would.
  void flag(const char* names, bool& value, const char* help) const {
    const auto take = [&value](const std::string& text) {
      const std::optional<bool> is_set = wire::read_flag(text.c_str());
      if (!is_set) throw std::invalid_argument("'" + text + "' is not a boolean such as 1, 0, true or false");
      value = *is_set;
    };
    parsed(names, "", take, help)->take_last()->expected(0);
  }

  void path(const char* names, const char* type, std::string& value, const char* help) const {
    parser.add_option(names, value, help)->type_name(type)->group(title);
  }

  void number(const char* name, auto& value, std::uint64_t least, const char* help,
              std::uint64_t most = INT64_MAX) const {
    parsed(name, "N", [=, &value](const auto& text) { value = whole_number(text, least, most); }, help);
  }

  void size(const char* name, auto& value, const char* help, bool* is_given = nullptr) const {
    const auto take = [&value, is_given](const std::string& text) {
      value = byte_size(text);
      if (is_given != nullptr) *is_given = true;
    };
    parsed(name, "SIZE", take, help);
  }

  CLI::Option* queries(const char* name, const char* type, auto& list, const char* help) const {
    return parsed(name, type, [&list](const auto& text) { list.emplace_back(text); }, help)->take_all();
  }
};

// The filters that mean the same in a run and in a log.
inline void add_launch_queries(const OptionGroup& filter, record::LaunchQueries& queries) {
  filter.queries("--kernel", "KERNEL", queries.kernels,
                 "Only these kernels: a symbol, label, C++ spelling, substring or regex:... Repeatable");
  filter.queries("--exclude", "KERNEL", queries.excluded, "Not these kernels. Repeatable");
  filter.queries("--range", "NAME", queries.ranges,
                 "Only launches inside an NVTX range of this name, or regex:... Repeatable");
  filter.queries("--layer", "NAME", queries.layers,
                 "Only launches in this PyTorch module, such as layers.3 or regex:... Repeatable");
  const auto set_seq = [&queries](const std::string& text) { queries.seq = record::SeqRange::parse(text); };
  filter.parsed("--seq", "A:B", set_seq,
                "Only launches with A <= seq < B. Either may be left out, and N alone is that launch");
}

// Either option gives a tolerance, in which the other is then 0.
inline void add_tolerance(const OptionGroup& group, std::optional<decode::Tolerance>& tolerance) {
  const auto setter = [&tolerance](double decode::Tolerance::* part) {
    return [&tolerance, part](const std::string& text) {
      char* end = nullptr;
      const double number = std::strtod(text.c_str(), &end);
      if (text.empty() || *end != '\0' || !std::isfinite(number) || number < 0)
        throw std::invalid_argument("'" + text + "' is not a number from 0 up, such as 1e-4");
      if (!tolerance) tolerance.emplace();
      (*tolerance).*part = number;
    };
  };
  group.parsed("--rtol", "X", setter(&decode::Tolerance::relative),
               "A number may be off by this share of the expected one");
  group.parsed("--atol", "X", setter(&decode::Tolerance::absolute),
               "A number may be off by this much, on top of --rtol");
}

}  // namespace kspy::cli
