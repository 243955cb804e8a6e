// Lets work that takes long show another thread that it is getting on, and is not stuck.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

namespace kspy::log {

struct Headway {
  std::atomic<std::uint64_t> pieces = 0;  // Of the GPU's memory, that were hashed, judged or stored.
  std::atomic<std::uint64_t> log_writes = 0;
  std::atomic<std::int64_t> writing_ns = 0;  // With the waits for other writers and for the reader.

  // Where the calling thread counts: in what observe() was given, for as long as its result lives.
  static Headway*& of_thread() {
    static Headway unobserved;
    thread_local Headway* headway = &unobserved;
    return headway;
  }
  [[nodiscard]] static auto observe(Headway& headway) {
    const auto restore = [](Headway* earlier) { of_thread() = earlier; };
    return std::unique_ptr<Headway, decltype(restore)>(std::exchange(of_thread(), &headway));
  }
};

}  // namespace kspy::log
