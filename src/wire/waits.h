// The events that say where the host waits for the GPU, what orders the GPU's work, and that the GPU has
// failed.
#pragma once

#include "wire/events.h"

namespace kspy::wire {

// A function of the driver or the runtime, or an operator, padded with NULs.
struct FunctionName {
  std::array<char, 40> letters{};

  // Leaves out a suffix such as _v2 or _ptsz.
  static FunctionName of(std::string_view symbol) {
    FunctionName name;
    symbol.remove_prefix(std::min(symbol.find_first_not_of('_'), symbol.size()));
    symbol.substr(0, symbol.find('_')).copy(name.letters.data(), name.letters.size());
    return name;
  }

  std::string_view text() const { return {letters.data(), strnlen(letters.data(), letters.size())}; }
};

enum class Awaited : std::uint8_t {
  kStream,
  kEvent,
  kContext,
  kTransfer,  // A copy or a memset, which may wait for its stream.
  kFree,      // Which may wait for all streams.
};

// The thread is about to make a call that can wait for the GPU. Only sent under `records_waits`.
struct WaitEvent {
  Call call;             // It has a stream for kStream and kTransfer.
  std::uint64_t handle;  // The event, the context or the address.
  std::uint64_t stack;
  FunctionName function;
  Awaited awaited;
  FunctionName op{};  // The outermost of ATen's operators that the thread is in.
};

struct WaitEndEvent {
  std::uint64_t ticks;
  std::uint32_t tid;
  std::int32_t status;
};

enum class OrderCall : std::uint8_t {
  kRecordEvent,  // Without a stream, for a whole context.
  kWaitEvent,    // Likewise.
  kWaitUnseen,   // The stream waits for a value in memory, or for a semaphore.
  kSignal,       // The stream tells the host or the GPU how far it is, in some way that is no event.
  kStreamIdle,   // A query has succeeded. Without a stream, a context has ended.
  kEventDone,
  kAllocate,  // In stream order.
  kFree,
  kHostUse,  // An operator runs on the CPU. Its tensors follow as in wire/tensors.h, the written ones first.
};

// A call that orders work, and does not wait. Only sent under `records_order`, and never in a graph capture.
struct OrderEvent {
  Call call;
  std::uint64_t handle;  // The event, the address, or for kHostUse the words of written tensors.
  std::uint64_t stack;   // Only for kFree and kHostUse.
  FunctionName function;
  OrderCall order;
};

// What a node of a graph that is being instantiated depends on. Each comes after all of those.
struct EdgesEvent {
  std::uint64_t graph;
  std::uint64_t node;
  std::uint32_t count;
  std::uint8_t waits_outside;  // For an event, a value or a semaphore.
  std::uint8_t signals_outside;
};

// A call has returned the error of a kernel. Sent once for each context.
struct FaultEvent {
  std::uint64_t ticks;
  std::uint64_t stack;
  std::uint32_t tid;
  std::int32_t status;
  FunctionName function;  // Empty if the call was kspy's own.
};

// Follows a marked launch on a stream that is new to its thread.
struct StreamEvent {
  std::uint64_t stream;
  std::uint64_t context;
};

// The program has begun to exit or to end a context, and marked launches have not ended.
struct ClosingEvent {
  static constexpr std::int64_t kNoExit = -1;

  std::uint64_t ticks;
  std::int64_t exit_status;
};

}  // namespace kspy::wire
