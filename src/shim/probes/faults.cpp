#include "shim/probes/faults.h"

#include <map>
#include <set>

#include "shim/origin/origin.h"
#include "shim/probes/context.h"
#include "wire/waits.h"

namespace kspy::shim {
namespace {

// The driver takes some tenths of a second to learn of a fault.
constexpr std::int64_t kLongestDelayOfEnd = kSecond;

struct FaultState {
  std::uint32_t connection = 0;
  std::set<CUcontext> reported;
  std::map<CUcontext, CUstream> idle_streams;
};

std::atomic<int> context_endings;
std::atomic<bool> is_asking_driver;
std::atomic<pid_t> pid_with_thread;

// A forked child has none of its parent's contexts.
FaultState& fault_state(const ColdSection& cold) {
  auto& state = cold.state<FaultState>();
  if (state.connection != connection_number()) state = {connection_number()};
  return state;
}

void send_fault(wire::RingWriter& ring, CUcontext context, std::string_view symbol, int status) {
  if (!fault_state(ColdSection()).reported.insert(context).second) return;
  const bool has_stack = ring.collector().records_stacks && !symbol.empty();
  ring.send(wire::EventKind::kFault, wire::FaultEvent{wire::read_ticks(ring.collector().tick_source),
                                                      has_stack ? send_stack(ring, false) : wire::kNoStack,
                                                      thread_id(), status, wire::FunctionName::of(symbol)});
}

void query_streams(wire::RingWriter& ring) {
  is_asking_driver = true;
  if (context_endings == 0 && has_driver()) {
    const std::map<CUcontext, CUstream> streams = fault_state(ColdSection()).idle_streams;
    for (const auto& [context, stream] : streams) {
      const InContext in_context(context);
      if (const CUresult status = driver().stream_query(stream); wire::is_fault(status))
        send_fault(ring, context, "", status);
    }
  }
  is_asking_driver = false;
}

void* answer_questions(void*) {
  pthread_setname_np(pthread_self(), "kspy-faults");
  const RelaxedCaptureMode relaxed;
  std::uint32_t answered = 0;
  while (wire::RingWriter* ring = connected_ring()) {
    const std::atomic<std::uint32_t>& questions = ring->pinned()->questions;
    futex_wait(questions, answered, 10 * kSecond);
    if (const std::uint32_t asked = questions; asked != std::exchange(answered, asked)) query_streams(*ring);
  }
  return nullptr;
}

// Only that thread calls the driver, since another may be stuck there with a lock, and this one must go on.
void await_marks(wire::RingWriter& ring, std::int64_t exit_status) {
  const auto is_in_doubt = [&] {
    const ColdSection cold;
    const FaultState& state = fault_state(cold);
    return context_endings == 0 && !state.idle_streams.empty() && state.reported.empty() &&
           !std::ranges::all_of(ring.pinned()->launch_marks, wire::is_free_mark);
  };
  if (!is_in_doubt()) return;
  ring.send(wire::EventKind::kClosing,
            wire::ClosingEvent{wire::read_ticks(ring.collector().tick_source), exit_status});
  for (const std::int64_t start = now_ns(); now_ns() - start < kLongestDelayOfEnd && is_in_doubt();) {
    ring.pinned()->ask_for_faults();
    sleep_for(5 * kMillisecond);
  }
}

void begin_ending(bool is_certain, std::int64_t exit_status = wire::ClosingEvent::kNoExit) {
  wire::RingWriter* ring = connected_ring();
  const KeepErrno keep_errno;
  if (is_certain && ring != nullptr && ring->collector().marks_progress) await_marks(*ring, exit_status);
  ++context_endings;
  for (const std::int64_t start = now_ns();
       ring != nullptr && is_asking_driver && now_ns() - start < kLongestDelayOfEnd;)
    sleep_for(kMillisecond / 10);
}

void begin_exit(int status, void* /*argument*/) {
  // A child of a raw clone has run no fork handler, and has no ring behind the pointer.
  if (getpid() == pid_with_thread) begin_ending(true, status & 0xFF);
}

}  // namespace

void report_fault(const char* symbol, int status) {
  const KeepErrno keep_errno;
  wire::RingWriter* ring = active_ring();
  if (ring == nullptr) return;
  CUcontext context = nullptr;
  if (has_driver()) driver().current_context(&context);
  send_fault(*ring, context, symbol, status);
}

void look_for_faults(CUcontext context, CUstream stream) {
  fault_state(ColdSection()).idle_streams[context] = stream;
  if (pid_with_thread.exchange(getpid()) == getpid()) return;
  // The program's signals must go to its own threads.
  const BlockSignals block;
  if (pthread_t thread{}; pthread_create(&thread, nullptr, answer_questions, nullptr) == 0)
    pthread_detach(thread);
  // This handler is registered after the driver's and the runtime's own, so it runs before them.
  on_exit(begin_exit, nullptr);
}

void forget_faults(CUcontext context) {
  const ColdSection cold;
  FaultState& state = fault_state(cold);
  // A thread with no context of its own may have reported this one's fault.
  for (CUcontext each : {context, CUcontext{}}) state.reported.erase(each);
  std::erase_if(state.idle_streams,
                [&](const auto& each) { return context == nullptr || each.first == context; });
}

ContextEnding::ContextEnding(bool is_certain) { begin_ending(is_certain); }

ContextEnding::~ContextEnding() { --context_endings; }

}  // namespace kspy::shim
