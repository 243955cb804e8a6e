#include "collect/timing.h"

#include <gtest/gtest.h>

#include "collect/output/holds.h"

namespace kspy::collect {
namespace {

TEST(TickClock, TheAttendedTimeLeavesOutAnAbsence) {
  TickClock clock(wire::TickSource::kMonotonic);
  const std::int64_t began_us = clock.now_us();
  while (clock.present_us() < began_us + 5000) sleep_for(kMillisecond);
  clock.synchronize(kMillisecond);
  EXPECT_EQ(clock.attended_us(), began_us + 1000);
  EXPECT_GE(clock.now_us(), began_us + 5000);
}

TEST(TimeHold, ATimeIsAwaitedFromWhenItsLaunchWasRead) {
  constexpr std::int64_t kMinuteUs = 60'000'000;
  Launch launch{.time_us = 1, .read_us = 2 * kMinuteUs};
  launch.time = std::make_shared<GpuTime>();
  launch.time->is_awaited = true;
  TimeHold hold;
  hold.keep(Held(launch));
  EXPECT_FALSE(hold.take_ready(3 * kMinuteUs));
  EXPECT_TRUE(hold.take_ready(3 * kMinuteUs + 1));
}

}  // namespace
}  // namespace kspy::collect
