// Byte ranges, and a value for each of a set of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <ranges>
#include <vector>

namespace kspy {

struct ByteRange {
  std::uint64_t address = 0;
  std::uint64_t size = 0;

  std::uint64_t end() const { return address + size; }
  bool overlaps(const ByteRange& other) const { return address < other.end() && other.address < end(); }
  friend auto operator<=>(const ByteRange&, const ByteRange&) = default;
};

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

// The ranges never overlap: a new one takes its bytes from those that were there.
template <typename Value>
class RangeMap {
 public:
  struct Entry {
    std::uint64_t end = 0;
    Value value;
  };

  // Pairs of a first byte and an Entry, in order. The outer two may reach beyond the range.
  auto overlapping(std::uint64_t begin, std::uint64_t end) {
    auto first = entries_.upper_bound(begin);
    if (first != entries_.begin() && std::prev(first)->second.end > begin) --first;
    return std::ranges::subrange(first, begin < end ? entries_.lower_bound(end) : first);
  }

  // The range in pieces, in order, each with its value. A piece that has none gets Value().
  std::vector<std::pair<ByteRange, Value>> pieces(ByteRange range) {
    std::vector<std::pair<ByteRange, Value>> found;
    std::uint64_t next = range.address;
    const auto take_until = [&](std::uint64_t end, const Value& value) {
      if (next < end) found.emplace_back(ByteRange{next, end - next}, value);
      next = std::max(next, end);
    };
    for (const auto& [begin, entry] : overlapping(range.address, range.end())) {
      take_until(begin, Value());
      take_until(std::min(entry.end, range.end()), entry.value);
    }
    take_until(range.end(), Value());
    return found;
  }

  std::size_t size() const { return entries_.size(); }

  // Null if no range has that byte.
  const Value* find(std::uint64_t place) const {
    const auto after = entries_.upper_bound(place);
    if (after == entries_.begin() || std::prev(after)->second.end <= place) return nullptr;
    return &std::prev(after)->second.value;
  }

  void erase(std::uint64_t begin, std::uint64_t end) {
    if (begin >= end) return;
    split_at(begin);
    split_at(end);
    entries_.erase(entries_.lower_bound(begin), entries_.lower_bound(end));
  }

  void assign(std::uint64_t begin, std::uint64_t end, const Value& value) {
    erase(begin, end);
    if (begin < end) entries_.emplace(begin, Entry{end, value});
  }

  // Calls `change` with the value of each piece of the range, up to `most_pieces`. A piece that has none gets
  // Value() first. Neighbours that end up equal are joined.
  void update(ByteRange range, std::size_t most_pieces, const auto& change) {
    if (range.size == 0) return;
    split_at(range.address);
    auto next = entries_.lower_bound(range.address);
    auto before = entries_.end();
    for (std::uint64_t at = range.address; at < range.end() && most_pieces > 0; --most_pieces) {
      if (next == entries_.end() || next->first > at) {
        const std::uint64_t end = next != entries_.end() ? std::min(next->first, range.end()) : range.end();
        next = entries_.emplace_hint(next, at, Entry{end, Value()});
      }
      if (next->second.end > range.end()) split_at(range.end());
      change(next->second.value);
      at = next->second.end;
      if (before != entries_.end() && before->second.value == next->second.value) {
        before->second.end = at;
        next = entries_.erase(next);
      } else {
        before = next++;
      }
    }
  }

  void erase_if(const auto& is_unwanted) {
    std::erase_if(entries_, [&](const auto& entry) { return is_unwanted(entry.second.value); });
  }

 private:
  void split_at(std::uint64_t place) {
    const auto after = entries_.lower_bound(place);
    if (after == entries_.begin()) return;
    Entry& entry = std::prev(after)->second;
    if (entry.end <= place) return;
    entries_.emplace_hint(after, place, entry);
    entry.end = place;
  }

  std::map<std::uint64_t, Entry> entries_;
};

}  // namespace kspy
