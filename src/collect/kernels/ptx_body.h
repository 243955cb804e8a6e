// The instructions of a kernel's PTX, for the passes that follow its pointers.
#pragma once

#include <algorithm>

#include "binary/ptx.h"

namespace kspy::collect {

struct PtxOperand {
  std::vector<std::string_view> names;
  std::string_view member;              // The `.x` of `%tid.x`.
  std::optional<std::uint64_t> number;  // An integer, or the offset of an address.
  bool is_address = false;
  bool is_negated = false;
};

struct PtxInstruction {
  std::string_view opcode;  // Or the name of a label.
  bool is_label = false;
  std::vector<std::string_view> modifiers;
  PtxOperand guard;
  std::vector<PtxOperand> operands;

  bool has(std::string_view modifier) const { return std::ranges::count(modifiers, modifier) > 0; }
  bool reaches_memory() const { return std::ranges::any_of(operands, &PtxOperand::is_address); }
};

struct PtxBody {
  std::vector<binary::PtxParam> params;
  std::vector<PtxInstruction> instructions;
};

// It has views of `ptx`. Nothing if that lacks the kernel's whole body. Throws FormatError.
std::optional<PtxBody> read_ptx_body(std::string_view ptx, std::string_view kernel);

enum PointerUse : std::uint8_t { kNotUsed = 0, kLoadedFrom = 1, kStoredTo = 2, kEscapes = 4 };

// What an instruction that reaches memory does with a pointer in its operand of this index.
int use_of_operand(const PtxInstruction& instruction, std::size_t index);

}  // namespace kspy::collect
