// Spares the autograd engine two things that it does for each node, and that an observer makes slow.
//
// It wraps the node in a RecordFunction, whose name it builds with a stringstream. If kspy's observer is the
// only one, the call looks unobserved until the engine has passed that point. kspy then names and starts it,
// and PyTorch ends it as usual, also when the node throws.
//
// It also sets the thread's own observers, before the node and after it, and each time rebuilds its lists of
// all observers. kspy leaves that out where the thread has none and gets none.
#pragma once

#include "shim/origin/dispatch.h"

namespace kspy::shim {

// Does what the observer's `on_start` would do for a call of that name.
using BeginCall = void(Words call, std::string_view name);

// Call once, after adding the observer. Each part is left out if the library lacks what it needs.
void spare_engine(const LoadedObject& library, OnStart* on_start, BeginCall* begin_call);

constexpr std::string_view kStepPrefix = "autograd::engine::evaluate_function: ";

struct EngineStep;
// What the engine calls its step for that node. It is valid until the next call.
const std::string& name_of_step(Words node, EngineStep& step);

}  // namespace kspy::shim
