// Makes operations of what XLA says in its NVTX ranges.
#pragma once

#include <unordered_map>

#include "collect/launch.h"
#include "wire/xla.h"

namespace kspy::collect {

struct HloLine;

class XlaTable {
 public:
  explicit XlaTable(const TraceOptions& options) : options_(options) {}

  void add_text(wire::Bytes bytes);
  // The innermost of these wire::XlaRanges, or null. `stack` is the thread's, and may be null.
  std::shared_ptr<const HloOperation> operation_in(wire::Bytes ranges, const std::shared_ptr<Stack>& stack);

  void add_node(std::uint64_t node, std::shared_ptr<const HloOperation> operation);
  // The operation that added this node to a graph, or null.
  std::shared_ptr<const HloOperation> take_node(std::uint64_t node);

 private:
  std::string_view text_of(std::uint64_t key) const;
  std::shared_ptr<const HloOperation> read_operation(wire::Bytes ranges, const std::shared_ptr<Stack>& stack);
  std::uint64_t largest_bytes_in(std::uint64_t module, const HloLine& line,
                                 std::vector<record::Tensor> inputs);

  const TraceOptions& options_;
  std::unordered_map<std::uint64_t, std::string> texts_;
  std::size_t text_bytes_ = 0;
  std::unordered_map<std::uint64_t, std::shared_ptr<const Stack>> first_stacks_;  // By module.
  std::unordered_map<std::string, std::shared_ptr<const HloOperation>> by_ranges_;
  std::unordered_map<std::uint64_t, std::shared_ptr<const HloOperation>> by_node_;
  std::map<std::pair<std::uint64_t, std::string>, record::Tensor> results_;  // By module and name.
};

}  // namespace kspy::collect
