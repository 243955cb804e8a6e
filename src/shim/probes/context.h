// What kspy keeps in each context whose work it marks or scans.
#pragma once

#include "shim/state/driver.h"

namespace kspy::shim {

// Tells the probes in one graph about the replay that is running. It is in the GPU's memory.
struct GraphCell {
  std::uint64_t position;
  std::uint64_t scan_job;  // Null unless the replay is scanned.
};

// All addresses are the GPU's.
struct ProbeContext {
  CUcontext context = nullptr;
  CUstream stream = nullptr;  // kspy's own, which nothing holds up.
  const wire::PinnedArea* host_area = nullptr;
  std::uint64_t area = 0;
  std::uint64_t cells = 0;  // One for each group of node marks.
  std::uint64_t scan_memory = 0;
  CUfunction mark = nullptr, begin_scans = nullptr, scan = nullptr, end_scans = nullptr;
  unsigned scan_blocks = 0;  // As many as run at once.

  std::uint64_t address_of(const void* in_area) const {
    return area + (number_of(in_area) - number_of(host_area));
  }
  std::uint64_t cell_of(std::uint32_t first_mark) const {
    return cells + first_mark / wire::kKernelsInGroup * sizeof(GraphCell);
  }
};

// These two prepare the context on first use, which can wait for the GPU. That is before the program's first
// kernel there. Null, with a notice, if it cannot be prepared.
const ProbeContext* current_probe_context(const wire::RingWriter& ring);
// Also null if the call's stream is capturing a graph, or is none.
const ProbeContext* probe_context_of(const wire::RingWriter& ring, const wire::Call& call, CUstream stream);

// Loads kspy's own code into the current context, and stores each named kernel.
CUresult load_kernels(const char* ptx, std::initializer_list<std::pair<CUfunction*, const char*>> kernels);

// Call when a context has ended, and has taken kspy's memory and kernels with it.
void forget_probe_context(CUcontext context);

// Says once that some launches go without their marks or scans, unless the status is the program's own fault.
[[gnu::cold]] void report_probe_failure(std::string_view step, CUresult status);

// The Call of the launch or the replay at that position, for the thread that is making it.
inline const wire::Call& call_at(const wire::RingWriter& ring, std::uint64_t position) {
  return *reinterpret_cast<const wire::Call*>(ring.payload({position}));
}

// Around kspy's own work on the program's stream, which --time must not take for the program's launch.
class OwnWork : Scoped {
 public:
  ~OwnWork() { this_thread.in_own_launch = was_own_; }

 private:
  KeepErrno keep_errno_;
  bool was_own_ = std::exchange(this_thread.in_own_launch, true);
};

// A stream need not belong to the current context.
class InContext : Scoped {
 public:
  explicit InContext(CUcontext context) {
    CUcontext current = current_context();
    has_pushed_ = current != context && driver().push_context(context) == CUDA_SUCCESS;
  }
  ~InContext() {
    if (CUcontext popped = nullptr; has_pushed_) driver().pop_context(&popped);
  }

 private:
  bool has_pushed_;
};

}  // namespace kspy::shim
