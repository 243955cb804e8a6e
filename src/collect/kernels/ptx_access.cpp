#include "collect/kernels/ptx_access.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "binary/bytes.h"
#include "binary/ptx.h"
#include "record/launch.h"

namespace kspy::collect {
namespace {

enum PointerUse : std::uint8_t { kNotUsed = 0, kLoadedFrom = 1, kStoredTo = 2, kEscapes = 4 };

struct PtxOperand {
  std::vector<std::string_view> names;
  bool is_address = false;
};

struct PtxInstruction {
  std::string_view opcode, first_modifier;
  std::vector<PtxOperand> operands;
};

// Reads what follows the opcode, and the semicolon.
PtxInstruction read_instruction(std::string_view opcode, binary::PtxTokens& tokens) {
  PtxInstruction instruction{opcode, tokens.peek(), {PtxOperand()}};
  int depth = 0;
  std::string_view before;
  for (std::string_view token = tokens.next(); !token.empty() && token != ";"; token = tokens.next()) {
    if (token == "[" || token == "{") ++depth;
    if (token == "]" || token == "}") --depth;
    if (token == "," && depth == 0) instruction.operands.emplace_back();
    if (token == "[") instruction.operands.back().is_address = true;
    // The `cta` of `.shared::cta` names nothing.
    if (binary::is_ptx_name(token) && before != ":") instruction.operands.back().names.push_back(token);
    before = token;
  }
  return instruction;
}

// What an instruction that reaches memory does with a pointer in its operand of this index.
int use_of_operand(const PtxInstruction& instruction, std::size_t index) {
  const std::string_view opcode = instruction.opcode;
  if (!instruction.operands[index].is_address) return kEscapes;
  if (opcode == "ld" || opcode == "ldu") return kLoadedFrom;
  if (opcode == "st") return kStoredTo;
  if (opcode == "atom" || opcode == "red") return kLoadedFrom | kStoredTo;
  if (opcode == "prefetch" || opcode == "fence") return kNotUsed;
  if (opcode != "cp") return kEscapes;
  // A copy has its destination and then its source. A prefetch has only one address.
  if (instruction.operands.size() < 2 || !instruction.operands[1].is_address) return kNotUsed;
  if (index > 0) return kLoadedFrom;
  return instruction.first_modifier == ".reduce" ? kLoadedFrom | kStoredTo : kStoredTo;
}

// Which registers are computed from which, in any order, and how each is used.
class PointerFlow {
 public:
  void add(const PtxInstruction& instruction) {
    const std::vector<PtxOperand>& operands = instruction.operands;
    const bool loads_parameter = instruction.opcode == "ld" && instruction.first_modifier == ".param";
    if (instruction.opcode == "call" ||
        (!loads_parameter && std::ranges::any_of(operands, &PtxOperand::is_address))) {
      for (std::size_t index = 0; index < operands.size(); ++index) {
        for (const std::string_view name : operands[index].names)
          registers_[name].uses |= use_of_operand(instruction, index);
      }
    } else if (instruction.opcode != "setp") {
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

// Reads up to the brace that closes a kernel's body. False if the text ends first.
bool read_body(binary::PtxTokens& tokens, PointerFlow& flow) {
  constexpr std::string_view kLineEnds("\n\0", 2);
  for (int depth = 1; depth > 0;) {
    const std::string_view token = tokens.next();
    if (token.empty()) return false;
    if (token == "{" || token == "}") {
      depth += token == "{" ? 1 : -1;
    } else if (token == "@") {
      tokens.take_if("!");
      tokens.next();
    } else if (token == ".loc") {
      const std::string_view rest = tokens.rest();
      tokens = binary::PtxTokens(rest.substr(std::min(rest.find_first_of(kLineEnds), rest.size())));
    } else if (token != ";" && !tokens.take_if(":")) {
      const PtxInstruction instruction = read_instruction(token, tokens);
      if (!token.starts_with('.')) flow.add(instruction);
    }
  }
  return true;
}

std::string_view access_by(int uses) {
  if (uses == kLoadedFrom) return record::Argument::kRead;
  if (uses == kStoredTo) return record::Argument::kWrite;
  return uses == (kLoadedFrom | kStoredTo) ? record::Argument::kReadWrite : "";
}

}  // namespace

std::vector<std::string_view> access_in_ptx(std::string_view ptx, std::string_view kernel) {
  binary::PtxTokens tokens(ptx);
  while (tokens.skip_past(".entry")) {
    if (tokens.next() != kernel) continue;
    const std::vector<binary::PtxParam> params = binary::read_param_list(tokens);
    PointerFlow flow;
    if (!tokens.skip_to_body() || !read_body(tokens, flow)) continue;
    std::vector<std::string_view> access;
    access.reserve(params.size());
    for (const binary::PtxParam& param : params)
      access.push_back(param.size >= sizeof(void*) ? access_by(flow.uses_of(param.name)) : "");
    return access;
  }
  return {};
}

}  // namespace kspy::collect
