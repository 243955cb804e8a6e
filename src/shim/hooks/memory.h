// Hooks on the calls that give and take back memory that a kernel can reach.
#pragma once

#include "shim/hooks/waits.h"
#include "shim/loader/objects.h"
#include "shim/origin/origin.h"
#include "shim/python/frames.h"
#include "shim/state/driver.h"
#include "shim/tensors/host_uses.h"
#include "shim/watch/watch.h"

namespace kspy::shim {

constexpr wire::MemoryChange kOnDevice = wire::MemoryChange::kDeviceAllocated;
constexpr wire::MemoryChange kOnHost = wire::MemoryChange::kHostAllocated;

inline void report_memory(const wire::MemoryEvent& event) {
  if (wire::RingWriter* ring = active_ring()) ring->send_small(wire::EventKind::kMemory, event);
}

[[gnu::noinline]] inline void send_with_stack(wire::RingWriter& ring, wire::MemoryEvent event) {
  const KeepErrno keep_errno;
  // A native stack is slow to take, and PyTorch's own threads free many tensors.
  const bool is_tensor = event.change == wire::MemoryChange::kTensorAllocated ||
                         event.change == wire::MemoryChange::kTensorFreed;
  event.stack =
      send_stack(ring, thread_origin().runs_backward || (is_tensor && python_interpreter() != nullptr));
  event.tid = thread_id();
  ring.send_small(wire::EventKind::kMemory, event);
}

// For an allocation or a free, which the report of a stale pointer names.
inline void report_with_stack(const wire::MemoryEvent& event) {
  wire::RingWriter* ring = active_ring();
  if (ring == nullptr) return;
  if (ring->collector().records_order) [[unlikely]]
    return send_with_stack(*ring, event);
  ring->send_small(wire::EventKind::kMemory, event);
}

template <wire::MemoryChange Where>
void add_memory(Succeeded, std::uint64_t address, std::size_t size) {
  CUcontext context = current_context();
  if (Where == kOnHost) note_pinned(address, address + size);
  report_with_stack({address, size, Where, number_of(context)});
}

template <wire::MemoryChange Where>
void allocate(Succeeded call, const std::uint64_t* address, std::size_t size) {
  add_memory<Where>(call, *address, size);
}

inline void allocate_pitched(Succeeded call, const std::uint64_t* address, const std::size_t* pitch,
                             std::size_t /*width*/, std::size_t height) {
  add_memory<kOnDevice>(call, *address, *pitch * height);
}

inline void allocate_async(Succeeded call, const std::uint64_t* address, std::size_t size, CUstream stream) {
  note_unmappable_memory();
  note_other_work();
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  stream = explicit_stream(stream, call.null_means);
  driver().capture_status(stream, &capture);
  report_with_stack(
      {*address, size,
       capture == CU_STREAM_CAPTURE_STATUS_NONE ? kOnDevice : wire::MemoryChange::kGraphAllocated});
  report_order("cuMemAllocAsync", OrderCall::kAllocate, stream, *address);
}

inline void allocate_from_pool(Succeeded call, const std::uint64_t* address, std::size_t size, void* /*pool*/,
                               CUstream stream) {
  allocate_async(call, address, size, stream);
}

// Reports before the real call. After it, another thread may already have been given the address.
inline CUresult give_back(Real real, const wire::MemoryEvent& event, std::optional<CUstream> stream = {}) {
  Turn turn(active_ring());
  report_with_stack(event);
  turn.end();
  await_scans_of_freed(stream);
  const CUresult result = wait_in(real, Awaited::kFree, event.address, real);
  note_other_work();
  if (result != CUDA_SUCCESS) report_memory({event.address, event.size, wire::MemoryChange::kFreeRefused});
  return result;
}

inline CUresult release(Real real, std::uint64_t address) {
  return give_back(real, {address, 0, wire::MemoryChange::kFreed});
}

inline CUresult release_async(Real real, std::uint64_t address, CUstream stream) {
  stream = explicit_stream(stream, real.null_means);
  report_order(real.symbol, OrderCall::kFree, stream, address);
  return give_back(real, {address, 0, wire::MemoryChange::kFreed}, stream);
}

inline CUresult unmap(Real real, std::uint64_t address, std::size_t size) {
  return give_back(real, {address, size, wire::MemoryChange::kUnmapped});
}

// Memory that is not the process's own, or is a variable, can lie where a freed buffer was.
inline void note_foreign_memory(Succeeded call, const std::uint64_t* address) {
  wire::MemoryEvent event{.change = wire::MemoryChange::kForeign};
  if (call.ring.collector().records_order && address != nullptr &&
      driver().address_range(&event.address, &event.size, *address) == CUDA_SUCCESS)
    report_memory(event);
}

inline void free_reservation(Before, std::uint64_t address, std::size_t size) {
  report_memory({address, size, wire::MemoryChange::kReservationFreed});
}

// PyTorch's allocator does not say which tensors lie in a graph's own pool, so graph captures are counted.
inline std::atomic<int> open_captures;
inline std::atomic<bool> have_captures_overlapped;  // Then a tensor could belong to either graph.

inline CUresult begin_capture(Real real, CUstream stream) {
  // PyTorch has just filled its generator's seed and offset on this stream, and fills them again on that of a
  // replay, with no wait. That race is none that a program could mend, and a whole capture lies in between.
  if (torch.has_values)
    report_order(real.symbol, OrderCall::kSignal, explicit_stream(stream, real.null_means));
  expect_captures();
  wake_operators();
  const CUresult result = real();
  if (result == CUDA_SUCCESS && ++open_captures > 1) have_captures_overlapped = true;
  return result;
}

inline void end_capture(CUresult result, CUstream stream, CUgraph* graph) {
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
      result == CUDA_ERROR_STREAM_CAPTURE_UNJOINED) {
    --open_captures;
  }
  std::size_t nodes = 0;
  if (result == CUDA_SUCCESS && graph != nullptr && active_ring() != nullptr &&
      driver().graph_nodes(*graph, nullptr, &nodes) == CUDA_SUCCESS) {
    report_memory({have_captures_overlapped ? 0 : number_of(*graph), nodes, wire::MemoryChange::kCaptureEnded,
                   number_of(stream)});
  }
}

// Null for the default stream, and nothing if PyTorch cannot be asked.
inline std::optional<CUstream> current_torch_stream(std::int8_t device) {
  struct TorchStream {  // c10::cuda::CUDAStream
    std::int16_t device;
    std::int64_t id;  // 0 for the default stream.
  };
  using CurrentStream = TorchStream(std::int8_t);
  using StreamHandle = CUstream(const TorchStream*);
  static std::atomic<CurrentStream*> current;
  static std::atomic<StreamHandle*> handle_of;
  static std::atomic<bool> has_looked;
  if (!has_looked) {
    const KeepErrno keep_errno;
    current = first_definition<CurrentStream>("_ZN3c104cuda20getCurrentCUDAStreamEa");
    handle_of = first_definition<StreamHandle>("_ZNK3c104cuda10CUDAStream6streamEv");
    has_looked = true;
  }
  if (current == nullptr || handle_of == nullptr) return std::nullopt;
  const TorchStream stream = current.load()(device);
  return stream.id != 0 ? handle_of.load()(&stream) : nullptr;
}

// The default stream cannot be captured.
inline bool may_be_capturing_on(CUstream stream) {
  const KeepErrno keep_errno;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return stream != nullptr && (driver().capture_status(stream, &status) != CUDA_SUCCESS ||
                               status != CU_STREAM_CAPTURE_STATUS_NONE);
}

// For a program that captures graphs. It runs inside PyTorch's allocator, on the thread that asked for the
// tensor.
[[gnu::noinline]] inline void report_new_tensor(std::uint64_t address, std::uint64_t size,
                                                std::int8_t device) {
  using enum wire::MemoryChange;
  const std::optional<CUstream> stream = current_torch_stream(device);
  const bool is_captured = open_captures > 0 && (!stream || may_be_capturing_on(*stream));
  report_with_stack(
      {address, size, is_captured ? kTensorCaptured : kTensorAllocated, number_of(stream.value_or(nullptr))});
}

// c10::reportMemoryUsageToProfiler, which PyTorch's caching allocator calls for each tensor's
// storage, with a negative size on release. `device` is a c10::Device, which is a type and an index.
inline void report_tensor(RealOf<void> real, std::uint64_t address, std::int64_t size, std::size_t,
                          std::size_t, std::uint32_t device) {
  using enum wire::MemoryChange;
  constexpr std::uint32_t kCuda = 1;
  if ((device & 0xFF) == kCuda) [[likely]] {
    const auto bytes = static_cast<std::uint64_t>(size);
    if (size > 0 && expects_captures()) [[unlikely]] {
      report_new_tensor(address, bytes, static_cast<std::int8_t>(device >> 8));
    } else {
      report_with_stack({address, bytes, size > 0 ? kTensorAllocated : kTensorFreed});
    }
    // PyTorch may have been imported after something else initialised CUDA.
    if (const wire::RingWriter* ring = has_origins() ? connected_ring() : nullptr;
        ring != nullptr && ring->collector().records_operators) {
      if (!has_found_pytorch) look_for_pytorch(*ring);
      if (size > 0 && ring->collector().records_tensors) thread_origin().tensors.note_allocation();
    }
  }
  real();
}

}  // namespace kspy::shim
