// Runs the user's nvcc or Triton. Their own messages go to stderr.
#pragma once

#include "replay/logged.h"
#include "replay/opening.h"

namespace kspy::replay {

// A build for its types has debug data, and its compiler's messages are dropped.
enum class Purpose : bool { kToRun, kForTypes };

// Returns a cubin. It also instantiates the templates among `wanted` that the file only defines.
std::string compile_cuda(const Changes& changes, std::uint32_t architecture, const record::Kernel& captured,
                         const std::vector<binary::KernelName>& wanted, Purpose purpose);

// Triton keeps the same beside each cubin in its cache.
struct TritonFacts {
  std::string name;
  std::optional<std::uint32_t> shared, num_ctas;
  std::optional<std::uint64_t> global_scratch_size;

  static constexpr void fields(auto& field) {
    field("name", &TritonFacts::name, record::kIfSet);
    field("shared", &TritonFacts::shared, record::kIfSet);
    field("num_ctas", &TritonFacts::num_ctas, record::kIfSet);
    field("global_scratch_size", &TritonFacts::global_scratch_size, record::kIfSet);
  }
};

struct TritonAnswer : TritonFacts {
  std::string cubin;                   // Empty if the file lacks the kernel.
  std::vector<std::uint32_t> offsets;  // Of the captured parameters that it takes.
  std::vector<std::string> kernels;    // Those that the file has instead.
  std::string error;

  static constexpr void fields(auto& field) {
    TritonFacts::fields(field);
    field("offsets", &TritonAnswer::offsets, record::kIfSet);
    field("kernels", &TritonAnswer::kernels, record::kIfSet);
    field("error", &TritonAnswer::error, record::kIfSet);
  }
};

// `params` are those of each launch, in hex: Triton may assume what holds for all of them.
TritonAnswer compile_triton(const Changes& changes, std::uint32_t architecture,
                            const record::Kernel& captured, const std::vector<Entry>& entries,
                            const std::vector<std::string>& params);

// Empty unless the file has them beside it.
TritonFacts triton_facts_beside(const std::filesystem::path& code);

}  // namespace kspy::replay
