// What the name of a failed launch's status tells.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <string>

namespace kspy::check {

// "invalidvalue" for both cudaErrorInvalidValue and CUDA_ERROR_INVALID_VALUE.
inline std::string error_word(std::string_view status) {
  constexpr std::string_view kPrefix = "cudaerror";
  std::string word;
  for (const unsigned char c : status) {
    if (c != '_') word += static_cast<char>(std::tolower(c));
  }
  return word.starts_with(kPrefix) ? word.substr(kPrefix.size()) : word;
}

enum class FaultCause : std::uint8_t { kAddress, kAlignment, kAssert, kCode, kHardware };

struct KernelError {
  std::string_view of_driver, of_runtime, words;
  FaultCause cause;
};

// Those of wire::is_fault. A running kernel causes one, and every later call returns it too.
inline constexpr auto kKernelErrors = std::to_array<KernelError>({
    {"ILLEGAL_ADDRESS", "IllegalAddress", "an illegal memory access", FaultCause::kAddress},
    {"MISALIGNED_ADDRESS", "MisalignedAddress", "a misaligned address", FaultCause::kAlignment},
    {"INVALID_ADDRESS_SPACE", "InvalidAddressSpace", "an address in the wrong space", FaultCause::kAddress},
    {"LAUNCH_FAILED", "LaunchFailure", "a trap or an unspecified failure", FaultCause::kAddress},
    {"ASSERT", "Assert", "a device-side assert", FaultCause::kAssert},
    {"HARDWARE_STACK_ERROR", "HardwareStackError", "a stack error", FaultCause::kCode},
    {"ILLEGAL_INSTRUCTION", "IllegalInstruction", "an illegal instruction", FaultCause::kCode},
    {"INVALID_PC", "InvalidPc", "a jump to a bad address", FaultCause::kCode},
    {"TENSOR_MEMORY_LEAK", "TensorMemoryLeak", "a leak of tensor memory", FaultCause::kCode},
    {"LAUNCH_TIMEOUT", "LaunchTimeout", "the driver's time limit", FaultCause::kCode},
    {"ECC_UNCORRECTABLE", "ECCUncorrectable", "an uncorrectable ECC error", FaultCause::kHardware},
    {"NVLINK_UNCORRECTABLE", "NvlinkUncorrectable", "an uncorrectable NVLink error", FaultCause::kHardware},
    {"CONTAINED", "Contained", "a contained error", FaultCause::kHardware},
});

inline const KernelError* kernel_error_named(std::string_view status) {
  constexpr std::string_view kOfDriver = "CUDA_ERROR_", kOfRuntime = "cudaError";
  const auto* found = std::ranges::find_if(kKernelErrors, [&](const KernelError& error) {
    return (status.starts_with(kOfDriver) && status.substr(kOfDriver.size()) == error.of_driver) ||
           (status.starts_with(kOfRuntime) && status.substr(kOfRuntime.size()) == error.of_runtime);
  });
  return found != kKernelErrors.end() ? found : nullptr;
}

inline bool is_fault_status(std::string_view status) { return kernel_error_named(status) != nullptr; }

// Of a failure: it is this launch's own, and any other launch might have run.
inline bool is_refusal_status(std::string_view status) {
  // There is no GPU or driver to use, CUDA is shutting down, or something earlier has broken it.
  constexpr auto kOthers = std::to_array<std::string_view>(
      {"unfinished", "insufficientdriver", "nodevice", "stublibrary", "notinitialized", "initializationerror",
       "deviceunavailable", "devicesunavailable", "devicenotlicensed", "systemnotready",
       "systemdrivermismatch", "compatnotsupportedondevice", "deinitialized", "cudartunloading",
       "priorlaunchfailure", "streamcaptureinvalidated", "externaldevice", "unknown"});
  const std::string word = error_word(status);
  return std::ranges::count(kOthers, word) == 0 && !word.starts_with("mps") && !is_fault_status(status);
}

}  // namespace kspy::check
