#include "collect/kernels/ptx_access.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "collect/kernels/ptx_body.h"
#include "record/launch.h"

namespace kspy::collect {
namespace {

// Which registers are computed from which, in any order, and how each is used.
class PointerFlow {
 public:
  void add(const PtxInstruction& instruction) {
    const std::vector<PtxOperand>& operands = instruction.operands;
    const bool loads_parameter = instruction.opcode == "ld" && instruction.has(".param");
    if (instruction.opcode == "call" || (!loads_parameter && instruction.reaches_memory())) {
      for (std::size_t index = 0; index < operands.size(); ++index) {
        for (const std::string_view name : operands[index].names)
          registers_[name].uses |= use_of_operand(instruction, index);
      }
    } else if (instruction.opcode != "setp" && !instruction.is_label) {
      for (const PtxOperand& source : std::span(operands).subspan(1)) derive(operands[0], source);
    }
  }

  int uses_of(std::string_view parameter) {
    int uses = kNotUsed;
    std::unordered_set<std::string_view> seen = {parameter};
    for (std::vector<std::string_view> open = {parameter}; !open.empty();) {
      const Register& next = registers_[open.back()];
      open.pop_back();
      uses |= next.uses;
      for (const std::string_view name : next.derived) {
        if (seen.insert(name).second) open.push_back(name);
      }
    }
    return uses;
  }

 private:
  struct Register {
    std::vector<std::string_view> derived;
    int uses = kNotUsed;
  };

  void derive(const PtxOperand& result, const PtxOperand& source) {
    for (const std::string_view name : source.names) {
      std::vector<std::string_view>& derived = registers_[name].derived;
      derived.insert(derived.end(), result.names.begin(), result.names.end());
    }
  }

  std::unordered_map<std::string_view, Register> registers_;
};

std::string_view access_by(int uses) {
  if (uses == kLoadedFrom) return record::Argument::kRead;
  if (uses == kStoredTo) return record::Argument::kWrite;
  return uses == (kLoadedFrom | kStoredTo) ? record::Argument::kReadWrite : "";
}

}  // namespace

std::vector<std::string_view> access_in_ptx(std::string_view ptx, std::string_view kernel) {
  const std::optional<PtxBody> body = read_ptx_body(ptx, kernel);
  if (!body) return {};
  PointerFlow flow;
  for (const PtxInstruction& instruction : body->instructions) flow.add(instruction);
  std::vector<std::string_view> access;
  access.reserve(body->params.size());
  for (const binary::PtxParam& param : body->params)
    access.push_back(param.size >= sizeof(void*) ? access_by(flow.uses_of(param.name)) : "");
  return access;
}

}  // namespace kspy::collect
