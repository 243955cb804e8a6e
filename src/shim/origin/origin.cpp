// Keeps each thread's origin, and sends it.
#include "shim/origin/origin.h"

#include "shim/origin/dispatch.h"
#include "shim/state/driver.h"
#include "shim/watch/places.h"

namespace kspy::shim {
namespace {

constinit thread_local ThreadOrigin* own_origin = nullptr;

// A thread that ends inside a range, or after backward has thrown, must not be thought to be there still.
void forget_thread(void* origin) {
  delete static_cast<ThreadOrigin*>(origin);
  own_origin = nullptr;
  if (wire::RingWriter* ring = connected_ring())
    ring->send_small(wire::EventKind::kOrigin,
                     wire::OriginEvent{.tid = thread_id(), .occasion = wire::Occasion::kThreadEnds});
}

[[gnu::noinline]] ThreadOrigin& make_thread_origin() {
  static const pthread_key_t key = make_thread_key(forget_thread);
  const KeepErrno keep_errno;
  own_origin = new ThreadOrigin();
  pthread_setspecific(key, own_origin);
  return *own_origin;
}

[[gnu::hot]] void send_origin_event(wire::RingWriter& ring, ThreadOrigin& origin, wire::Occasion occasion) {
  // A wide name's last character may pass its limit, and each text has its NUL.
  constexpr std::size_t kMaxRangeBytes = wire::kMaxDomainBytes + wire::kMaxRangeNameBytes + 8;
  static_assert(sizeof(wire::OriginEvent) + 2 * wire::kMaxRanges * kMaxRangeBytes +
                    wire::kMaxOperatorNameBytes + wire::kMaxShapeWords * sizeof(std::int64_t) <=
                wire::kMaxEventBytes);

  origin.pushed_ranges.clear();
  for (const NvtxRange& range : origin.ranges) origin.pushed_ranges += range.text;
  const bool has_shapes = !origin.operators.empty() && origin.operators.back().has_shapes;
  const std::span shapes =
      origin.shapes.from(has_shapes ? origin.operators.back().shapes_start : origin.shapes.size());
  const wire::OriginEvent event{origin.stack,
                                thread_id(),
                                occasion,
                                static_cast<std::uint8_t>(has_shapes),
                                static_cast<std::uint16_t>(shapes.size()),
                                static_cast<std::uint16_t>(origin.started_ranges.size()),
                                static_cast<std::uint16_t>(origin.pushed_ranges.size()),
                                static_cast<std::uint16_t>(origin.operator_names.size())};
  ring.send(wire::EventKind::kOrigin, event, shapes, origin.started_ranges, origin.pushed_ranges,
            origin.operator_names);
  if (!origin.ranges.empty() && ring.collector().records_operators) send_xla_scope(ring, origin.ranges);
}

bool is_selection_over(wire::RingWriter& ring) { return ring.unwatched_until() == wire::kForGood; }

// Whether the thread's next launch can do without its stack and its tensors.
bool is_left_out(wire::RingWriter& ring, const std::atomic<bool>* is_never_watched) {
  constexpr std::uint64_t kRoomOfOtherEvents = std::uint64_t{1} << 16;
  if (is_selection_over(ring)) return true;
  return are_operators_resting() && is_never_watched != nullptr &&
         (*is_never_watched || ring.head() + kRoomOfOtherEvents < ring.unwatched_until());
}

std::uint64_t send_wanted_stack(wire::RingWriter& ring, const ThreadOrigin& origin) {
  if (ring.collector().records_stacks) return send_stack(ring, origin.runs_backward);
  // XLA knows only the call that compiled its module.
  const bool is_wanted = ring.collector().records_python_stacks ||
                         (ring.collector().records_tensors && is_in_xla(origin.ranges));
  return is_wanted ? send_stack(ring, true) : wire::kNoStack;
}

[[gnu::hot]] void send_if_changed(wire::RingWriter& ring, ThreadOrigin& origin, wire::Occasion occasion,
                                  bool wants_stack) {
  const KeepErrno keep_errno;
  update_started_ranges(origin);
  const std::uint64_t stack = wants_stack ? send_wanted_stack(ring, origin) : wire::kNoStack;
  if (!origin.has_changed && stack == origin.stack && origin.connection == connection_number()) return;
  origin.has_changed = false;
  origin.stack = stack;
  origin.connection = connection_number();
  send_origin_event(ring, origin, occasion);
}

// For a launch that may be selected, in the place of the origin that has just been sent.
[[gnu::cold]] void send_hidden_operators(wire::RingWriter& ring, ThreadOrigin& origin,
                                         wire::Occasion occasion) {
  constexpr std::uint64_t kRoomOfLaunch = 8192;
  if (ring.head() + kRoomOfLaunch < ring.unwatched_until()) return;
  ThreadOrigin whole;
  if (!add_hidden_operators(origin, whole)) return;
  send_origin_event(ring, whole, occasion);
  origin.has_changed = true;
}

// A small capture wants Python's stack only for its own launches.
bool is_ruled_out(const wire::RingWriter& ring, const ThreadOrigin& origin,
                  const std::atomic<bool>* is_never_watched) {
  return ring.collector().records_python_stacks && !ring.collector().records_stacks &&
         is_never_watched != nullptr && (*is_never_watched || origin.is_in_ruled_out_layer);
}

void report_backward(wire::Occasion occasion) {
  // This must not connect, because the backward pass may run on the CPU.
  wire::RingWriter* ring = has_origins() ? connected_ring() : nullptr;
  // Checkpointing starts one backward pass within another.
  if (ring == nullptr || thread_origin().runs_backward) return;
  thread_origin().has_changed = true;
  send_if_changed(*ring, thread_origin(), occasion, !is_selection_over(*ring));
  ++backward_changes;
}

}  // namespace

ThreadOrigin& thread_origin() { return own_origin != nullptr ? *own_origin : make_thread_origin(); }

[[gnu::hot]] void send_origin(wire::RingWriter& ring, const std::atomic<bool>* is_never_watched) {
  ThreadOrigin& origin = thread_origin();
  const bool is_wanted = !is_left_out(ring, is_never_watched);
  const wire::Occasion occasion =
      origin.runs_backward ? wire::Occasion::kBackwardLaunch : wire::Occasion::kLaunch;
  if (ring.collector().records_tensors)
    is_wanted ? origin.tensors.send_scope(ring) : origin.tensors.skip_scope();
  origin.is_in_ruled_out_layer = ring.collector().selects_layers && is_in_ruled_out_layer();
  send_if_changed(ring, origin, occasion, is_wanted && !is_ruled_out(ring, origin, is_never_watched));
  if (origin.hidden.may_be_open && is_wanted) send_hidden_operators(ring, origin, occasion);
  if (origin.operators.empty()) return;
  // An operator's events take more of the ring than the launch's own prefetch covers.
  constexpr std::size_t kOperatorBytes = 1536;
  ring.prefetch_next(kOperatorBytes);
  if (origin.operators.back().should_not_launch) observe_all_but_views();
}

void report_if_captured(wire::RingWriter& ring, CUstream stream) {
  const KeepErrno keep_errno;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUgraphNode* latest = nullptr;
  const void* edges = nullptr;
  std::size_t count = 0;
  driver().capture_info(stream, &status, nullptr, nullptr, &latest, &edges, &count);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  wake_operators();  // Any replay of the node may be selected.
  if (count == 1)
    ring.send_small(wire::EventKind::kGraphCapture, wire::GraphCaptureEvent{number_of(*latest), thread_id()});
}

void note_new_node(Succeeded call, CUgraphNode* node) {
  if (own_origin == nullptr || !is_in_xla(own_origin->ranges)) return;
  send_if_changed(call.ring, *own_origin, wire::Occasion::kLaunch, !is_selection_over(call.ring));
  call.ring.send_small(wire::EventKind::kXlaNode, wire::XlaNodeEvent{number_of(*node), thread_id()});
}

void* await_backward(RealOf<void*> real) {
  report_backward(wire::Occasion::kBackwardBegins);
  void* gradients = real();
  report_backward(wire::Occasion::kBackwardEnds);
  if (torch.has_values) thread_origin().tensors.end_backward();
  return gradients;
}

void run_backward(RealOf<void> real) {
  thread_origin().runs_backward = true;
  thread_origin().tensors.serve_backward();
  real();
}

}  // namespace kspy::shim
