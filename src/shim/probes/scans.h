// Queues the scans that the collector has planned around a launch. See wire/scan.h.
#pragma once

#include "shim/state/driver.h"

namespace kspy::shim {

// Makes the launch at that position of the ring. `graph` is null unless it is a replay.
std::int32_t scan_around(const wire::RingWriter& ring, std::uint64_t position, std::uint32_t job_offset,
                         CUstream stream, CUgraphExec graph, FunctionRef<std::int32_t> real);

// Queues a write of the job's `is_revoked` to its copy on the GPU, and sets `stream` to where. That stays
// null if no scan of it has been queued.
CUresult start_revoking(const wire::RingWriter& ring, std::uint64_t job_offset, CUstream& stream);

}  // namespace kspy::shim
