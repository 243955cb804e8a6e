// What is scanned around one launch, and what is known of that memory.
#pragma once

#include <unordered_set>

#include "watch/device_reader.h"
#include "watch/scans.h"

namespace kspy::watch {

// The memory behind a pointer or a GEMM's operand. Equal pointers share one.
struct Target {
  enum Content : std::uint8_t {
    kFloats,
    kUntyped,
    kInts,  // Those are mostly indices, and sometimes pairs of halves.
    kWorkspace,
    kNoFloats,
  };

  std::string_view name;
  std::uint32_t offset = 0;  // Among the parameters.
  Operand::Field operand = nullptr;
  Buffer buffer;
  std::uint64_t address = 0;
  Content content = kNoFloats;
  std::optional<record::Tensor> tensor;

  std::optional<View> view;                    // If set, exactly its elements are scanned.
  std::uint64_t size = 0;                      // From the address to the end of what is scanned.
  std::uint64_t own_size = Tallied::kNowhere;  // What lies further on is not the tensor's.
  std::vector<decode::Scalar> formats;  // Each has a region. There are several while the type is unknown.
  std::size_t first_region = 0, own_format = 0;
  std::string_view why_unchecked;

  bool is_read = false;       // Surely.
  bool is_const = false;      // It is not written.
  bool is_output = false;     // It is written, and then only read if `is_read`.
  bool is_whole = false;      // The launch writes each of the tensor's elements.
  bool is_result = false;     // The operator makes it, though maybe not with this launch.
  bool is_temporary = false;  // The operator neither takes nor returns it.

  ByteRange range() const { return {address, size}; }
};

struct Plan {
  std::vector<Target> targets;
  std::vector<wire::ScanRegion> regions;
  std::string_view why_incomplete;  // Empty if the targets are all that the launch reads and writes.
  bool may_write_anywhere = false;
  bool is_settled = false;

  // Adds what the launch's operator has told by returning.
  void settle(const Launch& launch);
};

// Null for a launch that is in no operator, or in one that has no schema.
inline const collect::OperatorCall* operator_of(const Launch& launch) {
  return launch.origin.tensors ? launch.origin.tensors->call.get() : nullptr;
}

bool holds_floats(const record::Tensor& tensor);

// XLA's autotuner is timing the launch, or has made it to check another.
bool is_tried_by_xla(const Launch& launch);

class Planner {
 public:
  explicit Planner(const BufferMap& buffers) : buffers_(buffers) {}

  Plan plan(const Launch& launch);

 private:
  void add_pointers(Plan& plan, const Launch& launch);
  void limit(Target& target, const Launch& launch) const;
  void add_regions(Plan& plan, Target& target) const;

  const BufferMap& buffers_;
  std::unordered_set<std::uint64_t> pools_;  // The ids of XLA's buffers.
};

}  // namespace kspy::watch
