#include "shim/tensors/modules.h"

#include <unordered_map>

#include "shim/python/objects.h"
#include "shim/state/locks.h"
#include "shim/tensors/torch_abi.h"

namespace kspy::shim {
namespace {

constexpr std::size_t kMaxModuleDepth = 200;
constexpr std::size_t kFewModules = 1024;
constexpr std::size_t kMaxEnteredModels = 64;
// Generating text enters a model for each token. So the tree of a model with more modules than this is read
// again on entry only after kRestFactor times as long as it took.
constexpr std::size_t kLargeModel = 300;
constexpr std::int64_t kRestFactor = 50;

struct Module {
  // Strong references would keep the program's tensors alive. Another module can get a dead one's address.
  Object weak_reference = nullptr;
  Object model = nullptr;
  std::string path;
  // Several modules have it as a child, or none has, as with `nn.Softmax(-1)(x)`. Its caller says where it
  // is.
  bool is_shared = false;
  std::uint64_t reading = 0;  // Of its model, when that last came to it.
};

struct Modules {
  std::unordered_map<Object, Module> known;
  std::unordered_map<Object, std::int64_t> rests_until_by_model;
  std::size_t sweep_at = kFewModules;
  std::uint64_t readings = 0;

  Module* find(Object module) {
    const auto found = known.find(module);
    return found != known.end() && refers_to(found->second.weak_reference, module) ? &found->second : nullptr;
  }
};

// Visits the modules that the thread is in, from the innermost on, while `visit` returns true.
void for_each_running_module(const Interpreter& python, const auto& visit) {
  // Module.__call__. The `self` of _call_impl is in a cell.
  for_each_python_frame(python, [&](const PythonFrame& frame) {
    const bool is_module = frame.is_function("_wrapped_call_impl") && frame.local_count() > 0;
    return !is_module || frame.local(0) == nullptr || visit(frame.local(0));
  });
}

// From here on, all but update_layer need the GIL. A reference is dropped only outside the ColdSection,
// because that can run the program's finalizers.
bool remember(const PyRef& module, Module added) {
  added.weak_reference = module.weak_reference().release();
  if (added.weak_reference == nullptr) return false;
  PyRef replaced;
  const ColdSection cold;
  replaced =
      PyRef::adopt(std::exchange(cold.state<Modules>().known[module.get()], std::move(added)).weak_reference);
  return true;
}

void forget_dead_modules() {
  std::vector<PyRef> references;
  const ColdSection cold;
  auto& modules = cold.state<Modules>();
  if (modules.known.size() < modules.sweep_at) return;
  std::erase_if(modules.known, [&](const auto& entry) {
    if (refers_to(entry.second.weak_reference, entry.first)) return false;
    references.push_back(PyRef::adopt(entry.second.weak_reference));
    modules.rests_until_by_model.erase(entry.first);
    return true;
  });
  modules.sweep_at = kFewModules + 2 * modules.known.size();
}

// Goes through a model in the order of named_modules(), so a shared module or weight gets its first name.
class ModelReader {
 public:
  ModelReader(wire::RingWriter& ring, const Interpreter& python, Object model)
      : ring_(ring), python_(python), model_(model) {}

  void read(const PyRef& module, std::size_t depth) {
    const PyRef attributes = module.attributes();
    const PyRef children = attributes.item(modules_key_);
    if (!children || depth > kMaxModuleDepth || !place(module)) return;
    ++module_count_;
    const std::size_t path_size = path_.size();
    for (const PyRef& tensors_key : tensors_keys_) {
      attributes.item(tensors_key).for_each_item([&](const PyRef& key, const PyRef& value) {
        const Words tensor = torch.tensor_in(python_.offsets, value.get());
        if (tensor == nullptr) return;
        extend_path(key.text().value_or(""));
        send_name(tensor, "");
        if (const Words gradient = torch.gradient_of(tensor)) send_name(gradient, ".grad");
        path_.resize(path_size);
      });
    }
    children.for_each_item([&](const PyRef& key, const PyRef& child) {
      // torch.compile's wrapper is left out of the paths, so that they are those of the eager model.
      if (const std::string_view name = key.text().value_or(""); name != "_orig_mod") extend_path(name);
      read(child, depth + 1);
      path_.resize(path_size);
    });
  }

  std::size_t module_count() const { return module_count_; }

 private:
  void extend_path(std::string_view name) { path_.append(path_.empty() ? "" : ".").append(name); }

  // Gives the module the current path. False if this reading has given it one before.
  bool place(const PyRef& module) {
    {
      const ColdSection cold;
      if (Module* known = cold.state<Modules>().find(module.get())) {
        known->is_shared = std::exchange(known->reading, reading_) == reading_;
        if (known->is_shared) return false;
        known->model = model_;
        known->path = path_;
        return true;
      }
    }
    return remember(module, {.model = model_, .path = path_, .reading = reading_});
  }

  void send_name(Words tensor, std::string_view suffix) {
    words_.clear();
    torch.add_tensor(tensor, words_);
    const wire::TensorNameEvent event{number_of(model_), std::exchange(is_first_, 0), size_of(words_),
                                      path_.size() + suffix.size()};
    ring_.send(wire::EventKind::kTensorName, event, words_, path_, suffix);
    ring_.prefetch_next(0);
  }

  wire::RingWriter& ring_;
  const Interpreter& python_;
  Object model_;
  std::uint64_t reading_ = ++ColdSection().state<Modules>().readings;
  PyRef modules_key_ = PyRef::key("_modules");
  std::array<PyRef, 2> tensors_keys_ = {PyRef::key("_parameters"), PyRef::key("_buffers")};
  std::string path_;
  WordScratch words_;
  std::size_t module_count_ = 0;
  std::uint32_t is_first_ = 1;
};

void read_model(wire::RingWriter& ring, const Interpreter& python, const PyRef& model) {
  const std::int64_t start = now_ns();
  ModelReader reader(ring, python, model.get());
  reader.read(model, 0);
  const std::int64_t taken = now_ns() - start;
  const ColdSection cold;
  cold.state<Modules>().rests_until_by_model[model.get()] =
      reader.module_count() > kLargeModel ? start + kRestFactor * taken : 0;
}

// The model that the module was last seen in, if both still live.
PyRef model_of(Object module) {
  PyRef reference;
  {
    const ColdSection cold;
    auto& modules = cold.state<Modules>();
    const Module* known = modules.find(module);
    const Module* model = known != nullptr ? modules.find(known->model) : nullptr;
    if (model == nullptr) return {};
    reference = PyRef::borrow(model->weak_reference);
  }
  return referent_of(reference.get());
}

// Reads the model of a module that kspy has not seen. In `model.encode(x)` no frame is Module.__call__'s for
// the model itself, so the `self` of any outer frame may be the model, if the module is in its tree.
PyRef read_new_model(wire::RingWriter& ring, const Interpreter& python, Object module) {
  std::vector<PyRef> outer;
  for_each_python_frame(python, [&](const PythonFrame& frame) {
    if (frame.local_count() > 0 && frame.local(0) != module) outer.push_back(PyRef::borrow(frame.local(0)));
    return true;
  });
  for (; !outer.empty(); outer.pop_back()) {
    if (!outer.back().attribute("_parameters")) continue;
    read_model(ring, python, outer.back());
    if (PyRef model = model_of(module)) return model;
  }
  PyRef model = PyRef::borrow(module);
  read_model(ring, python, model);
  return model;
}

// `current` is the model that the thread was in at its last operator, and so has been read.
[[gnu::noinline]] void learn_running_modules(wire::RingWriter& ring, const Interpreter& python,
                                             Object current) {
  std::vector<Object> running;
  for_each_running_module(python, [&](Object module) {
    running.push_back(module);
    return true;
  });
  const Gil gil;
  if (!gil || running.empty()) return;
  // A part of a known model keeps its path when it is called by itself.
  PyRef model = model_of(running.back());
  if (!model) {
    model = read_new_model(ring, python, running.back());
  } else if (model.get() != current) {
    read_model(ring, python, model);
  }
  for (const Object module : running) {
    if (model_of(module).get() != model.get())
      remember(PyRef::borrow(module), {.model = model.get(), .is_shared = true});
  }
  forget_dead_modules();
}

[[gnu::noinline]] void read_gradients(wire::RingWriter& ring, const Interpreter& python,
                                      std::span<const Object> models) {
  const Gil gil;
  if (!gil) return;
  for (const Object each : models) {
    // One that has since become part of another is read with that.
    if (const PyRef model = model_of(each); model.get() == each) read_model(ring, python, model);
  }
}

bool is_inside(std::string_view path, std::string_view outer) {
  return outer.empty() || (path.starts_with(outer) && path.substr(outer.size()).starts_with('.'));
}

// Sets the layer's model and path. False if kspy does not know a module, or should read the model again.
[[gnu::hot]] bool look_up(const Interpreter& python, Layer& layer) {
  const Object earlier_model = std::exchange(layer.model, nullptr);
  layer.path.clear();
  layer.is_in_module = false;
  bool is_known = true;
  for_each_running_module(python, [&](Object module) {
    const ColdSection cold;
    auto& modules = cold.state<Modules>();
    const Module* known = modules.find(module);
    layer.is_in_module = true;
    is_known = known != nullptr;
    if (!is_known) return false;
    if (!is_inside(layer.path, known->path) || layer.path.empty()) layer.path = known->path;
    layer.model = known->model;
    is_known = known->model == earlier_model || now_ns() < modules.rests_until_by_model[known->model];
    return known->is_shared;
  });
  return is_known;
}

// Empty outside any call of the model. Given the frame where the call is expected, it skips those within.
[[gnu::hot]] ModelCall call_of(const Interpreter& python, Object model, Object expected_frame = nullptr) {
  constexpr std::uint64_t kFactor = 0x100000001B3;
  ModelCall call;
  if (model == nullptr) return call;
  const auto visit = [&](const PythonFrame& frame) {
    if (frame.local_count() > 1 && frame.local(0) == model && frame.is_function("_wrapped_call_impl")) {
      const auto inputs =
          frame.local(1) != nullptr ? tuple_items(python, frame.local(1)) : std::span<const Object>();
      call = {frame.frame, number_of(inputs.empty() ? model : inputs[0])};
    } else if (call.frame != nullptr) {
      call.hash =
          (call.hash ^ number_of(frame.code)) * kFactor + static_cast<std::uint64_t>(frame.instruction);
    }
    return true;
  };
  for_each_python_frame(python, visit, expected_frame);
  return call;
}

}  // namespace

[[gnu::hot]] void update_layer(wire::RingWriter& ring, Layer& layer, FunctionRef<bool> may_take_gil) {
  const Interpreter* python = python_interpreter();
  if (python == nullptr) return;
  if (layer.has_new_gradients && may_take_gil()) {
    layer.has_new_gradients = false;
    read_gradients(ring, *python, layer.entered);
  }
  // A program can change a model between two calls, and run no operator meanwhile.
  if (call_of(*python, layer.model, layer.call.frame).hash != layer.call.hash) layer.model = nullptr;
  const Object earlier_model = layer.model;
  if (!look_up(*python, layer) && may_take_gil()) {
    learn_running_modules(ring, *python, earlier_model);
    look_up(*python, layer);
  }
  if (layer.model == earlier_model || layer.model == nullptr) return;
  layer.call = call_of(*python, layer.model);
  if (std::exchange(layer.has_run_backward, false)) layer.entered.clear();
  std::erase(layer.entered, layer.model);
  if (layer.entered.size() == kMaxEnteredModels) layer.entered.erase(layer.entered.begin());
  layer.entered.push_back(layer.model);
}

}  // namespace kspy::shim
