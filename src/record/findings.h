// The records of the checks: what they have found, and how much they have seen.
#pragma once

#include "record/records.h"

namespace kspy::record {

// A launch or another call that a finding names. It holds all that the report says of it, because --last or
// a full log may drop the call's own record.
struct Named {
  std::optional<std::uint64_t> seq;
  std::string label, caller, layer, call;
  std::optional<std::uint32_t> stack_id;
  std::optional<std::uint64_t> stream;
  std::optional<GraphPlace> graph;
  std::vector<Frame> frames;

  static constexpr void fields(auto& field) {
    field("seq", &Named::seq, kIfSet);
    field("label", &Named::label, kIfSet);
    field("caller", &Named::caller, kIfSet);
    field("stack_id", &Named::stack_id, kIfSet);
    field("layer", &Named::layer, kIfSet);
    field("stream", &Named::stream, kIfSet);
    field("graph", &Named::graph, kIfSet, "Of the launch, where it has them");
    field("call", &Named::call, kIfSet, "The launch with its arguments, as `kspy print` shows it");
    field("frames", &Named::frames, kIfSet, "A few of its stack's, from the `caller` outwards");
  }
};

struct Related : Named {
  std::string role;
  std::uint64_t count = 0;

  static constexpr std::string_view kName = "related";
  static constexpr void fields(auto& field) {
    field("role", &Related::role, kAlways, "What it has to do with the finding");
    Named::fields(field);
    field("count", &Related::count, kIfSet, "How many were like it, if more than one");
  }
};

struct Finding : Record, Named {
  static constexpr std::string_view kError = "error", kAdvice = "advice";

  std::uint64_t id = 0;
  std::string kind, severity, message, remedy;
  std::vector<std::string> details;
  std::vector<Related> related;
  std::uint64_t count = 0, unlisted = 0, processes = 0, lost_ns = 0;
  std::string fingerprint;
  std::vector<std::uint32_t> ranks;

  bool is_error() const { return severity == kError; }
  std::uint64_t times() const { return count > 0 ? count : 1; }

  static constexpr std::string_view kType = "finding",
                                    kWhen = "A check has [found something](command-line.md#kspy-check)";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("id", &Finding::id, kAlways,
          "Unique in its process. A later record with the same `id` replaces this one");
    field(
        "kind", &Finding::kind, kNeeded, "",
        Values{"fault hang refused_launch nan stray_write race stale_pointer host_sync host_busy late_load"});
    field("severity", &Finding::severity, kNeeded, "", Values{"error advice"});
    field("message", &Finding::message, kNeeded, "What happened");
    Named::fields(field);
    field("details", &Finding::details, kIfSet, "Further lines, such as each input's range");
    field("related", &Finding::related, kIfSet, "The other launches and calls that were involved");
    field("unlisted", &Finding::unlisted, kIfSet, "How many more there were");
    field("remedy", &Finding::remedy, kIfSet, "What to try next");
    field("count", &Finding::count, kIfSet, "How often it happened, if more than once");
    field("lost_ns", &Finding::lost_ns, kIfSet,
          "The time that [advice on an idle GPU](slow-step.md) is about");
    field("fingerprint", &Finding::fingerprint, kIfSet, "A hash of what its repeats have in common", kHex);
    field("processes", &Finding::processes, kIfSet);
    field(
        "ranks", &Finding::ranks, kIfSet,
        "From `kspy check --json`, if several processes had it: how many, and their ranks. The other fields "
        "are the earliest one's, and `count` is of all");
  }
};

struct Unchecked {
  std::uint64_t count = 0;
  std::string reason, example;

  static constexpr std::string_view kName = "unchecked";
  static constexpr void fields(auto& field) {
    field("count", &Unchecked::count, kAlways);
    field("reason", &Unchecked::reason, kAlways, "How many launches, wholly or in part, and why");
    field("example", &Unchecked::example, kIfSet, "One of them");
  }
};

struct Coverage : Record {
  std::string option;
  std::uint64_t checked = 0;
  std::vector<Unchecked> unchecked;

  static constexpr std::string_view kType = "coverage",
                                    kWhen =
                                        "For each checking option, before the `end`. A later one replaces it";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("option", &Coverage::option, kAlways, "As in the `check_options` of the `process`");
    field("checked", &Coverage::checked, kAlways, "How many launches it has checked in full so far");
    field("unchecked", &Coverage::unchecked, kIfSet, "The others");
  }
};

}  // namespace kspy::record
