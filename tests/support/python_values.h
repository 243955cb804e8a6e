// Python's values as a TritonEvent has them.
#pragma once

#include "binary/bytes.h"
#include "wire/triton.h"

namespace kspy::test {

inline std::string python_value(wire::PythonKind kind, const std::string& name, std::size_t bits) {
  const wire::PythonValue header{kind, static_cast<std::uint32_t>(name.size()),
                                 static_cast<std::int64_t>(bits)};
  return std::string(binary::as_text(wire::bytes_of(header))) + name;
}

inline std::string python_text(const std::string& name, const std::string& text) {
  return python_value(wire::PythonKind::kText, name, text.size()) + text;
}

inline std::string python_list(const std::string& name, const std::vector<std::string>& items) {
  std::string bytes = python_value(wire::PythonKind::kList, name, items.size());
  for (const std::string& item : items) bytes += item;
  return bytes;
}

}  // namespace kspy::test
