// Calls NVIDIA's driver, which a replay finds at run time.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/system.h"

namespace kspy::replay {

struct DriverError : std::runtime_error {
  DriverError(const std::string& message, CUresult given) : std::runtime_error(message), result(given) {}

  CUresult result;
};

template <typename Function>
Function driver_function(const char* symbol) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr)
    throw std::runtime_error(fmt::format("a replay needs NVIDIA's driver: {}", dlerror()));
  static std::map<std::string_view, void*> found;
  void*& function = found[symbol];
  if (function == nullptr) function = dlsym(library, symbol);
  if (function == nullptr)
    throw std::runtime_error(fmt::format("the driver is too old for a replay: it has no {}", symbol));
  return reinterpret_cast<Function>(function);
}

inline std::string error_name(CUresult result) {
  const char* name = nullptr;
  driver_function<decltype(&cuGetErrorName)>("cuGetErrorName")(result, &name);
  return name != nullptr ? name : "an unknown error";
}

inline void check(const char* symbol, CUresult result) {
  if (result != CUDA_SUCCESS)
    throw DriverError(fmt::format("{} failed with {}", symbol, error_name(result)), result);
}

// Whether a kernel read, wrote or called an address that is not valid.
inline bool is_bad_address(CUresult result) {
  constexpr std::array kErrors = {CUDA_ERROR_ILLEGAL_ADDRESS,       CUDA_ERROR_HARDWARE_STACK_ERROR,
                                  CUDA_ERROR_ILLEGAL_INSTRUCTION,   CUDA_ERROR_MISALIGNED_ADDRESS,
                                  CUDA_ERROR_INVALID_ADDRESS_SPACE, CUDA_ERROR_INVALID_PC};
  return std::ranges::count(kErrors, result) > 0;
}

// Whether a kernel ran and failed, and was not just refused.
inline bool is_fault(CUresult result) {
  return is_bad_address(result) || result == CUDA_ERROR_ASSERT || result == CUDA_ERROR_LAUNCH_FAILED ||
         result == CUDA_ERROR_LAUNCH_TIMEOUT;
}

// It polls, because a kernel that ran beside other work may spin for ever without it.
inline void await_stream(std::uint32_t timeout_seconds) {
  const std::int64_t start = now_ns();
  CUresult state = CUDA_SUCCESS;
  while ((state = driver_function<decltype(&cuStreamQuery)>("cuStreamQuery")(nullptr)) ==
         CUDA_ERROR_NOT_READY) {
    if (now_ns() - start > timeout_seconds * kSecond)
      throw DriverError(fmt::format("it has not ended in {} s (--timeout waits longer)", timeout_seconds),
                        CUDA_ERROR_LAUNCH_TIMEOUT);
    if (now_ns() - start > kMillisecond) sleep_for(kMillisecond / 10);
  }
  check("cuStreamQuery", state);
}

// KSPY_CUDA(cuMemAlloc, &address, size): the header gives the types, and the symbol with its version.
#define KSPY_CUDA_AS(symbol, function, ...) \
  check(#symbol, driver_function<decltype(&(function))>(#symbol)(__VA_ARGS__))
#define KSPY_CUDA(function, ...) KSPY_CUDA_AS(function, function, __VA_ARGS__)

}  // namespace kspy::replay
