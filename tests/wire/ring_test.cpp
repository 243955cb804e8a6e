#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <thread>

#include "support/test_ring.h"

namespace kspy::wire {
namespace {

using test::TestRing;
using Numbers = std::vector<int>;

// Every event in these tests starts with a number.
struct Seen final : EventHandler {
  void on_event(const Event& event) override {
    Bytes bytes = event.payload;
    if (event.kind == EventKind::kReturn) return returns.push_back(*take<ReturnEvent>(bytes));
    numbers.push_back(*take<int>(bytes));
    events.push_back(event);
  }
  void on_lost_slot() override { ++lost; }

  Numbers numbers;
  std::vector<Event> events;
  std::vector<ReturnEvent> returns;
  int lost = 0;
};

Slot begin(TestRing& ring, int number, SlotState state, std::size_t size = sizeof(int)) {
  const Slot slot = ring.writer.reserve(EventKind::kLaunch, size);
  std::memcpy(ring.writer.payload(slot), &number, sizeof number);
  ring.writer.publish(slot, state);
  return slot;
}

TEST(Ring, ManyThreadsLoseNothingAndKeepTheirOrder) {
  constexpr int kThreads = 4;
  constexpr int kEach = 20000;
  TestRing ring;
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::jthread([&ring, thread] {
      std::mt19937 random(thread);
      for (int count = 0; count < kEach; ++count) {
        const std::size_t size = 4 + random() % (count % 50 == 0 ? 30000 : 200);
        ring.writer.send(EventKind::kKernel,
                         {bytes_of(count * kThreads + thread), std::vector<std::byte>(size)});
      }
    });
  }
  Seen seen;
  while (seen.numbers.size() < std::size_t{kThreads} * kEach) ring.reader.poll(seen, now_ns());
  Numbers next(kThreads);
  for (const int number : seen.numbers) ASSERT_EQ(number / kThreads, next[number % kThreads]++);
  EXPECT_GT(ring.reader.cursor(), 2 * kRingBytes);
  EXPECT_EQ(seen.lost, 0);
}

TEST(Ring, LargeEventsOfAnyKindArriveWholeFromManyThreads) {
  struct Whole final : EventHandler {
    void on_event(const Event& event) override {
      Bytes bytes = event.payload;
      const std::size_t size = *take<std::size_t>(bytes);
      ASSERT_GE(bytes.size(), size);
      EXPECT_EQ(event.kind, EventKind::kStack);
      EXPECT_EQ(std::ranges::count(bytes.first(size), static_cast<std::byte>(size)), size);
      ++count;
    }
    void on_lost_slot() override { ADD_FAILURE(); }
    int count = 0;
  } whole;
  constexpr int kThreads = 3;
  constexpr int kEach = 40;
  TestRing ring;
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::jthread([&ring, thread] {
      std::mt19937 random(thread);
      for (int count = 0; count < kEach; ++count) {
        // The first ones lie on both sides of the largest event that fits a slot.
        const std::size_t size = count < 20 ? kMaxEventBytes - count : random() % (4 * kMaxEventBytes);
        ring.writer.send(EventKind::kStack,
                         {bytes_of(size), std::vector(size, static_cast<std::byte>(size))});
      }
    });
  }
  while (whole.count < kThreads * kEach && !HasFailure()) ring.reader.poll(whole, now_ns());
  ring.reader.close();
}

TEST(Ring, EachCallsStatusArrivesOnceWhoeverWinsTheRace) {
  constexpr std::size_t kCalls = 50000;
  TestRing ring;
  const auto make_calls = [&] {
    for (std::size_t call = 0; call < kCalls / 2; ++call)
      ring.writer.finish(begin(ring, 0, SlotState::kInCall), 5);
  };
  const std::array<std::jthread, 2> threads = {std::jthread(make_calls), std::jthread(make_calls)};
  Seen seen;
  std::size_t done = 0;
  for (std::size_t counted = 0, now = 0; done + seen.returns.size() < kCalls; now += kSecond) {
    ring.reader.poll(seen, static_cast<std::int64_t>(now));
    for (; counted < seen.events.size(); ++counted) done += seen.events[counted].status == 5 ? 1 : 0;
  }
  EXPECT_EQ(seen.events.size(), kCalls);
  EXPECT_EQ(done + seen.returns.size(), kCalls);
}

TEST(Ring, ASlowCallHoldsUpLaterEventsOnlyBriefly) {
  TestRing ring;
  Seen seen;
  const Slot slow = begin(ring, 1, SlotState::kInCall);
  begin(ring, 2, SlotState::kDone);
  EXPECT_FALSE(ring.reader.poll(seen, 0));
  ring.reader.poll(seen, 50 * kMillisecond);
  ASSERT_EQ(seen.numbers, Numbers({1, 2}));
  EXPECT_EQ(seen.events[0].state, SlotState::kDetached);

  ring.writer.finish(slow, 700);
  ring.reader.poll(seen, kSecond);
  ASSERT_EQ(seen.returns.size(), 1);
  EXPECT_EQ(seen.returns[0].position, slow.position);
  EXPECT_EQ(seen.returns[0].status, 700);
}

TEST(Ring, AnUnwrittenSlotHidesNothingAndMayStillBeFilled) {
  TestRing ring;
  Seen seen;
  const Slot stalled = ring.writer.reserve(EventKind::kLaunch, 500);
  begin(ring, 2, SlotState::kDone);
  ring.reader.poll(seen, 0);
  ring.reader.poll(seen, kSecond);
  EXPECT_EQ(seen.numbers, Numbers({2}));
  EXPECT_EQ(ring.memory.control().tail, 0);

  *ring.writer.payload(stalled) = std::byte{1};
  ring.writer.publish(stalled, SlotState::kDone);
  ring.reader.poll(seen, 2 * kSecond);
  EXPECT_EQ(seen.numbers, Numbers({2, 1}));
  EXPECT_EQ(ring.memory.control().tail, ring.reader.head());
}

TEST(Ring, ALastSlotCountsAsReadOnlyOnceAPollHasGivenUpOnIt) {
  for (const SlotState state : {SlotState::kInCall, SlotState::kWriting}) {
    TestRing ring;
    Seen seen;
    begin(ring, 1, state);
    ring.reader.poll(seen, 0);
    EXPECT_EQ(ring.reader.read_until(), 0);
    ring.reader.poll(seen, kSecond);
    EXPECT_EQ(ring.reader.read_until(), ring.reader.head());
    EXPECT_EQ(seen.numbers.size(), state == SlotState::kInCall ? 1 : 0);
  }
}

TEST(Ring, DrainingFindsEverythingBehindTheSlotsOfDeadThreads) {
  TestRing ring;
  ring.memory.make_blank();
  Seen seen;
  ring.writer.reserve(EventKind::kLaunch, 500);
  begin(ring, 1, SlotState::kWriting, 500);
  begin(ring, 2, SlotState::kInCall, 500);
  begin(ring, 3, SlotState::kDone, 500);
  ring.writer.reserve(EventKind::kLaunch, 500);
  ring.reader.drain(seen);
  ASSERT_EQ(seen.numbers, Numbers({1, 2, 3}));
  EXPECT_EQ(seen.events[0].state, SlotState::kWriting);
  EXPECT_EQ(seen.events[1].state, SlotState::kDetached);
  EXPECT_EQ(seen.lost, 0);
}

TEST(Ring, ASlotThatWasOverwrittenIsLostAndOneNeverBegunIsNot) {
  for (const std::uint64_t laps : {0, 2}) {
    TestRing ring;
    ring.memory.make_blank();
    Seen seen;
    while (ring.reader.cursor() < laps * kRingBytes) {
      begin(ring, 0, SlotState::kDone, 3000);
      ring.reader.poll(seen, 0);
    }
    ring.writer.reserve(EventKind::kLaunch, 500);
    begin(ring, 1, SlotState::kDone);
    ring.memory.word(begin(ring, 2, SlotState::kDone).position) = 1234;
    begin(ring, 3, SlotState::kDone);
    ring.reader.drain(seen);
    EXPECT_EQ(seen.lost, 1);
  }
}

TEST(Ring, AWriterGivesUpOnASilentReaderAndWhatItWroteCanStillBeRead) {
  TestRing ring;
  ring.memory.make_blank();
  RingWriter writer(ring.memory, ring.collector, {kMillisecond, [](bool) {}});
  std::size_t sent = 0;
  for (; writer.is_open(); ++sent) writer.send(EventKind::kKernel, {std::vector<std::byte>(5000)});
  Seen seen;
  while (ring.reader.poll(seen, 0)) {
  }
  ring.reader.drain(seen);
  EXPECT_TRUE(ring.reader.is_abandoned());
  EXPECT_FALSE(ring.reader.is_damaged());
  EXPECT_EQ(seen.events.size(), sent - 1);
  EXPECT_EQ(seen.lost, 0);
}

TEST(Ring, ClosingReleasesAWriterThatWaitsForRoom) {
  TestRing ring;
  std::jthread writer([&] {
    while (ring.writer.reserve(EventKind::kLaunch, kMaxEventBytes)) {
    }
  });
  while (ring.memory.control().waiters == 0) std::this_thread::yield();
  ring.reader.close();
  writer.join();
  EXPECT_FALSE(ring.writer.is_open());
}

TEST(Ring, ARequestGetsItsReplyOrARefusal) {
  TestRing ring;
  for (const bool is_granted : {true, false}) {
    const std::uint32_t request = ring.writer.new_request();
    const std::jthread collector(
        [&] { ring.reader.reply(request, is_granted ? std::optional(bytes_of(request)) : std::nullopt); });
    std::optional<Bytes> reply = ring.writer.await_reply(request);
    EXPECT_EQ(reply ? take<std::uint32_t>(*reply) : std::nullopt,
              is_granted ? std::optional(request) : std::nullopt);
  }
}

TEST(Ring, ScribblesInventNoEvent) {
  std::mt19937_64 random(7);
  for (int round = 0; round < 40; ++round) {
    TestRing ring;
    Seen seen;
    for (int number = 0; number < 100; ++number) begin(ring, number, SlotState::kDone, 100);
    for (int word = 0; word < 50; ++word) ring.memory.word(random() % 200 * kCellBytes) = random();
    if (round % 2 == 0) ring.memory.control().head = random() >> random() % 64;
    for (std::int64_t now = 0; now < 200 * kSecond; now += kSecond) ring.reader.poll(seen, now);
    ring.reader.drain(seen);
    EXPECT_TRUE(std::ranges::is_sorted(seen.numbers));
    EXPECT_LT(seen.numbers.size(), 100);
    EXPECT_TRUE(round % 2 == 0 || seen.lost > 0);
  }
}

}  // namespace
}  // namespace kspy::wire
