// Under --check, tells the collector when one of ATen's operators reads or writes a pinned tensor on the CPU.
#pragma once

#include "shim/hooks/waits.h"

namespace kspy::shim {

// Around all memory that has been pinned. Small tensors are on the heap, which lies elsewhere.
inline std::atomic<std::uint64_t> pinned_begin = UINT64_MAX, pinned_end = 0;

inline void note_pinned(std::uint64_t begin, std::uint64_t end) {
  for (auto known = pinned_begin.load();
       begin < known && !pinned_begin.compare_exchange_weak(known, begin);) {
  }
  for (auto known = pinned_end.load(); end > known && !pinned_end.compare_exchange_weak(known, end);) {
  }
}

// Many others look only at a tensor's shape or address. Most of the rest call one of these.
inline bool touches_all_elements(std::string_view name) {
  // clang-format off
  constexpr auto kNames = std::to_array<std::string_view>({
      "_local_scalar_dense", "abs", "add", "add_", "all", "any", "argmax", "argmin", "cat", "copy_", "div",
      "div_", "eq", "equal", "fill_", "ge", "gt", "le", "lt", "max", "mean", "min", "mm", "mul", "mul_", "ne",
      "nonzero", "normal_", "random_", "stack", "sub", "sub_", "sum", "uniform_", "zero_"});
  // clang-format on
  constexpr std::string_view kAten = "aten::";
  return name.starts_with(kAten) && std::ranges::count(kNames, name.substr(kAten.size())) > 0;
}

// `call` has just begun.
inline void report_host_use(wire::RingWriter& ring, Words call, std::string_view name,
                            std::span<const IValue> inputs) {
  const std::uint64_t begin = pinned_begin.load(std::memory_order_relaxed), end = pinned_end.load();
  if (begin >= end) return;
  bool has_pinned = false, has_other_device = false;
  for (const IValue& input : inputs) {
    for (const IValue& tensor : torch.tensors_in(input)) {
      const std::uint64_t address = torch.cpu_storage_of(tensor.object);
      has_pinned |= address >= begin && address < end;
      has_other_device |= address == 0;
    }
    if (has_other_device) return;
  }
  if (!has_pinned || !touches_all_elements(name) || !torch.has_schema(call)) return;
  Scratch<char> schema;
  torch.add_schema(call, schema);
  WordScratch written, read;
  const char* argument = schema.begin();
  for (const IValue& input : inputs) {
    for (const IValue& tensor : torch.tensors_in(input)) {
      if (read.size() < wire::kMaxValueWords)
        torch.add_tensor(tensor.object, *argument == wire::kInput ? read : written);
    }
    argument += std::strlen(argument) + 1;
  }
  const wire::OrderEvent event{describe_host_call(ring, std::nullopt), written.size(), send_stack(ring, true),
                               outermost_aten_operator(), OrderCall::kHostUse};
  // A slot is padded with stale bytes, so the others come with their count.
  ring.send(wire::EventKind::kOrder, event, written, std::array{read.size()}, read);
}

}  // namespace kspy::shim
