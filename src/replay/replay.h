// `kspy replay` and `kspy extract`.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "decode/compare.h"

namespace kspy::replay {

constexpr int kCannotTell = 3;

// Which capture, which of its launches, and how to take their results.
struct CaptureOptions {
  std::string folder;
  std::string process;
  bool is_edited = false;              // Its data and code need not have their hashes.
  bool is_partial = false;             // It may have been cut short.
  std::uint32_t timeout_seconds = 20;  // For one run of a step. A capture waits half as long.
  std::string kernel;
  std::optional<std::uint64_t> seq;
  std::optional<decode::Tolerance> tolerance;
  std::vector<std::string> dtypes;  // Each is TYPE or NAME=TYPE.
};

// What is to be tried in a captured launch's place.
struct Changes {
  std::string file;
  std::string kernel;  // Its name in that file.
  std::string python = "python3";
  std::vector<std::string> nvcc_flags;
  std::vector<std::string> constants, arguments;  // Each is NAME=VALUE.
  std::optional<std::array<std::uint32_t, 3>> grid, block;
  std::optional<std::uint32_t> shared_bytes;

  bool any() const { return !file.empty() || !arguments.empty() || grid || block || shared_bytes; }
};

struct ReplayOptions : CaptureOptions {
  Changes changes;
  std::uint32_t repeat = 0;
  bool as_json = false;
};

// These two return the exit status: 0 if the results match, 1 if not, and kCannotTell. They throw if the
// capture cannot be replayed.
int replay_capture(const ReplayOptions& options);
int try_changes(const ReplayOptions& options);

void extract_launch(const CaptureOptions& options, const std::string& output);

// Throws std::invalid_argument unless it is TYPE or NAME=TYPE. Returns the name, which may be empty.
std::pair<std::string, decode::ElementType> parse_dtype(const std::string& text);

}  // namespace kspy::replay
