// How the checks of --check name a piece of work, and tell one place in the program from another.
#pragma once

#include <fmt/format.h>

#include <unordered_set>

#include "check/check.h"
#include "check/report.h"
#include "record/ordering.h"

namespace kspy::check {

// A launch has no `call`. Reporter::await_call adds that.
inline record::Named name_work(const record::Work& work) {
  return {.seq = work.seq,
          .label = std::string(work.label),
          .caller = std::string(work.caller),
          .layer = std::string(work.layer),
          .call = std::string(work.seq || work.graph || work.api == work.label ? "" : work.api),
          .stack_id = work.stack_id,
          .stream = work.stream,
          .graph = work.graph};
}

inline record::Related related_site(const record::Site& site, std::string role) {
  return {{.caller = site.caller, .stack_id = site.stack_id}, std::move(role)};
}

inline bool is_freed(const record::Use& use) { return use.buffer && use.buffer->freed; }
inline bool is_stale(const record::Use& use) { return is_freed(use) && use.extent != record::Use::kMaybe; }
inline bool is_surely_stale(const record::Use& use) { return is_stale(use) && use.doubt.empty(); }

inline std::string doubt_of_use(std::string_view doubt) {
  return fmt::format("The kernel has only SASS, and {}. With PTX, as from -arch=sm_90, kspy could tell",
                     doubt == record::Use::kEnd
                         ? "may go backwards from that pointer, into the buffer before it"
                         : "an argument of 0 may keep it from using that pointer");
}

inline bool is_python_line(std::string_view caller) {
  return caller.find(".py:") != std::string_view::npos || caller.starts_with('<');
}

// A line's kernels change with its shapes. Without debug information, the caller is a whole function.
inline std::string place_of(std::string_view caller, std::string_view label) {
  const std::size_t before_number = caller.find_last_not_of("0123456789");
  const bool has_line = before_number != std::string_view::npos && caller[before_number] == ':';
  return has_line ? std::string(caller) : fmt::format("{} {}", caller, label);
}

// An autotuner's trials repeat and synchronize, and are no part of a step.
class Benchmarks {
 public:
  void take(const record::Record& record) {
    constexpr std::size_t kMaxStacks = 100'000;
    const auto is_benchmark = [](const record::Frame& frame) {
      return frame.function.starts_with("do_bench") || frame.function.ends_with("benchmark_gpu") ||
             frame.function.starts_with("xla::gpu::GpuProfiler::");
    };
    const auto* stack = record.as<record::Stack>();
    if (stack != nullptr && stacks_.size() < kMaxStacks && std::ranges::any_of(stack->frames, is_benchmark))
      stacks_.insert(stack->id);
  }

  bool has(const record::Ordered& call) const { return call.stack_id && stacks_.contains(*call.stack_id); }

 private:
  std::unordered_set<std::uint32_t> stacks_;
};

// "buf12 (weight float32[64])"
inline std::string memory_text(std::uint64_t buffer_id, std::string_view name) {
  return name.empty() ? fmt::format("buf{}", buffer_id) : fmt::format("buf{} ({})", buffer_id, name);
}

}  // namespace kspy::check
