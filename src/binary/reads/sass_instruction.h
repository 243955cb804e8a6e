// As much of a 128-bit SASS instruction as it takes to follow a kernel's parameters.
//
// NVIDIA does not document the encoding. It was learnt from nvdisasm, and the tests compare the two.
#pragma once

#include <array>

#include "binary/bytes.h"

namespace kspy::binary::sass {

constexpr std::size_t kInstructionBytes = 16;

// The four register files, numbered as one.
using Register = std::uint16_t;
constexpr Register kUniformRegisters = 256;
constexpr Register kPredicates = 512;
constexpr Register kUniformPredicates = 520;
constexpr Register kRegisterCount = 528;

struct Operand {
  enum class Kind : std::uint8_t { kUnknown, kRegister, kImmediate, kConstant };

  Kind kind = Kind::kUnknown;
  std::uint32_t value = 0;  // The register, or the immediate. A kConstant is the instruction's `constant`.
  bool is_negated = false;
};

// A read of constant bank 0, which holds the parameters.
struct ConstantRead {
  std::int32_t offset = 0;
  std::uint32_t size = 4;
  bool is_signed = false;
  Operand index = {Operand::Kind::kImmediate};
};

enum class Operation : std::uint8_t {
  kUnknown,  // It may write any register.
  kOther,    // It writes its `results` and `predicates`, with values that are not followed.
  kLoadConstant,
  kMove,
  kAdd,
  kMultiplyAdd,
  kMin,
  kMax,
  kLogic,
  kPermute,
  kCompare,         // Compares the first two sources, and combines that with the third by `table`.
  kPredicateLogic,  // Into the first of `predicates`.
  kStoreLocal,      // Of `stored` registers, from the first source on.
  kLoadGeneric,
  kUseTensorMap,  // The first source is the low half of its address.
  kExternalCall,
  // The rest end a block.
  kBranch,  // Taken if the guard and the first two sources hold. With an unknown third, it may not be.
  kIndirectBranch,
  kCall,
  kStop,  // EXIT and RET, on the same conditions as a branch.
  kUnknownJump,
};

struct Registers {
  Register first = 0;
  Register count = 0;
};

struct Instruction {
  Operation operation = Operation::kUnknown;
  Operand guard;
  std::array<Operand, 3> sources;
  std::optional<ConstantRead> constant;
  Registers results;
  std::array<Registers, 2> predicates;
  std::uint8_t table = 0;     // Of truth, as in PTX's lop3.
  std::uint8_t relation = 0;  // Bits for less, equal and greater.
  std::uint8_t stored = 0;
  bool is_signed = false;
  std::int64_t distance = 0;  // To the target, in bytes from the next instruction.

  bool ends_block() const { return operation >= Operation::kBranch; }
};

bool is_known_architecture(std::uint32_t architecture);

// Where in bank 0 code finds the generic address of its parameters, or before sm_90 that of the bank.
std::int32_t address_slot(std::uint32_t architecture);

// Of the first kInstructionBytes of `code`. The architecture must be known.
Instruction decode(Bytes code, std::uint32_t architecture);

// What code does with global memory.
struct Habits {
  bool stores_plainly = false;  // It stores, and has no atomics.
  bool may_poll = false;        // It has a volatile load, or a strong one or an atomic in a loop.
  bool may_signal = false;      // It has a fence, an atomic, or a store that others see at once.
  bool has_conditions = false;  // Some instruction has a guard.
  // It has what `end[-1 - index]` becomes: a complement, a negative step, or only negative offsets.
  bool may_go_backwards = false;
};

// None for an unknown architecture.
Habits habits_of(Bytes code, std::uint32_t architecture);

}  // namespace kspy::binary::sass
