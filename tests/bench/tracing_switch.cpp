// Turns libkspy.so's hooks into plain jumps and back, within one process. A pause would not do: it
// stops the collector's work and leaves the library's. TRACING_SWITCH holds the offsets of four of the
// library's variables, which gpu_bench.py reads from its symbol table.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "shim/timing/cupti.h"

namespace {

// In the order of TRACING_SWITCH.
enum Variable : std::uint8_t { kRing, kPhase, kSubscriber, kCuptiLibrary };

template <typename T>
T& variable(Variable which) {
  std::istringstream offsets(std::getenv("TRACING_SWITCH"));
  std::size_t offset = 0;
  for (int index = 0; index <= which; ++index) offsets >> offset;
  Dl_info library{};
  dladdr(dlsym(RTLD_DEFAULT, "dlclose"), &library);
  return *reinterpret_cast<T*>(static_cast<std::uint8_t*>(library.dli_fbase) + offset);
}

}  // namespace

extern "C" void switch_tracing() {
  static void* other_ring = nullptr;
  static std::uint8_t other_phase = 2;  // Phase::kOver
  std::swap(variable<void*>(kRing), other_ring);
  std::swap(variable<std::uint8_t>(kPhase), other_phase);
}

// Those by which --time learns each launch's correlation id.
extern "C" void switch_callbacks(std::uint32_t enable) {
  namespace cupti = kspy::shim::cupti;
  const auto enable_callback = variable<cupti::Library>(kCuptiLibrary).enable_callback;
  void* subscriber = variable<void*>(kSubscriber);
  for (const std::uint32_t call : cupti::kLaunchCalls) {
    if (enable_callback(enable, subscriber, cupti::kDriverDomain, call) != 0) std::abort();
  }
}
