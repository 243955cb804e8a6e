#include "shim/python/values.h"

#include <bit>

namespace kspy::shim {
namespace {

using wire::PythonKind;

std::string name_of_key(const PyRef& key) {
  if (const std::optional<std::string_view> text = key.text()) return std::string(*text);
  std::string path = key.digits();
  for (const PyRef& index : key.elements().value_or(std::vector<PyRef>()))
    path += (path.empty() ? "" : ".") + index.digits();
  return path;
}

// In the place of repr(), which would run Python: a tl.dtype, a jitted function and an Enum's member have
// names, and anything else shows its class.
std::string name_of_object(const PyRef& object) {
  if (std::string name = object.torch_name(); !name.empty()) return name;
  for (const char* attribute : {object.class_name() == "dtype" ? "name" : "__name__", "_name_"}) {
    const PyRef name = object.attribute(attribute);
    if (const std::optional<std::string_view> text = name.text()) return std::string(*text);
  }
  return "<" + std::string(object.class_name()) + ">";
}

class ValuePacker {
 public:
  explicit ValuePacker(std::size_t limit) : limit_(limit) {}

  std::string finish() { return is_full() ? std::string() : std::move(bytes_); }

  void add_header(std::string_view name, PythonKind kind, std::int64_t bits) {
    const wire::PythonValue header{kind, size_of(name), bits};
    bytes_.append(reinterpret_cast<const char*>(&header), sizeof header).append(name);
  }

  void add(std::string_view name, const PyRef& object, int depth) {
    if (is_full()) return;
    if (object.is_none()) return add_header(name, PythonKind::kNone, 0);
    if (const auto integer = object.integer())
      return add_header(name, object.class_name() == "bool" ? PythonKind::kBool : PythonKind::kInt, *integer);
    if (const std::string digits = object.digits(); !digits.empty()) return add_text(name, digits);
    if (const auto real = object.real())
      return add_header(name, PythonKind::kFloat, std::bit_cast<std::int64_t>(*real));
    if (const auto text = object.text()) return add_text(name, *text);
    if (depth >= wire::kMaxPythonDepth || !add_container(name, object, depth + 1))
      add_text(name, name_of_object(object));
  }

 private:
  bool is_full() const { return bytes_.size() > limit_; }

  void add_text(std::string_view name, std::string_view text) {
    add_header(name, PythonKind::kText, std::ssize(text));
    bytes_.append(text.substr(0, limit_));
  }

  bool add_container(std::string_view name, const PyRef& object, int depth) {
    if (object.class_name() == "constexpr") {
      add(name, object.attribute("value"), depth);
      return true;
    }
    std::vector<std::pair<std::string, PyRef>> items;
    if (std::optional<std::vector<PyRef>> elements = object.elements()) {
      const std::vector<PyRef> names = object.field_names();
      items.reserve(elements->size());
      for (PyRef& element : *elements)
        items.emplace_back(names.size() == elements->size() ? name_of_key(names[items.size()]) : "",
                           std::move(element));
    } else if (object.is_dict()) {
      object.for_each_item([&](const PyRef& key, const PyRef& value) {
        items.emplace_back(name_of_key(key), PyRef::borrow(value.get()));
      });
    } else {
      return false;
    }
    add_header(name, PythonKind::kList, std::ssize(items));
    for (const auto& [key, value] : items) add(key, value, depth);
    return true;
  }

  std::size_t limit_;
  std::string bytes_;
};

}  // namespace

std::string pack_values(std::initializer_list<NamedObject> objects, std::size_t limit) {
  ValuePacker packer(limit);
  packer.add_header("", PythonKind::kList, std::ssize(objects));
  for (const auto& [name, object] : objects) packer.add(name, object, 1);
  return packer.finish();
}

}  // namespace kspy::shim
