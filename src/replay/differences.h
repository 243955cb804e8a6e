// How two runs of one launch differ, tensor by tensor.
#pragma once

#include "replay/footprint.h"

namespace kspy::replay {

struct Difference {
  std::string name, dtype;  // With no type, it counts bytes.
  std::vector<std::uint64_t> shape;
  std::uint64_t count = 0, differing = 0;
  std::optional<double> max_error, max_relative_error;
  std::optional<std::vector<std::uint64_t>> index;  // Of the worst.
  std::optional<double> actual, expected;
  bool is_result = false;     // The captured launch changed it.
  bool is_unwritten = false;  // What differs is as it was before the launch.

  // "y float32[4, 8]: 2 of 32 differ, ..."
  std::string text() const;

  static constexpr void fields(auto& field) {
    using record::kAlways, record::kIfSet;
    field("name", &Difference::name, kAlways);
    field("dtype", &Difference::dtype, kIfSet);
    field("shape", &Difference::shape, kAlways);
    field("is_result", &Difference::is_result, kAlways);
    field("count", &Difference::count, kAlways);
    field("differing", &Difference::differing, kAlways);
    field("max_error", &Difference::max_error, kIfSet);
    field("max_relative_error", &Difference::max_relative_error, kIfSet);
    field("index", &Difference::index, kIfSet);
    field("actual", &Difference::actual, kIfSet);
    field("expected", &Difference::expected, kIfSet);
  }
};

// One for each tensor that either run changed.
struct Differences : std::vector<Difference> {
  Differences() = default;
  Differences(const Footprint& footprint, const Images& actual, const Images& expected,
              std::optional<decode::Tolerance> tolerance);

  bool match() const {
    return std::ranges::all_of(*this, [](const Difference& each) { return each.differing == 0; });
  }
  bool has_result() const { return std::ranges::any_of(*this, &Difference::is_result); }
  // Why the tolerance could not be applied, if all that differs is results without a type. Otherwise empty.
  std::string lack_of_types() const;

 private:
  bool has_tolerance_ = false;
};

}  // namespace kspy::replay
