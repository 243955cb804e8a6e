// The records of --check: the GPU's work with the memory that it uses, and the calls that order that work.
#pragma once

#include "record/launch.h"

namespace kspy::record {

// A line of the program.
struct Site {
  std::string caller;
  std::optional<std::uint32_t> stack_id;

  static constexpr std::string_view kName = "site";
  static constexpr void fields(auto& field) {
    field("caller", &Site::caller, kAlways);
    field("stack_id", &Site::stack_id, kIfSet, "As in a launch");
  }
};

struct Repeat {
  std::uint64_t count = 0, pitch = 0;

  friend bool operator==(const Repeat&, const Repeat&) = default;

  static constexpr std::string_view kName = "repeat";
  static constexpr void fields(auto& field) {
    field("count", &Repeat::count, kAlways);
    field("pitch", &Repeat::pitch, kAlways, "How often the bytes repeat along one axis, and how far apart");
  }
};

struct Use : Pointer {
  static constexpr std::string_view kRead = "read", kWrite = "write", kAtomic = "atomic";
  static constexpr std::string_view kAll = "all", kSome = "some", kMaybe = "maybe";
  static constexpr std::string_view kEnd = "end", kSwitch = "switch";

  std::uint64_t size = 0;
  std::vector<Repeat> repeats;
  std::string_view access, extent;
  std::string name;
  bool is_pytorchs = false, inferred = false;
  std::string_view doubt;
  std::optional<Site> allocated_by, freed_by, reused_by;

  static constexpr std::string_view kName = "use";
  static constexpr void fields(auto& field) {
    Pointer::fields(field, [&] {
      field("size", &Use::size, kAlways);
      field("repeats", &Use::repeats, kIfSet, "The bytes from there on, and the axes of a strided tensor");
    });
    field("access", &Use::access, kIfSet, "Absent if unknown", Values{"read write atomic"});
    field("extent", &Use::extent, kAlways, "It touches `all` of those bytes, `some` of them, or `maybe` none",
          Values{"all some maybe"});
    field("name", &Use::name, kIfSet, "The tensor or the parameter, for people");
    field("of_pytorch", &Use::is_pytorchs, kIfSet, "PyTorch has shown a tensor there");
    field("inferred", &Use::inferred, kIfSet,
          "The kernel has only SASS, and is taken to begin at its pointer");
    field("doubt", &Use::doubt, kIfSet,
          "Such a kernel may take the pointer for the `end` of the buffer before, or have a `switch` that "
          "keeps "
          "it from freed memory",
          Values{"end switch"});
    field("allocated_by", &Use::allocated_by, kIfSet);
    field("freed_by", &Use::freed_by, kIfSet);
    field("reused_by", &Use::reused_by, kIfSet,
          "If the buffer is `freed`: those lines, and the one that has allocated its memory since");
  }
};

// What `work` and `sync` share.
struct Ordered : Call {
  static constexpr std::string_view kLegacy = "legacy", kBlocking = "blocking", kNonBlocking = "non_blocking";

  std::uint64_t serial = 0;
  std::string_view api, stream_kind, caller, op;
  std::optional<std::uint32_t> stack_id;
  std::optional<std::uint64_t> wait_ns;

  std::int64_t start_us() const { return time_us.value_or(0); }
  std::int64_t return_us() const {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(start_us()) + wait_ns.value_or(0) / 1000);
  }

  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("serial", &Ordered::serial, kNeeded,
          "Counts both types together from 0, so that a check can tell where one is missing");
    field("tid", &Call::tid, kAlways);
    field("api", &Ordered::api, kAlways);
    field("device", &Call::device, kIfSet);
    field("stream", &Call::stream, kIfSet);
    field("caller", &Ordered::caller, kIfSet);
    field("stack_id", &Ordered::stack_id, kIfSet, "As in a launch");
    field("stream_kind", &Ordered::stream_kind, kIfSet, "", Values{"legacy blocking non_blocking"});
    field("wait_ns", &Ordered::wait_ns, kIfSet);
    field("op", &Ordered::op, kIfSet,
          "If the call can wait for the GPU: how long it took, and the outermost of ATen's operators");
  }
};

struct Work : Ordered {
  static constexpr std::string_view kFromPageable = "from_pageable", kToHost = "to_host";
  static constexpr std::string_view kAllocation = "cuMemAllocAsync", kFree = "cuMemFreeAsync";

  std::string_view label, layer, transfer, skipped;
  bool is_new_kernel = false, continues_op = false, polls = false, signals = false, is_on_host = false;
  std::uint32_t branch = 0, place = 0;
  std::vector<std::uint32_t> follows;
  std::optional<Site> replayed_by;
  std::vector<Use> uses;

  static constexpr std::string_view
      kType = "work",
      kWhen =
          "Under `--check`, a launch, a copy, or another use of memory that the GPU can reach. "
          "See [races](race.md)";
  static constexpr void fields(auto& field) {
    Ordered::fields(field);
    field("seq", &Call::seq, kIfSet);
    field("label", &Work::label, kAlways);
    field("layer", &Work::layer, kIfSet);
    field("graph", &Call::graph, kIfSet,
          "Of a launch. The `label` of the others is their `api`, `copy` or `memset`");
    field("transfer", &Work::transfer, kIfSet, "For those two kinds of copy",
          Values{"from_pageable to_host"});
    field("new_kernel", &Work::is_new_kernel, kIfSet, "It is the kernel's first launch");
    field("continues_op", &Work::continues_op, kIfSet, "Its operator has made a launch already");
    field("polls", &Work::polls, kIfSet, "Its code may spin until other work sets a flag");
    field("signals", &Work::signals, kIfSet, "Its code may set a flag in pinned memory");
    field("on_host", &Work::is_on_host, kIfSet,
          "It is an operator on a pinned tensor, or a `cuMemFree` that does not wait, and has no stream");
    field("branch", &Work::branch, kIfSet);
    field("place", &Work::place, kIfSet);
    field("follows", &Work::follows, kIfSet,
          "In a graph that has branches: its own, its number among all nodes, and for each branch the last "
          "`place` that it depends on");
    field("replayed_by", &Work::replayed_by, kIfSet, "The line that launched its graph");
    field("skipped", &Work::skipped, kIfSet, "Why kspy does not know all that it uses");
    field("uses", &Work::uses, kIfSet, "The memory that it uses");
  }
};

struct Sync : Ordered {
  static constexpr std::string_view kRecordEvent = "record_event", kWaitEvent = "wait_event",
                                    kWaitUnseen = "wait_unseen", kSignal = "signal",
                                    kSynchronize = "synchronize";

  std::string_view action;
  std::optional<Address> event;

  static constexpr std::string_view kType = "sync",
                                    kWhen = "Under `--check`, a call that has ordered the GPU's work";
  static constexpr void fields(auto& field) {
    Ordered::fields(field);
    field("action", &Sync::action, kNeeded, "[What it does](race.md#what-orders-work)",
          Values{"record_event wait_event wait_unseen signal synchronize"});
    field("event", &Sync::event, kIfSet,
          "Its handle. A call with no `stream` and no `event` is for its whole `device`, or else for all");
  }
};

}  // namespace kspy::record
