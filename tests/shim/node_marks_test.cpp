#include "shim/probes/node_marks.h"

#include <gtest/gtest.h>

#include <random>

namespace kspy::shim {
namespace {

using TakenMarks = std::map<std::uint32_t, std::uint32_t>;  // Each graph's first mark, and its count.

std::uint32_t in_whole_groups(std::uint32_t kernels) {
  return (std::max(kernels, 1U) + wire::kKernelsInGroup - 1) / wire::kKernelsInGroup * wire::kKernelsInGroup;
}

// Also fails the test if two graphs overlap.
std::uint32_t widest_gap_in(const TakenMarks& taken) {
  std::uint32_t widest = 0, end = 0;
  for (const auto& [first, count] : taken) {
    EXPECT_GE(first, end);
    widest = std::max(widest, first - end);
    end = first + count;
  }
  EXPECT_LE(end, wire::kMaxProbedKernels);
  return std::max(widest, wire::kMaxProbedKernels - end);
}

TEST(NodeMarks, GraphsNeverShareAGroupAndAreRefusedOnlyForLackOfRoom) {
  std::mt19937 random(17);
  NodeMarkGroups groups;
  TakenMarks taken;
  int refusals = 0;
  for (int round = 0; round < 5000; ++round) {
    if (!taken.empty() && random() % 5 < 2) {
      const auto gone = std::next(taken.begin(), static_cast<std::ptrdiff_t>(random() % taken.size()));
      groups.release(gone->first);
      taken.erase(gone);
      continue;
    }
    const auto kernels = static_cast<std::uint32_t>(random() % (1U << random() % 17));
    const bool has_room = widest_gap_in(taken) >= in_whole_groups(kernels);
    const std::optional<std::uint32_t> first = groups.take(kernels);
    ASSERT_EQ(first.has_value(), has_room) << "round " << round;
    refusals += first ? 0 : 1;
    if (!first) continue;
    ASSERT_EQ(*first % wire::kKernelsInGroup, 0U);
    ASSERT_TRUE(taken.emplace(*first, in_whole_groups(kernels)).second);
  }
  EXPECT_GT(refusals, 10);
}

TEST(NodeMarks, ThoseOfADestroyedGraphAreTakenLast) {
  NodeMarkGroups groups;
  groups.release(groups.take(5).value());
  EXPECT_EQ(groups.take(wire::kMaxProbedKernels - wire::kKernelsInGroup), wire::kKernelsInGroup);
  EXPECT_EQ(groups.take(1), 0U);
  EXPECT_EQ(groups.take(0), std::nullopt);
  EXPECT_EQ(NodeMarkGroups().take(UINT32_MAX), std::nullopt);
}

}  // namespace
}  // namespace kspy::shim
