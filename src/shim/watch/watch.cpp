// Carries out the collector's orders around a watched call.
#include "shim/watch/watch.h"

#include <map>
#include <set>

#include "shim/link/connection.h"
#include "shim/link/startup.h"
#include "shim/origin/origin.h"
#include "shim/probes/context.h"
#include "shim/probes/scans.h"
#include "shim/watch/graph_parts.h"
#include "shim/watch/hash_pages.h"
#include "shim/watch/places.h"

// `kspy debug` has a breakpoint on the function, and reads the variable there.
#pragma GCC visibility push(default)
extern "C" {
const char* volatile kspy_debugger_symbol = nullptr;
[[gnu::noinline]] void kspy_debugger_stop() { asm volatile(""); }
}
#pragma GCC visibility pop

namespace kspy::shim {
namespace {

// The hashing kernel of one context. The hashes go straight to the host, so only its code is on the GPU.
struct Hasher {
  CUresult status = CUDA_ERROR_NOT_INITIALIZED;  // Of loading the kernel.
  CUfunction kernel = nullptr;
  std::uint64_t* hashes = nullptr;
};

// What kspy makes in each context in which it watches a call.
struct ContextTools {
  unsigned long long context_id = 0;  // A context can end unseen, and another get its handle.
  // A copy to pageable memory blocks with no limit, and on a stream of the program's, another thread's kernel
  // could get ahead of it. Null if the context cannot have this stream.
  CUstream reading_stream = nullptr;
  CUevent event = nullptr;  // Made with that stream. See Watch::get_ready.
  Hasher hasher;
};
using ToolsByContext = std::map<CUcontext, ContextTools>;

void load(Hasher& hasher) {
  // A failed attempt keeps its kernel, so that the next one does not load another.
  if (hasher.kernel == nullptr)
    hasher.status = load_kernels(kHashPages, {{&hasher.kernel, "kspy_hash_pages"}});
  if (hasher.kernel != nullptr) hasher.status = driver().allocate_host(&hasher.hashes, wire::kBulkBytes);
}

// Makes the current context's tools on first use. That takes locks and can wait for the GPU, so it must come
// before a conversation.
ContextTools find_tools(bool needs_hasher) {
  CUcontext context = current_context();
  unsigned long long context_id = 0;
  if (context != nullptr) driver().context_id(context, &context_id);
  ContextTools tools = ColdSection().state<ToolsByContext>()[context];
  if (tools.context_id != context_id) tools = {context_id};
  const bool lacks_stream = context != nullptr && tools.reading_stream == nullptr;
  const bool lacks_hasher = needs_hasher && tools.hasher.status != CUDA_SUCCESS;
  if (lacks_stream && driver().create_stream(&tools.reading_stream, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS)
    tools.reading_stream = nullptr;
  if (lacks_stream && tools.reading_stream != nullptr) driver().create_event(&tools.event, CU_EVENT_DEFAULT);
  if (lacks_hasher) load(tools.hasher);
  if (lacks_stream || lacks_hasher) ColdSection().state<ToolsByContext>()[context] = tools;
  return tools;
}

// Queues the work on `stream`, and sets `answer` to where its result will be.
CUresult start_hashing(const Hasher& hasher, wire::Bytes ranges, CUstream stream, wire::Bytes& answer) {
  if (hasher.status != CUDA_SUCCESS) return hasher.status;
  std::uint64_t words = 0;
  while (std::optional<ByteRange> range = wire::take<ByteRange>(ranges)) {
    const std::uint64_t pages = wire::pages_in(range->size);
    if (pages == 0 || (words + 1 + pages) * sizeof words > wire::kBulkBytes) return CUDA_ERROR_INVALID_VALUE;
    const bool can_read = is_readable(range->address) && is_readable(range->address + range->size - 1);
    hasher.hashes[words++] = can_read ? 1 : 0;
    std::uint64_t* hashes = hasher.hashes + std::exchange(words, words + pages);
    if (!can_read) continue;
    std::array<void*, 3> params = {&range->address, &range->size, &hashes};
    const OwnWork own_work;
    const CUresult result = driver().launch(hasher.kernel, static_cast<unsigned>(pages), 1, 1, kHashThreads,
                                            1, 1, 0, stream, params.data(), nullptr);
    if (result != CUDA_SUCCESS) return result;
  }
  answer = std::as_bytes(std::span(hasher.hashes, words));
  return CUDA_SUCCESS;
}

CUresult inspect_function(const void* handle, wire::Bytes names, std::byte* answer) {
  void* module = nullptr;
  CUresult result = driver().function.owner(&module, handle);
  if (result != CUDA_SUCCESS && driver().kernel_function(&handle, handle) == CUDA_SUCCESS)
    result = driver().function.owner(&module, handle);
  if (result != CUDA_SUCCESS) return result;

  auto* attributes = new (answer) wire::FunctionAttributes();
  for (std::size_t index = 0; index < attributes->size(); ++index)
    driver().function_attribute(&(*attributes)[index], static_cast<int>(index), handle);
  auto* place = reinterpret_cast<ByteRange*>(attributes + 1);
  for (auto end = names.begin(); (end = std::ranges::find(names, std::byte{0})) != names.end();
       names = {end + 1, names.end()}, ++place) {
    if (driver().module_variable(&place->address, &place->size, module,
                                 reinterpret_cast<const char*>(names.data())) != CUDA_SUCCESS)
      *place = {};
  }
  return CUDA_SUCCESS;
}

wire::Location locate(std::uint64_t address) {
  return {static_cast<std::uint8_t>(is_readable(address)), static_cast<std::uint8_t>(is_managed(address))};
}

// A stream that has outlasted one wait is not waited for again until it is seen idle.
using StreamKey = std::tuple<CUstream, CUcontext, std::uint32_t>;
using StuckStreams = std::set<StreamKey>;

// The default streams' handles mean another stream in each context, or in each thread.
StreamKey key_of(CUstream stream) {
  return {stream, current_context(), stream == CU_STREAM_PER_THREAD ? thread_id() : 0};
}

// Polls, because cuStreamSynchronize has no time limit.
std::int32_t poll_stream(CUstream stream, std::int64_t limit_ns) {
  constexpr std::int64_t kSpinFor = kMillisecond;
  for (const std::int64_t start = now_ns();;) {
    if (const CUresult state = driver().stream_query(stream); state != CUDA_ERROR_NOT_READY) return state;
    const std::int64_t waited = now_ns() - start;
    if (waited >= limit_ns) return wire::kWaitTimedOut;
    if (waited > kSpinFor) sleep_for(kMillisecond / 10);
  }
}

std::int32_t wait_for_stream(CUstream stream) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult known = driver().capture_status(stream, &capture);
  if (known == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    return wire::kStreamIsCapturing;
  }
  if (known != CUDA_SUCCESS) return known;
  const StreamKey key = key_of(stream);
  const bool was_stuck = ColdSection().state<StuckStreams>().erase(key) > 0;
  const std::int32_t status = poll_stream(stream, was_stuck ? 0 : wire::stream_wait_limit(startup.patience));
  if (status == wire::kWaitTimedOut) ColdSection().state<StuckStreams>().insert(key);
  return status;
}

// Only graphs that were made under --hash or --capture have one.
struct WatchedGraph {
  const void* handle;
  std::atomic<bool> is_never_watched = false;
  std::atomic<CUcontext> context = nullptr;  // In which parts can stand for it, if in any.
  std::atomic<std::uint64_t> kernels = 0;
};
constinit HandleMap<WatchedGraph> watched_graphs;

// The threads that may hold the turn. Others' launches must not slip into a selected launch's step.
std::atomic<int> threads_in_watch;
constinit thread_local CUcontext prepared_context = nullptr;

// Whether an earlier answer holds for this launch, or for this replay of that many kernels.
bool is_excused(wire::RingWriter& ring, std::uint64_t position, std::uint64_t kernels,
                const std::atomic<bool>& is_never_watched, bool has_place) {
  return is_never_watched || position + kernels * wire::kCellBytes <= ring.unwatched_until() ||
         (has_place && (thread_origin().is_in_ruled_out_layer || is_in_ruled_out_ranges()));
}

class Watch {
 public:
  Watch(wire::RingWriter& ring, std::uint64_t position, CUstream stream)
      // A GEMM's turn would only repeat those of its kernels.
      : ring_(ring),
        position_(position),
        stream_(stream),
        turn_(position != wire::kWatchedGemm ? &ring : nullptr) {}

  std::int32_t around(FunctionRef<std::int32_t> real, const Watched& watched) {
    graph_ = watched.graph != nullptr ? watched_graphs.find(watched.graph) : nullptr;
    wire::Action action = begin(graph_ != nullptr ? &graph_->is_never_watched : watched.is_never_watched);
    while (action == wire::Action::kRunPart) action = run_part();
    if (action != wire::Action::kFollow) turn_.end();
    const std::int32_t result = turn_.blocking([&] {
      if (parts_.has_begun()) return std::int32_t{parts_.launch_rest(stream_)};
      return scan_job_ == wire::kNoScanJob
                 ? real()
                 : scan_around(ring_, position_, scan_job_, stream_, watched.graph, real);
    });
    if (action == wire::Action::kFollow) step(wire::Moment::kEnd, result);
    return result;
  }

  // The scans may be queued behind a kernel that waits for this very thread, so in the end they are revoked.
  void await_scans(std::uint64_t ordering_stream) {
    constexpr std::int64_t kPatience = 2 * kSecond, kLongestScan = 50 * kMillisecond;
    turn_.end();
    for (const std::int64_t start = now_ns(); now_ns() - start < kPatience; sleep_for(kMillisecond / 10)) {
      if (converse(wire::Moment::kFree, 0, ordering_stream) != wire::Action::kWait) return;
    }
    const RelaxedCaptureMode relaxed;
    converse(wire::Moment::kFree, wire::kWaitTimedOut, ordering_stream);
    sleep_for(kLongestScan);
  }

 private:
  // Loading code waits for all of a context's kernels, and one of those may be waiting for the selected
  // launch. So the hasher is loaded before the first.
  void prepare_context() {
    if (ring_.unwatched_until() == wire::kForGood || prepared_context == current_context()) return;
    prepared_context = current_context();
    const KeepErrno keep_errno;
    const RelaxedCaptureMode relaxed;
    turn_.blocking([] { return find_tools(true).hasher.status; });
  }

  // Asks the collector, unless an earlier answer holds for this call too.
  wire::Action begin(std::atomic<bool>* is_never_watched) {
    const bool is_launch = is_never_watched != nullptr;
    const std::uint64_t kernels = graph_ != nullptr ? graph_->kernels.load() : 1;
    if (is_launch && turn_.is_held()) prepare_context();
    const bool has_place = is_launch && graph_ == nullptr && turn_.is_held();
    if (is_launch && is_excused(ring_, position_, kernels, *is_never_watched, has_place))
      return count_unasked_launch(), wire::Action::kProceed;
    const wire::Action action = step(wire::Moment::kBegin, turn_.was_refused() ? wire::kNoTurn : 0);
    if (ring_.unwatched_until() == wire::kForGood) stop_observing_operators();
    if (action == wire::Action::kNeverAsk && is_launch) *is_never_watched = true;
    if (action == wire::Action::kNeverAskInLayer && has_place) rule_out_layer();
    if (action == wire::Action::kNeverAskInRanges && has_place) rule_out_ranges();
    if (action == wire::Action::kFollow && has_place) keep_observing_operators();
    return action;
  }

  wire::Action run_part() {
    const KeepErrno keep_errno;
    const RelaxedCaptureMode relaxed;
    return converse(wire::Moment::kBetweenParts, turn_.blocking([&] {
      if (graph_ == nullptr || graph_->context == nullptr || graph_->context != current_context())
        return wire::kNotSplit;
      const std::int32_t status = parts_.launch_next(stream_);
      return status != CUDA_SUCCESS ? status : wait_for_stream(stream_);
    }));
  }

  // Does everything that is forbidden while an order is being served: see Lock::kConversation.
  std::int32_t get_ready(bool is_before) {
    if (const std::int32_t status = wait_for_stream(stream_); status != CUDA_SUCCESS) return status;
    tools_ = find_tools(turn_.is_held());
    // The call will wait for earlier work on the legacy stream, but a query of an idle stream does not. An
    // event takes on that wait, or the reading stream could overtake the work. It must be one that keeps the
    // time, since the driver queues nothing for another.
    if (!is_before || driver().record_event(tools_.event, stream_) != CUDA_SUCCESS) return CUDA_SUCCESS;
    return wait_for_stream(stream_);
  }

  std::int32_t serve(const wire::Order& order, wire::Bytes details) {
    if (order.action == wire::Action::kAddNode) {
      parts_.add(details);
      return CUDA_SUCCESS;
    }
    if (order.action == wire::Action::kInspect)
      return inspect_function(reinterpret_cast<const void*>(order.address), details, ring_.bulk());
    if (order.action == wire::Action::kLocate) {
      new (ring_.bulk()) wire::Location(locate(order.address));
      return CUDA_SUCCESS;
    }
    if (order.action == wire::Action::kRevoke) {
      CUstream stream = nullptr;
      const CUresult started = start_revoking(ring_, order.address, stream);
      return started == CUDA_SUCCESS && stream != nullptr ? poll_stream(stream, kSecond) : started;
    }
    wire::Bytes hashes;
    const bool is_hash = order.action == wire::Action::kHash;
    CUstream stream = is_hash || tools_.reading_stream == nullptr ? stream_ : tools_.reading_stream;
    const CUresult started =
        is_hash ? start_hashing(tools_.hasher, details, stream, hashes)
                : driver().copy(ring_.bulk(), order.address, std::min(order.size, wire::kBulkBytes), stream);
    const std::int32_t status = poll_stream(stream, wire::kWaitLimit);
    std::ranges::copy(hashes, ring_.bulk());
    return started != CUDA_SUCCESS ? started : status;
  }

  wire::Action converse(wire::Moment moment, std::int32_t status,
                        std::uint64_t stream = wire::kUnknownStream) {
    const OrderedLock conversation(Lock::kConversation);
    std::uint32_t request = ring_.new_request();
    ring_.send_small(wire::EventKind::kWatch,
                     wire::WatchEvent{position_, request, thread_id(), status, moment, stream});
    for (;; request = ring_.new_request()) {
      wire::Bytes reply = ring_.await_reply(request).value_or(wire::Bytes());
      const wire::Order order = wire::take<wire::Order>(reply).value_or(wire::Order());
      if (order.scan_job != wire::kNoScanJob) scan_job_ = order.scan_job;
      if (order.unwatched_until != 0) ring_.unwatched_until() = order.unwatched_until;
      if (moment == wire::Moment::kBegin && position_ < wire::kWatchedTransfer)
        take_observed_launches(order.observed_launches);
      if (order.action == wire::Action::kStopDebugger) {
        kspy_debugger_symbol = reinterpret_cast<const char*>(reply.data());
        kspy_debugger_stop();
        return wire::Action::kWait;
      }
      if (order.action < wire::Action::kRead) return order.action;
      ring_.report_served(request, serve(order, reply));
    }
  }

  // The wait is outside the conversation: the stream may be waiting for another thread's launch.
  wire::Action step(wire::Moment moment, std::int32_t status) {
    const KeepErrno keep_errno;
    const wire::Action action = converse(moment, status);
    if (action != wire::Action::kWait) return action;
    const RelaxedCaptureMode relaxed;
    const bool is_before = moment == wire::Moment::kBegin;
    return converse(is_before ? wire::Moment::kReadyBefore : wire::Moment::kReadyAfter,
                    turn_.blocking([&] { return get_ready(is_before); }));
  }

  wire::RingWriter& ring_;
  std::uint64_t position_;
  CUstream stream_;
  Turn turn_;
  ContextTools tools_;
  WatchedGraph* graph_ = nullptr;
  GraphParts parts_;
  std::uint32_t scan_job_ = wire::kNoScanJob;
};

}  // namespace

[[gnu::hot]] std::int32_t watch_call(wire::RingWriter& ring, std::uint64_t position, CUstream stream,
                                     const Watched& watched, FunctionRef<std::int32_t> real) {
  const bool is_plain_launch = watched.graph == nullptr && watched.is_never_watched != nullptr;
  if (is_plain_launch && ring.collector().records_python_stacks && threads_in_watch == 0 &&
      is_excused(ring, position, 1, *watched.is_never_watched, true) &&
      (ring.unwatched_until() == wire::kForGood || prepared_context == current_context()))
    return count_unasked_launch(), real();
  ++threads_in_watch;
  const std::int32_t result = Watch(ring, position, stream).around(real, watched);
  --threads_in_watch;
  return result;
}

void await_scans_of_freed(std::optional<CUstream> stream) {
  wire::RingWriter* ring = active_ring();
  if (ring == nullptr || !ring->collector().scans_launches) return;
  const KeepErrno keep_errno;
  driver();
  Watch(*ring, wire::kWatchedTransfer, nullptr)
      .await_scans(stream ? describe_call(*ring, wire::Api::kCuLaunchKernel, *stream).stream
                          : wire::kUnknownStream);
}

void note_new_graph(const wire::RingWriter& ring, CUgraphExec graph, std::uint64_t kernels,
                    bool needs_own_launch) {
  if (!ring.collector().takes_turns) return;
  WatchedGraph& watched = watched_graphs.find_or_add(ColdSection(), graph);
  watched.is_never_watched = false;
  watched.context = needs_own_launch ? nullptr : current_context();
  watched.kernels = kernels;
}

void note_changed_graph(CUgraphExec graph) {
  if (WatchedGraph* watched = watched_graphs.find(graph)) watched->is_never_watched = false;
}

void forget_watched_context(CUcontext context) { ColdSection().state<ToolsByContext>().erase(context); }

}  // namespace kspy::shim
