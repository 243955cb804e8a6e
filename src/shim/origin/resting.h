// While a small capture is far from its selection, ATen's operators rest: they are hidden from kspy's
// observer, which would cost most of what --tensors does. A launch that is selected all the same finds its
// operators on the native stack.
#pragma once

#include "shim/origin/dispatch.h"
#include "wire/watch.h"

namespace kspy::shim {

// Counts down to the rest. See wire::Order::observed_launches.
inline std::atomic<std::uint32_t> observed_launches = wire::kAllLaunches;

inline bool are_operators_resting() { return observed_launches.load(std::memory_order_relaxed) == 0; }

inline void count_unasked_launch() {
  std::uint32_t left = observed_launches.load(std::memory_order_relaxed);
  if (left != 0 && left != wire::kAllLaunches) observed_launches.compare_exchange_strong(left, left - 1);
}

// The program has begun something new, which may lead to a selected kernel.
inline void wake_operators() {
  std::uint32_t left = observed_launches.load(std::memory_order_relaxed);
  while (left < wire::kLaunchesAfterNews &&
         !observed_launches.compare_exchange_weak(left, wire::kLaunchesAfterNews)) {
  }
}

inline void take_observed_launches(std::uint32_t wanted) {
  if (wanted != 0 || observed_launches == wire::kAllLaunches) observed_launches = wanted;
}

// The function at::_ops::NAME::call of one operator.
struct AtenOperator {
  std::span<const std::byte> code;
  std::atomic<const char*> name = nullptr;  // As the observer was told. It does not rest before that.
  std::atomic<bool> has_selected_launch = false;
};

// The NAME in the symbol of such a function, with its overload. Empty for any other symbol.
std::string_view aten_name_in(std::string_view symbol);

// Without this call no operator rests.
void find_aten_operators(const LoadedObject& library);
// Null if no operator has that code.
AtenOperator* aten_operator_at(const void* address);

// What one thread has hidden.
struct HiddenCalls {
  bool may_be_open = false;
  // The latest step of the autograd engine, which may have ended. `node` is null if it was not hidden.
  Words node = nullptr;
  const void* step_frame = nullptr;
  const void* step_function = nullptr;
  const void* node_caller = nullptr;  // Within the function that has run that node, once it has.
  bool lacks_tensors = false;         // Of the latest launch that was looked at.
};

// For the observers of a call from `caller`, which have only kspy's. `op` is null unless it is ATen's.
// Returns whether it has taken care of the answer.
bool rest(StepCallbacks& answer, const void* caller, AtenOperator* op, bool is_view);

struct ThreadOrigin;

// Gives `whole` the thread's origin with its hidden operators. False if it is in none.
[[gnu::cold]] bool add_hidden_operators(ThreadOrigin& origin, ThreadOrigin& whole);

// Call for a selected launch. The operators that it is in never rest again.
void keep_observing_operators();

}  // namespace kspy::shim
