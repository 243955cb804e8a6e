// The records that a capture adds to its log. docs/records.md has their tables.
#pragma once

#include "base/ranges.h"
#include "record/findings.h"
#include "record/nonfinite.h"
#include "record/ordering.h"
#include "record/overrun.h"
#include "record/progress.h"
#include "record/records.h"

namespace kspy::record {

// The second has pieces with `rows`. A capture that cannot have those keeps the first.
constexpr int kFirstCaptureFormat = 1, kCaptureFormat = 2;
// In all of a capture's pieces that have `rows`.
constexpr std::uint64_t kMaxPackedRows = std::uint64_t{1} << 20;

// Whether a word could point to a GPU's memory or code, or to the host's.
constexpr bool could_be_address(std::uint64_t word) { return word >> 32 != 0 && word >> 48 == 0; }

struct Range {
  Address address{};
  std::uint64_t size = 0;

  ByteRange bytes() const { return {static_cast<std::uint64_t>(address), size}; }

  static constexpr std::string_view kName = "range";
  static constexpr void fields(auto& field) {
    field("address", &Range::address, kNeeded);
    field("size", &Range::size, kNeeded, "A size may be 1 TiB at most");
  }
};

struct Piece : Range {
  std::optional<std::uint64_t> at;
  std::string hash;
  std::optional<std::uint64_t> rows, pitch;

  static constexpr std::string_view kName = "piece";
  static constexpr void fields(auto& field) {
    Range::fields(field);
    field("at", &Piece::at, kIfSet, "Where it is in the memory file. Absent if it is all zeros");
    field("hash", &Piece::hash, kIfSet, "Of its bytes", kHash);
    field("rows", &Piece::rows, kIfSet);
    field("pitch", &Piece::pitch, kIfSet,
          "Its bytes are that many equal rows, which begin `pitch` bytes apart on the GPU. A result with "
          "such a "
          "piece has no other, and stands for those rows. A capture has at most 1,048,576 such rows");
  }
};

struct Result : Range {
  std::string hash;
  std::optional<std::vector<Piece>> pieces;

  static constexpr std::string_view kName = "result";
  static constexpr void fields(auto& field) {
    Range::fields(field);
    field("hash", &Result::hash, kNeeded, "Of its bytes after the step", kHash);
    field("pieces", &Result::pieces, kIfSet,
          "Those bytes. Absent in `checks`, and once the memory file has half of `--max-capture`");
  }
};

// The settings of a function that a launch depends on.
struct FunctionAttributes {
  std::optional<std::int32_t> max_dynamic_shared_bytes, shared_carveout, cluster_width, cluster_height,
      cluster_depth, non_portable_cluster, cluster_policy;

  static constexpr std::string_view kName = "attributes";
  static constexpr void fields(auto& field) {
    field("max_dynamic_shared_bytes", &FunctionAttributes::max_dynamic_shared_bytes, kIfSet);
    field("shared_carveout", &FunctionAttributes::shared_carveout, kIfSet);
    field("cluster_width", &FunctionAttributes::cluster_width, kIfSet);
    field("cluster_height", &FunctionAttributes::cluster_height, kIfSet);
    field("cluster_depth", &FunctionAttributes::cluster_depth, kIfSet);
    field("non_portable_cluster", &FunctionAttributes::non_portable_cluster, kIfSet);
    field("cluster_policy", &FunctionAttributes::cluster_policy, kIfSet,
          "As `cuFuncGetAttribute` gives them");
  }

  // Calls `visit(its CUfunction_attribute, name, member)` for each field.
  static void for_each(auto visit) {
    constexpr std::array kIds = {8, 9, 11, 12, 13, 14, 15};
    std::size_t index = 0;
    auto field = [&](std::string_view name, auto member, auto...) { visit(kIds.at(index++), name, member); };
    fields(field);
  }

  struct Setting {
    int id;
    std::string_view name;
    std::int32_t value;
  };
  std::vector<Setting> settings() const {
    std::vector<Setting> given;
    for_each([&](int id, std::string_view name, auto member) {
      if (this->*member) given.push_back({id, name, *(this->*member)});
    });
    return given;
  }
};

struct Operation : Transfer {
  static constexpr std::string_view kLaunch = "launch", kCopy = "copy", kMemset = "memset",
                                    kUpload = "upload";

  std::string kind;
  std::optional<std::uint64_t> seq;
  std::optional<std::uint32_t> kernel_id, module, shared_bytes;
  std::optional<Dim3> grid, block, cluster;
  bool cooperative = false;
  std::shared_ptr<const LaunchAttributes> launch_attributes;
  std::optional<FunctionAttributes> attributes;
  std::optional<std::string> hex;
  std::optional<std::vector<Piece>> pieces;

  bool is_launch() const { return kind == kLaunch; }
  bool is_upload() const { return kind == kUpload; }

  static constexpr std::string_view kName = "operation";
  static constexpr void fields(auto& field) {
    field("kind", &Operation::kind, kNeeded, "`launch`, `copy`, `memset` or `upload`",
          Values{"launch copy memset upload"});
    field("seq", &Operation::seq, kIfSet);
    field("kernel_id", &Operation::kernel_id, kIfSet, "Of a launch, as in its record");
    field("module", &Operation::module, kIfSet, "Launches with the same one share its variables");
    field("grid", &Operation::grid, kIfSet);
    field("block", &Operation::block, kIfSet);
    field("shared_bytes", &Operation::shared_bytes, kIfSet);
    field("cluster", &Operation::cluster, kIfSet);
    field("cooperative", &Operation::cooperative, kIfSet);
    field("launch_attributes", &Operation::launch_attributes, kIfSet, "As in its record");
    field("attributes", &Operation::attributes, kIfSet, "The function's, which a replay sets again");
    field("hex", &Operation::hex, kIfSet, "All its parameters", kHex);
    Transfer::fields(field, kIfSet);
    field("pieces", &Operation::pieces, kIfSet, "Of an upload: the host's data, at its destination");
  }
};

struct Capture : Record {
  std::int64_t format = kFirstCaptureFormat;
  std::string file;

  static constexpr std::string_view kType = "capture", kWhen = "Opens a process's capture";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("format", &Capture::format, kNeeded, "1, or 2 if its pieces may have `rows`",
          Values{.rule = R"("minimum": 1, "maximum": 2)"});
    field("file", &Capture::file, kNeeded, "Its memory file");
  }
};

struct Region : Record, Range {
  std::optional<std::uint32_t> module;
  std::string symbol, dtype;

  static constexpr std::string_view kType = "region", kWhen = "Memory comes into being, filled with zeros";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    Range::fields(field);
    field("module", &Region::module, kIfSet);
    field("symbol", &Region::symbol, kIfSet, "For a module's variable");
    field("dtype", &Region::dtype, kIfSet, "Of a tensor that only a pointer in memory leads to");
  }
};

struct Contents : Record {
  std::vector<Piece> pieces;

  static constexpr std::string_view
      kType = "contents",
      kWhen =
          "What memory held, though no step put it there: at the start, or after work that was not selected";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("pieces", &Contents::pieces, kNeeded, "Of up to 64 KiB each, but for zeros");
  }
};

struct Step : Record {
  std::vector<Operation> operations;
  std::vector<Range> buffers;
  std::vector<std::string> not_held;
  std::vector<Result> results, checks;
  std::string fault;

  static constexpr std::string_view
      kType = "step",
      kWhen = "One call: a launch, a copy, a memset, or a graph's nodes in dependency order";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("operations", &Step::operations, kNeeded, "What to carry out");
    field("buffers", &Step::buffers, kNeeded,
          "The ranges that the launches point into. In a small capture, all that it has for them");
    field("not_held", &Step::not_held, kIfSet,
          "The variables and textures that they may use and the capture lacks");
    field("results", &Step::results, kNeeded,
          "The ranges that the step changed, each with its `hash` afterwards");
    field("checks", &Step::checks, kAlways,
          "The same for the start of what each pointer points to, changed or not");
    field("fault", &Step::fault, kIfSet,
          "The error with which the GPU failed in it. It then has no results, and a `capture_cut` follows");
  }
};

struct Obstacle : Record {
  std::string message;

  static constexpr std::string_view kType = "obstacle", kWhen = "The capture cannot be replayed";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("message", &Obstacle::message, kNeeded, "Why");
  }
};

struct CaptureCut : Obstacle {
  static constexpr std::string_view kType = "capture_cut", kWhen = "It ends here, before the program did";
};

struct CaptureEnd : Record {
  std::uint64_t count = 0;

  static constexpr std::string_view kType = "capture_end", kWhen = "It is whole";
  static constexpr void fields(auto& field) {
    Record::fields(field);
    field("count", &CaptureEnd::count, kNeeded,
          "How many `region`, `contents` and `step` records there were");
  }
};

// Calls `visit` with a null pointer of each type of record, the commonest first, until it returns true.
template <typename Visit>
bool for_each_type(Visit visit) {
  return [&]<typename... Types> {
    return (visit(static_cast<const Types*>(nullptr)) || ...);
  }.template operator()<Launch, Work, Sync, Process, Driver, GraphNode, Pending, BlindSpot, Notice, Kernel,
                        Stack, Pause, Resume, Mark, Alloc, Free, FreeRefused, Copy, Memset, LayoutCheck,
                        Unended, Waiting, Fault, Nonfinite, Overrun, Finding, Coverage, Gap, End, Capture,
                        Region, Contents, Step, Obstacle, CaptureEnd, CaptureCut>();
}

}  // namespace kspy::record
