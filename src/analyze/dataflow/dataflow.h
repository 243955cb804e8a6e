// Where the contents of each buffer argument came from. docs/replay.md gives the rules.
//
// A process's nodes are its launches, copies and memsets, in the order in which it made them. A Flow reads
// them from records, a NodeStream puts them in order, and the tracer finds their sources.
#pragma once

#include <span>

#include "analyze/filter.h"
#include "analyze/logs.h"
#include "base/ranges.h"

namespace kspy::analyze::dataflow {

struct Node;

// A record::Buffer, placed at its address.
struct Buffer : ByteRange {
  std::uint64_t id = 0;
  bool is_tensor = false;  // Otherwise it may hold many arrays, and different ones over time.
};

// What is known of a pointer before the launch runs.
enum class Access : std::uint8_t {
  kRead,
  kWrite,
  kReadWrite,
  kWritable,  // Its type is not const.
  kUnknown,   // It has no type, or one that could not have said const.
  kScratch,   // cuBLAS's own: a pointer of a GEMM that is none of its operands.
};

// Where some bytes that a node reads came from.
struct Source : ByteRange {
  std::shared_ptr<const Node> writer;  // Only its name. Null if nothing in the log wrote the bytes.
  bool is_size_a_bound = false;        // The array may end sooner.
  bool is_inferred = false;
  bool is_unknown = false;  // Launches that are not in the log may have written the bytes.
};

// A pointer into a buffer. Its `size` is zero if that is not known.
struct Use : ByteRange {
  Buffer buffer;
  Access access = Access::kUnknown;
  std::optional<std::uint64_t> param;  // Its offset in the parameters.
  std::string_view operand;            // Its name in `gemm`.
  bool is_guess = false;
  std::string hash;  // Of the whole buffer, after the launch.
  std::shared_ptr<const record::Tensor> tensor;

  // What the tracer finds.
  std::vector<Source> sources;
  bool is_written = false;
};

// Bytes that were seen to change.
struct Change : ByteRange {
  Buffer buffer;
  std::string buffer_hash;
  bool is_inferred = false;  // It is a guess which of a graph's kernels changed them.
};

enum class Kind : std::uint8_t { kLaunch, kUpload, kDownload, kCopy, kMemset };

using GraphReplay = std::pair<std::uint64_t, std::uint64_t>;  // A graph's id and its replay, or zeros.
using CallId = std::pair<GraphReplay, std::uint64_t>;         // A graph replay, or else a GEMM, or zeros.
using Order = std::pair<std::uint64_t, bool>;

struct Node {
  std::size_t index = 0;
  Kind kind = Kind::kLaunch;
  std::uint64_t seq = 0;  // For a copy or a memset, of the next launch.
  std::string label, gemm_shape;
  std::string layer, op;
  bool is_chosen = true;   // By a picture's filters.
  std::uint64_t gemm = 0;  // Above zero, and the same for the kernels of one GEMM.
  GraphReplay graph_replay;
  std::uint32_t kernel_id = 0;
  std::uint64_t destination = 0;
  bool has_rows = false, has_failed = false, has_arguments = true;
  bool is_observed = false;  // `changes` has all that the node changed.
  std::vector<Use> uses, operands;
  std::vector<Change> changes;

  // A slow call's line can come after later ones.
  Order order() const { return {seq, kind == Kind::kLaunch}; }
  bool is_in_graph() const { return graph_replay != GraphReplay(); }
  CallId call() const { return {graph_replay, is_in_graph() ? 0 : gemm}; }
};

using VisitNode = std::function<void(Node&)>;

// Has only what gives the node its order and its call.
Node outline_of(const record::Call& call);

// The records of one process. A subclass decides which nodes to keep, and how.
class Flow {
 public:
  std::string process, log, name;
  bool has_copies = false;  // The process was traced with --memory.

  virtual ~Flow() = default;
  virtual void take(record::Reader& reader, const record::Record& record);
  virtual void finish() = 0;

 protected:
  // A launch has no `args` until the reader is asked for them, since they are most of the work.
  virtual void add_node(record::Reader& reader, const record::Call& call) = 0;
  Node read_node(const record::Call& call) const;

 private:
  KernelRecords kernels_;  // They outlast the `end` record, since a plan reads its nodes again.
};

// Gives each chosen process's records to a Flow that `add_flow` makes, and then finishes that Flow.
void read_flows(const std::vector<std::string>& logs, LogFilter& filter,
                const std::function<Flow&()>& add_flow);

// Given each node in turn, the result finds the sources of its uses, and whether they are written.
VisitNode make_tracer(const Flow& flow);

// Traces nodes as they come, in memory that follows the live buffers and not the log's length.
class NodeStream {
 public:
  static constexpr std::size_t kWindow = 2048;   // A node may come this many places too late.
  static constexpr std::size_t kMaxApart = 512;  // Other threads may launch this many within one call.

  // `take` gets the nodes in order, each with its index and its sources.
  NodeStream(const Flow& flow, VisitNode take) : trace_(make_tracer(flow)), take_(std::move(take)) {}

  // False if the node comes too late. It is then left out, which makes a gap that no edge crosses.
  bool add(Node node);
  void finish() { pass_on(true); }

 private:
  std::size_t end_of_whole_calls() const;
  void pass_on(bool is_last);

  VisitNode trace_, take_;
  std::vector<Node> waiting_;
  std::size_t capacity_ = 2 * kWindow, next_index_ = 0;
  Order last_passed_;
};

}  // namespace kspy::analyze::dataflow
