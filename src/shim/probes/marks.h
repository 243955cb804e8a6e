// Has the GPU write down how far each stream has come. See wire/pinned.h.
#pragma once

#include "shim/state/driver.h"

namespace kspy::shim {

// Makes the launch at that position of the ring, with its marks. `graph` is null unless it is a replay.
CUresult mark_around(const wire::RingWriter& ring, std::uint64_t position, CUstream stream, CUgraphExec graph,
                     FunctionRef<CUresult> real);

// The GPU has just written beside the next launch's mark, which takes that line from the cache.
inline void prefetch_mark(const wire::RingWriter& ring) {
  if (wire::PinnedArea* area = ring.pinned()) {
    for (const std::uint64_t cells : {0, 8})
      wire::prefetch_to_write(&area->mark_at(ring.head() + cells * wire::kCellBytes));
  }
}

// --check-bounds: has the GPU tell when the call's work, which is on the stream by now, has ended.
void mark_lane(const wire::RingWriter& ring, const wire::Call& call, CUstream stream);

// Call when a stream has been given work that is no launch, such as a wait for an event or a copy. The next
// launch may then stand still without having begun, so it gets a mark before it too.
void note_other_work();

// The same for a memset. Right behind a launch on its stream it waits for nothing else, and so needs no mark
// unless it can fault. The driver checks its range, so that takes memory that can go away while it is queued:
// a pool's or a mapping's.
void note_memset(CUstream stream);
void note_unmappable_memory();

}  // namespace kspy::shim
