// Ukkonen's search for the fewest edits takes time in the square of their number, and two runs may differ in
// every launch. So it looks a fixed number of edits ahead, and keeps the first half of the way that got
// furthest. A longer insertion is crossed by looking for the next sequence of kernels that both sides have.
#include "analyze/diff/align.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <unordered_map>

namespace kspy::analyze::diff {
namespace {

using Index = std::ptrdiff_t;

constexpr Index kMaxEdits = 96;
constexpr std::size_t kAnchorLength = 16;
constexpr Index kUnreached = -1;

// Where a way with some number of edits ends, on the diagonal where B is some launches ahead of A.
struct Reach {
  Index a = kUnreached;
  Step last_edit = Step::kBoth;
};

struct Edit {
  Step step;
  Index equal_launches_after;
};

Index lead_change(Step step) { return (step == Step::kOnlyB ? 1 : 0) - (step == Step::kOnlyA ? 1 : 0); }

class Search {
 public:
  // The series begin with launches that differ.
  std::vector<Edit> best_way(Series a, Series b) {
    a_ = a;
    b_ = b;
    at(0, 0) = {0};
    for (Index edits = 1; edits <= kMaxEdits; ++edits) {
      for (Index lead = -edits; lead <= edits; ++lead) at(edits, lead) = extend(edits - 1, lead);
      if (const Index lead = best_lead(edits); edits == kMaxEdits || is_end(at(edits, lead).a, lead))
        return trace_back(edits, lead);
    }
    return {};
  }

 private:
  Reach& at(Index edits, Index lead) {
    return reaches_[static_cast<std::size_t>(edits * edits + edits + lead)];
  }
  const Key& in_a(Index a) const { return a_.keys[static_cast<std::size_t>(a)]; }
  const Key& in_b(Index b) const { return b_.keys[static_cast<std::size_t>(b)]; }
  bool has_both(Index a, Index lead) const {
    return a < std::ssize(a_.keys) && a + lead < std::ssize(b_.keys);
  }

  bool is_end(Index a, Index lead) const {
    const bool ends_a = a == std::ssize(a_.keys);
    const bool ends_b = a + lead == std::ssize(b_.keys);
    return a != kUnreached && ((ends_a && (ends_b || a_.is_cut)) || (ends_b && b_.is_cut));
  }

  // Where edits are equally good, an unpaired launch wins as the last one. That puts a changed launch early
  // in the way.
  Reach extend(Index edits, Index lead) {
    const auto before = [&](Index from) { return std::abs(from) <= edits ? at(edits, from).a : kUnreached; };
    Reach reach;
    if (const Index a = before(lead - 1); a != kUnreached && a + lead <= std::ssize(b_.keys))
      reach = {a, Step::kOnlyB};
    if (const Index a = before(lead + 1); a != kUnreached && a < std::ssize(a_.keys) && a >= reach.a)
      reach = {a + 1, Step::kOnlyA};
    if (const Index a = before(lead);
        a != kUnreached && a >= reach.a && has_both(a, lead) && in_a(a).kernel == in_b(a + lead).kernel)
      reach = {a + 1, Step::kBoth};
    while (reach.a != kUnreached && has_both(reach.a, lead) && in_a(reach.a) == in_b(reach.a + lead))
      ++reach.a;
    return reach;
  }

  Index best_lead(Index edits) {
    const auto merit = [&](Index lead) {
      const Index a = at(edits, lead).a;
      return std::tuple(a != kUnreached, is_end(a, lead), 2 * a + lead, -std::abs(lead));
    };
    Index best = 0;
    for (Index lead = -edits; lead <= edits; ++lead) {
      if (merit(lead) > merit(best)) best = lead;
    }
    return best;
  }

  std::vector<Edit> trace_back(Index edits, Index lead) {
    std::vector<Edit> way;
    for (; edits > 0; --edits) {
      const auto [a, step] = at(edits, lead);
      lead -= lead_change(step);
      way.push_back({step, a - at(edits - 1, lead).a - (step == Step::kOnlyB ? 0 : 1)});
    }
    std::ranges::reverse(way);
    return way;
  }

  Series a_, b_;
  std::vector<Reach> reaches_ = std::vector<Reach>((kMaxEdits + 1) * (kMaxEdits + 1));
};

bool is_mostly_unpaired(const std::vector<Edit>& way) {
  Index balance = 0;
  for (const auto [step, equal] : way) balance += equal + (step == Step::kBoth ? 1 : -1);
  return balance < 0;
}

std::uint64_t digest_of_keys(std::span<const Key> keys, std::uint64_t Key::* part) {
  std::uint64_t digest = keys.size();
  for (const Key& key : keys) digest = (digest ^ digest >> 32) * 0x9E3779B97F4A7C15 + key.*part;
  return digest;
}

// How many launches of each series come before the nearest sequence of kernels that both have.
std::optional<std::array<std::size_t, 2>> find_anchor(std::array<std::span<const Key>, 2> sides) {
  std::array<std::unordered_map<std::uint64_t, std::size_t>, 2> starts;
  for (std::size_t start = 0; start + kAnchorLength <= std::max(sides[0].size(), sides[1].size()); ++start) {
    for (const std::size_t side : {0U, 1U}) {
      if (start + kAnchorLength > sides[side].size()) continue;
      const std::uint64_t digest = digest_of_keys(sides[side].subspan(start, kAnchorLength), &Key::kernel);
      if (const auto other = starts[1 - side].find(digest); other != starts[1 - side].end())
        return side == 0 ? std::array{start, other->second} : std::array{other->second, start};
      starts[side].try_emplace(digest, start);
    }
  }
  return std::nullopt;
}

// How often each kernel and each whole launch occurs, folded into a few counts.
constexpr std::size_t kBuckets = 128;
using Sketch = std::array<std::int32_t, 2 * kBuckets>;

Sketch sketch_of(const std::vector<Key>& keys) {
  Sketch sketch{};
  for (const Key& key : keys) {
    ++sketch[key.kernel % kBuckets];
    ++sketch[kBuckets + key.whole % kBuckets];
  }
  return sketch;
}

using ManySeries = std::vector<std::vector<Key>>;

// Pairs as many as it can of the series that have those indices, the most alike first.
void pair_nearest(const ManySeries& a, std::span<const std::size_t> of_a, const ManySeries& b,
                  std::span<const std::size_t> of_b, std::vector<Pairing>& pairings,
                  std::vector<bool>& is_taken) {
  std::vector<Sketch> sketches;
  for (const std::size_t in_b : of_b) sketches.push_back(sketch_of(b[in_b]));
  std::vector<std::tuple<std::int64_t, std::size_t, std::size_t>> candidates;
  for (const std::size_t in_a : of_a) {
    const Sketch sketch = sketch_of(a[in_a]);
    for (std::size_t index = 0; index < of_b.size(); ++index) {
      std::int64_t apart = 0;
      for (std::size_t at = 0; at < sketch.size(); ++at) apart += std::abs(sketch[at] - sketches[index][at]);
      candidates.emplace_back(apart, in_a, of_b[index]);
    }
  }
  std::ranges::sort(candidates);
  for (const auto& [apart, in_a, in_b] : candidates) {
    if (pairings[in_a].b || is_taken[in_b]) continue;
    pairings[in_a].b = in_b;
    is_taken[in_b] = true;
  }
}

// Series look alike by a sum, since a process's threads interleave in any order.
void mark_ties(std::vector<Pairing>& pairings, const ManySeries& b) {
  std::map<std::uint64_t, std::size_t> counts;
  for (Pairing& pairing : pairings) {
    if (!pairing.b) continue;
    for (const Key& key : b[*pairing.b]) pairing.looks += key.whole;
    ++counts[pairing.looks];
  }
  for (Pairing& pairing : pairings) pairing.is_tied = pairing.b && counts[pairing.looks] > 1;
}

}  // namespace

std::vector<Step> align(Series a, Series b) {
  std::vector<Step> steps;
  const auto advance = [&](Step step, std::integral auto launches) {
    const auto count = static_cast<std::size_t>(launches);
    steps.insert(steps.end(), count, step);
    if (step != Step::kOnlyB) a.keys = a.keys.subspan(count);
    if (step != Step::kOnlyA) b.keys = b.keys.subspan(count);
  };
  const auto pass_equal_launches = [&] {
    advance(Step::kBoth, std::ranges::mismatch(a.keys, b.keys).in1 - a.keys.begin());
  };

  pass_equal_launches();
  std::size_t equal_at_end = 0;
  while (!a.is_cut && !b.is_cut && !a.keys.empty() && !b.keys.empty() && a.keys.back() == b.keys.back()) {
    for (Series* side : {&a, &b}) side->keys = side->keys.first(side->keys.size() - 1);
    ++equal_at_end;
  }
  Search search;
  for (bool may_have_anchor = true; !a.keys.empty() && !b.keys.empty(); pass_equal_launches()) {
    std::vector<Edit> way = search.best_way(a, b);
    const bool is_whole = std::ssize(way) < kMaxEdits;
    if (!is_whole && may_have_anchor && is_mostly_unpaired(way)) {
      if (const auto anchor = find_anchor({a.keys, b.keys})) {
        advance(Step::kOnlyA, (*anchor)[0]);
        advance(Step::kOnlyB, (*anchor)[1]);
        advance(Step::kBoth, kAnchorLength);
        continue;
      }
      may_have_anchor = false;
    }
    if (!is_whole) way.resize(way.size() / 2);
    for (const auto [step, equal] : way) {
      advance(step, 1);
      advance(Step::kBoth, equal);
    }
  }
  advance(Step::kOnlyA, a.keys.size());
  advance(Step::kOnlyB, b.keys.size());
  steps.insert(steps.end(), equal_at_end, Step::kBoth);
  return steps;
}

std::vector<Pairing> pair_series(const ManySeries& a, const ManySeries& b) {
  std::vector<Pairing> pairings;
  std::vector<bool> is_taken(b.size());
  std::multimap<std::uint64_t, std::size_t> waiting;
  for (std::size_t in_b = 0; in_b < b.size(); ++in_b)
    waiting.emplace(digest_of_keys(b[in_b], &Key::whole), in_b);
  std::vector<std::size_t> left_a;
  for (std::size_t in_a = 0; in_a < a.size(); ++in_a) {
    const std::uint64_t digest = digest_of_keys(a[in_a], &Key::whole);
    if (const auto equal = waiting.lower_bound(digest); equal != waiting.end() && equal->first == digest) {
      pairings.push_back({in_a, waiting.extract(equal).mapped()});
    } else {
      pairings.push_back({in_a});
      left_a.push_back(in_a);
    }
  }
  std::vector<std::size_t> left_b;
  for (const auto& [digest, in_b] : waiting) left_b.push_back(in_b);
  std::ranges::sort(left_b);

  // Likeness is measured for every pair, so it is measured among this many of each side at a time.
  constexpr std::size_t kBatch = 256;
  for (std::size_t start = 0; start < std::min(left_a.size(), left_b.size()); start += kBatch) {
    const auto batch_of = [&](std::span<const std::size_t> left) {
      return left.subspan(start, std::min(kBatch, left.size() - start));
    };
    pair_nearest(a, batch_of(left_a), b, batch_of(left_b), pairings, is_taken);
  }
  for (const std::size_t in_b : left_b) {
    if (!is_taken[in_b]) pairings.push_back({std::nullopt, in_b});
  }
  mark_ties(pairings, b);
  return pairings;
}

void break_tie(std::span<Pairing> pairings,
               const std::function<Misfit(std::size_t a, std::size_t b)>& misfit_of) {
  Pairing& first = pairings.front();
  if (!first.is_tied || !first.a) return;
  Pairing* best = &first;
  Misfit least(UINT64_MAX, 0);
  for (Pairing& other : pairings) {
    if (!other.b || other.looks != first.looks || least == Misfit()) continue;
    if (const Misfit misfit = misfit_of(*first.a, *other.b); misfit < least) {
      least = misfit;
      best = &other;
    }
  }
  std::swap(first.b, best->b);
}

}  // namespace kspy::analyze::diff
