#include "shim/tensors/tensors.h"

#include "shim/link/connection.h"
#include "shim/python/objects.h"
#include "shim/python/triton.h"
#include "shim/state/driver.h"
#include "shim/watch/places.h"

namespace kspy::shim {
namespace {

// A tuple cannot change, so it is read without the GIL.
void add_tensors_in(const Interpreter& python, Object tuple, int depth, WordScratch& words) {
  for (const Object item : items_of_any_tuple(tuple)) {
    if (words.size() > wire::kMaxValueWords) return;
    if (const Words tensor = torch.tensor_in(python.offsets, item)) {
      torch.add_tensor(tensor, words);
    } else if (depth < wire::kMaxListDepth) {
      add_tensors_in(python, item, depth + 1, words);
    }
  }
}

// Triton and Inductor open no operator, but their launchers are Python methods that have the tensors in
// `*args`: Triton's `__call__`, the `run` of Inductor's static launcher, or else that of its autotuner.
void add_passed_to_triton(WordScratch& words) {
  const Interpreter* python = python_interpreter();
  // They call the driver, and never the runtime or cuBLAS.
  if (python == nullptr || this_thread.runtime_call != nullptr || this_thread.in_gemm) return;
  bool is_innermost = true;
  for_each_python_frame(*python, [&](const PythonFrame& frame) {
    // What expands tensor descriptors, and what Inductor generates to work out the grid.
    if (std::exchange(is_innermost, false) && (frame.is_function("inner") || frame.is_function("launcher")))
      return true;
    const bool is_launcher = (frame.is_function("__call__") && frame.is_in("/triton/backends/")) ||
                             (frame.is_function("run") && frame.is_in("/_inductor/runtime/"));
    for (int index = 0; is_launcher && words.empty() && index < frame.local_count(); ++index)
      add_tensors_in(*python, frame.local(index), 0, words);
    return false;
  });
}

}  // namespace

[[gnu::hot]] void ThreadTensors::look_at_python(wire::RingWriter& ring, FunctionRef<bool> may_take_gil) {
  if (std::exchange(is_in_python_, true)) return;
  // The autograd engine holds locks of its own, and changes the gradients.
  update_layer(ring, layer_, [&] { return !serves_backward_ && node().thread == 0 && may_take_gil(); });
  may_have_new_layer_ = true;
  is_in_python_ = false;
}

[[gnu::hot]] void ThreadTensors::note_forward(wire::RingWriter& ring, std::int64_t sequence) {
  last_sequence_ = sequence;
  if (!std::exchange(may_have_new_layer_, false) || forward_layer_ == layer_.path) return;
  forward_layer_ = layer_.path;
  if (ring.collector().selects_layers) note_layer_of_nodes({torch.thread_id(), sequence}, layer_.path);
  ring.send(wire::EventKind::kForward, wire::ForwardEvent{{torch.thread_id(), sequence}, layer_.path.size()},
            layer_.path);
}

void ThreadTensors::lose_forward() {
  wire::RingWriter* ring = forward_layer_ ? connected_ring() : nullptr;
  if (ring == nullptr) return;
  const KeepErrno keep_errno;
  forward_layer_.reset();
  may_have_new_layer_ = true;
  ring->send(wire::EventKind::kForward, wire::ForwardEvent{{torch.thread_id(), last_sequence_}, 0});
}

[[gnu::hot]] void ThreadTensors::enter(wire::RingWriter& ring, Words call, std::string_view name,
                                       std::span<const IValue> inputs) {
  const std::uint64_t forward_thread = torch.forward_thread_of(call);
  const std::int64_t sequence = torch.sequence_of(call);
  const bool is_nested = is_within_operator();
  // The engine wraps a node in a call that also adds up and reduces its results, and names that call after
  // it.
  const bool is_wrapper = !is_nested && !torch.has_schema(call) && name.starts_with("autograd::engine::");
  if (forward_thread != 0 && !calls_.empty() && !is_nested) calls_.back().node = {forward_thread, sequence};
  if (!is_nested && forward_thread == 0 && !is_wrapper) look_at_python(ring, [] { return true; });

  if (forward_thread == 0 && sequence >= 0) note_forward(ring, sequence);
  const bool is_recomputed =
      forward_thread == 0 && node().thread != 0 && (sequence >= 0 || calls_.back().is_recomputed);
  const wire::Sequence own_node = forward_thread != 0 ? wire::Sequence{forward_thread, sequence} : node();
  calls_.emplace_back() = {call,
                           inputs_.size(),
                           allocations_,
                           own_node,
                           is_nested || torch.has_schema(call),
                           is_recomputed,
                           name == "aten::zero_" || name == "aten::copy_"};
  if (!inputs.empty()) torch.add_values(inputs, inputs_);
}

[[gnu::hot]] void ThreadTensors::send_outputs(const Call& ended, std::size_t depth) {
  wire::RingWriter* ring = connected_ring();
  if (ring == nullptr) return;
  const KeepErrno keep_errno;
  outputs_.clear();
  torch.add_values(torch.outputs_of(ended.call), outputs_);
  const wire::OutputsEvent event{thread_id(), static_cast<std::uint32_t>(depth), ended.has_launched ? 1U : 0U,
                                 ended.has_helpers ? 1U : 0U, size_of(outputs_)};
  ring->send(wire::EventKind::kOutputs, event, outputs_);
}

[[gnu::hot]] void ThreadTensors::leave(Words call) {
  const auto ended = find_call(calls_, call);
  if (ended == calls_.end()) return;
  // What `torch.empty` returns may go to a kernel that no operator launches.
  const bool has_allocated =
      allocations_ != ended->allocations_before && torch.has_schema(call) && torch.has_outputs(call);
  if (ended->has_launched || has_allocated)
    send_outputs(*ended, static_cast<std::size_t>(ended - calls_.begin()) + 1);
  if (ended != calls_.begin())
    std::prev(ended)->has_helpers |= ended->has_launched || ended->has_helpers || ended->is_memset_or_copy;
  inputs_.cut_to(ended->inputs_start);
  calls_.erase(ended, calls_.end());
}

[[gnu::hot]] void ThreadTensors::send_scope(wire::RingWriter& ring) {
  const KeepErrno keep_errno;
  // Not a member, since a finalizer can launch while the GIL is held below.
  WordScratch passed;
  if (torch.has_values) add_passed_to_triton(passed);
  // Triton calls the driver itself. Any other library may hold a lock that a thread with the GIL waits for.
  if (torch.has_values && !is_within_operator()) {
    look_at_python(
        ring, [&] { return !passed.empty() && !this_thread_holds(Lock::kTurn) && !is_launch_wrapped(); });
  }

  const bool is_new = !calls_.empty() && !std::exchange(calls_.back().has_launched, true);
  const std::span inputs = inputs_.from(is_new ? calls_.back().inputs_start : inputs_.size());
  schema_.clear();
  if (is_new && torch.has_schema(calls_.back().call)) torch.add_schema(calls_.back().call, schema_);
  // A node on the CPU has its caller's frames below it, so only on the engine's own threads does a module
  // tell.
  const bool is_recomputed =
      (serves_backward_ && layer_.is_in_module) || (!calls_.empty() && calls_.back().is_recomputed);
  scope_node_ = is_recomputed ? wire::Sequence() : node();
  const wire::ScopeEvent event{scope_node_,     thread_id(),     size_of(calls_),  is_new ? 1U : 0U,
                               size_of(inputs), size_of(passed), size_of(schema_), size_of(layer_.path)};
  ring.send(wire::EventKind::kScope, event, inputs, passed, schema_, layer_.path);
}

}  // namespace kspy::shim
