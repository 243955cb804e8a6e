// Hooks on copies and memsets. They only pass the call on, unless the collector records these.
#pragma once

#include <optional>

#include "shim/connection.h"
#include "shim/streams.h"
#include "shim/watch.h"
#include "wire/transfer.h"

namespace kspy::shim {

constexpr CUmemorytype kHost = CU_MEMORYTYPE_HOST;
constexpr CUmemorytype kDevice = CU_MEMORYTYPE_DEVICE;
constexpr CUmemorytype kAnywhere = CU_MEMORYTYPE_UNIFIED;

wire::TransferSide side_at(std::uint64_t address, CUmemorytype type);
// Nothing for a CUDA array.
std::optional<wire::Transfer> describe(const CUDA_MEMCPY2D& copy);
std::optional<wire::Transfer> describe(const CUDA_MEMCPY3D& copy);

// `Params` is either of the driver's two structs for a memset node.
template <typename Params>
wire::Transfer describe_memset(const Params& params) {
  return {.destination = {params.dst, params.pitch},
          .size = params.width * params.elementSize,
          .rows = params.height,
          .value = params.value,
          .element_size = static_cast<std::uint8_t>(params.elementSize)};
}

void report_transfer(wire::RingWriter& ring, const std::optional<wire::Transfer>& transfer, CUstream stream);

// A synchronous form has no stream among its arguments.
inline CUstream stream_among(DefaultStream null_means, CUstream stream = nullptr) {
  return explicit_stream(stream, null_means);
}

template <typename Describe, typename Real>
CUresult trace_transfer(CUstream stream, Describe describe_it, Real real) {
  wire::RingWriter* ring = this_thread.in_driver ? nullptr : active_ring();
  if (ring == nullptr || !ring->beacon().records_transfers) return real();
  const auto reported = [&] {
    const CUresult result = real();
    if (result == CUDA_SUCCESS) report_transfer(*ring, describe_it(), stream);
    return result;
  };
  this_thread.in_driver = true;
  const CUresult result = ring->beacon().takes_turns
                              ? watch(*ring, wire::kWatchedTransfer, stream, nullptr, reported)
                              : reported();
  this_thread.in_driver = false;
  return result;
}

template <CUmemorytype To, CUmemorytype From, DefaultStream Default, typename... Stream>
CUresult copy(CUresult (*real)(std::uint64_t, std::uint64_t, std::size_t, Stream...), std::uint64_t to,
              std::uint64_t from, std::size_t size, Stream... stream) {
  return trace_transfer(
      stream_among(Default, stream...),
      [&] { return wire::Transfer{side_at(to, To), side_at(from, From), size}; },
      [&] { return real(to, from, size, stream...); });
}

template <DefaultStream Default, typename... Stream>
CUresult copy_peer(CUresult (*real)(std::uint64_t, void*, std::uint64_t, void*, std::size_t, Stream...),
                   std::uint64_t to, void* to_context, std::uint64_t from, void* from_context,
                   std::size_t size, Stream... stream) {
  return trace_transfer(
      stream_among(Default, stream...), [&] { return wire::Transfer{{to}, {from}, size}; },
      [&] { return real(to, to_context, from, from_context, size, stream...); });
}

template <typename Params, DefaultStream Default, typename... Stream>
CUresult copy_rows(CUresult (*real)(const Params*, Stream...), const Params* params, Stream... stream) {
  return trace_transfer(
      stream_among(Default, stream...), [&] { return describe(*params); },
      [&] { return real(params, stream...); });
}

template <typename Element, DefaultStream Default, typename... Stream>
CUresult fill(CUresult (*real)(std::uint64_t, Element, std::size_t, Stream...), std::uint64_t to,
              Element value, std::size_t count, Stream... stream) {
  return trace_transfer(
      stream_among(Default, stream...),
      [&] { return describe_memset(CUDA_MEMSET_NODE_PARAMS{to, 0, value, sizeof value, count, 1}); },
      [&] { return real(to, value, count, stream...); });
}

template <typename Element, DefaultStream Default, typename... Stream>
CUresult fill_rows(CUresult (*real)(std::uint64_t, std::size_t, Element, std::size_t, std::size_t, Stream...),
                   std::uint64_t to, std::size_t pitch, Element value, std::size_t width, std::size_t rows,
                   Stream... stream) {
  return trace_transfer(
      stream_among(Default, stream...),
      [&] { return describe_memset(CUDA_MEMSET_NODE_PARAMS{to, pitch, value, sizeof value, width, rows}); },
      [&] { return real(to, pitch, value, width, rows, stream...); });
}

}  // namespace kspy::shim
