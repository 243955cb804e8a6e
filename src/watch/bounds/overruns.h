// Says what a changed guard means, and writes the `overrun` records.
#pragma once

#include "record/overrun.h"
#include "watch/bounds/lanes.h"

namespace kspy::watch {

// The changed bytes of one guard, and what was there.
struct Breach {
  ByteRange range;
  const Anchor* anchor = nullptr;  // The nearest.
  record::Overrun facts;
  bool is_in_padding = false;  // It begins in the anchor's, which no one has reason to write.
  std::string_view excuse;     // Why it proves nothing, whatever else was running.

  // It begins within an element or so of the launch's own memory.
  bool is_at_edge() const { return facts.gap < kWidestElement; }
  // Whether that work, if it ran at the same time, was given the memory, or can have changed it in any way.
  bool is_in_reach_of(const LaneWork& other) const;
  bool may_be_by(const LaneWork& other) const;
};

class Overruns {
 public:
  explicit Overruns(TraceState& trace) : trace_(trace) {}

  // These three tell what the program does besides launching.
  void note_change(const Buffer& buffer);
  void note_collective() { has_collectives_ = true; }
  void note_variable() { has_set_variable_ = true; }
  void forget_changes_before(std::int64_t time_us);

  // For a launch that has just ended, so that its neighbours are still known.
  Breach describe(const LaneWork& work, const wire::ScanRegion& guard, const wire::Tally& tally) const;

  void report(const Launch& launch, const Breach& breach);
  void finish();

 private:
  struct Story {
    record::Overrun record;
    std::uint64_t count = 0;
  };

  std::optional<Buffer> buffer_then(std::uint64_t address, std::int64_t time_us) const;
  std::uint64_t boundary_then(std::uint64_t address, std::int64_t time_us) const;
  void add_victims(Breach& breach, std::int64_t time_us) const;
  void add_doubts(Breach& breach, const LaneWork& work) const;
  void write(Story& story);

  TraceState& trace_;
  std::deque<std::pair<std::int64_t, Buffer>> changes_;  // Since the oldest open launch began.
  bool has_collectives_ = false, has_set_variable_ = false;
  std::map<std::string, Story> stories_;  // By the kernel and the line.
};

}  // namespace kspy::watch
