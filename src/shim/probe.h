// The library's part in --hash and --capture: it carries out the orders kHash and kInspect of wire/watch.h.
#pragma once

#include <cuda.h>

#include "wire/watch.h"

namespace kspy::shim {

// Queues the work on `stream`, and sets `answer` to where its result will be.
CUresult start_hashing(wire::Bytes ranges, CUstream stream, wire::Bytes& answer);
CUresult inspect_function(const void* handle, wire::Bytes names, std::byte* answer);

void forget_probe(CUcontext context);

}  // namespace kspy::shim
