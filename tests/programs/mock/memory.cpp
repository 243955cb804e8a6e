// The mock's device memory is the host's.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "mock.h"

namespace {

Result stream_state = 0;
std::uint64_t context_id = 1;
void* latest_host_memory = nullptr;

Result allocate(void** address, std::size_t size, void* wanted = nullptr) {
  *address = mmap(wanted, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return 0;
}

std::atomic<void*> pooled;  // The next stream-ordered allocation gets it, whatever its size.

// A tracer may wait and copy only if the user has asked for that, and never during a capture.
void require_permission(const char* name, Stream* stream) {
  if ((is_traced() && std::getenv("MOCK_MAY_WAIT") == nullptr) || stream_of(stream).capture != nullptr)
    forbidden(name);
}

}  // namespace

extern "C" {

int mock_stream_queries = 0;

// What every stream reports from now on: a fault, or kNotReady for a kernel that does not end.
void mock_set_stream_state(Result state) { stream_state = state; }

Result cuMemAlloc_v2(void** address, std::size_t size) { return allocate(address, size); }
Result cuMemAllocManaged(void** address, std::size_t size) { return allocate(address, size); }
Result cuMemAllocAsync(void** address, std::size_t size) {
  *address = pooled.exchange(nullptr);
  return *address != nullptr ? 0 : allocate(address, size);
}
Result cuMemAllocHost_v2(void** address, std::size_t size) {
  allocate(address, size);
  latest_host_memory = *address;
  return 0;
}
Result cuMemHostAlloc(void** address, std::size_t size) { return allocate(address, size); }
Result cuMemAllocPitch_v2(void** address, std::size_t* pitch, std::size_t width, std::size_t height) {
  *pitch = (width + 511) / 512 * 512;
  return allocate(address, *pitch * height);
}
Result cuMemAddressReserve(void** address, std::size_t size, std::size_t, void* wanted) {
  return allocate(address, size, wanted);
}
Result cuMemAddressFree() { return 0; }
Result cuMemSetAccess() { return 0; }
// Every mapped address is the GPU's own, and may be read and written.
Result cuPointerGetAttribute(void* value, int attribute, void* address) {
  constexpr int kDevicePointer = 3;
  constexpr int kMemoryType = 2;
  if (msync(static_cast<char*>(address) - reinterpret_cast<std::uintptr_t>(address) % 4096, 1, MS_ASYNC) != 0)
    return kInvalidValue;
  if (attribute == kDevicePointer) return *static_cast<void**>(value) = address, 0;
  return *static_cast<int*>(value) = attribute == kMemoryType ? 2 : 3, 0;
}

// The next context has the same handle and another id. Pinned memory goes with its context.
Result cuCtxDetach() {
  ++context_id;
  return mprotect(latest_host_memory, 1, PROT_NONE);
}
Result cuCtxGetId(void*, std::uint64_t* id) {
  *id = context_id;
  return 0;
}

Result cuMemCreate() { return 0; }
Result cuMemMap() { return 0; }
Result cuMulticastAddDevice() { return 0; }
Result cuIpcGetMemHandle() { return 0; }
Result cuMemUnmap() { return 0; }
Result cuMemHostRegister_v2() { return 0; }
Result cuMemHostUnregister() { return 0; }
Result cuMemFree_v2() { return stream_state != 0 ? stream_state : synchronize(nullptr); }
Result cuMemFreeAsync(void* address) {
  if (std::getenv("MOCK_POOL_REUSES") != nullptr) pooled = address;
  return 0;
}
Result cuMemFreeHost() { return 0; }

Result cuMemcpyDtoHAsync_v2(void* destination, const void* source, std::size_t size, Stream* stream) {
  if (std::getenv("MOCK_PROGRAM_COPIES") == nullptr) {
    require_permission(__func__, stream);
    // It would block behind a kernel that another thread may launch at any time.
    if (!stream_of(stream).is_apart) forbidden(__func__);
  }
  return std::memcpy(destination, source, size), 0;
}

Result cuStreamQuery(Stream* stream) {
  if (!stream_of(stream).is_apart) require_permission(__func__, stream);
  ++mock_stream_queries;
  if (stream_state == 0) return query(&stream_of(stream));
  return stream_state == kNotReady && stream_of(stream).is_apart ? 0 : stream_state;
}
}
