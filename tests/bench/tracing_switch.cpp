// Turns libkspy.so's hooks into plain jumps and back, within one process. A pause would not do: it
// stops the collector's work and leaves the library's. TRACING_SWITCH holds the offsets of the
// library's `hot.ring` and `phase`, which gpu_bench.py reads from its symbol table.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <utility>

extern "C" void switch_tracing() {
  static void* other_ring = nullptr;
  static std::uint8_t other_phase = 2;  // Phase::kOver
  std::size_t ring = 0;
  std::size_t phase = 0;
  std::istringstream(std::getenv("TRACING_SWITCH")) >> ring >> phase;
  Dl_info library{};
  dladdr(dlsym(RTLD_DEFAULT, "dlclose"), &library);
  auto* base = static_cast<std::uint8_t*>(library.dli_fbase);
  std::swap(*reinterpret_cast<void**>(base + ring), other_ring);
  std::swap(base[phase], other_phase);
}
