// Tells the collector who is launching (the stack, NVTX ranges and PyTorch operators), whenever that has
// changed since the thread's last launch.
#pragma once

#include "shim/link/connection.h"
#include "shim/origin/resting.h"
#include "shim/origin/xla.h"
#include "shim/tensors/tensors.h"
#include "wire/annotations.h"

namespace kspy::shim {

struct NvtxRange {
  std::uint64_t owner;  // A pushed range's domain, or a started range's id.
  std::string text;     // As in wire::OriginEvent.
  std::optional<XlaPayload> xla;
};

struct Operator {
  const void* call;
  std::uint32_t name_start;
  std::uint32_t shapes_start;
  bool has_shapes;
  bool should_not_launch = false;  // Itself, as against through inner operators.
};

// For the call in which the autograd engine evaluates a node: see engine.h.
struct EngineStep {
  Words hidden_call = nullptr;
  bool is_resting = false;  // Then that call stays hidden.
  std::string name;
  // The last class of nodes that had no name of its own, and the name of its steps.
  const void* plain_class = nullptr;
  std::string plain_name;
};

// What a thread is in the middle of, as far as NVTX and PyTorch have said.
struct ThreadOrigin {
  bool runs_backward = false;
  std::vector<NvtxRange> ranges;
  std::size_t ranges_past_limit = 0;
  std::vector<Operator> operators;
  Scratch<char> operator_names;
  WordScratch shapes;
  ThreadTensors tensors;
  EngineStep engine_step;
  HiddenCalls hidden;
  bool is_in_ruled_out_layer = false;  // Its latest launch is: see watch/places.h.

  // What the collector was last told.
  bool has_changed = true;
  std::uint64_t stack = wire::kNoStack;
  std::uint32_t connection = 0;
  std::uint32_t started_ranges_version = 0;
  std::string started_ranges;
  std::string pushed_ranges;
};

// Made on first use, and freed when the thread ends.
ThreadOrigin& thread_origin();

[[gnu::noinline]] void send_origin(wire::RingWriter& ring, const std::atomic<bool>* is_never_watched);

// Call before a launch's event, with its kernel's flag unless it is a graph's.
inline void note_origin(wire::RingWriter& ring, const std::atomic<bool>* is_never_watched = nullptr) {
  if (has_origins()) [[unlikely]]
    send_origin(ring, is_never_watched);
}

// Call after a launch. Two graph captures can hold the same launch from different callers.
void report_if_captured(wire::RingWriter& ring, CUstream stream);

// The hook on the calls that add a node to a graph. XLA makes them within the range of the node's operation.
void note_new_node(Succeeded call, CUgraphNode* node);

// The hook on torch::autograd::Engine::execute. Its kernels are launched by threads that have no ranges and
// no Python frames, so they are given those of the thread that waits here.
void* await_backward(RealOf<void*> real);
// The hook on torch::autograd::Engine::thread_init, in which those threads spend their lives.
void run_backward(RealOf<void> real);

// Names this library in NVTX's variable, unless another tool has it.
void offer_to_nvtx();
// Ranges that are started and ended, as against pushed and popped, belong to the whole process.
void update_started_ranges(ThreadOrigin& origin);

// Says what kspy cannot do with the program's PyTorch, and starts --ops. PyTorch can be imported at any time,
// so call this whenever the program has something new to show. It acts once, when PyTorch has been loaded.
[[gnu::cold]] void look_for_pytorch(const wire::RingWriter& ring);
inline std::atomic<bool> has_found_pytorch;
// Calls that have begun still report their end.
void stop_observing_operators();

// Sends the thread's stack if it is new, and returns its key. It is Python's if the thread has frames there,
// and otherwise the native one, unless `python_only`.
[[gnu::noinline]] std::uint64_t send_stack(wire::RingWriter& ring, bool python_only);
// Call after a fork, which has a new collector, or an unload, after which addresses mean something else.
void forget_stacks();

}  // namespace kspy::shim
