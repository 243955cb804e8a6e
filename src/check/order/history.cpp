#include "check/order/history.h"

namespace kspy::check {
namespace {

constexpr std::size_t kMaxUsesOfByte = 64;
constexpr std::size_t kMaxPieces = 500'000;
// A pointer with no known length stands for the rest of its buffer, which can be a whole pool.
constexpr std::size_t kMaxPiecesOfUnsureUse = 64;

// For a later use that is ordered behind the earlier: whatever would race with that, races with this.
bool stands_for(const PastUse& later, const PastUse& earlier) {
  using enum PastUse::Access;
  const bool races_with_more = later.access == kWrite || later.access == earlier.access ||
                               (later.access == kUnknown && earlier.access == kRead);
  const bool is_solid = later.extent == PastUse::Extent::kAll && later.footprint.repeats.empty();
  return races_with_more && later.extent >= earlier.extent &&
         (is_solid || earlier.extent == PastUse::Extent::kMaybe || later.footprint == earlier.footprint);
}

}  // namespace

void History::make_room(Uses& uses, const IsOrdered& is_ordered) {
  const auto least = std::ranges::min_element(uses, {}, [](const auto& each) { return each->extent; });
  has_overflowed_ =
      has_overflowed_ || ((*least)->extent == PastUse::Extent::kAll && !is_ordered(*(*least)->actor));
  uses.erase(least);
}

void History::sweep() {
  constexpr std::size_t kFewPieces = 4096;
  uses_.erase_if([&](const Uses& uses) {
    return std::ranges::all_of(uses,
                               [&](const auto& each) { return ordering_.is_over(each->actor->moment); });
  });
  if (uses_.size() > kMaxPieces) {
    uses_ = {};
    has_overflowed_ = true;
  }
  sweep_at_ = uses_.size() + uses_.size() / 2 + kFewPieces;
}

void History::add(const std::shared_ptr<const PastUse>& use, const IsOrdered& is_ordered,
                  const Visit& visit) {
  if (uses_.size() >= sweep_at_) sweep();
  const std::size_t most_pieces = use->extent == PastUse::Extent::kAll ? SIZE_MAX : kMaxPiecesOfUnsureUse;
  uses_.update(use->footprint.bounds(), most_pieces, [&](Uses& uses) {
    std::erase_if(uses, [&](const std::shared_ptr<const PastUse>& earlier) {
      if (ordering_.is_over(earlier->actor->moment)) return true;
      if (earlier->actor == use->actor || is_ordered(*earlier->actor)) return stands_for(*use, *earlier);
      visit(earlier);
      return false;
    });
    if (uses.size() == kMaxUsesOfByte) make_room(uses, is_ordered);
    uses.push_back(use);
  });
}

}  // namespace kspy::check
