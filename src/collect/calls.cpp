// To follow one more call, give it a KSPY_CALL row in shim/hook_table.h, and a decoder here. A decoder can do
// all that a TraceState offers, such as `trace.add(record::Mark{...})` or `trace.add_notice(...)`.
#include "collect/process_trace.h"

namespace kspy::collect {
namespace {

struct HookedCall : wire::CallEvent {
  wire::Bytes words;

  bool has_succeeded() const { return status == 0; }
  // An output argument has the value that the call stored, or 0 if the call failed.
  std::uint64_t argument(std::size_t index) const {
    wire::Bytes rest = words.subspan(std::min(index * sizeof(std::uint64_t), words.size()));
    return wire::take<std::uint64_t>(rest).value_or(0);
  }
};

void decode_multicast(const HookedCall& call, TraceState& trace) {
  if (call.has_succeeded()) trace.multicast_handles.insert(call.argument(0));
}

// A plain load from a multicast object is undefined, so it must not be a buffer, which kspy would read.
void decode_mem_map(const HookedCall& call, TraceState& trace) {
  using enum wire::MemoryChange;
  if (call.has_succeeded())
    trace.change_memory({call.argument(0), call.argument(1),
                         trace.multicast_handles.erase(call.argument(3)) == 0 ? kMapped : kForeign});
}

// --capture cannot save a texture or a surface, and so has to recognise a kernel that takes one.
void decode_texture(const HookedCall& call, TraceState& trace) {
  if (call.has_succeeded()) trace.observer->on_texture(call.argument(0));
}

void decode_export(const HookedCall& call, const TraceState& trace) {
  const Buffer* allocation = trace.buffers.find_allocation(call.argument(1));
  if (call.has_succeeded() && allocation != nullptr) allocation->is_exported = true;
}

}  // namespace

void decode_call(wire::Bytes bytes, TraceState& trace) {
  const HookedCall call{wire::take<wire::CallEvent>(bytes).value(), bytes};
  switch (call.id) {
    case wire::call_id("cuMemMap"): return decode_mem_map(call, trace);
    case wire::call_id("cuMulticastAddDevice"): return decode_multicast(call, trace);
    case wire::call_id("cuIpcGetMemHandle"): return decode_export(call, trace);
    case wire::call_id("cuTexObjectCreate"):
    case wire::call_id("cuSurfObjectCreate"): return decode_texture(call, trace);
    default: return;
  }
}

}  // namespace kspy::collect
