// Small tools for code that runs inside someone else's program.
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <sys/uio.h>

#include <cerrno>
#include <csignal>
#include <string>
#include <vector>

#include "wire/ring_writer.h"

namespace kspy::shim {

// The base of each class that does something for as long as it lives.
struct Scoped {
  Scoped() = default;
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
};

class KeepErrno : Scoped {
 public:
  ~KeepErrno() { errno = saved_; }

 private:
  int saved_ = errno;
};

class DeferCancellation : Scoped {
 public:
  DeferCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  ~DeferCancellation() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

class BlockSignals : Scoped {
 public:
  BlockSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// Refers to a lambda that outlives it. Unlike std::function, it never allocates.
template <typename Result, typename... Arguments>
class FunctionRef {
 public:
  template <typename Lambda>
  FunctionRef(const Lambda& lambda)
      : lambda_(&lambda), call_([](const void* erased, Arguments... arguments) -> Result {
          return (*static_cast<const Lambda*>(erased))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(lambda_, arguments...); }

 private:
  const void* lambda_;
  Result (*call_)(const void*, Arguments...);
};

// What a null stream stands for in each form of a call.
enum DefaultStream : std::uint8_t { kLegacy, kPerThread };

inline CUstream explicit_stream(CUstream stream, DefaultStream null_means) {
  return stream == nullptr && null_means == kPerThread ? CU_STREAM_PER_THREAD : stream;
}

// These three are first parameters of handlers: see hook_table.h.
struct Before {};

struct Succeeded {
  wire::RingWriter& ring;
  DefaultStream null_means;
};

template <typename Result>
struct RealOf {
  FunctionRef<Result> call;
  const void* address;
  DefaultStream null_means;
  const char* symbol;

  Result operator()() const { return call(); }
};
using Real = RealOf<CUresult>;

// An integer or a pointer among a call's arguments. The top half of a narrower one holds anything.
using Word = std::uint64_t;

// A call's arguments after the first six, which take up the registers.
template <std::size_t Count>
using StackWords = std::array<Word, Count>;

inline std::uintptr_t number_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

// Adds a word to a hash.
inline std::uint64_t mix(std::uint64_t key, std::uint64_t word) {
  const __uint128_t product = static_cast<__uint128_t>(key ^ word) * 0x9E3779B97F4A7C15;
  return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
}

// The bytes and the length of a string or a vector, for an event.
wire::Bytes bytes_in(const auto& range) { return std::as_bytes(std::span{range}); }
std::uint32_t size_of(const auto& range) { return static_cast<std::uint32_t>(range.size()); }

// Not wcrtomb, which depends on the program's locale.
inline void append_utf8(std::string& text, char32_t character) {
  if (character < 0x80) return text.push_back(static_cast<char>(character));
  const int following = character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text.push_back(static_cast<char>(0xFF80 >> following | character >> 6 * following));
  for (int shift = 6 * (following - 1); shift >= 0; shift -= 6)
    text.push_back(static_cast<char>(0x80 | (character >> shift & 0x3F)));
}

// For what cannot be a thread_local: those must stay small, and have no destructor.
inline pthread_key_t make_thread_key(void (*destroy)(void*)) {
  pthread_key_t key{};
  pthread_key_create(&key, destroy);
  return key;
}

// Reads memory that may not be there, and returns how many bytes it has read. The kernel does the reading,
// and stops where we would fault.
inline std::size_t read_safely(const void* start, std::uint64_t offset, void* destination, std::size_t size) {
  constexpr std::size_t kPage = 4096;
  const std::uintptr_t source = number_of(start) + offset;
  // In two pieces, since a piece that is only partly readable may be refused whole.
  const std::size_t first = std::min(size, kPage - source % kPage);
  const iovec to{destination, size};
  const std::array<iovec, 2> from = {
      {{reinterpret_cast<void*>(source), first}, {reinterpret_cast<void*>(source + first), size - first}}};
  const ssize_t copied = process_vm_readv(getpid(), &to, 1, from.data(), from.size(), 0);
  return copied < 0 ? 0 : static_cast<std::size_t>(copied);
}

}  // namespace kspy::shim
