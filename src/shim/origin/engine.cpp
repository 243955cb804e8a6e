#include "shim/origin/engine.h"

#include "binary/pytorch.h"
#include "shim/loader/imports.h"
#include "shim/origin/origin.h"

namespace kspy::shim {
namespace {

// A std::string of PyTorch's, whose memory is not for this library's operator delete.
struct TorchString {
  char* text;
  std::size_t size;
  std::array<std::size_t, 2> room;  // A short text, or else the capacity.
};

using GetName = void(TorchString* name, Words node);

// at::RecordFunctionTLS, which begins with a vector.
struct LocalObservers {
  const void *begin, *end, *end_of_room;
  std::uint8_t is_enabled;

  bool empty() const { return begin == end; }
};

// Set before the imports are rebound.
struct Engine {
  OnStart* on_start;
  BeginCall* begin_call;
  std::uintptr_t library_begin, library_end;
  std::span<const std::byte> thread_main;
  void (*make_call)(Words call, std::uint8_t scope);
  void (*run_start_callbacks)(Words call);
  void (*evaluate_function)(void* self, void* task, Words node, void* inputs, void* queue);
  GetName* name_of_class;
  std::size_t name_index;  // In a node's vtable.
  void (*sized_delete)(void* memory, std::size_t size);
  const LocalObservers* (*get_observers)();
  void (*set_observers)(const LocalObservers*);
} engine;

// A RecordFunction has them after its vtable, and with no `has_value`.
StepCallbacks& callbacks_of(Words call) {
  return *reinterpret_cast<StepCallbacks*>(const_cast<std::int64_t*>(call) + 1);
}

[[gnu::hot]] void make_call_and_hide_step(Words call, std::uint8_t scope) {
  engine.make_call(call, scope);
  const std::uintptr_t offset = number_of(__builtin_return_address(0)) - number_of(engine.thread_main.data());
  if (offset >= engine.thread_main.size() || !callbacks_of(call).has_only(engine.on_start)) return;
  callbacks_of(call).count = 0;
  EngineStep& step = thread_origin().engine_step;
  step.hidden_call = call;
  step.is_resting = are_operators_resting();
}

// A node of Python's takes the GIL to say its name, and a launch may be under a lock that the GIL's holder
// wants.
bool can_name_in_launch(Words node) {
  const std::uintptr_t get_name = reinterpret_cast<const std::uintptr_t*>(node[0])[engine.name_index];
  return get_name >= engine.library_begin && get_name < engine.library_end;
}

[[gnu::hot]] void start_step_and_evaluate(void* self, void* task, Words node, void* inputs, void* queue) {
  ThreadOrigin& origin = thread_origin();
  EngineStep& step = origin.engine_step;
  const Words call = std::exchange(step.hidden_call, nullptr);
  origin.hidden.node = nullptr;
  if (call != nullptr && step.is_resting && can_name_in_launch(node)) {
    origin.hidden = {true, node, __builtin_dwarf_cfa(),
                     reinterpret_cast<const void*>(engine.evaluate_function)};
  } else if (call != nullptr) {
    const std::string& name = name_of_step(node, step);
    // PyTorch ends only a call that it has started, and `on_start` would find no name in this one.
    callbacks_of(call).count = 1;
    callbacks_of(call).inline_pairs[0].on_start = nullptr;
    engine.run_start_callbacks(call);
    engine.begin_call(call, name);
  }
  engine.evaluate_function(self, task, node, inputs, queue);
}

// Nothing here needs to notice a new global observer: each operator checks for one.
[[gnu::hot]] void set_observers_if_changed(const LocalObservers* wanted) {
  const LocalObservers* present = engine.get_observers();
  if (!wanted->empty() || !present->empty() || wanted->is_enabled != present->is_enabled)
    engine.set_observers(wanted);
}

const Import* find_import(const std::vector<Import>& imports, std::string_view symbol) {
  const auto found = std::ranges::find(imports, symbol, &Import::symbol);
  return found != imports.end() ? &*found : nullptr;
}

template <typename Function>
bool find_function(Function*& function, std::string_view symbol) {
  function = first_definition<Function>(symbol);
  return function != nullptr;
}

bool find_node_name(const LoadedObject& library) {
  constexpr std::size_t kVtableHeaderWords = 2;
  const std::span bytes = library.bytes_of(binary::torch_symbol::kNodeVtable);
  const std::span vtable(reinterpret_cast<GetName* const*>(bytes.data()), bytes.size() / sizeof(void*));
  if (!find_function(engine.name_of_class, binary::torch_symbol::kNodeName)) return false;
  const auto found = std::ranges::find(vtable, engine.name_of_class);
  engine.name_index = static_cast<std::size_t>(found - vtable.begin()) - kVtableHeaderWords;
  return found != vtable.end();
}

void spare_naming(const LoadedObject& library, const std::vector<Import>& imports) {
  using namespace binary::torch_symbol;
  const Import* make_call = find_import(imports, kMakeRecordFunction);
  const Import* evaluate = find_import(imports, kEvaluateFunction);
  const Import* sized_delete = find_import(imports, kSizedDelete);
  if (make_call == nullptr || evaluate == nullptr || sized_delete == nullptr || !find_node_name(library) ||
      !find_function(engine.make_call, kMakeRecordFunction) ||
      !find_function(engine.run_start_callbacks, kRunStartCallbacks) ||
      !find_function(engine.evaluate_function, kEvaluateFunction))
    return;
  engine.thread_main = library.bytes_of(kThreadMain);
  // A process can have several. The slot has the library's own, or the stub that binds it.
  engine.sized_delete = reinterpret_cast<decltype(engine.sized_delete)>(*sized_delete->slot);
  if (rebind(library, *evaluate, reinterpret_cast<void*>(start_step_and_evaluate)))
    rebind(library, *make_call, reinterpret_cast<void*>(make_call_and_hide_step));
}

void spare_rebuilding(const LoadedObject& library, const std::vector<Import>& imports) {
  using namespace binary::torch_symbol;
  const Import* set_observers = find_import(imports, kSetLocalObservers);
  if (set_observers != nullptr && find_function(engine.get_observers, kGetLocalObservers) &&
      find_function(engine.set_observers, kSetLocalObservers))
    rebind(library, *set_observers, reinterpret_cast<void*>(set_observers_if_changed));
}

}  // namespace

[[gnu::hot]] const std::string& name_of_step(Words node, EngineStep& step) {
  const auto* vtable = reinterpret_cast<GetName* const*>(node[0]);
  if (vtable == step.plain_class) return step.plain_name;
  GetName* get_name = vtable[engine.name_index];
  TorchString name;
  get_name(&name, node);
  step.name.assign(kStepPrefix).append(name.text, name.size);
  if (static_cast<void*>(name.text) != name.room.data()) engine.sized_delete(name.text, name.room[0] + 1);
  // Such a node, as AccumulateGrad is, demangles its class each time.
  if (get_name == engine.name_of_class) {
    step.plain_class = vtable;
    step.plain_name = step.name;
  }
  return step.name;
}

void spare_engine(const LoadedObject& library, OnStart* on_start, BeginCall* begin_call) {
  using namespace binary::torch_symbol;
  engine.on_start = on_start;
  engine.begin_call = begin_call;
  engine.library_begin = library.begin();
  engine.library_end = library.end();
  const std::vector<Import> imports = imports_of(library, [](std::string_view symbol) {
    return symbol == kMakeRecordFunction || symbol == kEvaluateFunction || symbol == kSizedDelete ||
           symbol == kSetLocalObservers;
  });
  spare_naming(library, imports);
  spare_rebuilding(library, imports);
}

}  // namespace kspy::shim
