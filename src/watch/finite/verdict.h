// Judges one launch by its tallies: did it write bad values, and had its inputs any?
#pragma once

#include <set>

#include "watch/finite/plan.h"
#include "watch/finite/writers.h"

namespace kspy::watch {

// Bad values of one sort that went into a launch, or may have.
struct BadInput {
  Sort sort;
  Write write;
  std::string_view doubt;    // Empty if they surely went in.
  bool is_exact = false;     // They were in the tensor, and not just in its buffer.
  bool is_garbage = false;   // Nothing has written them since the memory was allocated.
  bool is_negative = false;  // They are all -inf.

  std::shared_ptr<Source> source() const { return write.writer ? write.writer->sources[sort] : nullptr; }
};

// What a launch has done to some bytes.
struct Change {
  enum Kind : std::uint8_t {
    kCleanWrite,
    kFoundClean,
    kBadWrite,
    kMaybeBadWrite,
    kKeptBad,  // They were there before, but it may have written them again.
  };

  Kind kind;
  ByteRange range;
};

struct Verdict {
  BySort<std::uint64_t> wrote{};
  BySort<bool> leaves{};  // An output has some afterwards.
  std::vector<BadInput> bad_inputs;
  std::vector<Change> changes;
  std::string why_unchecked;  // Empty if nothing that it read or wrote has escaped.
  std::string doubt;          // Why its inputs may have had bad values, if that is not known.
  double greatest_input = 0;

  bool has_input = false;         // Of any type.
  bool has_output = false;        // Of floats.
  bool may_have_written = false;  // An output has the bad values that it had, and those have no source.
  bool has_clean_output = false;
  bool wrote_only_negative = true;  // Among infinities.
  bool wrote_only_temporaries = true;
  bool wrote_weight = false, wrote_scalar = false;
  bool is_copy = false;  // An input had the very tally of its bad output.
  bool is_crowded = false;

  bool has_written() const { return wrote[kNan] + wrote[kInfinity] > 0; }
  void leave_out(std::string_view reason) {
    if (why_unchecked.empty()) why_unchecked = reason;
    if (doubt.empty()) doubt = reason;
  }
  // For a launch whose work an earlier one has begun.
  void take_inputs_of(const Verdict& earlier);
};

// A launch with its tallies.
struct Scanned {
  const Launch& launch;
  const Plan& plan;
  std::span<const ScanQueue::Result> results;  // One for each region, or none.
};

// Adds the entries of `scans` for the launch's inputs, or else for the outputs that have bad values.
void describe_scans(const Scanned& scanned, bool is_after, std::vector<record::Scan>& scans);

class Judge {
 public:
  Judge(LastWriters& writers, bool with_infinities) : writers_(writers), with_infinities_(with_infinities) {}

  // `is_last` unless its operator or GEMM has a later launch.
  Verdict judge(const Scanned& scanned, bool is_last);
  // Tells the writers. `writer` may be null if the launch was checked, and wrote no bad value.
  void apply(const Verdict& verdict, const std::shared_ptr<Writer>& writer);

  // From now on, the bad values in that kernel's results are its own, even if they were there before.
  void convict(const Launch& launch) { convicted_.insert(launch.kernel->definition.id); }

 private:
  class Hearing;

  LastWriters& writers_;
  bool with_infinities_;
  // The pointers, by kernel and offset, through which a launch has replaced all bad values and made none. A
  // kernel that read them would have kept them.
  std::set<std::pair<std::uint32_t, std::uint32_t>> pure_outputs_;
  std::set<std::uint32_t> convicted_;
};

}  // namespace kspy::watch
