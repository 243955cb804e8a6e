// What the library and the `kspy` program must read alike: variables, CUDA's releases, and how long to wait.
#pragma once

#include <strings.h>

#include <algorithm>
#include <optional>

#include "base/system.h"

namespace kspy::wire {

// Reads a boolean KSPY_* variable, in any letter case. Nothing if the text is no boolean.
// src/python/kspy/_steering.py has the same words for yes.
inline std::optional<bool> read_flag(const char* text) {
  const auto is_text = [text](const char* word) { return strcasecmp(text, word) == 0; };
  if (std::ranges::any_of(std::array{"1", "true", "t", "yes", "y", "on", "enable"}, is_text)) return true;
  if (std::ranges::any_of(std::array{"", "0", "false", "f", "no", "n", "off", "disable"}, is_text))
    return false;
  return std::nullopt;
}

// A value that is no boolean is off here. The collector refuses it, with a message.
inline bool is_flag_set(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr && read_flag(text).value_or(false);
}

enum class Instrumentation : std::uint8_t { kNone, kLineTables, kDebugInfo };

// --check-finite reads the types of CuPy's arguments from each kernel's source, which its cache lacks.
inline void turn_off_cupys_cache(int (*set_variable)(const char*, const char*, int) = setenv) {
  set_variable("CUPY_CACHE_IN_MEMORY", "1", 1);
}

// A kernel that a framework finds on disk is never compiled, and an instrumented one must not be put there.
inline void turn_off_kernel_caches(int (*set_variable)(const char*, const char*, int) = setenv) {
  turn_off_cupys_cache(set_variable);
  set_variable("USE_PYTORCH_KERNEL_CACHE", "0", 1);
}

// Numbered as cuDriverGetVersion does.
constexpr int kOldestSupportedCuda = 12000;

// tests/shim/test_cuda_headers.py compares kspy's tables with this release's headers.
constexpr int kNewestKnownCuda = 13050;

inline std::string cuda_version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// What is off with a driver or a program of that version. Empty if nothing is.
inline std::string unsupported_cuda_message(const std::string& subject, int version) {
  const std::string opening = subject + " is for CUDA " + cuda_version_name(version);
  if (version > kNewestKnownCuda) {
    return opening + ", and kspy knows CUDA up to " + cuda_version_name(kNewestKnownCuda) +
           ". Launches and copies through calls that are newer than that are missing from the log";
  }
  if (version >= kOldestSupportedCuda) return "";
  return opening + ", and kspy needs " + cuda_version_name(kOldestSupportedCuda) +
         " or later. Names, arguments and graphs may be missing from the log";
}

// How long one of kspy's processes waits for another that shows no sign of life.
constexpr const char* kPatienceVariable = "KSPY_PATIENCE";
constexpr std::int64_t kDefaultPatience = 30 * kSecond;
constexpr long kMaxPatienceSeconds = 1'000'000;

// In nanoseconds. Nothing if the variable is set to anything but a whole number of seconds.
inline std::optional<std::int64_t> read_patience() {
  const char* text = std::getenv(kPatienceVariable);
  if (text == nullptr || *text == '\0') return kDefaultPatience;
  char* end = nullptr;
  const long seconds = std::strtol(text, &end, 10);
  if (*end != '\0' || seconds < 1 || seconds > kMaxPatienceSeconds) return std::nullopt;
  return seconds * kSecond;
}

// Measures the time since the last sign of life. Time in which the waiting side was suspended does not count,
// because a scheduler suspends the other side along with it.
class Silence {
 public:
  // The waiting side calls measure() at least this often.
  static constexpr std::int64_t kStep = 250 * kMillisecond;

  explicit Silence(std::int64_t patience) : patience_(patience) {}

  void measure(bool has_heard) {
    const std::int64_t now = now_ns();
    length_ = has_heard ? 0 : length_ + std::min(now - measured_at_, 2 * kStep);
    measured_at_ = now;
  }

  std::int64_t length() const { return length_; }
  bool is_worth_saying() const { return length_ >= std::min(3 * kSecond, patience_ * 3 / 4); }
  bool is_too_long() const { return length_ >= patience_; }

 private:
  std::int64_t patience_;
  std::int64_t measured_at_ = now_ns();
  std::int64_t length_ = 0;
};

}  // namespace kspy::wire
