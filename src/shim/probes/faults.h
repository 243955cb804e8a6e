// Tells the collector that the GPU has failed.
//
// A kernel that has faulted leaves the same marks as one that hangs, and the program may never make another
// call. So under --locate a thread asks the driver, whenever the collector has seen a stream stand still.
#pragma once

#include "shim/state/driver.h"

namespace kspy::shim {

// For a call that has returned a kernel's error. Only the first in each context is reported.
[[gnu::cold]] void report_fault(const char* symbol, int status);

// `stream` is kspy's own, and stays idle.
void look_for_faults(CUcontext context, CUstream stream);

// Call when a context has ended, or with null when any may end unseen.
void forget_faults(CUcontext context);

// Lives around a call that may end a context, and keeps the thread out of the driver meanwhile.
class ContextEnding : Scoped {
 public:
  // If the end is certain, launches that are under way first get a moment to end or to fault.
  explicit ContextEnding(bool is_certain);
  ~ContextEnding();
};

}  // namespace kspy::shim
