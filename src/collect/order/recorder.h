// Makes the `work` and `sync` records of --check, in the order of the ring, whatever the filters select.
#pragma once

#include <deque>

#include "collect/graphs.h"
#include "collect/order/branches.h"
#include "collect/order/uses.h"
#include "wire/ring_reader.h"

namespace kspy::collect {

struct TraceState;

class OrderRecorder {
 public:
  explicit OrderRecorder(TraceState& trace) : trace_(trace) {}

  // One that has returned, outside a graph.
  void on_launch(const Launch& launch);
  void on_transfer(const BoundTransfer& transfer, const wire::Call& call);
  // kWait, kWaitEnd and kOrder.
  void on_event(const wire::Event& event);
  void on_edges(const wire::EdgesEvent& node, std::span<const std::uint64_t> dependencies) {
    staged_[node.graph].add(node, dependencies);
  }
  // Has the buffers apply the event.
  void change_memory(const wire::MemoryEvent& event);
  void on_graph(const wire::GraphEvent& event);

  // Around the nodes of a replay. `launch` is the node's as the replay makes it, or null for a copy.
  void begin_replay(const wire::GraphLaunchEvent& replay, const GraphPlace& place);
  void on_node(const GraphNode& node, const Launch* launch);
  void end_replay();

  // Passes on what no longer waits for its operator's outputs, or has waited since before then.
  void release(std::int64_t waited_since_us = INT64_MIN);

 private:
  struct GraphOrder {
    Branches branches;
    std::unordered_map<const GraphNode*, Uses> uses;  // With the buffers that they were captured with.
  };
  struct Replay {
    wire::Call call{};
    GraphPlace place;
    GraphOrder* order = nullptr;  // Null outside a replay.
    std::shared_ptr<Stack> stack;
  };
  // Those that a thread has made within one of ATen's operators, since its last launch.
  struct EarlyCopies {
    std::shared_ptr<Stack> stack;
    std::uint64_t stream = 0;  // kUnknownStream if there are several.
  };
  struct Waiting {
    std::shared_ptr<const OperatorCall> call;
    std::int64_t since_us;
    std::function<void()> write;
  };

  // Calls `write` with the arguments once `call` has returned, and all that came earlier has been written.
  template <typename... Arguments>
  void post(const std::shared_ptr<OperatorCall>& call, void (OrderRecorder::*write)(const Arguments&...),
            const std::type_identity_t<Arguments>&... arguments);
  void post_sync(const wire::WaitEvent& call, std::string_view action,
                 std::optional<std::uint64_t> wait_ns = {});
  void read_code(const Launch& launch);
  void note_first_stream(const Launch& launch);
  void note_early_copy(const wire::WaitEvent& copy);
  std::vector<BoundUse> uses_of_copy(const BoundTransfer& transfer, const wire::Call& call) const;
  void on_wait_end(const wire::WaitEndEvent& event);
  void post_host_work(const wire::WaitEvent& call, std::vector<BoundUse> uses);
  void on_host_operator(const wire::OrderEvent& event, wire::Bytes tensors);
  void on_order(const wire::OrderEvent& event);

  wire::WaitEvent call_of_replay() const;
  std::uint64_t nanoseconds_between(std::uint64_t first_ticks, std::uint64_t last_ticks) const;

  const StackDefinition& define(const std::shared_ptr<Stack>& stack, const Launch* launch = nullptr);
  std::optional<record::Site> site_of(const std::shared_ptr<Stack>& stack);
  void add_uses(record::Work& work, std::vector<BoundUse> uses);
  void fill(record::Ordered& record, const wire::Call& call, const std::shared_ptr<Stack>& stack,
            const Launch* launch = nullptr);
  void write_launch(const Launch& launch);
  void write_work(const record::Work& work, const Launch& launch);
  template <typename Record>
  void write_call(const Record& given, const wire::WaitEvent& call, const std::shared_ptr<Stack>& stack);

  TraceState& trace_;
  std::deque<Waiting> queue_;
  std::unordered_map<std::uint32_t, wire::WaitEvent> waits_;  // These two by thread.
  std::unordered_map<std::uint32_t, EarlyCopies> early_copies_;
  std::unordered_map<std::uint64_t, Branches> staged_;  // These two by executable graph.
  std::unordered_map<std::uint64_t, GraphOrder> graphs_;
  Replay replay_;
  std::set<std::int16_t> devices_;
  std::uint64_t serial_ = 0;
};

}  // namespace kspy::collect
