// Prefetches that survive optimisation. GCC takes a function that only calls __builtin_prefetch for one with
// no effect, and drops the calls to it. The empty `asm` is an effect.
#pragma once

namespace kspy::wire {

inline void prefetch_to_read(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

inline void prefetch_to_write(const void* address) {
  __builtin_prefetch(address, 1);
  asm volatile("");
}

// Only to the second level of the cache, so that much data does not crowd the program out of the first.
inline void prefetch_nearer(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

}  // namespace kspy::wire
