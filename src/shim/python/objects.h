// Reads Python's objects through its C API, under the GIL. Nothing here runs a line of Python, so
// torch.compile, debuggers and profilers see nothing of it.
#pragma once

#include "shim/python/frames.h"

namespace kspy::shim {

// Take it only where the thread could have been in Python anyway: never inside a call of the driver's, and
// never while holding one of the library's locks, which a thread with the GIL may be waiting for.
class Gil : Scoped {
 public:
  Gil();
  ~Gil();

  // False if there is no interpreter that kspy can read, or it is ending. No PyRef may then be used.
  explicit operator bool() const { return state_.has_value(); }

 private:
  std::optional<int> state_;
  bool has_disabled_collection_ = false;
  std::array<Object, 3> exception_{};  // The program's own, if one is on its way.
};

// A strong reference, or none. Each function gives none, or does nothing, where the object is none or is of
// another type.
class PyRef {
 public:
  PyRef() = default;
  PyRef(PyRef&& other) noexcept : object_(other.release()) {}
  PyRef& operator=(PyRef other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~PyRef();

  static PyRef borrow(Object object);
  // Takes over a reference that the C API has returned, and clears the error if that is null.
  static PyRef adopt(Object object);

  // A str, for a key that is looked up many times.
  static PyRef key(const char* text);

  explicit operator bool() const { return object_ != nullptr; }
  Object get() const { return object_; }
  Object release() { return std::exchange(object_, nullptr); }

  // Also true if there is no object.
  bool is_none() const;
  bool is_dict() const;
  // Without its module, unless the class is written in C.
  std::string_view class_name() const;

  // The instance's own __dict__, so no property and no __getattr__ runs. A class has none.
  PyRef attributes() const;
  PyRef attribute(const char* name) const { return attributes().item(name); }
  // These three are for a dict.
  PyRef item(const char* key) const;
  PyRef item(const PyRef& key) const;
  void for_each_item(FunctionRef<void, const PyRef&, const PyRef&> visit) const;
  // Of a str. It is valid while the object lives.
  std::optional<std::string_view> text() const;
  // Of an int or a bool that fits.
  std::optional<std::int64_t> integer() const;
  // Of any int.
  std::string digits() const;
  std::optional<double> real() const;
  // As repr() spells a dtype, a device, a layout or a memory format of PyTorch's, which it does in C++.
  std::string torch_name() const;
  // Of a list or a tuple.
  std::optional<std::vector<PyRef>> elements() const;
  // Of a named tuple.
  std::vector<PyRef> field_names() const;
  PyRef weak_reference() const;

 private:
  Object object_ = nullptr;
};

// The first parameter of one of this thread's frames, also where an inner function uses it as `self`.
PyRef self_of(const PythonFrame& frame);

// These three need no GIL.
bool is_instance(Object object, Object type);
// Unlike tuple_items, also of a named tuple.
std::span<const Object> items_of_any_tuple(Object object);
bool refers_to(Object weak_reference, Object object);

// What a weak reference refers to, if that still lives.
PyRef referent_of(Object weak_reference);

}  // namespace kspy::shim
