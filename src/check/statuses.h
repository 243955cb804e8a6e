// What the name of a failed launch's status tells.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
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

// A running kernel has caused it, and every later call returns it too.
inline bool is_fault_status(std::string_view status) {
  constexpr auto kFaults = std::to_array<std::string_view>(
      {"eccuncorrectable", "nvlinkuncorrectable", "contained", "illegaladdress", "launchtimeout", "assert",
       "hardwarestackerror", "illegalinstruction", "misalignedaddress", "invalidaddressspace", "invalidpc",
       "launchfailed", "launchfailure", "tensormemoryleak"});
  return std::ranges::count(kFaults, error_word(status)) > 0;
}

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
