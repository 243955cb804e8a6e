// Finds PyTorch, and follows its operators with an observer of RecordFunction calls. PyTorch's profiler is
// another such observer, so the two work side by side.
#include "binary/pytorch.h"

#include "shim/hook_table.h"
#include "shim/loader/objects.h"
#include "shim/origin/dispatch.h"
#include "shim/origin/engine.h"
#include "shim/origin/origin.h"
#include "shim/python/frames.h"
#include "shim/tensors/host_uses.h"

namespace kspy::shim {
namespace {

namespace torch_symbol = binary::torch_symbol;

// at::RecordFunctionCallback. The first callback returns a std::unique_ptr, through its first parameter.
struct Observer {
  void** (*on_start)(void** context, Words call);
  void (*on_end)(Words call, void* context);
  double sampling = 1;
  // Operators, and the nodes of a backward pass. Other scopes can end on another thread.
  std::array<bool, 10> scopes = {true, true};
  bool needs_inputs = true;
  bool needs_outputs = false;
  bool needs_ids = false;
};

bool has_shapes = false;
std::atomic<std::uint64_t> observer_handle = 0;  // PyTorch counts them from 1.

// A NUL follows the name.
[[gnu::hot]] void begin_call(Words call, std::string_view name) {
  wire::RingWriter* ring = connected_ring();
  if (ring == nullptr) return;
  const KeepErrno keep_errno;
  ThreadOrigin& origin = thread_origin();
  if (origin.operator_names.size() + name.size() >= wire::kMaxOperatorNameBytes) return;
  const std::optional known_inputs = has_shapes ? torch.inputs_of(call) : std::nullopt;
  const std::span inputs = known_inputs.value_or(std::span<const IValue>());
  if (torch.has_values) origin.tensors.enter(*ring, call, name, inputs);
  const std::uint32_t shapes_start = size_of(origin.shapes);
  if (!inputs.empty()) torch.add_shapes(inputs, origin.shapes);
  origin.operators.emplace_back() = {
      call, size_of(origin.operator_names), shapes_start,
      known_inputs && origin.shapes.size() - shapes_start <= wire::kMaxShapeWords};
  std::memcpy(origin.operator_names.extend(name.size() + 1), name.data(), name.size() + 1);
  origin.has_changed = true;
  if (torch.has_values && ring->collector().records_order) report_host_use(*ring, call, name, inputs);
}

[[gnu::hot, gnu::flatten]] void** on_start(void** context, Words call) {
  *context = nullptr;
  if (!torch.is_async(call)) begin_call(call, torch.name(call));
  return context;
}

[[gnu::hot]] void on_end(Words call, void*) {
  ThreadOrigin& origin = thread_origin();
  const auto ended = find_call(origin.operators, call);
  if (ended == origin.operators.end()) return;
  if (torch.has_values) origin.tensors.leave(call);
  origin.operator_names.cut_to(ended->name_start);
  origin.shapes.cut_to(ended->shapes_start);
  origin.operators.erase(ended, origin.operators.end());
  origin.has_changed = true;
}

void observe_operators(const wire::RingWriter& ring, const LoadedObject& library, bool is_known_release) {
  has_shapes = is_known_release;
  // The layouts of a newer release are not known, so its memory is not read.
  if (!torch.find_names() || (has_shapes && !torch.find_shapes()))
    return report_notice("pytorch", binary::kNoOperators);
  if (ring.collector().records_tensors && !(has_shapes && torch.find_values()))
    report_notice("tensors", binary::kNoTensors);
  if (torch.has_values) look_for_python();
  observer_handle = first_definition<std::uint64_t(Observer)>(torch_symbol::kAddGlobalCallback)(
      {.on_start = on_start,
       .on_end = on_end,
       .needs_inputs = has_shapes,
       .needs_outputs = torch.has_values});
  if (!has_shapes) return;
  if (ring.collector().lets_operators_rest) find_aten_operators(library);
  observe_less(library, on_start, ring.collector().records_waits);
  spare_engine(library, on_start, begin_call);
}

constexpr bool is_in_table(std::string_view name) {
  return std::ranges::count(kHooks, name, &Hook::symbol) == 1;
}
static_assert(is_in_table(torch_symbol::kReportMemory) && is_in_table(torch_symbol::kThreadInit) &&
              is_in_table(torch_symbol::kExecute) && is_in_table(torch_symbol::kExecuteWithFlag));

// A definition that comes before libkspy.so, as in a program with a static libtorch, is never hooked.
bool is_hooked(std::string_view name) { return !definitions_of(name).empty(); }

// This also looks for a symbol, because a program can have PyTorch under any name.
std::optional<LoadedObject> find_pytorch() {
  if (const void* function = first_definition(torch_symbol::kAddGlobalCallback)) return object_at(function);
  return object_with_name_part("libtorch_cpu");
}

// conda keeps only the library for Python within the package.
std::optional<binary::PyTorchRelease> release_of(const LoadedObject& library) {
  const std::string path = object_with_name_part("libtorch_python").value_or(library).name();
  return binary::pytorch_release_in(path.substr(0, path.rfind('/') + 1) + "..");
}

}  // namespace

void stop_observing_operators() {
  const std::uint64_t handle = observer_handle.exchange(0);
  if (handle == 0) return;
  const KeepErrno keep_errno;
  if (auto* disable = first_definition<void(std::uint64_t)>("_ZN2at15disableCallbackEm")) disable(handle);
}

void look_for_pytorch(const wire::RingWriter& ring) {
  if (has_found_pytorch) return;
  const KeepErrno keep_errno;
  const std::optional<LoadedObject> library = find_pytorch();
  if (!library) return;
  // The undefined tensor has no vtable while its library is still being loaded.
  const auto* undefined = first_definition<const std::int64_t>(torch_symbol::kUndefinedTensor);
  if ((undefined != nullptr && undefined[0] == 0) || has_found_pytorch.exchange(true)) return;

  const std::optional<binary::PyTorchRelease> release = release_of(*library);
  if (const std::string drawback = release ? binary::drawback_of(*release) : ""; !drawback.empty())
    report_notice("pytorch", drawback);
  if (!binary::can_follow_backward(is_hooked)) report_notice("pytorch", binary::kNoBackwardHook);
  if (object_with_name_part("libc10_cuda") && !is_hooked(torch_symbol::kReportMemory))
    report_notice("pytorch", binary::kNoTensorHook);
  if (ring.collector().records_operators)
    observe_operators(ring, *library, !release || *release <= binary::kNewestPyTorch);
}

}  // namespace kspy::shim
