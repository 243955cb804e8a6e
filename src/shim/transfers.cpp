#include "shim/transfers.h"

#include "shim/cold_section.h"
#include "shim/driver.h"

namespace kspy::shim {
namespace {

wire::TransferSide pitched_side(CUmemorytype type, const void* host, CUdeviceptr device, std::uint64_t offset,
                                std::uint64_t pitch, std::uint64_t slice_rows) {
  wire::TransferSide side =
      side_at((type == CU_MEMORYTYPE_HOST ? reinterpret_cast<std::uintptr_t>(host) : device) + offset, type);
  side.pitch = pitch;
  side.slice_pitch = pitch * slice_rows;
  return side;
}

}  // namespace

wire::TransferSide side_at(std::uint64_t address, CUmemorytype type) {
  const KeepErrno keep_errno;
  // The driver knows nothing of pageable memory.
  if (type == CU_MEMORYTYPE_UNIFIED &&
      driver().pointer_attribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) != CUDA_SUCCESS)
    type = CU_MEMORYTYPE_HOST;
  return {.address = address, .is_host = static_cast<std::uint8_t>(type == CU_MEMORYTYPE_HOST)};
}

std::optional<wire::Transfer> describe(const CUDA_MEMCPY3D& copy) {
  if (copy.srcMemoryType == CU_MEMORYTYPE_ARRAY || copy.dstMemoryType == CU_MEMORYTYPE_ARRAY)
    return std::nullopt;
  const std::uint64_t to = (copy.dstZ * copy.dstHeight + copy.dstY) * copy.dstPitch + copy.dstXInBytes;
  const std::uint64_t from = (copy.srcZ * copy.srcHeight + copy.srcY) * copy.srcPitch + copy.srcXInBytes;
  return wire::Transfer{
      pitched_side(copy.dstMemoryType, copy.dstHost, copy.dstDevice, to, copy.dstPitch, copy.dstHeight),
      pitched_side(copy.srcMemoryType, copy.srcHost, copy.srcDevice, from, copy.srcPitch, copy.srcHeight),
      copy.WidthInBytes, copy.Height, copy.Depth};
}

std::optional<wire::Transfer> describe(const CUDA_MEMCPY2D& copy) {
  return describe(CUDA_MEMCPY3D{.srcXInBytes = copy.srcXInBytes,
                                .srcY = copy.srcY,
                                .srcMemoryType = copy.srcMemoryType,
                                .srcHost = copy.srcHost,
                                .srcDevice = copy.srcDevice,
                                .srcPitch = copy.srcPitch,
                                .dstXInBytes = copy.dstXInBytes,
                                .dstY = copy.dstY,
                                .dstMemoryType = copy.dstMemoryType,
                                .dstHost = copy.dstHost,
                                .dstDevice = copy.dstDevice,
                                .dstPitch = copy.dstPitch,
                                .WidthInBytes = copy.WidthInBytes,
                                .Height = copy.Height,
                                .Depth = 1});
}

void report_transfer(wire::RingWriter& ring, const std::optional<wire::Transfer>& transfer, CUstream stream) {
  driver();
  const wire::Call call = describe_call(ring, wire::Api::kCuLaunchKernel, stream);
  // One that a stream captures is told with its graph.
  if (transfer && call.capturing == 0)
    ring.send_small(wire::EventKind::kTransfer, wire::TransferEvent{call, *transfer});
}

}  // namespace kspy::shim
