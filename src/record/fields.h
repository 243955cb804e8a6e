// How a struct describes itself. Its function `fields` lists each field once, in the order of the JSON:
//
//   static constexpr void fields(auto& field) { field("lost", &Gap::lost, kAlways, "How many launches"); }
//
// The writer, the reader, the schema, the column lists and the tables of the docs all come from that.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kspy::record {

enum Presence : std::uint8_t {
  kIfSet,   // Left out when it is false, 0 or empty. An optional or a pointer is written if it has a value.
  kAlways,  // kspy always writes it, but jq may have dropped it. Make it optional if a reader must know that.
  kOrNull,  // An optional that is written as null when it has no value.
  kNeeded,  // The reader refuses a record that lacks it.
};

// What the schema says of a field's values, beyond their type.
struct Values {
  std::string_view words = {};  // All that this version writes, between spaces.
  std::string_view rule = {};   // In JSON Schema.
  bool may_be_null = false;
};
constexpr Values kNotNegative{.rule = R"("minimum": 0)"};
constexpr Values kHex{.rule = R"("pattern": "^[0-9a-f]*$")"};
constexpr Values kHash{.rule = R"("pattern": "^[0-9a-f]{32}$")"};
constexpr Values kFirstFormat{.rule = R"("const": 1)"};

// Written as a hex string.
enum class Address : std::uint64_t { kNull };

using Dim3 = std::array<std::uint32_t, 3>;

// UINT64_MAX if it is more.
inline std::uint64_t volume_of(const Dim3& extents) {
  std::uint64_t volume = 0;
  return __builtin_mul_overflow(std::uint64_t{extents[0]} * extents[1], extents[2], &volume) ? UINT64_MAX
                                                                                             : volume;
}

// Text stands for what JSON has no number for: a pointer, an integer beyond 2^53, NaN or an infinity.
using Scalar = std::variant<std::monostate, bool, std::int64_t, float, double, std::string_view>;

// As a Scalar, but it owns its text, which can be any.
using Value = std::variant<std::monostate, bool, std::int64_t, double, std::string>;

// A float is written with fewer digits than a double.
using Number = std::variant<std::monostate, std::int64_t, float, double>;

// A value that is too costly to build for every launch. The collector gives its JSON, and the reader its
// value.
template <typename T>
struct Prepared : std::optional<T> {
  std::string_view json;
};

template <typename T>
concept Described = requires(void (&field)(...)) { T::fields(field); };

template <typename T, template <typename...> typename Template>
constexpr bool kIsA = false;
template <template <typename...> typename Template, typename... Arguments>
constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <typename T>
concept Optional = kIsA<T, std::optional> || kIsA<T, std::shared_ptr> || kIsA<T, Prepared>;

// The name of a field, as in name_of<Launch>(&Launch::seq).
template <typename Struct, typename Member>
consteval std::string_view name_of(Member wanted) {
  std::string_view found;
  auto field = [&]<typename Listed>(std::string_view name, Listed member, auto...) {
    if constexpr (std::same_as<Listed, Member>) found = member == wanted ? name : found;
  };
  Struct::fields(field);
  return found;
}

// A type's description at run time, so that the reader and the schema need no templates.
struct Form {
  enum Kind : std::uint8_t {
    kBool,
    kUnsigned,
    kSigned,
    kReal,
    kString,
    kView,
    kAddress,
    kDim3,
    kScalar,
    kValue,
    kNumber,
    kObject,
    kList,
    kOptional
  };
  struct Field {
    std::string_view name;
    std::size_t offset;
    const Form& (*form)();
    Presence presence;
    std::string_view meaning;
    Values values;
  };

  Kind kind;
  std::size_t size = 0;
  std::string_view name = {};  // In the schema's `definitions`.
  std::vector<Field> fields = {};
  std::vector<std::size_t> needed = {};  // Indices of fields.
  const Form& (*inner)() = nullptr;
  void (*reserve)(void* list, std::size_t size) = nullptr;
  void* (*add)(void* owner) = nullptr;  // Gives an optional its value, or a list another element.
  void (*clear)(void* value) = nullptr;
};

template <typename T>
const Form& form_of();

template <typename T>
constexpr Form::Kind kind_of() {
  if (std::same_as<T, bool>) return Form::kBool;
  if (std::integral<T>) return std::is_signed_v<T> ? Form::kSigned : Form::kUnsigned;
  if (std::same_as<T, double>) return Form::kReal;
  if (std::same_as<T, Number>) return Form::kNumber;
  if (std::same_as<T, std::string>) return Form::kString;
  if (std::same_as<T, std::string_view>) return Form::kView;
  if (std::same_as<T, Address>) return Form::kAddress;
  if (std::same_as<T, Value>) return Form::kValue;
  if (std::same_as<T, Dim3>) return Form::kDim3;
  return std::same_as<T, Scalar> ? Form::kScalar : Form::kObject;
}

template <typename T>
Form make_form() {
  Form form{Form::kObject, sizeof(T)};
  form.clear = [](void* value) {
    std::destroy_at(static_cast<T*>(value));
    new (value) T();
  };
  if constexpr (Optional<T>) {
    using Inner = std::remove_cvref_t<decltype(*T())>;
    form.kind = Form::kOptional;
    form.inner = form_of<Inner>;
    form.add = [](void* owner) -> void* {
      if constexpr (kIsA<T, std::shared_ptr>) {
        const auto value = std::make_shared<Inner>();
        return *static_cast<T*>(owner) = value, value.get();
      } else {
        return &static_cast<T*>(owner)->emplace(Inner());
      }
    };
  } else if constexpr (kIsA<T, std::vector>) {
    form.kind = Form::kList;
    form.inner = form_of<typename T::value_type>;
    form.reserve = [](void* list, std::size_t size) { static_cast<T*>(list)->reserve(size); };
    form.add = [](void* owner) -> void* { return &static_cast<T*>(owner)->emplace_back(); };
  } else if constexpr (!Described<T>) {
    static_assert(kind_of<T>() != Form::kObject, "a field cannot have this type");
    form.kind = kind_of<T>();
  } else {
    const T sample{};
    auto field = [&]<typename Type, typename Owner>(std::string_view name, Type Owner::* member,
                                                    Presence presence, std::string_view meaning = {},
                                                    Values values = {}) {
      const auto offset =
          reinterpret_cast<const char*>(&(sample.*member)) - reinterpret_cast<const char*>(&sample);
      if (presence == kNeeded) form.needed.push_back(form.fields.size());
      form.fields.push_back(
          {name, static_cast<std::size_t>(offset), form_of<Type>, presence, meaning, values});
    };
    T::fields(field);
    if constexpr (requires { T::kName; }) form.name = T::kName;
  }
  return form;
}

template <typename T>
const Form& form_of() {
  static const Form form = make_form<T>();
  return form;
}

}  // namespace kspy::record
