// Finds out which memory a launch touches, by working out a few of its threads' addresses from its PTX.
//
// A pointer alone cannot say that: two streams often run one kernel on one pointer, each with its own offset.
// Only integers are followed. What comes from memory is unknown, and so is all that a loop changes after its
// first round. So this finds too little rather than too much.
#pragma once

#include <map>

#include "base/ranges.h"
#include "collect/order/ptx_program.h"
#include "wire/events.h"

namespace kspy::collect {

// What a launch does through one pointer, in the words of record::Use.
struct Touch {
  std::string_view access, extent;
  std::optional<ByteRange> range;  // Nothing for anywhere behind the pointer.
};

struct Touches {
  std::vector<Touch> known;  // Empty if none of those threads has used the pointer.
  bool escapes = false;      // It goes where it cannot be followed, as into a call.
  bool is_polled = false;    // A thread spins until the memory there changes.
};

struct SampledLaunch {
  std::vector<Touches> by_pointer;
  bool polls_elsewhere = false;  // A thread spins on memory that is behind none of those.
};

class ThreadSampler {
 public:
  explicit ThreadSampler(PtxProgram program) : program_(std::move(program)) {}

  const PtxProgram& program() const { return program_; }
  bool may_signal() const { return program_.may_signal; }

  // `pointers` are offsets in `params`, in order. The answer is valid until the next call.
  const SampledLaunch& touches(const wire::Shape& shape, wire::Bytes params,
                               std::span<const std::uint32_t> pointers);

 private:
  PtxProgram program_;
  // By all that is given, since each step of a loop makes the same launches.
  std::map<std::string, SampledLaunch> remembered_;
};

}  // namespace kspy::collect
