// The collector's half of a watched call: it decides when a thread waits for the GPU, and what the thread
// reads.
#pragma once

#include "collect/process_trace.h"

namespace kspy::watch {

// Has the trace carry out --sync, --values, --stats, --check-finite, --check-bounds, --hash, --capture and
// `kspy debug`.
void attach(collect::ProcessTrace& trace);

}  // namespace kspy::watch
