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

// Call once, after adding the observer that begins with `on_start`. It does nothing if the library is not as
// expected, and the observer then sees everything.
void observe_less(const LoadedObject& library, OnStart* on_start);

// Call when an operator that `should_not_launch` does, as where a program has replaced its kernel.
void observe_all_but_views();

}  // namespace kspy::shim
