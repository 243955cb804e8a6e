#include "collect/kernels/ptx_body.h"

#include <charconv>

namespace kspy::collect {
namespace {

// Nothing for a float, which begins with 0f or 0d.
std::optional<std::uint64_t> ptx_integer(std::string_view token) {
  if (token.ends_with('U')) token.remove_suffix(1);
  const bool is_hex = token.starts_with("0x") || token.starts_with("0X");
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(token.begin() + (is_hex ? 2 : 0), token.end(), number,
                                            is_hex                   ? 16
                                            : token.starts_with('0') ? 8
                                                                     : 10);
  return error == std::errc() && end == token.end() ? std::optional(number) : std::nullopt;
}

// Reads what follows the opcode, and the semicolon.
void read_operands(binary::PtxTokens& tokens, PtxInstruction& instruction) {
  instruction.operands.emplace_back();
  int depth = 0;
  std::string_view before;
  for (std::string_view token = tokens.next(); !token.empty() && token != ";";
       before = std::exchange(token, tokens.next())) {
    PtxOperand& operand = instruction.operands.back();
    if (token == "[" || token == "{") ++depth;
    if (token == "]" || token == "}") --depth;
    if (token == "[") operand.is_address = true;
    if (token == "!") operand.is_negated = true;
    // The `cta` of `.shared::cta` names nothing.
    if (before == ":") continue;
    if (token == "," && depth == 0) {
      instruction.operands.emplace_back();
    } else if (token.starts_with('.')) {
      operand.names.empty() ? instruction.modifiers.push_back(token) : void(operand.member = token);
    } else if (binary::is_ptx_name(token)) {
      operand.names.push_back(token);
    } else if (const std::optional<std::uint64_t> number = ptx_integer(token)) {
      operand.number = before == "-" ? 0 - *number : *number;
    }
  }
}

// Reads up to the brace that closes a kernel's body. False if the text ends first.
bool read_instructions(binary::PtxTokens& tokens, std::vector<PtxInstruction>& instructions) {
  constexpr std::string_view kLineEnds("\n\0", 2);
  PtxOperand guard;
  for (int depth = 1; depth > 0;) {
    const std::string_view token = tokens.next();
    if (token.empty()) return false;
    if (token == "{" || token == "}") {
      depth += token == "{" ? 1 : -1;
    } else if (token == "@") {
      guard.is_negated = tokens.take_if("!");
      guard.names = {tokens.next()};
    } else if (token == ".loc") {
      const std::string_view rest = tokens.rest();
      tokens = binary::PtxTokens(rest.substr(std::min(rest.find_first_of(kLineEnds), rest.size())));
    } else if (token != ";") {
      PtxInstruction instruction{token, tokens.take_if(":"), {}, std::exchange(guard, {})};
      if (!instruction.is_label) read_operands(tokens, instruction);
      if (!token.starts_with('.')) instructions.push_back(std::move(instruction));
    }
  }
  return true;
}

}  // namespace

std::optional<PtxBody> read_ptx_body(std::string_view ptx, std::string_view kernel) {
  binary::PtxTokens tokens(ptx);
  while (tokens.skip_past(".entry")) {
    if (tokens.next() != kernel) continue;
    PtxBody body{binary::read_param_list(tokens)};
    if (tokens.skip_to_body() && read_instructions(tokens, body.instructions)) return body;
  }
  return std::nullopt;
}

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
  return instruction.has(".reduce") ? kLoadedFrom | kStoredTo : kStoredTo;
}

}  // namespace kspy::collect
