#include "decode/compare.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace kspy::decode {
namespace {

constexpr ElementType kFloats{{Encoding::kFloat, 4}};
constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();
constexpr float kEndless = std::numeric_limits<float>::infinity();

template <typename T>
Comparison compare_as(ElementType type, const std::vector<T>& actual, const std::vector<T>& expected,
                      std::optional<Tolerance> tolerance) {
  return compare(type, std::as_bytes(std::span(actual)), std::as_bytes(std::span(expected)), tolerance);
}

TEST(Compare, TheWorstIsAmongThoseThatDiffer) {
  const Comparison found = compare_as<float>(kFloats, {1, 1032, 2.5, 4}, {1, 1024, 2, 4}, Tolerance{0.01, 0});
  EXPECT_EQ(std::tuple(found.count, found.differing, found.worst), std::tuple(4, 1, 2));
  EXPECT_EQ(std::tuple(found.max_absolute, found.max_relative), std::tuple(8, 0.25));
  EXPECT_EQ(std::tuple(found.worst_actual, found.worst_expected), std::tuple(2.5, 2));
  EXPECT_NEAR(found.norm_relative, std::sqrt(64.25 / (1024 * 1024 + 21)), 1e-12);
}

TEST(Compare, TheToleranceScalesWithTheExpectedSide) {
  EXPECT_EQ(compare_as<float>(kFloats, {1}, {2}, Tolerance{0.5, 0}).differing, 0);
  EXPECT_EQ(compare_as<float>(kFloats, {2}, {1}, Tolerance{0.5, 0}).differing, 1);
  EXPECT_EQ(compare_as<float>(kFloats, {2}, {1}, Tolerance{0.5, 0.5}).differing, 0);
}

TEST(Compare, NoToleranceCoversANanOrAnInfinity) {
  const std::vector<float> odd = {kNotANumber, kEndless, -kEndless, 0};
  const Tolerance any{1e30, std::numeric_limits<double>::infinity()};
  EXPECT_FALSE(
      compare_as<float>(kFloats, {-kNotANumber, kEndless, -kEndless, -0.0F}, odd, Tolerance()).worst);
  EXPECT_EQ(compare_as<float>(kFloats, {0, -kEndless, 1, kNotANumber}, odd, any).differing, 4);
}

TEST(Compare, WithoutAToleranceTheBitsCount) {
  const Comparison found = compare_as<float>(kFloats, {1, -0.0F, -kNotANumber}, {1, 0, kNotANumber}, {});
  EXPECT_EQ(std::tuple(found.differing, found.worst, found.max_absolute), std::tuple(2, 1, 0));
}

TEST(Compare, EachTypeIsReadAsItself) {
  const auto error_of = [](ElementType type, std::uint64_t actual, std::uint64_t expected) {
    return compare_as<std::uint64_t>(type, {actual}, {expected}, Tolerance()).max_absolute;
  };
  EXPECT_EQ(error_of({{Encoding::kBfloat16, 2}}, 0x3FC0, 0x3F80), 0.5);
  EXPECT_EQ(error_of({{Encoding::kFloat, 2}}, 0x4000, 0xBC00), 3);
  EXPECT_EQ(error_of({{Encoding::kE4m3, 1}}, 0x40, 0x38), 1);
  EXPECT_EQ(error_of({{Encoding::kE5m2, 1}}, 0x44, 0x3C), 3);
  EXPECT_EQ(error_of({{Encoding::kSigned, 1}}, 0xFF, 1), 2);
  EXPECT_EQ(error_of({{Encoding::kUnsigned, 8}}, UINT64_MAX, UINT64_MAX - 1), 1);
  EXPECT_EQ(compare_as<float>({{Encoding::kFloat, 4}, true}, {4, 5}, {1, 1}, Tolerance()).max_absolute, 5);
}

}  // namespace
}  // namespace kspy::decode
