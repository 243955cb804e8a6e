// The stack, the NVTX ranges and the operator that each thread of one process is in.
#pragma once

#include <unordered_map>

#include "base/suggestions.h"
#include "binary/debug_info.h"
#include "collect/launch.h"
#include "collect/origin/xla.h"
#include "collect/output/backlog.h"
#include "collect/process_info.h"
#include "wire/annotations.h"

namespace kspy::collect {

// Names the frame that is the user's own code, as in `train.py:41`. Without a line that is the function's
// name, or else a library and an offset.
std::string caller_of(std::span<const record::Frame> frames, const binary::KernelName& kernel,
                      const Environment& environment);

class StackCatalog {
 public:
  explicit StackCatalog(const ProcessInfo& process) : process_(process) {}

  void define(wire::Bytes bytes);
  std::shared_ptr<Stack> find(std::uint64_t key) const;
  // The stack of a thread that works for another. Either may be null.
  std::shared_ptr<Stack> join(const std::shared_ptr<Stack>& inner, const std::shared_ptr<Stack>& outer);
  // Gives the launch's stack its definition. Stacks that read the same share one.
  void prepare_record(const Launch& launch, const Author& author);

 private:
  using Stacks = std::unordered_map<std::uint64_t, std::shared_ptr<Stack>>;

  struct Library {
    wire::FileIdentity file{};
    std::optional<binary::HostSymbols> symbols;
  };

  std::vector<record::Frame> with_symbols(const std::vector<record::Frame>& frames);

  const ProcessInfo& process_;
  Stacks stacks_, last_generation_;
  std::map<std::pair<std::shared_ptr<Stack>, std::shared_ptr<Stack>>, std::shared_ptr<Stack>> joined_;
  std::unordered_map<std::size_t, std::shared_ptr<StackDefinition>> definitions_;  // By a hash of the frames.
  std::size_t unwritten_bytes_ = 0;  // Under --last or in a full log, all of them may still be in memory.
  std::map<std::string, Library> libraries_;
  std::uint32_t last_id_ = 0;
};

class OriginTable {
 public:
  OriginTable(const ProcessInfo& process, const TraceOptions& options)
      : options_(options), stacks_(process), xla_(options) {}

  StackCatalog& stacks() { return stacks_; }
  void apply(wire::Bytes bytes);
  Origin of(std::uint32_t tid) { return threads_.empty() ? Origin() : look_up(tid); }
  // For a call that is no launch, and has sent the key of its stack. Null if that is not known.
  std::shared_ptr<Stack> stack_of(std::uint32_t tid, std::uint64_t key);

  XlaTable& xla() { return xla_; }
  void apply_xla_scope(wire::Bytes bytes);
  void apply_xla_node(const wire::XlaNodeEvent& event);
  // Completes the origin of a thread that is in one of XLA's modules. For a graph's kernel, `of_node` is the
  // operation that made its node, if that is known.
  Origin with_hlo(Origin origin, const std::shared_ptr<const HloOperation>& of_node = nullptr);
  // A graph's kernel runs within the ranges of the replay, but the code that captured it explains it.
  // `added_by` is that of its node, or of the child graph that it is in.
  void take_replay(Origin& origin, const Origin& replay, const std::shared_ptr<const HloOperation>& added_by);

  bool has_seen_operators() const { return has_seen_operators_; }
  // The first few, to help a user whose --range matches none.
  const SeenNames& range_names() const { return range_names_; }

 private:
  struct Thread {
    bool runs_backward = false;
    std::shared_ptr<Stack> stack;
    std::string started_ranges;  // Both as they came from the process.
    std::string pushed_ranges;
    std::shared_ptr<const Operator> op;
    std::shared_ptr<const HloOperation> hlo;
    std::string last_ranges;  // What `ranges` was made from.
    std::shared_ptr<const NvtxRanges> ranges;
  };

  // The state of a thread that has called backward(), and waits for PyTorch's threads to do the work.
  struct BackwardPass {
    std::shared_ptr<Stack> stack;
    std::string pushed_ranges;
  };

  void follow_backward(const wire::OriginEvent& event, const Thread& thread);
  const BackwardPass* pass_of(const Thread& thread) const;
  Origin look_up(std::uint32_t tid);
  std::shared_ptr<const NvtxRanges> read_ranges(std::string_view text);

  const TraceOptions& options_;
  StackCatalog stacks_;
  XlaTable xla_;
  std::unordered_map<std::uint32_t, Thread> threads_;
  std::map<std::uint32_t, std::vector<BackwardPass>> passes_;  // By thread, with the innermost pass last.
  std::string scratch_;
  bool has_seen_operators_ = false;
  SeenNames range_names_;
};

}  // namespace kspy::collect
