// Shares out a span of numbers, such as the bytes of an area, in pieces.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

namespace kspy {

// It goes round, so a piece that was just released is taken last.
class Arena {
 public:
  explicit Arena(std::uint32_t size) : size_(size), free_(size) {}

  // A taker that `holds` some must leave as much free as it has, so that there is room for others.
  std::optional<std::uint32_t> find(std::uint32_t size, std::uint32_t holds = 0) const {
    if (size > free_ || (holds > 0 && holds + size > free_ - size)) return std::nullopt;
    for (std::uint32_t start : {next_, 0U}) {
      for (auto taken = end_by_start_.lower_bound(start);
           taken != end_by_start_.end() && taken->first < start + size; ++taken)
        start = taken->second;
      if (size <= size_ - start) return start;
    }
    return std::nullopt;
  }

  void take(std::uint32_t start, std::uint32_t size) {
    next_ = end_by_start_[start] = start + size;
    free_ -= size;
  }

  void release(std::uint32_t start) {
    if (const auto piece = end_by_start_.extract(start)) free_ += piece.mapped() - start;
  }

  void rewind() { next_ = 0; }

 private:
  std::uint32_t size_, free_, next_ = 0;
  std::map<std::uint32_t, std::uint32_t> end_by_start_;
};

}  // namespace kspy
