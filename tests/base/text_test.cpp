#include "base/text.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>

namespace kspy {
namespace {

void expect_digits_of(std::uint64_t number) {
  const auto as_signed = static_cast<std::int64_t>(number);
  Text text;
  (text << number << ' ' << as_signed << ' ' << static_cast<std::int16_t>(number) << ' ').pointer(number);
  ASSERT_EQ(text.view(),
            fmt::format(R"({} {} {} "{:#x}")", number, as_signed, static_cast<std::int16_t>(number), number));
}

TEST(Text, WritesIntegersAndAddressesAsFmtDoes) {
  for (const std::uint64_t base : {2, 10}) {
    for (std::uint64_t power = 1; power != 0; power *= base) {
      for (const std::uint64_t number : {power - 1, power, power + 1, 0 - power}) expect_digits_of(number);
    }
  }
  // Each group of four digits, in both halves of a word.
  for (std::uint64_t group = 0; group < 10'000; ++group) expect_digits_of(group * 10'001);
  std::mt19937_64 random(3);
  for (int round = 0; round < 5000; ++round) expect_digits_of(random() >> random() % 64);
}

}  // namespace
}  // namespace kspy
