// Matches what a user wrote against kernels' names, in a spelling that both are brought to.
#include "binary/kernel_query.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cctype>
#include <map>
#include <set>
#include <utility>

#include "base/parallel.h"
#include "base/suggestions.h"

namespace kspy::binary {
namespace {

using Tokens = std::span<const std::string_view>;

bool starts_with(Tokens tokens, std::initializer_list<std::string_view> start) {
  return tokens.size() >= start.size() && std::equal(start.begin(), start.end(), tokens.begin());
}

bool is_integer_word(std::string_view token) {
  return is_among(token, {"unsigned", "signed", "long", "short", "int", "char"});
}

// A symbol holds the type behind an alias. These are x86-64 Linux's and CUDA's.
std::string_view without_alias(std::string_view word) {
  static const std::map<std::string_view, std::string_view> aliases = {
      {"int8_t", "signed char"},
      {"uint8_t", "unsigned char"},
      {"int16_t", "short"},
      {"uint16_t", "unsigned short"},
      {"int32_t", "int"},
      {"uint32_t", "unsigned"},
      {"int64_t", "long"},
      {"uint64_t", "unsigned long"},
      {"ptrdiff_t", "long"},
      {"size_t", "unsigned long"},
      {"intptr_t", "long"},
      {"uintptr_t", "unsigned long"},
      {"half", "__half"},
      {"nv_bfloat16", "__nv_bfloat16"},
      {"half2", "__half2"},
      {"nv_bfloat162", "__nv_bfloat162"},
      {"false", "0"},
      {"true", "1"},
  };
  const auto found = aliases.find(word);
  return found == aliases.end() ? word : found->second;
}

// The demangler writes a value of a short or an enumeration as `(type)3`.
std::size_t cast_size(Tokens rest) {
  constexpr std::size_t kLongestCast = 64;
  if (rest[0] != "(") return 0;
  const Tokens near = rest.first(std::min(rest.size(), kLongestCast));
  const auto size = static_cast<std::size_t>(std::ranges::find(near, ")") - near.begin()) + 1;
  const bool is_cast = size < near.size() && (is_digit(rest[size][0]) || rest[size] == "-");
  return is_cast && std::ranges::count(rest.first(size), "(") == 1 ? size : 0;
}

// How many tokens at the front say nothing about which kernel is meant.
std::size_t noise_size(Tokens rest, bool starts_argument) {
  if (starts_with(rest, {"(", "anonymous", "namespace", ")", ":", ":"})) return 6;
  if (starts_with(rest, {"{", "anonymous", "}", ":", ":"})) return 5;
  if (starts_with(rest, {"<", "unnamed", ">", ":", ":"})) return 5;
  if (rest[0].starts_with("_INTERNAL_") && starts_with(rest.subspan(1), {":", ":"})) return 3;
  if (starts_with(rest, {"std", ":", ":"}) && rest.size() > 3 && without_alias(rest[3]) != rest[3]) return 3;
  if (is_among(rest[0], {"struct", "class", "enum", "typename", "__global__", "__restrict__"})) return 1;
  if (!starts_argument) return 0;
  return rest[0] == ":" || rest[0] == "&" ? 1 : cast_size(rest);
}

// The words of an integer type may come in any order.
std::string integer_type(Tokens words) {
  const auto count = [&](std::string_view word) { return std::ranges::count(words, word); };
  const std::string sign = count("unsigned") > 0 ? "unsigned " : "";
  if (count("char") > 0) return (count("signed") > 0 ? "signed " : sign) + "char";
  if (count("short") > 0) return sign + "short";
  if (count("long") > 0) return sign + (count("long") > 1 ? "long long" : "long");
  return sign.empty() ? "int" : "unsigned";
}

std::string decimal(std::string_view number) {
  const bool is_hex = number.starts_with("0x") || number.starts_with("0X");
  const auto value = is_hex ? leading_number<std::uint64_t>(number.substr(2), 16) : std::nullopt;
  return value ? std::to_string(*value) : std::string(number);
}

// Joins tokens, and moves a leading `const` behind its type, where the demangler has it.
class SpellingWriter {
 public:
  bool starts_argument() const { return text_.empty() || is_among({&text_.back(), 1}, {"<", "(", ","}); }

  void add(std::string_view token) {
    if (token == "const" && starts_argument()) {
      brackets_.back().owes_const = true;
      return;
    }
    const bool ends_argument = is_among(token, {",", ">", ")"});
    if (ends_argument || is_among(token, {"*", "&", "["})) pay_const();
    // A parameter's own `const` is no part of a signature.
    if (ends_argument && brackets_.back().is_round && last_was_const_)
      text_.resize(text_.size() - (text_.ends_with(" const") ? 6 : 5));
    if (token == "<" || token == "(") brackets_.push_back({token == "("});
    if ((token == ">" || token == ")") && brackets_.size() > 1) brackets_.pop_back();
    append(token);
  }

  std::string finish() {
    pay_const();
    return std::move(text_);
  }

 private:
  struct Bracket {
    bool is_round = false;
    bool owes_const = false;
  };

  void append(std::string_view token) {
    if (!text_.empty() && is_word(text_.back()) && is_word(token[0])) text_ += ' ';
    text_ += token;
    last_was_const_ = token == "const";
  }

  void pay_const() {
    if (std::exchange(brackets_.back().owes_const, false)) append("const");
  }

  std::string text_;
  std::vector<Bracket> brackets_{1};
  bool last_was_const_ = false;
};

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

// Plain words are left alone: `f` or `i` could be the typeid name of a built-in type.
std::string as_typeid(std::string_view text) {
  if (text.starts_with('*')) text.remove_prefix(1);  // GCC's mark on a type of one file.
  const bool is_likely = text.find_first_of("0123456789") != std::string_view::npos || text.ends_with('E');
  const std::string type = is_likely && !text.starts_with("_Z") ? demangle_type(text) : std::string(text);
  return type == text ? "" : normal_spelling(type);
}

// For a name that a program has put together, as in "Kernel<" + typeid(T).name() + ">".
std::string with_arguments_as_typeids(std::string_view text) {
  const std::size_t open = text.find('<');
  if (open == std::string_view::npos || !text.ends_with('>')) return std::string(text);
  std::string decoded(text.substr(0, open));
  char separator = '<';
  for (const std::string_view argument :
       split_top_level(text.substr(open + 1, text.size() - open - 2), ",")) {
    decoded += std::exchange(separator, ',') + demangle_type(argument);
  }
  return decoded + '>';
}

bool is_tail_of(std::string_view tail, std::string_view whole) {
  return whole.ends_with(tail) &&
         (whole.size() == tail.size() || whole.substr(0, whole.size() - tail.size()).ends_with("::"));
}

// `tile<32>` for `ns::tile<32,1>`, since a template's last arguments may have defaults.
bool lacks_last_arguments(const std::string& reading, std::string_view instance) {
  if (!reading.ends_with('>')) return false;
  const std::string start = reading.substr(0, reading.size() - 1) + ',';
  const std::size_t at = instance.find(start);
  return at < instance.find('<') && is_tail_of(start, instance.substr(0, at + start.size()));
}

// A kernel's names in normal spelling.
struct NormalName {
  explicit NormalName(const KernelName& kernel)
      : instance(normal_spelling(kernel.instance)),
        name(normal_spelling(kernel.name)),
        label(normal_spelling(kernel.label)) {
    std::string list;
    if (!kernel.parameter_types) return;
    for (const std::string& type : *kernel.parameter_types) list += (list.empty() ? "" : ",") + type;
    parameters = normal_spelling('(' + list + ')');
  }

  Fit fit_of(const std::string& reading) const {
    const std::string function = instance + parameters;
    if (reading == instance || reading == function) return Fit::kQualified;
    if (is_tail_of(reading, function) || (instance != name && is_tail_of(reading, instance)))
      return Fit::kInstance;
    if (reading == label) return Fit::kLabel;
    if (reading == name) return Fit::kName;
    return is_tail_of(reading, name) || lacks_last_arguments(reading, instance) ? Fit::kTail : Fit::kNone;
  }

  bool has_type(const std::string& type) const {
    return type == "void(*)" + parameters || type == "void" + parameters ||
           is_among(type, split_name(instance).back().template_arguments);
  }

  std::string instance;
  std::string name;
  std::string label;
  std::string parameters;
};

}  // namespace

std::optional<Regex> Regex::from_query(std::string_view text) {
  constexpr std::string_view kPrefix = "regex:";
  if (!text.starts_with(kPrefix)) return std::nullopt;
  const std::string_view pattern = text.substr(kPrefix.size());
  int error = 0;
  PCRE2_SIZE offset = 0;
  Regex regex;
  regex.code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), 0, &error,
                                  &offset, nullptr),
                    pcre2_code_free);
  if (regex.code_) return regex;
  std::array<char, 256> reason{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
  throw std::invalid_argument("bad regular expression '" + std::string(pattern) + "': " + reason.data());
}

bool Regex::is_found_in(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0, 0, match.get(),
                     nullptr) >= 0;
}

std::string normal_spelling(std::string_view text) {
  const std::vector<std::string_view> tokens = essential_tokens(text);
  SpellingWriter writer;
  for (Tokens rest = tokens; !rest.empty();) {
    std::size_t size = noise_size(rest, writer.starts_argument());
    if (size == 0 && is_integer_word(rest[0])) {
      size = static_cast<std::size_t>(std::ranges::find_if_not(rest, is_integer_word) - rest.begin());
      writer.add(integer_type(rest.first(size)));
    } else if (size == 0) {
      size = 1;
      writer.add(is_digit(rest[0][0]) ? decimal(rest[0]) : without_alias(rest[0]));
    }
    rest = rest.subspan(size);
  }
  return writer.finish();
}

KernelQuery::KernelQuery(std::string_view text)
    : text_(text), type_(as_typeid(text)), lowercase_(lowercase(text)), canonical_(canonical_spelling(text)) {
  if (canonical_.empty()) throw std::invalid_argument("a kernel's name cannot be empty");
  regex_ = Regex::from_query(text);
  for (std::string reading :
       {normal_spelling(text), normal_spelling(with_arguments_as_typeids(text)), type_}) {
    if (reading.starts_with("void ")) reading.erase(0, 5);
    if (reading.ends_with("(void)")) reading.erase(reading.size() - 5, 4);
    if (!reading.empty() && !is_among(reading, readings_)) readings_.push_back(reading);
  }
}

Fit KernelQuery::fit(const KernelName& kernel) const {
  if (kernel.mangled == text_) return Fit::kSymbol;
  Fit best = Fit::kNone;
  if (!regex_ && !text_.starts_with("_Z")) {
    const NormalName normal(kernel);
    if (!type_.empty() && normal.has_type(type_)) best = Fit::kType;
    for (const std::string& reading : readings_) best = std::max(best, normal.fit_of(reading));
  }
  return best == Fit::kNone && is_part_of(kernel) ? Fit::kPart : best;
}

std::vector<std::size_t> KernelQuery::best_of(std::span<const KernelName> kernels) const {
  std::vector<Fit> fits(kernels.size());
  for_each_in_parallel(kernels.size(), [&](std::size_t index) { fits[index] = fit(kernels[index]); });
  const Fit best = fits.empty() ? Fit::kNone : std::ranges::max(fits);
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < fits.size() && best != Fit::kNone; ++index) {
    if (fits[index] == best) indices.push_back(index);
  }
  return indices;
}

std::string KernelQuery::hint_among(std::span<const KernelName> kernels) const {
  SeenNames names;
  // A large library has more labels than are kept, and far fewer names.
  for (const KernelName& kernel : kernels) names.add(text_.starts_with("_Z") ? kernel.mangled : kernel.name);
  for (const KernelName& kernel : kernels) names.add(kernel.label);
  return names.empty() ? "It has none" : "Closest: " + names.closest_to(text_);
}

std::string KernelQuery::choose(std::span<const std::string_view> symbols, std::string_view place) const {
  const std::set<std::string_view> distinct(symbols.begin(), symbols.end());
  const std::vector<KernelName> kernels(distinct.begin(), distinct.end());
  const std::vector<std::size_t> best = best_of(kernels);
  if (best.size() == 1) return kernels[best[0]].mangled;
  const std::string where = " of " + std::string(place);
  if (best.empty())
    throw std::runtime_error("no kernel" + where + " matches '" + text_ + "'. " + hint_among(kernels));
  std::vector<std::string> lines;
  for (const std::size_t index : best) {
    const KernelName& kernel = kernels[index];
    lines.push_back(kernel.mangled == kernel.demangled ? kernel.mangled
                                                       : kernel.label + "  " + kernel.mangled);
  }
  throw Ambiguity(std::to_string(best.size()) + " kernels" + where + " match '" + text_ +
                      "'. Name one by its symbol or its full spelling:",
                  lines);
}

bool KernelQuery::is_part_of(const KernelName& kernel) const {
  const std::array spellings = {&kernel.label, &kernel.name, &kernel.demangled, &kernel.mangled};
  if (regex_)
    return std::ranges::any_of(spellings, [&](const auto* text) { return regex_->is_found_in(*text); });
  if (lowercase(kernel.mangled) == lowercase_) return true;
  // Inside a symbol, a short query would match the mangling itself, so a part of one must look like one.
  if (lowercase_.starts_with("_z")) return lowercase(kernel.mangled).starts_with(lowercase_);
  return std::any_of(spellings.begin(), spellings.end() - 1, [&](const std::string* text) {
    return has_text(lowercase(*text), lowercase_) || has_text(canonical_spelling(*text), canonical_);
  });
}

}  // namespace kspy::binary
