// Random schedules, judged by the race check and by a model that keeps every edge and every byte.
#include <gtest/gtest.h>

#include <bitset>
#include <random>

#include "check/checks.h"
#include "check/order/footprint.h"
#include "collect/order/branches.h"

namespace kspy::check {
namespace {

constexpr std::size_t kModelBytes = 512, kModelNodes = 512;
using ModelBytes = std::bitset<kModelBytes>;
using ModelNodes = std::bitset<kModelNodes>;  // Those that precede.

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}
  std::uint64_t below(std::uint64_t limit) { return engine_() % limit; }

  // With the bytes of each element.
  std::pair<Footprint, ModelBytes> tensor() {
    const std::uint64_t address = 128 + below(192), element = 1 + below(2);
    const std::array shape = {1 + below(3), 1 + below(3), 1 + below(4)};
    const std::array strides = {static_cast<std::int64_t>(below(41)) - 20,
                                static_cast<std::int64_t>(below(9)), static_cast<std::int64_t>(below(3))};
    ModelBytes bytes;
    for (std::uint64_t index = 0; index < shape[0] * shape[1] * shape[2] * element; ++index) {
      std::uint64_t at = address + index % element, rest = index / element;
      for (std::size_t axis = 0; axis < 3; rest /= shape[axis++])
        at += rest % shape[axis] * static_cast<std::uint64_t>(strides[axis]) * element;
      bytes.set(at);
    }
    return {Footprint::of(address, element, shape, strides), bytes};
  }

 private:
  std::mt19937_64 engine_;
};

TEST(Footprint, OverlapsAndCoversAsItsBytesDo) {
  Dice dice(1);
  int overlapping = 0, interleaved = 0;
  for (int round = 0; round < 20'000; ++round) {
    const auto [one, its_bytes] = dice.tensor();
    const auto [other, other_bytes] = dice.tensor();
    const bool do_meet = (its_bytes & other_bytes).any();
    ASSERT_EQ(one.overlaps(other), do_meet) << round;
    ASSERT_TRUE(!one.covers(other) || (other_bytes & ~its_bytes).none()) << round;
    overlapping += do_meet ? 1 : 0;
    interleaved += !do_meet && one.bounds().overlaps(other.bounds()) ? 1 : 0;
  }
  EXPECT_GT(overlapping, 1000);
  EXPECT_GT(interleaved, 1000);
}

TEST(Footprint, TheColumnsOfALargeMatrixAreToldApart) {
  const std::array<std::uint64_t, 3> shape = {64, 100'000, 512};
  const std::array<std::int64_t, 3> strides = {200'000'000, 1024, 1};
  const Footprint left = Footprint::of(4096, 2, shape, strides);
  EXPECT_EQ(left.overlaps(Footprint::of(4096 + 1024, 2, shape, strides)), false);
  EXPECT_EQ(left.overlaps(Footprint::of(4096 + 1022, 2, shape, strides)), true);
  EXPECT_EQ((Footprint{1, 8, {{UINT64_MAX, UINT64_MAX}}}.bounds().size), 0U);
}

// Makes random calls. Every call on a stream is a node, which knows all the nodes before it.
class Schedule {
 public:
  using Race = std::pair<std::uint64_t, std::uint64_t>;  // The later launch, and the earlier.

  explicit Schedule(unsigned seed) : dice_(seed) {
    record::Process process{.checks = {std::string(kCheckOption)}};
    process.type = record::Process::kType;
    checks_.take(process);
    while (launches_.size() < 40 && nodes_ < kModelNodes - 16) {
      const std::uint64_t choice = dice_.below(20);
      choice < 9 ? launch() : choice < 10 ? replay() : sync();
    }
  }

  const std::vector<Race>& expected() const { return expected_; }

  std::vector<Race> found() const {
    std::vector<Race> races;
    for (const auto& [finding, revision] : checks_.findings().entries())
      races.emplace_back(finding.seq.value(), finding.related[0].seq.value());
    return races;
  }

 private:
  struct Stream {
    std::string_view kind;
    std::int32_t device;
    ModelNodes so_far = {};
  };
  struct Launched {
    std::size_t node, stream;
    ModelBytes reads = {}, writes = {};
    std::uint64_t replay = 0;
  };

  template <typename T>
  T call_on(std::optional<std::size_t> stream) {
    T call;
    call.type = T::kType;
    call.serial = serial_++;
    if (!stream) return call;
    call.stream = stream;
    call.stream_kind = streams_[*stream].kind;
    call.device = streams_[*stream].device;
    return call;
  }

  // What a new call on that stream comes after.
  ModelNodes& enter(std::size_t index) {
    Stream& stream = streams_[index];
    stream.so_far |= host_;
    for (const Stream& other : streams_) {
      const bool is_either_legacy =
          stream.kind == record::Ordered::kLegacy || other.kind == record::Ordered::kLegacy;
      if (is_either_legacy && other.device == stream.device && stream.kind != record::Ordered::kNonBlocking &&
          other.kind != record::Ordered::kNonBlocking)
        stream.so_far |= other.so_far;
    }
    return stream.so_far;
  }

  // `before` gains what the check assumes after a race: that the stream has waited for the other.
  std::size_t add_launch(record::Work work, std::size_t stream, const ModelNodes& in_graph,
                         ModelNodes& before) {
    Launched launched{nodes_++, stream, {}, {}, work.graph ? work.graph->replay : 0};
    const std::string caller = "job.py:" + std::to_string(launches_.size());
    work.caller = caller;
    work.seq = launches_.size();
    work.label = caller;  // Two launches of one kernel on one byte would be only advice.
    for (std::uint64_t count = 1 + dice_.below(2); count > 0; --count) {
      const auto [footprint, bytes] = dice_.tensor();
      const bool is_write = dice_.below(2) == 0;
      (is_write ? launched.writes : launched.reads) |= bytes;
      work.uses.push_back({{record::Address(footprint.address)},
                           footprint.size,
                           footprint.repeats,
                           is_write ? record::Use::kWrite : record::Use::kRead,
                           record::Use::kAll});
    }
    for (std::size_t seq = launches_.size(); seq-- > 0;) {
      const Launched& earlier = launches_[seq];
      const ModelBytes shared =
          (earlier.writes & (launched.reads | launched.writes)) | (earlier.reads & launched.writes);
      if (before[earlier.node] || in_graph[earlier.node] || shared.none()) continue;
      expected_.emplace_back(launches_.size(), seq);
      if (earlier.stream != stream) before |= streams_[earlier.stream].so_far;
      break;
    }
    launches_.push_back(launched);
    checks_.take(work);
    return launched.node;
  }

  void launch() {
    const std::size_t stream = dice_.below(streams_.size());
    ModelNodes& before = enter(stream);
    before.set(add_launch(call_on<record::Work>(stream), stream, {}, before));
  }

  void replay() {
    const std::size_t stream = dice_.below(streams_.size()), size = 2 + dice_.below(5);
    const auto id = static_cast<std::uint32_t>(dice_.below(graphs_.size()));
    collect::Branches branches;
    std::vector<std::vector<std::uint64_t>> edges(size);
    for (std::uint64_t node = 0; node < size; ++node) {
      for (std::uint64_t earlier = 0; earlier < node; ++earlier) {
        if (dice_.below(3) == 0) edges[node].push_back(earlier);
      }
      branches.add({.node = node}, edges[node]);
    }
    ModelNodes& before = enter(stream) |= graphs_[id];
    ModelNodes all;
    std::vector<ModelNodes> up_to(size);
    const ModelNodes at_start = before;
    ++replays_;
    for (std::uint64_t node = 0; node < size; ++node) {
      for (const std::uint64_t earlier : edges[node]) up_to[node] |= up_to[earlier];
      // An empty node only passes its edges on.
      if (node > 0 && dice_.below(5) == 0) continue;
      auto work = call_on<record::Work>(stream);
      work.graph = {id, replays_};
      const collect::Branches::Place place = branches.place_of(node);
      std::tie(work.branch, work.place, work.follows) = std::tie(place.branch, place.place, place.follows);
      all |= up_to[node].set(add_launch(work, stream, up_to[node], before));
    }
    before |= all;
    graphs_[id] = at_start | all;
  }

  void sync() {
    using record::Sync;
    const std::size_t stream = dice_.below(streams_.size()), event = dice_.below(events_.size());
    const std::uint64_t choice = dice_.below(20);
    Sync sync = call_on<Sync>(choice < 17 ? std::optional(stream) : std::nullopt);
    sync.action = choice < 7 ? Sync::kRecordEvent : choice < 15 ? Sync::kWaitEvent : Sync::kSynchronize;
    if (choice < 15 || choice == 17 || choice == 18) sync.event = record::Address(event + 1);
    if (choice < 7) {
      events_[event] = enter(stream);
    } else if (choice < 15) {
      enter(stream) |= events_[event];
    } else if (choice < 19) {
      host_ |= choice < 17 ? enter(stream) : events_[event];
    } else {
      sync.device = streams_[stream].device;
      for (const Stream& each : streams_) host_ |= each.device == sync.device ? each.so_far : ModelNodes();
    }
    checks_.take(sync);
  }

  Dice dice_;
  Checks checks_{nullptr};
  std::array<Stream, 7> streams_ = {{{record::Ordered::kLegacy, 0},
                                     {record::Ordered::kBlocking, 0},
                                     {record::Ordered::kBlocking, 0},
                                     {record::Ordered::kNonBlocking, 0},
                                     {record::Ordered::kNonBlocking, 0},
                                     {record::Ordered::kLegacy, 1},
                                     {record::Ordered::kBlocking, 1}}};
  std::array<ModelNodes, 3> events_{};
  std::array<ModelNodes, 2> graphs_{};
  ModelNodes host_;
  std::vector<Launched> launches_;
  std::vector<Race> expected_;
  std::size_t nodes_ = 0;
  std::uint64_t serial_ = 0, replays_ = 0;
};

TEST(Races, AreThoseOfABruteForceModel) {
  std::size_t races = 0;
  constexpr unsigned kSchedules = 400;
  for (unsigned seed = 0; seed < kSchedules; ++seed) {
    const Schedule schedule(seed);
    ASSERT_EQ(schedule.found(), schedule.expected()) << "seed " << seed;
    races += schedule.expected().size();
  }
  EXPECT_GT(races, 3 * kSchedules);
  EXPECT_LT(races, 25 * kSchedules);
}

}  // namespace
}  // namespace kspy::check
