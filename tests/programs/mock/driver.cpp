#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "mock.h"

namespace {

struct LaunchConfig {
  Dimensions grid;
  Dimensions block;
  unsigned shared_bytes;
  Stream* stream;
};

std::atomic<std::uint64_t> last_stream_id = 12;
std::atomic<std::uint64_t> last_event;
std::atomic<Stream*> spare_stream;
std::atomic<int> context_users;
std::atomic<int> capture_queries;
std::atomic<bool> is_context_active;
void (*during_launch)();
std::atomic<Result> next_refusal;
thread_local const char* last_entry = "";

Result result_of_launch(Stream* stream) {
  static const bool launches_block = std::getenv("CUDA_LAUNCH_BLOCKING") != nullptr;
  return launches_block && stream_of(stream).capture == nullptr ? synchronize(&stream_of(stream)) : 0;
}

// A tracer that waits can break a capture or hang a collective.
Result synchronize_for_program(const char* name, const Stream* stream) {
  if (is_traced() && std::getenv("MOCK_PROGRAM_SYNCHRONIZES") == nullptr) forbidden(name);
  return synchronize(stream);
}

Result launch(const char* entry, Stream* stream, const KernelNodeParams& call) {
  last_entry = entry;
  tool.on_call();
  if (call.function == nullptr) return kInvalidHandle;
  if (next_refusal != 0) return next_refusal.exchange(0);
  const bool lacks_params = call.params == nullptr && call.extra == nullptr && !call.function->params.empty();
  if (call.grid.x == 0 || call.block.x > 1024 || lacks_params) return kInvalidValue;
  if (const Result fault = known_fault()) return fault;
  stream_of(stream).is_apart = false;
  if (during_launch != nullptr && !call.function->name.starts_with("kspy_")) during_launch();
  stream_of(stream).capture != nullptr ? capture_launch(stream_of(stream), call)
                                       : queue_kernel(stream_of(stream), call);
  if (stream_of(stream).capture == nullptr)
    tool.on_kernel({call.function->name.c_str(), call.grid.x, call.block.x, nullptr});
  return result_of_launch(stream);
}

Result launch_of_the_future() {
  last_entry = "future";
  return 0;
}

// The newest form of each function that has several, as of some CUDA version.
std::string symbol_for(const std::string& name, int version) {
  static const std::map<std::string, int> second_form_since = {{"cuGetProcAddress", 12000},
                                                               {"cuGraphExecUpdate", 12000},
                                                               {"cuGraphExecKernelNodeSetParams", 12000},
                                                               {"cuGraphAddKernelNode", 12000},
                                                               {"cuStreamDestroy", 4000},
                                                               {"cuStreamBeginCapture", 10010}};
  const auto found = second_form_since.find(name);
  return found != second_form_since.end() && version >= found->second ? name + "_v2" : name;
}

}  // namespace

Tool tool;

void forbidden(const char* name) {
  std::fprintf(stderr, "mock driver: %s was called\n", name);
  std::abort();
}

Stream& stream_of(Stream* handle) {
  static Stream legacy{7};
  thread_local Stream per_thread{++last_stream_id};
  const auto number = reinterpret_cast<std::uintptr_t>(handle);
  return number <= 1 ? legacy : number == 2 ? per_thread : *handle;
}

extern "C" {

// Has every launch call this, so that a test can hang or crash inside one.
void mock_during_launch(void (*function)()) { during_launch = function; }
void mock_refuse_next_launch(Result status) { next_refusal = status; }
void mock_attach_tool(const Tool& attached) { tool = attached; }
int mock_capture_queries() { return capture_queries; }
const char* mock_last_entry() { return last_entry; }

Result cuInit(unsigned) { return std::getenv("MOCK_NO_DEVICE") != nullptr ? 100 : 0; }
Result cuDriverGetVersion(int* version) {
  const char* chosen = std::getenv("MOCK_CUDA_VERSION");
  return *version = chosen != nullptr ? std::stoi(chosen) : 13000, 0;
}
Result cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMultiprocessors = 16, kMajor = 75, kMostSharedBytes = 97;
  if (attribute == kMultiprocessors) return *value = 132, 0;
  return *value = attribute == kMajor ? 9 : attribute == kMostSharedBytes ? 227 * 1024 : 0, 0;
}
Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads, std::size_t) {
  return *blocks = std::min(2048 / threads, 32), 0;
}
Result cuOccupancyMaxPotentialClusterSize(int* blocks, Function* function, const void*) {
  constexpr int kNonPortable = 14;
  return *blocks = function->attributes[kNonPortable] != 0 ? 16 : 8, 0;
}
Result cuDevicePrimaryCtxReset_v2(int) { return reset_streams(), is_context_active = false, 0; }
Result cuDevicePrimaryCtxRelease_v2(int) { return is_context_active = --context_users > 0, 0; }
Result cuDevicePrimaryCtxGetState(int, unsigned*, int* active) {
  return *active = is_context_active ? 1 : 0, 0;
}
Result cuCtxSetCurrent(void*) { return 0; }
Result cuCtxGetCurrent(void** context) { return *context = &last_stream_id, 0; }
Result cuDevicePrimaryCtxRetain(void** context, int) {
  ++context_users;
  is_context_active = true;
  return cuCtxGetCurrent(context);
}
Result cuCtxGetDevice(int* device) { return *device = 0, 0; }
Result cuGetExportTable(const void** table, const void*) {
  if (std::getenv("TEST_NVRTC") != nullptr) return kNotFound;  // NVRTC would call into it.
  return *table = reinterpret_cast<void*>(&launch_of_the_future), 0;
}

Result cuCtxSynchronize() { return synchronize_for_program(__func__, nullptr); }
Result cuCtxSynchronize_v2() { return synchronize_for_program(__func__, nullptr); }
Result cuStreamSynchronize(Stream* stream) {
  return stream_of(stream).is_apart ? kernel_fault : synchronize_for_program(__func__, &stream_of(stream));
}
Result cuStreamSynchronize_ptsz(Stream* stream) { return cuStreamSynchronize(stream); }

Result cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "mock GPU"), 0; }
Result cuGetErrorName(Result result, const char** name) {
  return *name = result == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "an error of the mock", 0;
}
Result cuTexObjectCreate(std::uint64_t* texture) { return *texture = 1, 0; }
Result cuEventCreate(std::uint64_t* event) { return *event = ++last_event, 0; }
Result cuEventRecord() { return 0; }
Result cuEventDestroy_v2() { return 0; }
Result cuStreamWaitEvent() { return 0; }
Result cuStreamGetCtx(Stream*, void** context) { return cuCtxGetCurrent(context); }
Result cuEventElapsedTime(float* milliseconds) { return *milliseconds = 0.002F * kernel_slowness, 0; }

Result cuStreamCreate(Stream** stream, unsigned flags) {
  Stream* spare = spare_stream.exchange(nullptr);
  *stream = spare != nullptr ? spare : new Stream();
  **stream = {.id = ++last_stream_id, .is_apart = flags == 1, .flags = flags};
  return 0;
}
Result cuStreamDestroy_v2(Stream* stream) { return delete spare_stream.exchange(stream), 0; }
Result cuStreamIsCapturing(Stream* stream, int* status) {
  ++capture_queries;
  return *status = stream_of(stream).capture != nullptr ? 1 : 0, 0;
}
Result cuStreamGetDevice(Stream* stream, int* device) {
  if (stream_of(stream).capture != nullptr) forbidden(__func__);
  return cuCtxGetDevice(device);
}
Result cuStreamGetFlags(Stream* stream, unsigned* flags) {
  if (stream_of(stream).capture != nullptr) forbidden(__func__);
  return *flags = stream_of(stream).flags, 0;
}
Result cuStreamGetId(Stream* stream, std::uint64_t* id) {
  if (stream_of(stream).capture != nullptr) forbidden(__func__);
  return *id = stream_of(stream).id, 0;
}

#define DEFINE_LAUNCHES(suffix)                                                                           \
  Result cuLaunchKernel##suffix(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,   \
                                unsigned by, unsigned bz, unsigned shared, Stream* stream, void** params, \
                                void** extra) {                                                           \
    return launch(__func__, stream, {function, {gx, gy, gz}, {bx, by, bz}, shared, params, extra});       \
  }                                                                                                       \
  Result cuLaunchCooperativeKernel##suffix(Function* function, unsigned gx, unsigned gy, unsigned gz,     \
                                           unsigned bx, unsigned by, unsigned bz, unsigned shared,        \
                                           Stream* stream, void** params) {                               \
    return launch(__func__, stream, {function, {gx, gy, gz}, {bx, by, bz}, shared, params});              \
  }                                                                                                       \
  Result cuLaunchKernelEx##suffix(const LaunchConfig* config, Function* function, void** params,          \
                                  void** extra) {                                                         \
    return launch(__func__, config->stream,                                                               \
                  {function, config->grid, config->block, config->shared_bytes, params, extra});          \
  }                                                                                                       \
  Result cuGraphLaunch##suffix(Graph* executable, Stream* stream) {                                       \
    stream_of(stream).is_apart = false;                                                                   \
    if (during_launch != nullptr) during_launch();                                                        \
    tool.on_call();                                                                                       \
    if (next_refusal != 0) return next_refusal.exchange(0);                                               \
    if (executable != nullptr) queue_graph(stream_of(stream), *executable);                               \
    return executable != nullptr ? result_of_launch(stream) : kInvalidValue;                              \
  }
DEFINE_LAUNCHES()
DEFINE_LAUNCHES(_ptsz)

Result cuLaunchGrid(Function*, int, int) { return 0; }

Result cuGetProcAddress(const char* name, void** function, int version, std::uint64_t flags) {
  // glibc's own dlsym, because the real driver's table does not pass through kspy's.
  static auto* const lookup =
      reinterpret_cast<void* (*)(void*, const char*)>(dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym"));
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const std::string symbol = symbol_for(name, version);
  *function = flags == 2 ? lookup(self, (symbol + "_ptsz").c_str()) : nullptr;
  if (*function == nullptr) *function = lookup(self, symbol.c_str());
  if (symbol == "cuLaunchKernelEx" && version >= 99000)
    *function = reinterpret_cast<void*>(&launch_of_the_future);
  return *function != nullptr ? 0 : kNotFound;
}

Result cuGetProcAddress_v2(const char* name, void** function, int version, std::uint64_t flags, int* status) {
  const Result result = cuGetProcAddress(name, function, version, flags);
  if (status != nullptr) *status = result == 0 ? 0 : 1;
  return result;
}
}
