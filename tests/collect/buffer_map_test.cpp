#include "collect/buffer_map.h"

#include <gtest/gtest.h>

#include <random>

namespace kspy::collect {
namespace {

TEST(BufferMap, FindsTheLatestBufferOfEachByte) {
  using enum wire::MemoryChange;
  constexpr std::uint64_t kBase = 0x7F00'0000'0000;
  BufferMap buffers;
  std::array<std::uint64_t, 64> ids{};
  std::uint64_t last_id = 0;
  std::mt19937 random(5);
  for (int round = 0; round < 2000; ++round) {
    const std::uint64_t begin = random() % 56, size = 1 + random() % 8;
    const auto change =
        std::array{kTensorAllocated, kTensorAllocated, kDeviceAllocated, kTensorFreed}[random() % 4];
    buffers.apply({kBase + begin, size, change});
    if (change != kTensorFreed) std::fill_n(&ids[begin], size, ++last_id);
    for (std::uint64_t at = 0; at < ids.size(); ++at) {
      const Buffer* found = buffers.find(kBase + at);
      ASSERT_EQ(found != nullptr ? found->id : 0, ids[at]) << "round " << round << ", byte " << at;
    }
  }
}

}  // namespace
}  // namespace kspy::collect
