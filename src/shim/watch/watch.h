// The library's half of a watched call: it waits and reads as the collector orders. See wire/watch.h.
#pragma once

#include "shim/state/locks.h"
#include "wire/watch.h"

namespace kspy::shim {

// What a launch adds to a watched call.
struct Watched {
  std::atomic<bool>* is_never_watched = nullptr;  // Of its kernel.
  CUgraphExec graph = nullptr;
};

std::int32_t watch_call(wire::RingWriter& ring, std::uint64_t position, CUstream stream,
                        const Watched& watched, FunctionRef<std::int32_t> real);

// Out of line, since a call that is not watched pays for each cache line of code that it passes.
template <typename Call>
[[gnu::noinline, gnu::cold]] auto watch(wire::RingWriter& ring, std::uint64_t position, CUstream stream,
                                        const Watched& watched, Call real) {
  return static_cast<decltype(real())>(
      watch_call(ring, position, stream, watched, [&] { return static_cast<std::int32_t>(real()); }));
}

// Call between the report of a free and the free itself. A scan may read memory that its launch does not, so
// nothing in the program keeps that memory until the scan has run. `stream` is that of cuMemFreeAsync.
void await_scans_of_freed(std::optional<CUstream> stream);

// `needs_own_launch` if the graph does more than the collector is told, or runs outside the current context,
// so that its nodes cannot stand for it.
void note_new_graph(const wire::RingWriter& ring, CUgraphExec graph, std::uint64_t kernels,
                    bool needs_own_launch);
void note_changed_graph(CUgraphExec graph);

// Drops the hashing kernel and the stream that kspy had in a context that has ended.
void forget_watched_context(CUcontext context);

}  // namespace kspy::shim
