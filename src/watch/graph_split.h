// Cuts one replay of a graph into parts, so that memory can be read around each selected kernel. The thread
// runs the parts in the replay's place: see shim/watch/graph_parts.h.
#pragma once

#include <deque>

#include "watch/part.h"

namespace kspy::watch {

// Why parts might not do all that the replay would. Empty if they would.
std::string why_not_split(const WatchedCall& call, const collect::TraceOptions& options);

// For each part, the index of the selected launch that is all of it, or else nothing.
using GraphParts = std::deque<std::optional<std::size_t>>;

// Gives the thread the nodes. The first part has no selected launch, and may be empty. The result ends with
// the last selected one, since the rest needs no watching. Throws CannotRead.
GraphParts split_graph(WatchedCall& call);

}  // namespace kspy::watch
