// Where some NaNs or infinities began, and what became of them.
#pragma once

#include "record/findings.h"

namespace kspy::record {

struct Nonfinite : Record, Named {
  static constexpr std::string_view kMade = "made", kUnsure = "unsure", kGiven = "given", kAsked = "asked",
                                    kUninitialized = "uninitialized";
  static constexpr std::string_view kHost = "host", kWeights = "weights", kScalar = "scalar",
                                    kStayed = "stayed", kRemoved = "removed", kSkipped = "skipped_step",
                                    kScaleExhausted = "scale_exhausted", kUndecided = "undecided";
  static constexpr std::string_view kInfinityRole = "an infinity that went in was made by",
                                    kMaskRole = "a mask of -inf that went in came from",
                                    kSpreadRole = "passed on by", kLastRole = "last passed on by";

  std::uint64_t id = 0;
  std::string cause, fate, reason;
  bool of_infinities = false;
  std::uint64_t made = 0;
  std::vector<Scan> scans;
  std::vector<Related> related;
  std::uint64_t count = 0, spread = 0;

  static bool is_harmful(std::string_view fate) { return fate != kRemoved && fate != kSkipped; }
  bool is_harmful() const { return is_harmful(fate); }

  static constexpr std::string_view
      kType = "nonfinite",
      kWhen = "It is clear [what became](nan.md#what-is-an-error) of the NaNs that a launch wrote";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("id", &Nonfinite::id, kAlways,
          "Unique in its process. A later record with the same `id` replaces this one");
    Named::fields(field);
    field("cause", &Nonfinite::cause, kNeeded,
          "The launch `made` them, may have (`unsure`), was `given` them, stored what the program `asked` "
          "for, or "
          "read `uninitialized` memory",
          Values{"made unsure given asked uninitialized"});
    field("reason", &Nonfinite::reason, kIfSet, "Why kspy is unsure, and what wrote the bad input");
    field("fate", &Nonfinite::fate, kNeeded,
          "They reached the `host`, the `weights` or a `scalar`, `stayed`, or were `removed`. Or a "
          "GradScaler had a "
          "`skipped_step`, had its `scale_exhausted`, or was `undecided` at the end",
          Values{"host weights scalar stayed removed skipped_step scale_exhausted undecided"});
    field("of_infinities", &Nonfinite::of_infinities, kIfSet, "They were infinities, and not NaNs");
    field("made", &Nonfinite::made, kAlways, "How many it wrote, at least");
    field("scans", &Nonfinite::scans, kIfSet, "As on the launch");
    field("related", &Nonfinite::related, kIfSet, "The launches that they came from and went to");
    field("count", &Nonfinite::count, kAlways,
          "How many launches of that kernel and line had this cause and fate");
    field("spread", &Nonfinite::spread, kIfSet, "How many later launches passed theirs on");
  }
};

}  // namespace kspy::record
