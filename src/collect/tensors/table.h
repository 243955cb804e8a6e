// Under --tensors, follows each thread's operators and layers, and remembers which tensor each piece of
// memory last was.
#pragma once

#include <deque>
#include <unordered_map>

#include "collect/launch.h"
#include "collect/tensors/values.h"

namespace kspy::collect {

class TensorTable {
 public:
  TensorTable(const BufferMap& buffers, const TraceOptions& options) : buffers_(buffers), options_(options) {}

  // One for each event of wire/tensors.h.
  void enter(wire::Bytes bytes);
  void leave(wire::Bytes bytes);
  void note_forward(wire::Bytes bytes);
  void add_name(wire::Bytes bytes);

  void add_workspace(const wire::WorkspaceEvent& event);

  // For the launch that the thread makes now.
  std::shared_ptr<TensorScope> scope_of(std::uint32_t tid);
  // Adds to the launch's scope what is known of its pointers' memory, and names its GEMM's operands.
  // `is_retold` if the driver's hook tells a launch that the runtime's has told.
  void recall(Launch& launch, bool is_retold);

  // The tensor that was last seen at that address of the buffer, with its name if it has one.
  std::optional<SeenTensor> tensor_at(std::uint64_t address, const Buffer& buffer) const;
  // The operator that the thread is in, if that has launched anything. Otherwise null.
  const OperatorCall* open_call(std::uint32_t tid) const {
    const auto thread = threads_.find(tid);
    return thread != threads_.end() && !thread->second.calls.empty() ? thread->second.calls.back().get()
                                                                     : nullptr;
  }

  // Names the first tensor that kspy could not read, by its operator or as a weight. Empty if there is none.
  const std::string& first_unreadable() const { return first_unreadable_; }

 private:
  struct Thread {
    std::vector<std::shared_ptr<OperatorCall>> calls;  // By depth. Null for those that have launched nothing.
    std::shared_ptr<TensorScope> scope;
    std::shared_ptr<const Operator> op;  // Of its last launch.
    bool has_unreadable_input = false;   // For its next launch.
    bool is_compiling = false;           // An operator has returned a fake tensor since the last launch.
  };
  struct Forward {
    std::int64_t first_node;
    std::string layer;
  };
  struct Name {
    std::string text;
    std::string owner;  // The path of the module that holds it, or all that share it. A gradient has none.
    std::uint64_t end, buffer_id, model, reading;
  };

  std::shared_ptr<OperatorCall> read_call(wire::Bytes inputs, std::string_view schema, Thread& thread);
  std::vector<SeenTensor> read_inputs(wire::Bytes bytes, Thread& thread);
  void note_unreadable(const Operator* op, std::size_t depth);
  std::vector<SeenTensor> read_outputs(wire::Bytes bytes, const wire::OutputsEvent& event);
  void note_made(std::span<const SeenTensor> outputs) const;
  void remember(std::span<const SeenTensor> tensors);
  const SeenTensor* last_seen(std::uint64_t address, const Buffer& buffer) const;
  bool may_be_workspace(std::uint64_t address, const Buffer& buffer) const;
  std::string layer_of(const wire::Sequence& node) const;
  const Name* name_at(ByteRange range, std::uint64_t buffer_id) const;
  const Name* name_of_pointer(const TensorScope& scope, std::uint64_t address, const Buffer& buffer) const;
  void name_operands(Gemm& gemm) const;
  std::optional<std::string_view> owner_of_weights(const Launch& launch) const;

  const BufferMap& buffers_;
  const TraceOptions& options_;
  std::unordered_map<std::uint32_t, Thread> threads_;
  std::unordered_map<std::uint64_t, std::deque<Forward>> forwards_;  // By PyTorch's number of the thread.
  RangeMap<std::shared_ptr<SeenTensor>> remembered_;
  RangeMap<Name> names_;
  RangeMap<std::uint64_t> cublas_workspaces_;                          // Each has the id of its buffer.
  std::unordered_map<std::uint64_t, std::uint64_t> reading_by_model_;  // The latest reading of its names.
  std::uint64_t readings_ = 0;
  std::string first_unreadable_;
};

}  // namespace kspy::collect
