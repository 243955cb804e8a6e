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
  bool has_layout = false;  // Of the event that announced it.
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
  if (slot) [[likely]]
    ring.finish(slot, static_cast<std::uint16_t>(std::min<unsigned>(status, wire::kStatusOutOfRange)));
}

// For a launch that has failed, before finish_call. `handle` is null if the launch did not reach the driver.
[[gnu::cold, gnu::noinline]] void report_limits(wire::RingWriter& ring, const wire::Slot& slot,
                                                const LaunchRequest& request, const void* handle, int status);

// For a launch that is marked, watched or both.
[[gnu::noinline]] CUresult call_with_options(wire::RingWriter& ring, const wire::Slot& slot, CUstream stream,
                                             const Watched& watched, FunctionRef<CUresult> real);

// Takes a copy of the call, so that a plain launch need not put its arguments in memory.
template <typename Call>
[[gnu::noinline, gnu::hot]] CUresult call_out_of_line(wire::RingWriter& ring, const wire::Slot& slot,
                                                      CUstream stream, Watched watched, Call real) {
  return call_with_options(ring, slot, stream, watched, real);
}

template <typename Call>
[[gnu::always_inline]] inline CUresult call_driver(wire::RingWriter& ring, const wire::Slot& slot,
                                                   const Watched& watched, CUstream stream, Call real) {
  this_thread.in_driver = true;
  const bool has_options = (ring.collector().watches_launches || ring.collector().marks_progress) && slot;
  const CUresult result = has_options ? call_out_of_line(ring, slot, stream, watched, real) : real();
  this_thread.in_driver = false;
  if (has_origins() && expects_captures() && result == CUDA_SUCCESS) [[unlikely]]
    report_if_captured(ring, stream);
  return result;
}

template <typename Call>
[[gnu::always_inline]] inline CUresult record_driver_launch(LaunchRequest& request, Call real) {
  wire::RingWriter* ring = this_thread.in_driver ? nullptr : active_ring();
  if (ring == nullptr) [[unlikely]] {
    if (!this_thread.in_driver) count_missed(1);
    return real();
  }
  driver();
  RuntimeCall* outer = this_thread.runtime_call;
  const Kernel kernel = driver_kernel(*ring, request.function, outer != nullptr ? outer->hint : nullptr);
  if (outer != nullptr) {
    if (outer->slot) [[unlikely]]
      ring->finish(outer->slot,
                   outer->driver_succeeded ? std::uint16_t{CUDA_SUCCESS} : wire::kStatusSuperseded);
    request.api = outer->api;
  }
  const wire::Slot slot = begin_launch(*ring, kernel, request);
  if (!slot) count_missed(1);
  const CUresult result = call_driver(*ring, slot, {kernel.is_never_watched}, request.stream, real);
  if (outer != nullptr) {
    outer->slot = slot;
    outer->driver_handle = request.function;
    outer->reached_driver = true;
    outer->driver_succeeded = result == CUDA_SUCCESS;
    return result;
  }
  if (result != CUDA_SUCCESS) report_limits(*ring, slot, request, request.function, result);
  finish_call(*ring, slot, result);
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

// These two do what is left for a runtime launch that has no hint, or that the driver has not carried out.
[[gnu::cold, gnu::noinline]] void announce_runtime_launch(wire::RingWriter& ring, RuntimeCall& call,
                                                          const LaunchRequest& request);
[[gnu::cold, gnu::noinline]] void complete_runtime_launch(wire::RingWriter& ring, RuntimeCall& call,
                                                          const LaunchRequest& request, cudaError_t result);

// `describe` makes the LaunchRequest, which is seldom needed.
template <typename Describe, typename Call>
cudaError_t trace_runtime_launch(Api api, const void* function, Describe describe, Call real) {
  const std::uint8_t callbacks = this_thread.callbacks;
  wire::RingWriter* ring = nullptr;
  if (!this_thread.in_driver && this_thread.runtime_call == nullptr) [[likely]]
    ring = active_ring();
  RuntimeCall call{api};
  if (ring != nullptr) [[likely]] {
    call.hint = prefetch_kernel(*ring, function);
    if (call.hint == nullptr) announce_runtime_launch(*ring, call, describe());
    this_thread.runtime_call = &call;
  }
  const cudaError_t result = real();
  if (ring != nullptr) [[likely]] {
    this_thread.runtime_call = nullptr;
    if (call.hint == nullptr || !call.reached_driver || result != cudaSuccess)
      complete_runtime_launch(*ring, call, describe(), result);
    finish_call(*ring, call.slot, result);
  }
  if (has_launch_callback() && this_thread.callbacks == callbacks) [[unlikely]]
    call_back(describe(), true, result);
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
  const auto describe = [&] {
    LaunchRequest request{Called, function, shape_of(grid, block, shared_bytes),
                          explicit_stream(stream, Default), params};
    if (Called == Api::kCudaLaunchCooperativeKernel) request.flags = wire::kCooperative;
    return request;
  };
  return trace_runtime_launch(Called, function, describe,
                              [&] { return real(function, grid, block, params, shared_bytes, stream); });
}

template <DefaultStream Default>
cudaError_t runtime_launch_ex(cudaError_t (*real)(const cudaLaunchConfig_t*, const void*, void**),
                              const cudaLaunchConfig_t* config, const void* function, void** params) {
  if (config == nullptr) return real(config, function, params);
  const auto describe = [&] {
    LaunchRequest request{Api::kCudaLaunchKernelExC, function,
                          shape_of(config->gridDim, config->blockDim, config->dynamicSmemBytes),
                          explicit_stream(config->stream, Default), params};
    apply_attributes(request, config->attrs, config->numAttrs);
    return request;
  };
  return trace_runtime_launch(Api::kCudaLaunchKernelExC, function, describe,
                              [&] { return real(config, function, params); });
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
