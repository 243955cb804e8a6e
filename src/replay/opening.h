// Opens a capture for work on it, and chooses among its launches.
#pragma once

#include "binary/kernel_name.h"
#include "record/captured.h"
#include "replay/replay.h"

namespace kspy::replay {

using record::Captured, record::Operation, record::Result, record::Step;

// Throws unless it can be replayed, and stays within its own memory.
Captured open_capture(const CaptureOptions& options);

// Throws unless its data and code have their hashes, or may be edited.
void require_intact(const Captured& capture, const CaptureOptions& options, binary::Bytes memory_file);

std::runtime_error cannot_replay(const CaptureOptions& options, const std::string& cause);

// Its results and its checks.
std::vector<Result> expected_of(const Step& step);

// The launch to which the log charges the step's fault. Null if there is none.
const Operation* blamed_in(const Captured& capture, const Step& step);

// Those that --kernel and --seq leave, in order. Throws if there are none.
std::vector<const Operation*> selected_launches(const Captured& capture, const CaptureOptions& options);

inline std::string label_of(const Captured& capture, const Operation& launch) {
  return binary::KernelName(capture.kernels.at(*launch.kernel_id).symbol).label;
}

// Whether the capture has the bytes that the step left, and not only their hashes.
inline bool has_saved_results(const Step& step) {
  return step.fault.empty() &&
         std::ranges::all_of(step.results, [](const Result& each) { return each.pieces.has_value(); });
}

}  // namespace kspy::replay
