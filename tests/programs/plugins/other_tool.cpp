// Another preloaded tool. TOOL_LOOKS_IN says whether it finds the driver's functions with RTLD_NEXT or
// through a handle of its own. With OVERRIDES_DLSYM it also hands out its hooks, as GPU sharing tools do.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

void* real_dlsym(void* handle, const char* symbol) {
  static auto* const real = reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  void* volatile found = real(handle, symbol);
  return found;
}

template <typename Function>
Function* next(const char* symbol) {
  std::fprintf(stderr, "other tool saw %s\n", symbol);
  const bool uses_next = std::string_view(std::getenv("TOOL_LOOKS_IN")) == "next";
  return reinterpret_cast<Function*>(
      real_dlsym(uses_next ? RTLD_NEXT : dlopen("libcuda.so.1", RTLD_NOW), symbol));
}

CUresult allocate(CUdeviceptr* address, size_t size) {
  return next<decltype(cuMemAlloc)>("cuMemAlloc_v2")(address, size);
}

}  // namespace

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** params, void** extra) {
  // No tail call, as in a tool that holds a lock meanwhile.
  const volatile CUresult result = next<decltype(cuLaunchKernel)>("cuLaunchKernel")(
      function, gx, gy, gz, bx, by, bz, shared, stream, params, extra);
  return result;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) { return allocate(address, size); }

#ifdef OVERRIDES_DLSYM
void* dlsym(void* handle, const char* symbol) noexcept {
  return std::string_view(symbol) == "cuMemAlloc_v2" ? reinterpret_cast<void*>(&allocate)
                                                     : real_dlsym(handle, symbol);
}
#endif

#ifdef OVERRIDES_DLOPEN
void* dlopen(const char* path, int mode) noexcept {
  return reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"))(path, mode);
}
#endif
