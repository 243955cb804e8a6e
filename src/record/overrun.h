// Bytes beside a launch's own tensors that changed while it ran.
#pragma once

#include "record/findings.h"

namespace kspy::record {

struct Victim {
  static constexpr std::string_view kPadding = "padding", kFree = "free";

  std::optional<Buffer> buffer;
  std::optional<Tensor> tensor;
  std::string unused;
  std::uint64_t size = 0;

  static constexpr std::string_view kName = "victim";
  static constexpr void fields(auto& field) {
    field("buffer", &Victim::buffer, kIfSet, "Its `offset` is that of the first byte");
    field("tensor", &Victim::tensor, kIfSet, "The one that was last seen there");
    field("unused", &Victim::unused, kIfSet,
          "The bytes are `padding`, by which an allocator rounded a buffer up, or were `free`",
          Values{"padding free"});
    field("size", &Victim::size, kAlways, "How many of the bytes lie in it");
  }
};

struct Overrun : Record, Named {
  static constexpr std::string_view kView = "view", kConst = "const", kVariable = "variable";

  std::uint64_t id = 0;
  std::string name, doubt;
  Buffer buffer;
  std::optional<Tensor> tensor;
  std::uint64_t size = 0, gap = 0, distance = 0, changed_bytes = 0;
  bool is_before = false, is_cut = false;
  std::vector<Victim> victims;
  std::uint64_t count = 0;

  static constexpr std::string_view kType = "overrun",
                                    kWhen =
                                        "A launch has [changed memory](race.md#a-stray-write) beside its own";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("id", &Overrun::id, kAlways,
          "Unique in its process. A later record with the same `id` replaces this one");
    Named::fields(field);
    field("name", &Overrun::name, kIfSet);
    field("buffer", &Overrun::buffer, kAlways);
    field("tensor", &Overrun::tensor, kIfSet);
    field(
        "size", &Overrun::size, kAlways,
        "Of the launch's nearest pointer: its parameter, what it points to, and the bytes that are its own");
    field("is_before", &Overrun::is_before, kIfSet,
          "The change lies before those bytes, and not behind them");
    field("gap", &Overrun::gap, kAlways);
    field("distance", &Overrun::distance, kAlways,
          "In bytes, from there to the near end of the change and to its far end, in whole elements");
    field("is_cut", &Overrun::is_cut, kIfSet, "kspy looked no further");
    field("changed_bytes", &Overrun::changed_bytes, kAlways, "How many got another value");
    field("victims", &Overrun::victims, kIfSet, "What lies from the near end to the far end, up to 8");
    field("doubt", &Overrun::doubt, kIfSet,
          "The kernel may be meant to: it has a `view` of that buffer or a `const` pointer into it, or a "
          "`variable` may point there",
          Values{"view const variable"});
    field("count", &Overrun::count, kAlways, "How many launches of that kernel and line did so");
  }
};

}  // namespace kspy::record
