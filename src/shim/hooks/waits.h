// Hooks on the calls that make a thread wait for the GPU, or a stream for something that is no launch.
#pragma once

#include "shim/origin/origin.h"
#include "shim/probes/marks.h"
#include "wire/waits.h"

namespace kspy::shim {

using wire::Awaited;
using wire::OrderCall;

// Nothing stands for a call that has no stream.
inline wire::Call describe_host_call(const wire::RingWriter& ring, std::optional<CUstream> stream) {
  driver();
  if (stream) return describe_call(ring, wire::Api::kCuLaunchKernel, *stream);
  return {wire::read_ticks(ring.collector().tick_source), wire::kUnknownStream, thread_id(),
          wire::kUnknownDevice};
}

inline wire::FunctionName outermost_aten_operator() {
  const std::span names = thread_origin().operator_names.from(0);
  std::string_view rest(names.data(), names.size());
  rest.remove_prefix(std::min(rest.find("aten::"), rest.size()));
  wire::FunctionName name;
  rest.substr(0, rest.find('\0')).copy(name.letters.data(), name.letters.size());
  return name;
}

[[gnu::noinline]] inline void report_wait(wire::RingWriter& ring, const Real& real, Awaited awaited,
                                          std::uint64_t handle) {
  const KeepErrno keep_errno;
  wire::WaitEvent event{
      .handle = handle, .function = wire::FunctionName::of(real.symbol), .awaited = awaited};
  if (ring.collector().records_stacks) event.stack = send_stack(ring, thread_origin().runs_backward);
  if (ring.collector().records_operators) event.op = outermost_aten_operator();
  const bool has_stream = awaited == Awaited::kStream || awaited == Awaited::kTransfer;
  event.call = describe_host_call(
      ring, has_stream ? std::optional(explicit_stream(reinterpret_cast<CUstream>(handle), real.null_means))
                       : std::nullopt);
  if (CUcontext context = nullptr; awaited == Awaited::kContext) {
    driver().current_context(&context);
    if (handle == 0) event.handle = number_of(context);
    if (CUdevice device = 0;
        event.handle == number_of(context) && driver().current_device(&device) == CUDA_SUCCESS)
      event.call.device = static_cast<std::int16_t>(device);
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

[[gnu::noinline]] inline void report_order(const char* symbol, OrderCall order,
                                           std::optional<CUstream> stream, std::uint64_t handle = 0) {
  wire::RingWriter* ring = connected_ring();
  if (ring == nullptr || !ring->collector().records_order || this_thread.in_driver) return;
  const KeepErrno keep_errno;
  const wire::Call call = describe_host_call(*ring, stream);
  if (call.capturing != 0) return;
  const std::uint64_t stack =
      order == OrderCall::kFree ? send_stack(*ring, thread_origin().runs_backward) : wire::kNoStack;
  ring->send_small(wire::EventKind::kOrder,
                   wire::OrderEvent{call, handle, stack, wire::FunctionName::of(symbol), order});
}

inline CUresult order_after(const Real& real, OrderCall order, std::optional<CUstream> stream,
                            CUevent event = nullptr) {
  const CUresult result = real();
  if (order == OrderCall::kWaitEvent || order == OrderCall::kWaitUnseen) note_other_work();
  if (stream) stream = explicit_stream(*stream, real.null_means);
  if (result == CUDA_SUCCESS) report_order(real.symbol, order, stream, number_of(event));
  return result;
}

inline CUresult query_stream(Real real, CUstream stream) {
  return order_after(real, OrderCall::kStreamIdle, stream);
}

inline CUresult query_event(Real real, CUevent event) {
  return order_after(real, OrderCall::kEventDone, std::nullopt, event);
}

// It succeeds only once both have finished.
inline CUresult time_events(Real real, void* /*milliseconds*/, CUevent start, CUevent end) {
  const CUresult result = order_after(real, OrderCall::kEventDone, std::nullopt, end);
  if (result == CUDA_SUCCESS)
    report_order(real.symbol, OrderCall::kEventDone, std::nullopt, number_of(start));
  return result;
}

inline CUresult record_event(Real real, CUevent event, CUstream stream) {
  return order_after(real, OrderCall::kRecordEvent, stream, event);
}

inline CUresult wait_event(Real real, CUstream stream, CUevent event) {
  return order_after(real, OrderCall::kWaitEvent, stream, event);
}

template <OrderCall What>
CUresult order_context(Real real, void* /*context*/, CUevent event) {
  return order_after(real, What, std::nullopt, event);
}

inline CUresult wait_value(Real real, CUstream stream) {
  return order_after(real, OrderCall::kWaitUnseen, stream);
}

inline CUresult wait_semaphores(Real real, void*, void*, unsigned, CUstream stream) {
  return wait_value(real, stream);
}

// Reports before the real call. After it, another thread may already have acted on the signal.
inline CUresult send_signal(Real real, CUstream stream) {
  report_order(real.symbol, OrderCall::kSignal, explicit_stream(stream, real.null_means));
  const CUresult result = real();
  note_other_work();
  return result;
}

inline CUresult signal_semaphores(Real real, void*, void*, unsigned, CUstream stream) {
  return send_signal(real, stream);
}

// It can both write values and wait for them.
inline CUresult batch_values(Real real, CUstream stream) {
  report_order(real.symbol, OrderCall::kSignal, explicit_stream(stream, real.null_means));
  return wait_value(real, stream);
}

inline void hold_up_stream(CUresult) { note_other_work(); }

}  // namespace kspy::shim
