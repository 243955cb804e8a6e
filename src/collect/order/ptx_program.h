// A kernel's PTX, reduced to the integer arithmetic, the branches and the accesses to global memory.
#pragma once

#include "collect/kernels/ptx_body.h"

namespace kspy::collect {

struct PtxValue {
  enum State : std::uint8_t { kUnset, kKnown, kUnknown };
  static constexpr std::int16_t kNoPointer = -1;

  std::uint64_t bits = 0;
  State state = kUnset;
  bool is_in_params = false;  // It is an address among the parameters, and `bits` counts from the first.
  std::int16_t pointer = kNoPointer;  // Which of the launch's it was computed from.

  bool is_known() const { return state == kKnown; }
  friend bool operator==(const PtxValue&, const PtxValue&) = default;
};

struct PtxStep {
  enum Op : std::uint8_t {
    kMove,  // And conversions.
    kAdd,
    kSubtract,
    kMultiplyAdd,
    kMultiplyHigh,
    kDivide,
    kRemainder,
    kShiftLeft,
    kShiftRight,
    kExtract,
    kAnd,
    kOr,
    kXor,
    kMin,
    kMax,
    kCompare,
    kSelect,
    kLoadParam,
    // The rest have no result.
    kAccess,
    kEscape,
    kBranch,
    kTrap,
  };
  enum Access : std::uint8_t { kRead, kWrite, kAtomic, kAccessCount };
  // The bits of `relation`.
  static constexpr std::uint8_t kLess = 1, kEqual = 2, kGreater = 4;

  Op op = kMove;
  std::uint8_t source_bits = 64, result_bits = 64;
  bool is_signed = false;  // Of the sources.
  std::uint8_t relation = 0;
  Access access = kRead;
  bool is_guard_negated = false;
  bool may_poll = false;  // A load that is meant to see what other threads store meanwhile.
  bool is_data = false;   // An escape into global memory, which is mostly meant for some later kernel.
  // Registers. Number 0 holds 0, and each literal has one.
  std::uint32_t guard = 0, result = 0;
  // An access has its address, its size, and what a compare-and-swap expects.
  std::array<std::uint32_t, 3> sources{};
  std::uint32_t size = 0;    // Of a parameter.
  std::uint64_t offset = 0;  // From an address, or the step that a branch goes to.
};

inline std::uint64_t narrowed(std::uint64_t number, unsigned bits, bool is_signed = false) {
  const unsigned unused = 64 - bits;
  return is_signed ? static_cast<std::uint64_t>(static_cast<std::int64_t>(number << unused) >> unused)
                   : number << unused >> unused;
}

// Of sources that are all known. Nothing for a division by 0.
std::optional<std::uint64_t> compute_step(const PtxStep& step, std::uint64_t first, std::uint64_t second,
                                          std::uint64_t third);

struct PtxProgram {
  // These follow register 0, each with its x, y and z.
  static constexpr std::uint32_t kThread = 1, kBlock = 4, kBlockSize = 7, kGridSize = 10, kLane = 13;

  std::vector<PtxValue> registers;  // At a thread's start.
  std::vector<PtxStep> steps;
  bool may_signal = false;  // It has a fence, an atomic, or a store that others see at once.
  bool reads_flag =
      false;  // It has a load that sees what others store meanwhile, or an atomic that only reads.

  // Nothing if the kernel is too long, jumps where it cannot be followed, or has other parameters.
  static std::optional<PtxProgram> of(const PtxBody& body, std::span<const binary::Param> params);
};

}  // namespace kspy::collect
