// Joins byte ranges, and cuts them down to others.
#pragma once

#include "base/ranges.h"

namespace kspy {

// The least range that has both. An empty one counts for nothing.
inline ByteRange hull_of(ByteRange one, ByteRange other) {
  if (one.size == 0 || other.size == 0) return one.size == 0 ? other : one;
  const std::uint64_t first = std::min(one.address, other.address);
  return {first, std::max(one.end(), other.end()) - first};
}

enum class Neighbours : bool { kStayApart, kJoin };

// In order. Ranges that overlap become one. Neighbours are those that only touch.
inline std::vector<ByteRange> united(std::vector<ByteRange> ranges,
                                     Neighbours neighbours = Neighbours::kStayApart) {
  std::ranges::sort(ranges);
  std::vector<ByteRange> all;
  for (const ByteRange& range : ranges) {
    if (all.empty() || all.back().end() + (neighbours == Neighbours::kJoin ? 1 : 0) <= range.address)
      all.push_back(range);
    all.back().size = std::max(all.back().end(), range.end()) - all.back().address;
  }
  return all;
}

// The parts of `ranges` that lie in `within`, which is united().
inline std::vector<ByteRange> cut_down(const std::vector<ByteRange>& ranges,
                                       const std::vector<ByteRange>& within) {
  std::vector<ByteRange> parts;
  for (const ByteRange& range : ranges) {
    for (auto each = std::ranges::upper_bound(within, range.address, {}, &ByteRange::end);
         each != within.end() && each->address < range.end(); ++each) {
      const std::uint64_t begin = std::max(range.address, each->address);
      parts.push_back({begin, std::min(range.end(), each->end()) - begin});
    }
  }
  return parts;
}

}  // namespace kspy
