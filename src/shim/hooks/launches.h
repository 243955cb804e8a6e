// Hooks on the launch calls of the runtime and the driver. Each puts its launch in the ring before the real
// call, and its status after. These are the hot path, so they call the real function through a plain pointer.
#pragma once

#include <vector_types.h>

#include "shim/api/api.h"
#include "shim/origin/origin.h"
#include "shim/probes/marks.h"
#include "shim/watch/watch.h"

namespace kspy::shim {

using wire::Api;

// The arguments of any launch call.
struct LaunchRequest {
  Api api;
  const void* function;
  wire::Shape shape;
  CUstream stream;
  void** params;
  void** extra = nullptr;
  std::uint8_t flags = 0;
  std::uint8_t listed_count = 0;  // Of the attributes that have no place in `shape` or `flags`.
  std::span<const CUlaunchAttribute> attributes = {};

  void apply(std::span<const CUlaunchAttribute> given);
  std::size_t listed_bytes() const { return listed_count * sizeof(wire::LaunchAttribute); }
};

// A runtime launch that is under way on this thread. The driver's hook knows more, so it makes the
// record, and leaves the status to the runtime's hook: that is the one the program sees.
struct RuntimeCall {
  Api api;
  wire::Slot slot;
  const KernelEntry* hint = nullptr;
  const void* driver_handle = nullptr;
  bool reached_driver = false;
  bool driver_succeeded = false;
};

inline std::size_t launch_event_size(const Kernel& kernel) {
  return sizeof(wire::LaunchEvent) + (kernel.layout != nullptr ? byte_count(*kernel.layout) : 0);
}

wire::Arguments copy_params(std::byte* destination, const Layout& layout, void* const* params, void** extra);

// These two fill a launch's event, in this order. The second follows the program's pointers, and so faults if
// one is bad.
void write_launch_header(std::byte* event, const wire::Call& call, const Kernel& kernel,
                         const LaunchRequest& request);
void write_launch_params(std::byte* event, const Kernel& kernel, const LaunchRequest& request);

[[gnu::noinline]] wire::Slot begin_launch(wire::RingWriter& ring, const Kernel& kernel,
                                          const LaunchRequest& request);

inline void finish_call(wire::RingWriter& ring, const wire::Slot& slot, unsigned status) {
  if (slot)
    ring.finish(slot, static_cast<std::uint16_t>(std::min<unsigned>(status, wire::kStatusOutOfRange)));
}

// For a launch that has failed, before finish_call. `handle` is null if the launch did not reach the driver.
[[gnu::cold]] void report_limits(wire::RingWriter& ring, const wire::Slot& slot, const LaunchRequest& request,
                                 const void* handle, int status);

// Withdraws an event that the next one from this thread will replace.
inline void supersede(wire::RingWriter& ring, const wire::Slot& slot) {
  if (slot) ring.finish(slot, wire::kStatusSuperseded);
}

// For a launch that is marked, watched or both.
[[gnu::noinline]] CUresult call_with_options(wire::RingWriter& ring, const wire::Slot& slot, CUstream stream,
                                             const Watched& watched, FunctionRef<CUresult> real);

// Takes a copy of the call, so that a plain launch need not put its arguments in memory.
template <typename Call>
[[gnu::noinline]] CUresult call_out_of_line(wire::RingWriter& ring, const wire::Slot& slot, CUstream stream,
                                            Watched watched, Call real) {
  return call_with_options(ring, slot, stream, watched, real);
}

template <typename Call>
[[gnu::always_inline]] inline CUresult call_driver(wire::RingWriter& ring, const wire::Slot& slot,
                                                   const Watched& watched, CUstream stream, Call real) {
  this_thread.in_driver = true;
  const bool has_options = (ring.collector().watches_launches || ring.collector().marks_progress) && slot;
  const CUresult result = has_options ? call_out_of_line(ring, slot, stream, watched, real) : real();
  this_thread.in_driver = false;
  if (has_origins() && result == CUDA_SUCCESS) [[unlikely]]
    report_if_captured(ring, stream);
  return result;
}

template <typename Call>
[[gnu::always_inline]] inline CUresult record_driver_launch(LaunchRequest& request, Call real) {
  wire::RingWriter* ring = this_thread.in_driver ? nullptr : active_ring();
  if (ring == nullptr) {
    if (!this_thread.in_driver) count_missed(1);
    return real();
  }
  driver();
  RuntimeCall* outer = this_thread.runtime_call;
  const Kernel kernel = driver_kernel(*ring, request.function, outer != nullptr ? outer->hint : nullptr);
  if (outer == nullptr) {
    const wire::Slot slot = begin_launch(*ring, kernel, request);
    if (!slot) count_missed(1);
    const CUresult result = call_driver(*ring, slot, {kernel.is_never_watched}, request.stream, real);
    if (result != CUDA_SUCCESS) [[unlikely]]
      report_limits(*ring, slot, request, request.function, result);
    finish_call(*ring, slot, result);
    return result;
  }

  if (outer->driver_succeeded) {
    finish_call(*ring, outer->slot, CUDA_SUCCESS);
  } else {
    supersede(*ring, outer->slot);
  }
  request.api = outer->api;
  outer->slot = begin_launch(*ring, kernel, request);
  if (!outer->slot) count_missed(1);
  outer->reached_driver = true;
  outer->driver_handle = request.function;
  const CUresult result = call_driver(*ring, outer->slot, {kernel.is_never_watched}, request.stream, real);
  outer->driver_succeeded = result == CUDA_SUCCESS;
  return result;
}

template <typename Call>
cudaError_t record_runtime_launch(const LaunchRequest& request, Call real) {
  wire::RingWriter* ring =
      this_thread.in_driver || this_thread.runtime_call != nullptr ? nullptr : active_ring();
  if (ring == nullptr) return real();

  // A first launch can hang or die in the runtime, and with no driver every launch ends there.
  RuntimeCall call{request.api, {}, prefetch_kernel(*ring, request.function)};
  const bool is_first = call.hint == nullptr && !reaches_driver(request.function);
  const Kernel announced = is_first ? host_kernel(*ring, request.function, false) : Kernel();
  if (is_first) call.slot = begin_launch(*ring, announced, request);

  this_thread.runtime_call = &call;
  const cudaError_t result = real();
  this_thread.runtime_call = nullptr;

  if (call.reached_driver) {
    if (call.hint == nullptr) note_reaches_driver(request.function, call.driver_handle);
  } else if (announced.layout == nullptr) {
    const Kernel kernel = host_kernel(*ring, request.function, true);
    supersede(*ring, call.slot);
    call.slot = begin_launch(*ring, kernel, request);
  }
  if (result != cudaSuccess) [[unlikely]]
    report_limits(*ring, call.slot, request, call.driver_handle, result);
  finish_call(*ring, call.slot, result);
  return result;
}

template <typename Call>
[[gnu::always_inline]] inline CUresult trace_driver_launch(LaunchRequest& request, Call real) {
  const CUresult result = record_driver_launch(request, real);
  if (result != CUDA_SUCCESS) [[unlikely]]
    report_if_kernel_refused(result, request.function);
  if (has_launch_callback() && !this_thread.in_driver) [[unlikely]]
    call_back(request, false, result);
  return result;
}

template <typename Call>
cudaError_t trace_runtime_launch(const LaunchRequest& request, Call real) {
  const std::uint8_t callbacks = this_thread.callbacks;
  const cudaError_t result = record_runtime_launch(request, real);
  if (has_launch_callback() && this_thread.callbacks == callbacks) [[unlikely]]
    call_back(request, true, result);
  return result;
}

inline wire::Shape shape_of(dim3 grid, dim3 block, std::size_t shared_bytes) {
  const auto shared = static_cast<std::uint32_t>(std::min<std::size_t>(shared_bytes, UINT32_MAX));
  return {{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, {}, shared, 0};
}

// The runtime's attributes have the driver's numbers and layout.
inline void apply_attributes(LaunchRequest& request, const void* attributes, unsigned count) {
  static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute));
  if (attributes != nullptr) request.apply({static_cast<const CUlaunchAttribute*>(attributes), count});
}

template <Api Called, DefaultStream Default>
cudaError_t runtime_launch(cudaError_t (*real)(const void*, dim3, dim3, void**, std::size_t, CUstream),
                           const void* function, dim3 grid, dim3 block, void** params,
                           std::size_t shared_bytes, CUstream stream) {
  LaunchRequest request{Called, function, shape_of(grid, block, shared_bytes),
                        explicit_stream(stream, Default), params};
  if (Called == Api::kCudaLaunchCooperativeKernel) request.flags = wire::kCooperative;
  return trace_runtime_launch(request,
                              [&] { return real(function, grid, block, params, shared_bytes, stream); });
}

template <DefaultStream Default>
cudaError_t runtime_launch_ex(cudaError_t (*real)(const cudaLaunchConfig_t*, const void*, void**),
                              const cudaLaunchConfig_t* config, const void* function, void** params) {
  if (config == nullptr) return real(config, function, params);
  LaunchRequest request{Api::kCudaLaunchKernelExC, function,
                        shape_of(config->gridDim, config->blockDim, config->dynamicSmemBytes),
                        explicit_stream(config->stream, Default), params};
  apply_attributes(request, config->attrs, config->numAttrs);
  return trace_runtime_launch(request, [&] { return real(config, function, params); });
}

template <typename... Extra>
using DriverLaunch = CUresult (*)(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                  unsigned, CUstream, void**, Extra...);

// cuLaunchCooperativeKernel is cuLaunchKernel without `extra`.
template <DefaultStream Default, typename... Extra>
CUresult driver_launch(DriverLaunch<Extra...> real, CUfunction function, unsigned grid_x, unsigned grid_y,
                       unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                       unsigned shared_bytes, CUstream stream, void** params, Extra... extra) {
  constexpr bool kIsCooperative = sizeof...(Extra) == 0;
  LaunchRequest request{kIsCooperative ? Api::kCuLaunchCooperativeKernel : Api::kCuLaunchKernel,
                        function,
                        shape_of({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes),
                        explicit_stream(stream, Default),
                        params,
                        extra...};
  if (kIsCooperative) request.flags = wire::kCooperative;
  return trace_driver_launch(request, [&] {
    return real(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, params,
                extra...);
  });
}

// A launch's configuration and a graph node's parameters spell these members alike.
template <typename Config>
wire::Shape shape_in(const Config& config) {
  return shape_of({config.gridDimX, config.gridDimY, config.gridDimZ},
                  {config.blockDimX, config.blockDimY, config.blockDimZ}, config.sharedMemBytes);
}

// A launch can record an event too, through an attribute.
void report_launch_events(const LaunchRequest& request);

template <DefaultStream Default>
CUresult driver_launch_ex(CUresult (*real)(const CUlaunchConfig*, CUfunction, void**, void**),
                          const CUlaunchConfig* config, CUfunction function, void** params, void** extra) {
  if (config == nullptr) return real(config, function, params, extra);
  LaunchRequest request{Api::kCuLaunchKernelEx,
                        function,
                        shape_in(*config),
                        explicit_stream(config->hStream, Default),
                        params,
                        extra};
  apply_attributes(request, config->attrs, config->numAttrs);
  const CUresult result = trace_driver_launch(request, [&] { return real(config, function, params, extra); });
  if (result == CUDA_SUCCESS && !request.attributes.empty()) report_launch_events(request);
  return result;
}

// All the attributes that the driver has for a graph's kernel node.
std::vector<CUlaunchAttribute> attributes_of(CUgraphNode node);

}  // namespace kspy::shim
