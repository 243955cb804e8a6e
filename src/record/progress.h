// The records that say where the GPU and the host's threads were: at a fault, at a dump and at an end.
#pragma once

#include "record/launch.h"

namespace kspy::record {

struct Occasion {
  static constexpr std::string_view kFault = "fault", kDump = "dump", kContextEnd = "context_end",
                                    kExit = "exit", kEnd = "end";
  static constexpr Values kValues{"fault dump context_end exit end"};
};

struct Unended : KernelCall {
  static constexpr std::string_view kRunning = "running", kInGraph = "in_graph", kUnknown = "unknown",
                                    kQueued = "queued";
  // The `label` of a copy or a memset, which has no `seq`.
  static constexpr std::string_view kCopy = "copy";

  std::string_view occasion, state;
  std::string reason;
  std::uint64_t elapsed_ns = 0, queued = 0, omitted = 0;
  std::string replay_caller;
  std::optional<std::uint32_t> replay_stack_id;

  bool is_copy() const { return !seq && label == kCopy; }
  // The GPU was certainly at work on it, or on its graph.
  bool is_under_way() const { return state == kRunning || state == kInGraph; }

  static constexpr std::string_view
      kType = "unended",
      kWhen = "A launch that a stream [had not got past](records.md#where-the-gpu-was)";
  static constexpr void fields(auto& field) {
    field("occasion", &Unended::occasion, kAlways,
          "When kspy looked: `fault`, `dump`, `context_end`, `exit` (with status 0, and no thread waiting "
          "for the GPU) or any other `end`",
          Occasion::kValues);
    field("state", &Unended::state, kAlways,
          "`running`; `in_graph` if only its graph is known to be running; `unknown`; or `queued` if its "
          "stream has not begun it",
          Values{"running in_graph unknown queued"});
    field("reason", &Unended::reason, kIfSet, "Why kspy cannot tell more, or why it has not begun");
    field("elapsed_ns", &Unended::elapsed_ns, kAlways, "For how long at least its stream has stood there");
    field("queued", &Unended::queued, kIfSet, "How many later launches its stream has");
    field("omitted", &Unended::omitted, kIfSet,
          "How many more of its stream may be running, and have no record");
    field("replay_caller", &Unended::replay_caller, kIfSet);
    field("replay_stack_id", &Unended::replay_stack_id, kIfSet,
          "For a graph's kernel, who replayed the graph");
    KernelCall::fields(field, kIfSet, kIfSet);
  }
};

// A call of the program's that is no launch.
struct HostCall : Record {
  std::optional<std::uint32_t> tid, stack_id;
  std::string api, caller;

  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("tid", &HostCall::tid, kIfSet);
    field("api", &HostCall::api, kIfSet);
    field("caller", &HostCall::caller, kIfSet);
    field("stack_id", &HostCall::stack_id, kIfSet, "The program's call, and who made it");
  }
};

struct Waiting : HostCall {
  std::string_view occasion;
  std::optional<std::uint64_t> stream, seq;
  std::uint64_t elapsed_ns = 0;

  static constexpr std::string_view kType = "waiting",
                                    kWhen = "On the same occasions, a thread that is in a call that can wait";
  static constexpr void fields(auto& field) {
    HostCall::fields(field);
    field("stream", &Waiting::stream, kIfSet);
    field("seq", &Waiting::seq, kIfSet, "Of the call, if it has a stream or is a launch");
    field("occasion", &Waiting::occasion, kAlways, "As in `unended`", Occasion::kValues);
    field("elapsed_ns", &Waiting::elapsed_ns, kAlways, "For how long");
  }
};

struct Fault : HostCall {
  std::string status;
  bool marked = false;

  static constexpr std::string_view kType = "fault",
                                    kWhen =
                                        "A call has returned a kernel's error, for the first time in its "
                                        "context. It has no `api` if that call was kspy's own";
  static constexpr void fields(auto& field) {
    HostCall::fields(field);
    field("status", &Fault::status, kAlways, "The error's name");
    field("marked", &Fault::marked, kIfSet,
          "Under `--locate`: the `unended` records before it are all there were");
  }
};

}  // namespace kspy::record
