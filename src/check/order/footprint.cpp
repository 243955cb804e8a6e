#include "check/order/footprint.h"

namespace kspy::check {
namespace {

constexpr std::size_t kMaxAxes = 64;
constexpr std::uint64_t kAddressLimit = std::uint64_t{1} << 60;

std::int64_t floor_of(std::int64_t number, std::int64_t divisor) {
  return number / divisor - (number % divisor < 0 ? 1 : 0);
}

// Whether a sum of multiples can lie in an interval. Each pitch has a range of factors.
class SumSearch {
 public:
  void add(const std::vector<record::Repeat>& repeats, bool is_subtracted) {
    for (const auto [count, pitch] : repeats) {
      if (count < 2 || pitch == 0) continue;
      Term& term = terms_[static_cast<std::int64_t>(pitch)];
      const auto last = static_cast<std::int64_t>(count - 1);
      is_subtracted ? term.least -= last : term.most += last;
    }
  }

  std::optional<bool> can_reach(std::int64_t low, std::int64_t high) {
    Term sum;
    for (const auto& [pitch, term] : terms_)
      sum = {sum.least + pitch * term.least, sum.most + pitch * term.most};
    const bool is_found = search(terms_.begin(), sum, low, high);
    return is_found || tries_left_ > 0 ? std::optional(is_found) : std::nullopt;
  }

 private:
  struct Term {
    std::int64_t least = 0, most = 0;
  };
  // The longest pitch first, which leaves few choices. Two views of one tensor share their pitches.
  using Terms = std::map<std::int64_t, Term, std::greater<>>;

  // `sum` is the range of the terms from `next` on.
  bool search(Terms::const_iterator next, Term sum, std::int64_t low, std::int64_t high) {
    if (next == terms_.end()) return low <= 0 && high >= 0;
    const auto [pitch, term] = *next;
    const Term rest{sum.least - pitch * term.least, sum.most - pitch * term.most};
    const std::int64_t last = std::min(term.most, floor_of(high - rest.least, pitch));
    for (std::int64_t factor = std::max(term.least, -floor_of(rest.most - low, pitch));
         factor <= last && --tries_left_ > 0; ++factor) {
      if (search(std::next(next), rest, low - factor * pitch, high - factor * pitch)) return true;
    }
    return false;
  }

  Terms terms_;
  int tries_left_ = 4096;
};

}  // namespace

Footprint Footprint::of(std::uint64_t address, std::uint64_t element_size,
                        std::span<const std::uint64_t> shape, std::span<const std::int64_t> strides) {
  Footprint found{address, element_size};
  std::vector<record::Repeat> axes;
  for (std::size_t axis = 0; axis < std::min(shape.size(), strides.size()); ++axis) {
    if (shape[axis] == 0) return {address};
    if (shape[axis] == 1 || strides[axis] == 0) continue;
    const auto stride = static_cast<std::uint64_t>(strides[axis]);
    axes.push_back({shape[axis], (strides[axis] < 0 ? 0 - stride : stride) * element_size});
    if (strides[axis] < 0) found.address -= (shape[axis] - 1) * axes.back().pitch;
  }
  std::ranges::sort(axes, {}, &record::Repeat::pitch);
  for (const record::Repeat& axis : axes) {
    std::vector<record::Repeat>& repeats = found.repeats;
    if (repeats.empty() && axis.pitch <= found.size) {
      found.size += (axis.count - 1) * axis.pitch;
    } else if (!repeats.empty() && axis.pitch == repeats.back().count * repeats.back().pitch) {
      repeats.back().count *= axis.count;
    } else {
      repeats.push_back(axis);
    }
  }
  return found;
}

ByteRange Footprint::bounds() const {
  if (size == 0 || size > kAddressLimit || address > kAddressLimit || repeats.size() > kMaxAxes) return {};
  std::uint64_t span = size;
  for (const auto [count, pitch] : repeats) {
    std::uint64_t reach = 0;
    if (count == 0 || __builtin_mul_overflow(count - 1, pitch, &reach) || reach > kAddressLimit - span)
      return {};
    span += reach;
  }
  return {address, span};
}

std::optional<bool> Footprint::overlaps(const Footprint& other) const {
  if (!bounds().overlaps(other.bounds())) return false;
  if (repeats.empty() && other.repeats.empty()) return true;
  SumSearch search;
  search.add(repeats, false);
  search.add(other.repeats, true);
  const auto distance = static_cast<std::int64_t>(other.address - address);
  return search.can_reach(distance - static_cast<std::int64_t>(size - 1),
                          distance + static_cast<std::int64_t>(other.size - 1));
}

bool Footprint::covers(const Footprint& other) const {
  return *this == other ||
         (repeats.empty() && address <= other.address && other.bounds().end() <= address + size);
}

}  // namespace kspy::check
