// kspy's one way to write JSON: any struct that describes itself, a record or not.
#pragma once

#include "base/text.h"
#include "record/launch.h"

namespace kspy::record {

// Appends the record's line, with its newline.
void write_line(Text& text, const Record& record);
std::string line_of(const Record& record);

// Bytes that are not UTF-8 become U+FFFD.
void write_string(Text& text, std::string_view string);

bool needs_escapes(std::string_view text);

// For those who prepare JSON. key<&Argument::hex> is `,"hex":`.
template <auto Member>
constexpr auto kKeyText = []<typename Type, typename Owner>(Type Owner::*) consteval {
  constexpr std::string_view kKey = name_of<std::conditional_t<Described<Owner>, Owner, Launch>>(Member);
  static_assert(!kKey.empty());
  std::array<char, kKey.size() + 4> key{',', '"'};
  std::char_traits<char>::copy(&key[2], kKey.data(), kKey.size());
  return std::char_traits<char>::copy(&key[kKey.size() + 2], "\":", 2), key;
}(Member);
template <auto Member>
constexpr std::string_view key{kKeyText<Member>.data(), kKeyText<Member>.size()};

template <typename T>
void write(Text& text, const T& value);

template <typename T>
bool is_set(const T& value) {
  if constexpr (kIsA<T, Prepared>) {
    return value.has_value() || !value.json.empty();
  } else if constexpr (kIsA<T, std::variant>) {
    return value.index() != 0;
  } else if constexpr (requires { value.empty(); }) {
    return !value.empty();
  } else if constexpr (Described<T>) {
    return true;
  } else {
    return static_cast<bool>(value);
  }
}

template <typename T>
bool has_plain_views(const T& object) {
  if constexpr (std::derived_from<T, KernelCall>) {
    return object.has_plain_views;
  } else if constexpr (std::same_as<T, Buffer>) {
    return object.kind == Buffer::kTensor || object.kind == Buffer::kAllocation;
  } else {
    return false;
  }
}

// Without the braces. `separator` comes before the first field, and is a comma afterwards.
template <Described T>
void write_fields(Text& text, const T& object, char& separator) {
  auto field = [&]<typename Type, typename Owner>(std::string_view name, Type Owner::* member,
                                                  Presence presence, auto...) {
    const Type& value = object.*member;
    if (!is_set(value) && (presence == kIfSet || (Optional<Type> && presence != kOrNull))) return;
    text.key(std::exchange(separator, ','), name);
    if constexpr (std::same_as<Type, std::string_view>) {
      if (has_plain_views(object)) return void(text.quoted(value));
    }
    write(text, value);
  };
  T::fields(field);
}

template <Described T>
[[gnu::noinline]] void write_object(Text& text, const T& object) {
  char separator = '{';
  write_fields(text, object, separator);
  separator == '{' ? text << "{}" : text << '}';
}

template <typename List>
[[gnu::noinline]] void write_list(Text& text, const List& list) {
  char separator = '[';
  for (const auto& element : list) write(text << std::exchange(separator, ','), element);
  separator == '[' ? text << "[]" : text << ']';
}

template <typename T>
void write(Text& text, const T& value) {
  if constexpr (Optional<T>) {
    if constexpr (kIsA<T, Prepared>) {
      if (!value.json.empty()) return void(text << value.json);
    }
    value ? write(text, *value) : void(text << "null");
  } else if constexpr (std::same_as<T, std::monostate>) {
    text << "null";
  } else if constexpr (std::same_as<T, bool>) {
    value ? text << "true" : text << "false";
  } else if constexpr (std::integral<T>) {
    text.integer(value);
  } else if constexpr (std::floating_point<T>) {
    text.real(value);
  } else if constexpr (std::same_as<T, Address>) {
    text.pointer(static_cast<std::uint64_t>(value));
  } else if constexpr (std::convertible_to<T, std::string_view>) {
    write_string(text, value);
  } else if constexpr (kIsA<T, std::variant>) {
    std::visit([&](const auto& held) { write(text, held); }, value);
  } else if constexpr (Described<T>) {
    write_object(text, value);
  } else {
    write_list(text, value);
  }
}

template <typename T>
std::string json_of(const T& value) {
  Text text;
  write(text, value);
  return std::string(text.view());
}

// The JSON Schema of a log's line.
std::string schema();

}  // namespace kspy::record
