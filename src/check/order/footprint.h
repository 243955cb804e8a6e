// The bytes of a tensor with any strides.
#pragma once

#include <span>

#include "base/ranges.h"
#include "record/ordering.h"

namespace kspy::check {

struct Footprint {
  std::uint64_t address = 0;
  std::uint64_t size = 0;               // Of one run of bytes.
  std::vector<record::Repeat> repeats;  // Empty if that is all.

  // Strides count elements. Axes that leave no gaps become part of the run.
  static Footprint of(std::uint64_t address, std::uint64_t element_size, std::span<const std::uint64_t> shape,
                      std::span<const std::int64_t> strides);

  // From the first byte to the last. Empty if there is none, or if it would pass the end of all addresses.
  ByteRange bounds() const;

  // Nothing if finding out would take too long. Both must have bounds.
  std::optional<bool> overlaps(const Footprint& other) const;
  // False unless that is easy to see.
  bool covers(const Footprint& other) const;

  friend bool operator==(const Footprint&, const Footprint&) = default;
};

}  // namespace kspy::check
