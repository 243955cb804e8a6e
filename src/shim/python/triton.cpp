#include "shim/python/triton.h"

#include <unwind.h>

#include "binary/cpython.h"
#include "shim/link/connection.h"
#include "shim/python/values.h"
#include "shim/state/driver.h"
#include "shim/state/modules.h"

namespace kspy::shim {
namespace {

// The autotuner is a few calls above the load.
constexpr std::size_t kMaxLoadingFrames = 12;

// Unlike look_for_python, it says nothing about the stacks of a version that it does not know.
const Interpreter* readable_python() {
  if (python_interpreter() != nullptr) return python_interpreter();
  const auto version = first_definition<const char*()>("Py_GetVersion");
  if (version != nullptr && binary::known_python_build(version())) look_for_python();
  return python_interpreter();
}

// The method that has called the driver, and then those of Inductor's runtime that led to it. Empty if
// something else is loading, which may hold a lock that a thread with the GIL waits for.
std::vector<PythonFrame> loading_frames(const Interpreter& python) {
  std::vector<PythonFrame> frames;
  for_each_python_frame(python, [&](const PythonFrame& frame) {
    const bool is_tritons = frames.empty() && frame.is_function("_init_handles") &&
                            frame.file().ends_with("/compiler/compiler.py");
    const bool is_inductors =
        (!frames.empty() || frame.is_function("load_kernel")) && frame.is_in("/_inductor/runtime/");
    if (is_tritons || is_inductors) frames.push_back(frame);
    return (is_tritons || is_inductors) && frames.size() < kMaxLoadingFrames;
  });
  return frames;
}

PyRef innermost_self_with(const char* attribute, std::span<const PythonFrame> frames) {
  for (const PythonFrame& frame : frames) {
    if (PyRef self = self_of(frame); self.attribute(attribute)) return self;
  }
  return {};
}

PyRef either(PyRef first, PyRef second) { return first ? std::move(first) : std::move(second); }

// The first frame is a CompiledKernel's, or else a static launcher's, which keeps far less.
std::string describe_load(std::span<const PythonFrame> frames) {
  const Gil gil;
  if (!gil) return {};
  const PyRef kernel = self_of(frames.front());
  const PyRef source = kernel.attribute("src");
  const PyRef compile_meta = innermost_self_with("compile_meta", frames).attribute("compile_meta");
  const PyRef autotuner = innermost_self_with("mutated_arg_names", frames);
  const PyRef function = (source ? source : autotuner).attribute("fn");
  return pack_values({{"arg_names", (source ? function : kernel).attribute("arg_names")},
                      {"signature", either(source.attribute("signature"), compile_meta.item("signature"))},
                      {"constants", either(source.attribute("constants"), compile_meta.item("constants"))},
                      {"options", either(kernel.attribute("metadata"), PyRef::borrow(compile_meta.get()))},
                      {"source", either(function.attribute("_src"), function.attribute("src"))},
                      {"has_global_scratch", kernel.attribute("has_global_scratch")},
                      {"has_profile_scratch", kernel.attribute("has_profile_scratch")},
                      {"custom_kernel", autotuner.attribute("custom_kernel")},
                      {"mutated_arg_names", autotuner.attribute("mutated_arg_names")}},
                     wire::kMaxTritonBytes);
}

// Triton builds this extension to call the driver.
bool is_called_by_triton() {
  const std::optional<LoadedObject> caller = object_at(this_thread.loader);
  return caller && std::strstr(caller->name(), "/cuda_utils.") != nullptr;
}

// Another tool's wrapper may hold a lock across the call, and a thread with the GIL may be waiting for that.
bool is_in_wrapper(const void* code, std::initializer_list<std::string_view> calls) {
  const std::optional<LoadedObject> object = object_at(code);
  return object && std::ranges::any_of(calls, [&](auto call) { return object->definition(call) != nullptr; });
}

_Unwind_Reason_Code find_caller(_Unwind_Context* context, void* caller) {
  const auto* code = reinterpret_cast<const void*>(_Unwind_GetIP(context));
  *static_cast<const void**>(caller) = code;
  return is_own_code(code) ? _URC_NO_REASON : _URC_END_OF_STACK;
}

}  // namespace

// This unwinds, because noting the caller would cost every launch, and few take the GIL.
bool is_launch_wrapped() {
  const void* caller = nullptr;
  _Unwind_Backtrace(find_caller, static_cast<void*>(&caller));
  return is_in_wrapper(caller, {"cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"});
}

void report_if_tritons(const void* module) {
  wire::RingWriter* ring = connected_ring();
  if (ring == nullptr || this_thread.in_driver || !object_with_name_part("/libtriton.")) return;
  const Interpreter* python = readable_python();
  const std::vector<PythonFrame> frames =
      python != nullptr ? loading_frames(*python) : std::vector<PythonFrame>();
  if (frames.empty() && !is_called_by_triton()) return;
  const bool is_wrapped = is_in_wrapper(this_thread.loader, {"cuModuleLoadData", "cuModuleLoad"});
  const std::string values = frames.empty() || is_wrapped ? "" : describe_load(frames);

  const ColdSection cold;
  if (Image* image = find_loaded(cold, module).image) {
    ring->send(wire::EventKind::kImageTriton,
               wire::TritonEvent{image->announce(*ring, false), size_of(values)}, values);
  }
}

}  // namespace kspy::shim
