#include "shim/python/objects.h"

#include "shim/loader/objects.h"

namespace kspy::shim {
namespace {

// All of these but PyCell_Type are in CPython's stable ABI.
struct Api {
  bool is_whole = true;

  template <typename T>
  T* find(std::string_view symbol) {
    T* found = first_definition<T>(symbol);
    is_whole = is_whole && found != nullptr;
    return found;
  }

  int (*take_gil)() = find<int()>("PyGILState_Ensure");
  void (*release_gil)(int) = find<void(int)>("PyGILState_Release");
  void (*fetch_error)(Object*, Object*, Object*) = find<void(Object*, Object*, Object*)>("PyErr_Fetch");
  void (*restore_error)(Object, Object, Object) = find<void(Object, Object, Object)>("PyErr_Restore");
  void (*clear_error)() = find<void()>("PyErr_Clear");
  void (*add_reference)(Object) = find<void(Object)>("Py_IncRef");
  void (*drop_reference)(Object) = find<void(Object)>("Py_DecRef");
  int (*is_subtype)(Object, Object) = find<int(Object, Object)>("PyType_IsSubtype");
  Object (*dict_of)(Object, void*) = find<Object(Object, void*)>("PyObject_GenericGetDict");
  Object (*item)(Object, const char*) = find<Object(Object, const char*)>("PyDict_GetItemString");
  Object (*item_at)(Object, Object) = find<Object(Object, Object)>("PyDict_GetItem");
  Object (*intern)(const char*) = find<Object(const char*)>("PyUnicode_InternFromString");
  Object (*repr)(Object) = find<Object(Object)>("PyObject_Repr");
  int (*next_item)(Object, ssize_t*, Object*,
                   Object*) = find<int(Object, ssize_t*, Object*, Object*)>("PyDict_Next");
  Object (*items)(Object) = find<Object(Object)>("PyDict_Items");
  ssize_t (*list_size)(Object) = find<ssize_t(Object)>("PyList_Size");
  Object (*list_item)(Object, ssize_t) = find<Object(Object, ssize_t)>("PyList_GetItem");
  const char* (*utf8)(Object, ssize_t*) = find<const char*(Object, ssize_t*)>("PyUnicode_AsUTF8AndSize");
  Object (*weak_reference)(Object, Object) = find<Object(Object, Object)>("PyWeakref_NewRef");
  Object (*call)(Object, Object) = find<Object(Object, Object)>("PyObject_CallObject");
  long long (*to_integer)(Object, int*) = find<long long(Object, int*)>("PyLong_AsLongLongAndOverflow");
  Object (*to_digits)(Object, int) = find<Object(Object, int)>("PyNumber_ToBase");
  double (*to_real)(Object) = find<double(Object)>("PyFloat_AsDouble");
  Object (*list_as_tuple)(Object) = find<Object(Object)>("PyList_AsTuple");
  unsigned long (*flags_of)(Object) = find<unsigned long(Object)>("PyType_GetFlags");
  Object int_type = find<const std::byte>("PyLong_Type");
  Object float_type = find<const std::byte>("PyFloat_Type");
  Object list_type = find<const std::byte>("PyList_Type");
  Object cell_type = find<const std::byte>("PyCell_Type");
  Object type_type = find<const std::byte>("PyType_Type");
  Object dict_type = find<const std::byte>("PyDict_Type");
  Object none = find<const std::byte>("_Py_NoneStruct");
  // Python 3.9 lacks these.
  int (*disable_collection)() = first_definition<int()>("PyGC_Disable");
  int (*enable_collection)() = first_definition<int()>("PyGC_Enable");
  PythonOffsets offsets;
  const Interpreter* interpreter;
};

// Not a guarded static: a thread would wait for the guard with the GIL, and its holder for the loader.
std::atomic<const Api*> found_api;

const Api* find_api() {
  const Interpreter* interpreter = python_interpreter();
  if (interpreter == nullptr) return nullptr;
  const Api* known = found_api.load(std::memory_order_acquire);
  if (known == nullptr || known->interpreter != interpreter)
    found_api = known = new Api{.offsets = interpreter->offsets, .interpreter = interpreter};
  return known->is_whole ? known : nullptr;
}

const Api& api() { return *found_api.load(std::memory_order_acquire); }

bool is_python_class(Object type) {
  constexpr unsigned long kHeapType = 1UL << 9;
  return (api().flags_of(type) & kHeapType) != 0;
}

}  // namespace

Gil::Gil() {
  // A thread that asks an ending interpreter for the GIL is made to exit.
  if (find_api() == nullptr || api().interpreter->is_finalizing() != 0 ||
      api().interpreter->this_thread() == nullptr)
    return;
  state_ = api().take_gil();
  api().fetch_error(exception_.data(), &exception_[1], &exception_[2]);
  // Before 3.12, any allocation can start a garbage collection, which would run the program's finalizers
  // here.
  if (api().offsets.minor < 12 && api().disable_collection != nullptr)
    has_disabled_collection_ = api().disable_collection() != 0;
}

Gil::~Gil() {
  if (!state_) return;
  if (has_disabled_collection_) api().enable_collection();
  api().restore_error(exception_[0], exception_[1], exception_[2]);
  api().release_gil(*state_);
}

PyRef::~PyRef() {
  if (object_ != nullptr) api().drop_reference(object_);
}

PyRef PyRef::borrow(Object object) {
  if (object != nullptr) api().add_reference(object);
  return adopt(object);
}

PyRef PyRef::adopt(Object object) {
  if (object == nullptr) api().clear_error();
  PyRef reference;
  reference.object_ = object;
  return reference;
}

PyRef PyRef::key(const char* text) { return adopt(api().intern(text)); }

bool PyRef::is_none() const { return object_ == nullptr || object_ == api().none; }

bool PyRef::is_dict() const { return is_instance(object_, api().dict_type); }

std::string_view PyRef::class_name() const {
  if (object_ == nullptr) return {};
  const PythonOffsets& offsets = api().offsets;
  return field<const char*>(type_of(offsets, object_), offsets.header_bytes() + PythonOffsets::kTypeName);
}

PyRef PyRef::attributes() const {
  // Asking a built-in class for its dict would give it a new one.
  if (object_ == nullptr || is_instance(object_, api().type_type)) return {};
  return adopt(api().dict_of(object_, nullptr));
}

PyRef PyRef::item(const char* key) const { return is_dict() ? borrow(api().item(object_, key)) : PyRef(); }

PyRef PyRef::item(const PyRef& key) const {
  return is_dict() && key ? borrow(api().item_at(object_, key.get())) : PyRef();
}

void PyRef::for_each_item(FunctionRef<void, const PyRef&, const PyRef&> visit) const {
  if (!is_dict()) return;
  if (!api().offsets.is_free_threaded) {
    // A finalizer may change the dict meanwhile. PyDict_Next checks its position, so that is no crash.
    ssize_t position = 0;
    for (Object key = nullptr, value = nullptr; api().next_item(object_, &position, &key, &value) != 0;)
      visit(borrow(key), borrow(value));
    return;
  }
  // A copy, because no GIL keeps other threads from the dict.
  const PyRef items = adopt(api().items(object_));
  for (ssize_t index = 0; items && index < api().list_size(items.get()); ++index) {
    const std::span pair = tuple_items(*api().interpreter, api().list_item(items.get(), index));
    visit(borrow(pair[0]), borrow(pair[1]));
  }
}

std::optional<std::string_view> PyRef::text() const {
  ssize_t size = 0;
  const char* bytes = object_ != nullptr ? api().utf8(object_, &size) : nullptr;
  if (bytes != nullptr) return std::string_view(bytes, static_cast<std::size_t>(size));
  api().clear_error();
  return std::nullopt;
}

std::optional<std::int64_t> PyRef::integer() const {
  if (!is_instance(object_, api().int_type)) return std::nullopt;
  int overflow = 0;
  const std::int64_t value = api().to_integer(object_, &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

std::string PyRef::digits() const {
  if (!is_instance(object_, api().int_type)) return {};
  return std::string(adopt(api().to_digits(object_, 10)).text().value_or(""));
}

std::optional<double> PyRef::real() const {
  return is_instance(object_, api().float_type) ? std::optional(api().to_real(object_)) : std::nullopt;
}

std::string PyRef::torch_name() const {
  constexpr std::array kClasses = {"torch.dtype", "torch.device", "torch.layout", "torch.memory_format"};
  if (std::ranges::count(kClasses, class_name()) == 0 || is_python_class(type_of(api().offsets, object_)))
    return {};
  return std::string(adopt(api().repr(object_)).text().value_or(""));
}

std::optional<std::vector<PyRef>> PyRef::elements() const {
  const PyRef tuple =
      is_instance(object_, api().list_type) ? adopt(api().list_as_tuple(object_)) : borrow(object_);
  if (!is_instance(tuple.get(), static_cast<Object>(api().interpreter->tuple_type))) return std::nullopt;
  const std::span items = items_of_any_tuple(tuple.get());
  std::vector<PyRef> elements;
  elements.reserve(items.size());
  for (const Object item : items) elements.push_back(borrow(item));
  return elements;
}

std::vector<PyRef> PyRef::field_names() const {
  const Object type = object_ != nullptr ? type_of(api().offsets, object_) : nullptr;
  if (type == nullptr || !is_python_class(type)) return {};
  return adopt(api().dict_of(type, nullptr)).item("_fields").elements().value_or(std::vector<PyRef>());
}

PyRef PyRef::weak_reference() const {
  return object_ != nullptr ? adopt(api().weak_reference(object_, nullptr)) : PyRef();
}

PyRef self_of(const PythonFrame& frame) {
  const PythonOffsets& offsets = frame.offsets;
  Object self = frame.local_count() > 0 ? frame.local(0) : nullptr;
  if (self == nullptr && offsets.minor <= 10) {
    const std::span names =
        tuple_items(*api().interpreter, field<Object>(frame.code, PythonOffsets::kCellNames));
    const auto found = std::ranges::find(names, "self", [&](Object name) { return text_of(offsets, name); });
    if (found != names.end())
      self = frame.local(frame.local_count() + static_cast<int>(found - names.begin()));
  }
  return PyRef::borrow(is_instance(self, api().cell_type) ? field<Object>(self, offsets.header_bytes())
                                                          : self);
}

std::span<const Object> items_of_any_tuple(Object object) {
  const Api* found = find_api();
  if (found == nullptr || !is_instance(object, static_cast<Object>(found->interpreter->tuple_type)))
    return {};
  const Object body = object + found->offsets.header_bytes();
  return {reinterpret_cast<const Object*>(body + found->offsets.tuple_items()), field<std::size_t>(body, 0)};
}

bool is_instance(Object object, Object type) {
  const Api* found = find_api();
  if (object == nullptr || type == nullptr || found == nullptr) return false;
  const Object own_type = type_of(found->offsets, object);
  return own_type == type || found->is_subtype(own_type, type) != 0;
}

[[gnu::hot]] bool refers_to(Object weak_reference, Object object) {
  return field<Object>(weak_reference, api().offsets.header_bytes()) == object;
}

PyRef referent_of(Object weak_reference) {
  PyRef referent = PyRef::adopt(api().call(weak_reference, nullptr));
  return referent.get() != api().none ? std::move(referent) : PyRef();
}

}  // namespace kspy::shim
