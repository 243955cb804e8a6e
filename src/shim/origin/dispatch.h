// Spares PyTorch the work of showing kspy's observer what no record needs.
//
// Most operators launch no kernel themselves, yet for an observer PyTorch makes a RecordFunction for each,
// and boxes its inputs and outputs. Before that, at::_ops::NAME::call asks which observers there are and what
// they need. kspy stands in for that question, knows the operator by the return address, and lowers the
// answer if its own observer is the only one. With another, such as the profiler, the answer stays as it is.
#pragma once

#include "shim/loader/objects.h"
#include "shim/tensors/torch_abi.h"

namespace kspy::shim {

using OnStart = void**(void** context, Words call);

// std::optional<at::StepCallbacks>, which begins with a c10::SmallVector.
struct StepCallbacks {
  struct Pair {
    OnStart* on_start;
    const void* on_end;
  };

  const Pair* pairs;
  std::uint32_t count;
  std::uint32_t capacity;
  std::array<Pair, 4> inline_pairs;
  std::uint64_t thread_id;
  std::uint8_t scope;
  std::uint8_t needs_inputs;
  std::uint8_t needs_outputs;
  std::uint8_t needs_ids;
  alignas(void*) std::uint8_t has_value;

  bool is_inline() const { return pairs == inline_pairs.data(); }
  bool has_only(OnStart* on_start) const {
    return count == 1 && is_inline() && inline_pairs[0].on_start == on_start;
  }
};

// Call once, after adding the observer that begins with `on_start`. It does nothing if the library is not as
// expected, and the observer then sees everything.
void observe_less(const LoadedObject& library, OnStart* on_start, bool names_waits);

// Call when an operator that `should_not_launch` does, as where a program has replaced its kernel.
void observe_all_but_views();

}  // namespace kspy::shim
