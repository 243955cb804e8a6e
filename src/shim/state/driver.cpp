// Finds the driver's functions, and asks them about streams and devices.
#include "shim/state/driver.h"

#include "shim/link/connection.h"
#include "shim/state/kernels.h"

namespace kspy::shim {
namespace {

std::atomic<std::uint32_t> stream_epoch = 1;

wire::StreamKind kind_of(CUstream stream) {
  using enum wire::StreamKind;
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return kLegacy;
  unsigned flags = 0;
  if (driver().stream_flags(stream, &flags) != CUDA_SUCCESS) return kUnknown;
  return (flags & CU_STREAM_NON_BLOCKING) != 0 ? kNonBlocking : kBlocking;
}

[[gnu::noinline, gnu::cold]] KnownStream look_up(const wire::RingWriter& ring, CUstream stream,
                                                 CUcontext context, bool may_query) {
  const KeepErrno keep_errno;
  KnownStream known{stream, context, wire::kUnknownStream, may_query ? stream_epoch.load() : 0,
                    wire::kUnknownDevice};
  unsigned long long id = 0;
  if (may_query && driver().stream_id(stream, &id) == CUDA_SUCCESS) known.id = id;
  // A launch may come before its context exists, so a failed query is not cached.
  if (known.id == wire::kUnknownStream) known.epoch = 0;
  if (may_query && ring.collector().records_order) known.kind = kind_of(stream);
  CUdevice device = 0;
  if ((may_query && driver().stream_device(stream, &device) == CUDA_SUCCESS) ||
      driver().current_device(&device) == CUDA_SUCCESS) {
    known.device = static_cast<std::int16_t>(device);
  }
  return known;
}

}  // namespace

const Driver& detail::find_driver() {
  const KeepErrno keep_errno;
  auto& all = *new Driver();
  // This variable makes a new driver look like one from before CUDA 12.3, for the tests.
  if (wire::is_flag_set("KSPY_NO_KERNEL_QUERIES")) {
    all.function = {.owner = all.function.owner};
    all.kernel = {};
  }
  // A newer driver may have a way to begin a graph capture that no hook knows.
  int version = 0;
  if (all.version(&version) != CUDA_SUCCESS || version > wire::kNewestKnownCuda) expect_captures();
  found_driver.store(&all);
  if (const std::string message = wire::unsupported_cuda_message("the driver", version);
      version != 0 && !message.empty())
    report_notice("cuda_version", message);
  return all;
}

void forget_unloaded_driver() {
  if (!has_driver() || object_at(reinterpret_cast<const void*>(driver().current_context.function))) return;
  detail::found_driver.store(nullptr);
  forget_driver_kernels();
  forget_streams();
}

std::uint16_t query_architecture() {
  CUdevice device = 0;
  int major = 0;
  int minor = 0;
  if (has_driver() && driver().current_device(&device) == CUDA_SUCCESS) {
    driver().device_attribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    driver().device_attribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  }
  return static_cast<std::uint16_t>(major * 10 + minor);
}

bool is_readable(std::uint64_t address) {
  CUdeviceptr on_device = 0;
  unsigned access = 0;
  return driver().pointer_attribute(&on_device, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address) ==
             CUDA_SUCCESS &&
         on_device == address &&
         driver().pointer_attribute(&access, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address) == CUDA_SUCCESS &&
         access != CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE;
}

bool is_managed(std::uint64_t address) {
  unsigned answer = 0;
  driver().pointer_attribute(&answer, CU_POINTER_ATTRIBUTE_IS_MANAGED, address);
  return answer == 1;
}

wire::Call describe_call(const wire::RingWriter& ring, wire::Api api, CUstream stream) {
  const std::uint64_t ticks = wire::read_ticks(ring.collector().tick_source);
  wire::Call call{ticks, wire::kUnknownStream, thread_id(), wire::kUnknownDevice, api, 0};
  if (!has_driver()) [[unlikely]]
    return call;

  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const bool is_valid = !expects_captures() || driver().capture_status(stream, &capture) == CUDA_SUCCESS;
  call.capturing = is_valid && capture != CU_STREAM_CAPTURE_STATUS_NONE ? 1 : 0;

  const auto handle = number_of(stream);
  CUcontext context = nullptr;
  if (handle <= number_of(CU_STREAM_PER_THREAD)) driver().current_context(&context);
  KnownStream& known = this_thread.streams[(handle * 0x9E3779B97F4A7C15) >> 62];
  if (known.handle != stream || known.context != context ||
      known.epoch != stream_epoch.load(std::memory_order_relaxed)) {
    // Some queries on a capturing stream would end its capture with an error.
    known = look_up(ring, stream, context, is_valid && call.capturing == 0);
  }
  call.stream = known.id;
  call.device = known.device;
  call.stream_kind = known.kind;
  return call;
}

void forget_streams() { stream_epoch.fetch_add(1); }

}  // namespace kspy::shim
