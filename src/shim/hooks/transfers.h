// Hooks on copies and memsets. They only pass the call on, unless the collector records transfers.
#pragma once

#include "shim/hooks/waits.h"
#include "shim/link/connection.h"
#include "shim/state/driver.h"
#include "shim/watch/watch.h"

namespace kspy::shim {

constexpr CUmemorytype kHost = CU_MEMORYTYPE_HOST;
constexpr CUmemorytype kDevice = CU_MEMORYTYPE_DEVICE;
constexpr CUmemorytype kAnywhere = CU_MEMORYTYPE_UNIFIED;

// CUDA_MEMCPY3D_BATCH_OP, which headers before CUDA 12.8 lack.
struct BatchCopy3d {
  struct Operand {
    static constexpr int kPointer = 1;
    int type;
    std::uint64_t pointer;
    std::size_t row_length;  // This and the next are 0 for packed rows and slices.
    std::size_t layer_height;
    std::array<int, 2> location_hint;
  };
  Operand source;
  Operand destination;
  std::size_t width;
  std::size_t height;
  std::size_t depth;
  int source_access_order;
  unsigned flags;
};
#if CUDA_VERSION >= 12080
static_assert(sizeof(BatchCopy3d) == sizeof(CUDA_MEMCPY3D_BATCH_OP) &&
              offsetof(BatchCopy3d, width) == offsetof(CUDA_MEMCPY3D_BATCH_OP, extent));
#endif

inline wire::TransferSide side_at(std::uint64_t address, CUmemorytype type) {
  const KeepErrno keep_errno;
  // The driver knows nothing of pageable memory.
  if (type == CU_MEMORYTYPE_UNIFIED &&
      driver().pointer_attribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) != CUDA_SUCCESS)
    type = CU_MEMORYTYPE_HOST;
  return {.address = address, .is_host = static_cast<std::uint8_t>(type == CU_MEMORYTYPE_HOST)};
}

inline wire::TransferSide pitched_side(CUmemorytype type, const void* host, CUdeviceptr device, CUarray array,
                                       std::uint64_t offset, std::uint64_t pitch, std::uint64_t slice_rows) {
  if (type == CU_MEMORYTYPE_ARRAY) return {.array = number_of(array)};
  wire::TransferSide side = side_at((type == CU_MEMORYTYPE_HOST ? number_of(host) : device) + offset, type);
  side.pitch = pitch;
  side.slice_pitch = pitch * slice_rows;
  return side;
}

// Each of these describes a copy or a memset, from the arguments of one form of the call.

// `Copy` is CUDA_MEMCPY3D or CUDA_MEMCPY3D_PEER.
template <typename Copy>
wire::Transfer copy_3d(const Copy* copy) {
  const std::uint64_t to = (copy->dstZ * copy->dstHeight + copy->dstY) * copy->dstPitch + copy->dstXInBytes;
  const std::uint64_t from = (copy->srcZ * copy->srcHeight + copy->srcY) * copy->srcPitch + copy->srcXInBytes;
  return {pitched_side(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstArray, to,
                       copy->dstPitch, copy->dstHeight),
          pitched_side(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcArray, from,
                       copy->srcPitch, copy->srcHeight),
          copy->WidthInBytes, copy->Height, copy->Depth};
}

inline wire::Transfer copy_2d(const CUDA_MEMCPY2D* copy) {
  const std::uint64_t to = copy->dstY * copy->dstPitch + copy->dstXInBytes;
  const std::uint64_t from = copy->srcY * copy->srcPitch + copy->srcXInBytes;
  return {pitched_side(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstArray, to,
                       copy->dstPitch, 0),
          pitched_side(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcArray, from,
                       copy->srcPitch, 0),
          copy->WidthInBytes, copy->Height};
}

// Nothing for a CUDA array, whose width this form counts in elements.
inline std::optional<wire::Transfer> copy_operands(const BatchCopy3d* copy, std::uint64_t /*flags*/) {
  using Operand = BatchCopy3d::Operand;
  if (copy->source.type != Operand::kPointer || copy->destination.type != Operand::kPointer)
    return std::nullopt;
  const auto side_of = [&](const Operand& operand) {
    return pitched_side(kAnywhere, nullptr, operand.pointer, nullptr, 0,
                        operand.row_length != 0 ? operand.row_length : copy->width,
                        operand.layer_height != 0 ? operand.layer_height : copy->height);
  };
  return wire::Transfer{side_of(copy->destination), side_of(copy->source), copy->width, copy->height,
                        copy->depth};
}

// `Rest` stands for the arguments that come before the stream, if there are any.
template <CUmemorytype To, CUmemorytype From, typename... Rest>
wire::Transfer copy_linear(std::uint64_t to, std::uint64_t from, std::size_t size, Rest...) {
  return {side_at(to, To), side_at(from, From), size};
}

inline wire::Transfer copy_peer(std::uint64_t to, CUcontext, std::uint64_t from, CUcontext,
                                std::size_t size) {
  return {{to}, {from}, size};
}

template <CUmemorytype From>
wire::Transfer copy_to_array(std::uint64_t array, std::size_t, std::uint64_t from, std::size_t size) {
  return {{.array = array}, side_at(from, From), size};
}

template <CUmemorytype To>
wire::Transfer copy_from_array(std::uint64_t to, std::uint64_t array, std::size_t, std::size_t size) {
  return {side_at(to, To), {.array = array}, size};
}

inline wire::Transfer copy_arrays(std::uint64_t to, std::size_t, std::uint64_t from, std::size_t,
                                  std::size_t size) {
  return {{.array = to}, {.array = from}, size};
}

// `Params` is either of the driver's two structs for a memset node.
template <typename Params>
wire::Transfer fill_node(const Params* params) {
  return {.destination = {params->dst, params->pitch},
          .size = params->width * params->elementSize,
          .rows = params->height,
          .value = params->value,
          .element_size = static_cast<std::uint8_t>(params->elementSize)};
}

template <typename Element>
wire::Transfer fill_2d(std::uint64_t to, std::size_t pitch, Element value, std::size_t width,
                       std::size_t rows) {
  const CUDA_MEMSET_NODE_PARAMS params{to, pitch, value, sizeof value, width, rows};
  return fill_node(&params);
}

template <typename Element>
wire::Transfer fill(std::uint64_t to, Element value, std::size_t count) {
  return fill_2d(to, 0, value, count, 1);
}

// Says that these copies have no records, if copies are being recorded.
inline void report_untraced_copies(std::string_view which) {
  if (const wire::RingWriter* ring = active_ring(); ring != nullptr && ring->collector().records_transfers)
    report_blind_spot("untraced_copy", "the copies of " + std::string(which) + " have no records");
}

inline void report_transfer(wire::RingWriter& ring, const std::optional<wire::Transfer>& transfer,
                            CUstream stream) {
  driver();
  const wire::Call call = describe_call(ring, wire::Api::kCuLaunchKernel, stream);
  if (call.capturing != 0) return;  // The transfer is reported with its graph.
  if (!transfer) return report_untraced_copies("CUDA arrays in a batch or with attributes");
  ring.send_small(wire::EventKind::kTransfer, wire::TransferEvent{call, *transfer});
  if (ring.collector().marks_lanes && transfer->destination.is_host == 0) mark_lane(ring, call, stream);
}

// It takes an index below the count of transfers.
using DescribeTransfer = FunctionRef<std::optional<wire::Transfer>, std::size_t>;

inline CUresult record_transfers(const Real& real, CUstream stream, std::size_t count,
                                 DescribeTransfer describe) {
  wire::RingWriter* ring = this_thread.in_driver ? nullptr : active_ring();
  if (ring == nullptr || !ring->collector().records_transfers) return real();
  stream = explicit_stream(stream, real.null_means);
  const auto reported = [&] {
    const CUresult result = real();
    for (std::size_t index = 0; result == CUDA_SUCCESS && index < count; ++index)
      report_transfer(*ring, describe(index), stream);
    return result;
  };
  this_thread.in_driver = true;
  const CUresult result =
      ring->collector().takes_turns ? watch(*ring, wire::kWatchedTransfer, stream, {}, reported) : reported();
  this_thread.in_driver = false;
  return result;
}

[[gnu::noinline, gnu::hot]] inline CUresult trace_transfers(Real real, CUstream stream, std::size_t count,
                                                            DescribeTransfer describe,
                                                            bool is_memset = false) {
  const CUresult result = wait_in(real, Awaited::kTransfer, number_of(stream),
                                  [&] { return record_transfers(real, stream, count, describe); });
  is_memset ? note_memset(explicit_stream(stream, real.null_means)) : note_other_work();
  return result;
}

// A blocking call on managed memory waits for its stream, even a memset or a copy within the GPU.
[[gnu::noinline]] inline void report_if_managed(const Real& real, DescribeTransfer describe) {
  const wire::RingWriter* ring = this_thread.in_driver ? nullptr : active_ring();
  if (ring == nullptr || !ring->collector().records_order) return;
  const KeepErrno keep_errno;
  const std::optional<wire::Transfer> transfer = describe(0);
  if (transfer && (is_managed(transfer->destination.address) || is_managed(transfer->source.address)))
    report_order(real.symbol, OrderCall::kStreamIdle, explicit_stream(nullptr, real.null_means));
}

// The hook on a call that takes the arguments of `Describe`, and then a stream if it is asynchronous.
template <auto Describe, typename... Stream>
struct TransferHook;

template <typename Result, typename... Arguments, Result (*Describe)(Arguments...), typename... Stream>
struct TransferHook<Describe, Stream...> {
  static CUresult call(Real real, Arguments... arguments, Stream... stream) {
    const auto describe = [&](std::size_t) { return Describe(arguments...); };
    // Libraries clear their counters with this one, before many of their kernels.
    constexpr bool kIsMemset = std::is_same_v<decltype(Describe), decltype(&fill<std::uint8_t>)>;
    const CUresult result = trace_transfers(real, CUstream{stream...}, 1, describe, kIsMemset);
    if (sizeof...(Stream) == 0 && result == CUDA_SUCCESS) report_if_managed(real, describe);
    return result;
  }
};

// In these two, `rest` ends with the stream. CUDA 13 dropped an argument before it.
template <typename... Rest>
CUresult copy_batch(Real real, const std::uint64_t* to, const std::uint64_t* from, const std::size_t* sizes,
                    std::size_t count, void*, void*, std::size_t, Rest... rest) {
  return trace_transfers(real, std::get<CUstream>(std::tuple(rest...)), count, [&](std::size_t index) {
    return copy_linear<kAnywhere, kAnywhere>(to[index], from[index], sizes[index]);
  });
}

template <typename... Rest>
CUresult copy_3d_batch(Real real, std::size_t count, const BatchCopy3d* copies, Rest... rest) {
  return trace_transfers(real, std::get<CUstream>(std::tuple(rest...)), count,
                         [&](std::size_t index) { return copy_operands(&copies[index], 0); });
}

inline void decompress_batch(Succeeded) {
  note_other_work();
  report_untraced_copies("cuMemBatchDecompressAsync");
}

inline void copy_over_fabric(Succeeded) {
  note_other_work();
  report_untraced_copies("cuFabricCpyBatchAsync");
}

}  // namespace kspy::shim
