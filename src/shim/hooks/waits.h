// Hooks on the calls that make a thread wait for the GPU, or a stream for something that is no launch.
#pragma once

#include "shim/origin/origin.h"
#include "shim/probes/marks.h"
#include "wire/waits.h"

namespace kspy::shim {

using wire::Awaited;

[[gnu::noinline]] inline void report_wait(wire::RingWriter& ring, const Real& real, Awaited awaited,
                                          std::uint64_t handle) {
  const KeepErrno keep_errno;
  driver();
  wire::WaitEvent event{.handle = handle,
                        .stack = ring.collector().records_stacks ? send_stack(ring, false) : wire::kNoStack,
                        .function = wire::FunctionName::of(real.symbol),
                        .awaited = awaited};
  if (awaited == Awaited::kStream || awaited == Awaited::kTransfer) {
    event.call = describe_call(ring, wire::Api::kCuLaunchKernel,
                               explicit_stream(reinterpret_cast<CUstream>(handle), real.null_means));
  } else {
    event.call = {wire::read_ticks(ring.collector().tick_source), wire::kUnknownStream, thread_id(),
                  wire::kUnknownDevice};
  }
  if (CUcontext context = nullptr; awaited == Awaited::kContext && handle == 0) {
    driver().current_context(&context);
    event.handle = number_of(context);
  }
  ring.send_small(wire::EventKind::kWait, event);
}

// `call` makes the real call. `handle` is the stream, the event, the context or the address.
template <typename Call>
CUresult wait_in(const Real& real, Awaited awaited, std::uint64_t handle, const Call& call) {
  wire::RingWriter* ring = connected_ring();
  if (ring == nullptr || !ring->collector().records_waits || this_thread.in_driver) return call();
  report_wait(*ring, real, awaited, handle);
  const CUresult result = call();
  ring->send_small(wire::EventKind::kWaitEnd,
                   wire::WaitEndEvent{wire::read_ticks(ring->collector().tick_source), thread_id(), result});
  return result;
}

template <Awaited What>
CUresult synchronize(Real real, void* handle) {
  return wait_in(real, What, number_of(handle), real);
}

inline CUresult synchronize_current_context(Real real) { return wait_in(real, Awaited::kContext, 0, real); }

// A query is hooked only for the fault that it may return, which table.cpp reports.
inline void query(Before) {}

inline void hold_up_stream(CUresult) { note_other_work(); }

}  // namespace kspy::shim
