// Cuts one replay of a graph into parts, so that memory can be read around each selected kernel. The thread
// runs the parts in the replay's place: see shim/watch/graph_parts.h.
#pragma once

#include <deque>

#include "watch/part.h"

namespace kspy::watch {

// For each part, the index of the selected launch that is all of it, or else nothing.
using GraphParts = std::deque<std::optional<std::size_t>>;

struct GraphSplit {
  GraphParts parts;     // The first has no selected launch, and may be empty. The last is a selected one.
  std::string why_not;  // If parts might not do all that the replay would. Then there are none.
};

// Gives the thread the nodes. What follows the last selected launch needs no watching. Throws CannotRead.
GraphSplit split_graph(WatchedCall& call, const collect::TraceOptions& options);

}  // namespace kspy::watch
