// Under --tensors, tells the collector the operator, the tensors and the layer of a thread's launches.
//
// Most operators launch nothing. So an operator's inputs are copied when it starts, and sent only with its
// first launch.
#pragma once

#include "shim/tensors/modules.h"
#include "shim/tensors/torch_abi.h"

namespace kspy::shim {

// Finds a RecordFunction among a thread's open ones. It is the innermost, unless they end out of order.
template <typename Open>
auto find_call(std::vector<Open>& open, const void* call) {
  if (!open.empty() && open.back().call == call) return std::prev(open.end());
  return std::ranges::find(open, call, &Open::call);
}

class ThreadTensors {
 public:
  // `call` is a RecordFunction.
  void enter(wire::RingWriter& ring, Words call, std::string_view name, std::span<const IValue> inputs);
  void leave(Words call);
  // Call before a launch's event.
  void send_scope(wire::RingWriter& ring);
  // Or this, so that a later launch is not taken for its operator's only one.
  void skip_scope() {
    if (!calls_.empty()) calls_.back().has_helpers = true;
  }

  // Whether a view that starts now can be the first sign of a module, or make the first node of its layer.
  bool needs_view(bool (*is_grad_enabled)()) const {
    if (is_within_operator()) return may_have_new_layer_ && is_grad_enabled();
    return node().thread == 0 || is_grad_enabled();
  }

  bool is_within_operator() const { return !calls_.empty() && calls_.back().is_within_operator; }

  // As of the last send_scope(). The layer is the node's, if there is one.
  wire::Sequence scope_node() const { return scope_node_; }
  const std::string& scope_layer() const { return layer_.path; }

  // Call for an operator that goes unobserved, so that its backward node does not get an earlier one's layer.
  void lose_forward();
  void note_allocation() { ++allocations_; }
  // Checkpointing starts one backward pass within another, which goes on changing the gradients.
  void end_backward() {
    if (node().thread == 0) layer_.end_backward();
  }
  void serve_backward() { serves_backward_ = true; }

 private:
  struct Call {
    Words call;
    std::size_t inputs_start;
    std::uint64_t allocations_before;
    wire::Sequence node;      // The backward node that it is, or is part of.
    bool is_within_operator;  // It has a schema, or a call around it has.
    bool is_recomputed;       // Checkpointing runs forward operators again within a backward node.
    bool is_memset_or_copy;   // It writes a tensor, and may launch no kernel.
    bool has_launched = false;
    bool has_helpers = false;  // An operator within it has launched a kernel, or written in place.
  };

  wire::Sequence node() const { return calls_.empty() ? wire::Sequence() : calls_.back().node; }
  void look_at_python(wire::RingWriter& ring, FunctionRef<bool> may_take_gil);
  void note_forward(wire::RingWriter& ring, std::int64_t sequence);
  void send_outputs(const Call& ended, std::size_t depth);

  std::vector<Call> calls_;
  WordScratch inputs_, outputs_;
  Scratch<char> schema_;
  Layer layer_;
  wire::Sequence scope_node_{};
  std::optional<std::string> forward_layer_;  // The last that a ForwardEvent has had.
  std::int64_t last_sequence_ = 0;
  std::uint64_t allocations_ = 0;
  bool may_have_new_layer_ = true;  // Since the last forward operator.
  bool serves_backward_ = false;
  bool is_in_python_ = false;  // A garbage collection that kspy has set off can run operators.
};

}  // namespace kspy::shim
