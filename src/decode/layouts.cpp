// Reads layouts files: the user's, and those in decode/layouts.
#include "decode/layouts.h"

#include <bit>
#include <nlohmann/json.hpp>

namespace kspy::decode {
namespace {

using Json = nlohmann::json;

constexpr int kMaxNesting = 8;
constexpr std::size_t kMaxDimensions = 8;
constexpr std::size_t kMaxVariants = 256;
constexpr std::size_t kMaxBytesOfVariants = std::size_t{16} << 20;

// src/CMakeLists.txt lists the files in their order of precedence.
constexpr std::array kBuiltIn = {
#include "built_in_layouts.inc"
};

std::string shown(const Json& value) { return value.dump().substr(0, 40); }

void allow_only(const Json& object, std::initializer_list<std::string_view> keys) {
  if (!object.is_object()) throw std::invalid_argument("expected an object, and found " + shown(object));
  for (const auto& item : object.items()) {
    if (!binary::is_among(item.key(), keys)) throw std::invalid_argument("unknown key \"" + item.key() + '"');
  }
}

const Json& required(const Json& object, const std::string& key) {
  if (!object.contains(key)) throw std::invalid_argument('"' + key + "\" is missing");
  return object[key];
}

std::uint32_t small_number(const Json& value, const std::string& key) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > binary::kMaxParamBytes)
    throw std::invalid_argument('"' + key + "\" is " + shown(value) + ", and not an integer from 0 to 32764");
  return value;
}

std::string variable_value(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

// Reads one entry, for one choice of its `where` values.
class EntryReader {
 public:
  EntryReader(std::size_t number, const Variables& choice) : number_(number), choice_(choice) {}

  void read(const Json& entry, std::vector<TypeLayout>& types) const {
    allow_only(entry, {"type", "where", "fields", "as", "align", "codes", "partial"});
    TypeLayout layout{TypePattern(text(required(entry, "type")))};
    layout.entry = number_;
    layout.is_partial = entry.value("partial", false);
    layout.is_alias = entry.contains("as");
    if (layout.is_alias) {
      layout.fields = {member(entry["as"].is_string() ? Json{{"type", entry["as"]}} : entry["as"])};
    } else {
      layout.fields = members(required(entry, "fields"));
    }
    for (const MemberLayout& field : layout.fields) {
      if (field.type.empty()) throw std::invalid_argument("the field \"" + field.name + R"(" has no "type")");
    }
    layout.alignment = small_number(entry.value("align", Json(1U)), "align");
    if (!std::has_single_bit(layout.alignment))
      throw std::invalid_argument(R"("align" is not a power of two)");
    if (entry.contains("codes")) {
      TypeCodes codes;
      for (const std::string& type : texts(entry, "codes")) codes.push_back(numeric_type(type));
      layout.codes = std::make_shared<TypeCodes>(std::move(codes));
    }
    types.push_back(std::move(layout));
  }

  void read(const Json& entry, std::vector<KernelLayout>& kernels) const {
    allow_only(entry, {"kernel", "where", "params", "partial"});
    const std::string pattern = text(required(entry, "kernel"));
    kernels.push_back({TypePattern(pattern), members(required(entry, "params")),
                       TypePattern(pattern.substr(0, pattern.find('<'))), entry.value("partial", false)});
  }

  void read(const Json& entry, std::vector<FunctorLayout>& functors) const {
    allow_only(entry, {"functor", "where", "operands", "inferred"});
    functors.push_back({TypePattern(text(required(entry, "functor"))), texts(entry, "operands"),
                        entry.value("inferred", false)});
  }

 private:
  std::string text(const Json& value) const {
    if (value.is_null()) return "";
    if (value.is_string()) return substitute(value.get<std::string>(), choice_);
    if (value.is_number_unsigned()) return value.dump();
    throw std::invalid_argument("expected a text or an integer from 0, and found " + shown(value));
  }

  // One value stands for a list of one.
  std::vector<std::string> texts(const Json& object, const char* key) const {
    std::vector<std::string> all;
    for (const Json& value : object.value(key, Json())) all.push_back(text(value));
    return all;
  }

  MemberLayout member(const Json& json) const {
    if (json.is_string()) return {.name = json};
    allow_only(json,
               {"name", "type", "count", "used", "offset", "hidden", "elements", "operands_of",
                "element_codes", "length", "reads", "writes", "shape", "strides", "shape_if", "if", "when"});
    if (texts(json, "count").size() > kMaxDimensions)
      throw std::invalid_argument(R"("count" has more than 8 dimensions)");
    const auto optional_text = [&](const char* key) { return json.contains(key) ? text(json[key]) : ""; };
    MemberLayout layout{.name = optional_text("name"),
                        .type = optional_text("type"),
                        .count = texts(json, "count"),
                        .used = texts(json, "used"),
                        .offset = json.contains("offset")
                                      ? std::optional(small_number(json["offset"], "offset"))
                                      : std::nullopt,
                        .is_hidden = json.value("hidden", false),
                        .condition = optional_text("if"),
                        .elements = optional_text("elements"),
                        .operands_of = optional_text("operands_of"),
                        .element_codes = texts(json, "element_codes"),
                        .length = optional_text("length"),
                        .shape = texts(json, "shape"),
                        .strides = texts(json, "strides"),
                        .shape_conditions = texts(json, "shape_if")};
    if (json.value("reads", Json()).is_array() || json.value("writes", Json()).is_array()) {
      layout.read_members = texts(json, "reads");
      layout.written_members = texts(json, "writes");
    } else {
      layout.reads = optional_text("reads");
      layout.writes = optional_text("writes");
    }
    check_shape(layout);
    return layout;
  }

  static void check_shape(const MemberLayout& layout) {
    if (layout.shape.size() > kMaxDimensions)
      throw std::invalid_argument(R"("shape" has more than 8 dimensions)");
    if (!layout.strides.empty() && layout.strides.size() != layout.shape.size())
      throw std::invalid_argument(R"("strides" and "shape" differ in length)");
    if (!layout.shape_conditions.empty() && layout.shape.empty())
      throw std::invalid_argument(R"("shape_if" has no "shape")");
  }

  // Whether this variant of the entry has the member.
  bool has_member(const Json& json) const {
    if (!json.contains("when")) return true;
    for (const auto& [name, values] : json["when"].get_ref<const Json::object_t&>()) {
      const auto chosen = choice_.find(name);
      if (chosen == choice_.end())
        throw std::invalid_argument(R"("when" names )" + name + R"(, and "where" does not)");
      const auto is_chosen = [&](const Json& value) { return variable_value(value) == chosen->second; };
      if (std::none_of(values.begin(), values.end(), is_chosen)) return false;
    }
    return true;
  }

  std::vector<MemberLayout> members(const Json& list) const {
    std::vector<MemberLayout> all;
    for (const Json& json : list.get_ref<const Json::array_t&>()) {
      if (has_member(json)) all.push_back(member(json));
    }
    return all;
  }

  std::size_t number_;
  const Variables& choice_;
};

// Every combination of the values that `where` lists. `room` shrinks by the most that they take, written out.
std::vector<Variables> choices_of(const Json& entry, std::size_t& room) {
  if (!entry.contains("where")) return {Variables()};
  std::map<std::string, std::vector<std::string>> where;
  std::size_t count = 1, longest = 0, names = 0;
  for (const auto& [name, values] : entry["where"].get_ref<const Json::object_t&>()) {
    if (values.empty()) throw std::invalid_argument(R"("where" gives no value for )" + name);
    count *= values.size();
    if (count > kMaxVariants) throw std::invalid_argument(R"("where" gives more than 256 variants)");
    names += name.size();
    for (const Json& value : values)
      longest = std::max(longest, where[name].emplace_back(variable_value(value)).size());
  }
  Json variant = entry;
  variant.erase("where");
  const std::string text = variant.dump();
  const std::size_t holes = std::ranges::count(text, '$') + where.size();
  const std::size_t size = count * (text.size() + names + holes * longest);
  if (size > room) throw std::invalid_argument(R"(the variants of "where" take more than 16 MiB in all)");
  room -= size;

  std::vector<Variables> choices(count);
  for (const auto& [name, values] : where) {
    count /= values.size();
    for (std::size_t index = 0; index < choices.size(); ++index)
      choices[index][name] = values[index / count % values.size()];
  }
  return choices;
}

std::string reason(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.starts_with("[json.") ? text.substr(text.find("] ") + 2) : text);
}

template <typename Layout>
void add_section(const Json& file, const std::string& section, std::vector<Layout>& layouts,
                 std::size_t& room) {
  const Json entries = file.value(section, Json::array());
  if (!entries.is_array()) throw std::invalid_argument('"' + section + "\" is not a list");
  std::vector<Layout> added;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    try {
      const std::size_t number = layouts.size() + added.size();
      for (const Variables& choice : choices_of(entries[index], room))
        EntryReader(number, choice).read(entries[index], added);
    } catch (const std::exception& error) {
      throw std::invalid_argument(section + "[" + std::to_string(index) + "]: " + reason(error));
    }
  }
  layouts.insert(layouts.begin(), added.begin(), added.end());
}

}  // namespace

void Layouts::add(std::string_view json) {
  if (json.size() > kMaxLayoutFileBytes) throw std::invalid_argument("it is larger than 4 MiB");
  if (json.starts_with("\xFF\xFE") || json.starts_with("\xFE\xFF"))
    throw std::invalid_argument("this is UTF-16. Save it as UTF-8");
  // A pass of its own, which keeps nothing: with a callback, a list of objects takes quadratic time to keep.
  const auto limit_nesting = [](int depth, Json::parse_event_t event, const Json&) {
    using enum Json::parse_event_t;
    if ((event == object_start || event == array_start) && depth >= kMaxNesting)
      throw std::invalid_argument("it nests deeper than 8 levels");
    return false;
  };
  Json file;
  try {
    std::ignore = Json::parse(json, limit_nesting, true, true);
    file = Json::parse(json, nullptr, true, true);
  } catch (const Json::exception& error) {
    throw std::invalid_argument(reason(error));
  }
  allow_only(file, {"types", "kernels", "functors"});
  std::size_t room = kMaxBytesOfVariants;
  add_section(file, "types", types, room);
  add_section(file, "kernels", kernels, room);
  add_section(file, "functors", functors, room);
}

Layouts Layouts::built_in() {
  Layouts layouts;
  for (auto file = kBuiltIn.rbegin(); file != kBuiltIn.rend(); ++file) layouts.add(*file);
  for (TypeLayout& type : layouts.types) type.is_built_in = true;
  for (KernelLayout& kernel : layouts.kernels) kernel.is_built_in = true;
  return layouts;
}

}  // namespace kspy::decode
