// What a call has written, from the bytes that have changed in the mirror. --hash and captures share it.
#pragma once

#include "watch/memory_mirror.h"
#include "watch/part.h"

namespace kspy::watch {

bool any_overlaps(const std::vector<ByteRange>& ranges, ByteRange other);

// The launches' pointers, and the buffers that they point into.
std::vector<std::uint64_t> pointers_of(std::span<const Launch> launches);
std::vector<ByteRange> buffers_of(std::span<const Launch> launches);
// What the call's arguments point into, and what a graph's copies and memsets name.
std::vector<ByteRange> own_ranges(const WatchedCall& call);

// Joins runs of changed bytes into ranges of one buffer each. A range does not run past any of `pointers`.
std::vector<ByteRange> join_runs(const std::vector<ByteRange>& runs, const BufferMap& buffers,
                                 std::vector<std::uint64_t> pointers);

// Gives the call's last selected launch its `writes`, and the hashes of its buffers.
void describe_writes(const std::vector<ByteRange>& changed, const WatchedCall& call, const BufferMap& buffers,
                     MemoryMirror& mirror, bool has_unwatched_work);
void mark_unhashed(std::span<Launch> launches, const std::string& reason);

}  // namespace kspy::watch
