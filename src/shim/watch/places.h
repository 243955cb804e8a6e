// Remembers the layers and ranges that the collector has ruled out, so that later launches from there need
// not ask. The thread does not know the filters, only where it is.
#pragma once

#include <atomic>
#include <string_view>

#include "wire/tensors.h"

namespace kspy::shim {

// These are about the thread's latest launch. The first two need its scope to have been sent, and the last
// two its origin as well.
bool is_in_ruled_out_layer();
void rule_out_layer();
bool is_in_ruled_out_ranges();
void rule_out_ranges();

// The backward nodes from this one on belong to that layer, as in wire::ForwardEvent.
void note_layer_of_nodes(const wire::Sequence& first, std::string_view layer);

// A backward pass has the ranges of the thread that waits for it.
inline std::atomic<std::uint64_t> backward_changes;

}  // namespace kspy::shim
