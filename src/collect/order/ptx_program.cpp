#include "collect/order/ptx_program.h"

#include <map>
#include <unordered_map>

namespace kspy::collect {
namespace {

using binary::is_among;

constexpr std::size_t kMaxInstructions = 50'000;

struct PtxIntegerType {
  std::uint8_t bits;
  bool is_signed;
};

std::optional<PtxIntegerType> integer_type(std::string_view modifier) {
  if (modifier == ".pred") return PtxIntegerType{1, false};
  if (modifier.size() < 3 || !is_among(modifier.substr(0, 2), {".s", ".u", ".b"}) ||
      !is_among(modifier.substr(2), {"8", "16", "32", "64"}))
    return std::nullopt;
  return PtxIntegerType{binary::whole_number<std::uint8_t>(modifier.substr(2)).value(), modifier[1] == 's'};
}

// Of one element, and how many a vector has.
std::pair<std::uint32_t, std::uint32_t> access_size(const PtxInstruction& instruction) {
  const std::string_view type = instruction.modifiers.empty() ? "" : instruction.modifiers.back();
  const std::uint32_t bits =
      binary::leading_number(type.substr(std::min(type.find_first_of("0123456789"), type.size())))
          .value_or(0);
  const std::uint32_t count = instruction.has(".v2")   ? 2
                              : instruction.has(".v4") ? 4
                              : instruction.has(".v8") ? 8
                                                       : 1;
  return {std::min(bits, 128U) / 8 * (type.ends_with("x2") ? 2 : 1), count};
}

// An access that is meant for other threads while the kernel runs.
bool is_strong(const PtxInstruction& instruction) {
  const auto is_strong = [](std::string_view modifier) {
    return is_among(modifier, {".volatile", ".acquire", ".release", ".relaxed", ".cv", ".wt"});
  };
  return is_among(instruction.opcode, {"atom", "red"}) ||
         std::ranges::any_of(instruction.modifiers, is_strong);
}

bool may_poll(const PtxInstruction& instruction) {
  return is_among(instruction.opcode, {"ld", "atom"}) && is_strong(instruction);
}

bool reads_flag(const PtxInstruction& instruction) {
  const PtxOperand& last = instruction.operands.back();
  const bool changes_nothing =
      (instruction.has(".add") || instruction.has(".or")) && last.names.empty() && last.number == 0;
  return may_poll(instruction) && (instruction.opcode == "ld" || changes_nothing);
}

std::uint8_t relation_of(std::string_view modifier) {
  using Step = PtxStep;
  if (modifier == ".eq") return Step::kEqual;
  if (modifier == ".ne") return Step::kLess | Step::kGreater;
  if (modifier == ".lt" || modifier == ".lo") return Step::kLess;
  if (modifier == ".le" || modifier == ".ls") return Step::kLess | Step::kEqual;
  if (modifier == ".gt" || modifier == ".hi") return Step::kGreater;
  return modifier == ".ge" || modifier == ".hs" ? Step::kGreater | Step::kEqual : 0;
}

class PtxCompiler {
 public:
  PtxCompiler(const PtxBody& body, std::span<const binary::Param> params) {
    program_.registers.resize(PtxProgram::kLane + 1);
    program_.registers[0].state = PtxValue::kKnown;
    registers_["%laneid"] = PtxProgram::kLane;
    for (std::size_t index = 0; index < params.size(); ++index)
      registers_[body.params[index].name] = add_register({params[index].offset, PtxValue::kKnown, true});
  }

  void add(const PtxInstruction& instruction) {
    if (instruction.is_label) return void(labels_.emplace(instruction.opcode, program_.steps.size()));
    guard_ = &instruction.guard;
    const std::string_view opcode = instruction.opcode;
    program_.may_signal |= is_among(opcode, {"membar", "fence"}) ||
                           (is_among(opcode, {"st", "atom", "red"}) && is_strong(instruction));
    if (opcode == "bra" || opcode == "ret" || opcode == "exit") {
      const std::vector<std::string_view>& names = instruction.operands[0].names;
      jumps_.emplace_back(program_.steps.size(), names.empty() ? "" : names[0]);
      emit({PtxStep::kBranch});
    } else if (opcode == "trap") {
      emit({PtxStep::kTrap});
    } else if (instruction.reaches_memory()) {
      add_memory_instruction(instruction);
    } else if (!add_arithmetic(instruction)) {
      is_lost_ = is_lost_ || opcode == "brx";
      forget(instruction.operands[0]);
      for (const PtxOperand& source : std::span(instruction.operands).subspan(1))
        let_escape(instruction, source);
    }
  }

  std::optional<PtxProgram> finish() {
    for (const auto& jump : jumps_) {
      // Blocks of inline assembly each have their own labels, often of one name.
      const auto [first, last] = labels_.equal_range(jump.second);
      const auto nearest = std::ranges::min_element(first, last, {}, [&](const auto& label) {
        return std::max(label.second, jump.first) - std::min(label.second, jump.first);
      });
      if (nearest == last && !jump.second.empty()) return std::nullopt;
      program_.steps[jump.first].offset = nearest != last ? nearest->second : program_.steps.size();
    }
    // A register that is ever given an unknown value is never known, so those instructions need no steps.
    const std::uint32_t nowhere = add_register({});
    for (PtxStep& step : program_.steps) {
      if (step.op < PtxStep::kAccess && program_.registers[step.result].state != PtxValue::kUnset)
        step.result = nowhere;
    }
    return is_lost_ ? std::nullopt : std::optional(std::move(program_));
  }

 private:
  std::uint32_t add_register(PtxValue value) {
    program_.registers.push_back(value);
    return static_cast<std::uint32_t>(program_.registers.size() - 1);
  }

  std::uint32_t named(std::string_view name) {
    const auto [known, is_new] = registers_.try_emplace(name);
    return is_new ? known->second = add_register({}) : known->second;
  }

  std::uint32_t literal(std::uint64_t number) {
    const auto [known, is_new] = literals_.try_emplace(number);
    return is_new ? known->second = add_register({number, PtxValue::kKnown}) : known->second;
  }

  std::uint32_t source_of(const PtxOperand& operand) {
    if (operand.names.empty() && operand.number) return literal(*operand.number);
    if (operand.names.size() != 1 || operand.is_negated || (operand.number && !operand.is_address))
      return named("");
    constexpr std::array<std::string_view, 4> kSpecial = {"%tid", "%ctaid", "%ntid", "%nctaid"};
    const auto* special = std::ranges::find(kSpecial, operand.names[0]);
    if (special == kSpecial.end()) return named(operand.names[0]);
    if (!is_among(operand.member, {".x", ".y", ".z"})) return named("");
    return PtxProgram::kThread +
           static_cast<std::uint32_t>(3 * (special - kSpecial.begin()) + (operand.member[1] - 'x'));
  }

  void emit(PtxStep step) {
    step.guard = guard_->names.empty() ? 0 : named(guard_->names[0]);
    step.is_guard_negated = guard_->names.empty() || guard_->is_negated;
    program_.steps.push_back(step);
  }

  void forget(const PtxOperand& result) {
    for (const std::string_view name : result.names) {
      const std::uint32_t index = named(name);
      if (index > PtxProgram::kLane) program_.registers[index] = {0, PtxValue::kUnknown};
    }
  }

  void let_escape(const PtxInstruction& instruction, const PtxOperand& operand) {
    if (!instruction.has(".b64") && !instruction.has(".u64") && !instruction.has(".s64")) return;
    for (const std::string_view name : operand.names)
      emit({.op = PtxStep::kEscape, .is_data = instruction.has(".global"), .sources = {named(name)}});
  }

  std::uint32_t size_of_access(const PtxInstruction& instruction) {
    const std::vector<PtxOperand>& operands = instruction.operands;
    if (instruction.opcode != "cp") {
      const auto [size, count] = access_size(instruction);
      return size > 0 ? literal(std::uint64_t{size} * count) : named("");
    }
    // The size of cp.async may be followed by how much of that it reads, which is Triton's mask, or by a
    // predicate or a cache policy. Only the register's name tells those apart.
    if (instruction.has(".bulk") || operands.size() < 3) return named("");
    const PtxOperand& size = operands[std::min<std::size_t>(3, operands.size() - 1)];
    const bool is_number =
        size.names.empty() || (size.names[0].starts_with("%r") && !size.names[0].starts_with("%rd"));
    return is_number ? source_of(size) : named("");
  }

  std::uint32_t expected_by(const PtxInstruction& instruction) {
    return instruction.has(".cas") && instruction.operands.size() > 2 ? source_of(instruction.operands[2])
                                                                      : 0;
  }

  void add_memory_instruction(const PtxInstruction& instruction) {
    const std::vector<PtxOperand>& operands = instruction.operands;
    const std::uint32_t size = access_size(instruction).first;
    if (instruction.opcode == "ld" && instruction.has(".param") && operands.size() == 2 && size > 0 &&
        size <= 8) {
      const auto type = integer_type(instruction.modifiers.back());
      std::uint64_t offset = operands[1].number.value_or(0);
      for (const std::string_view name : operands[0].names) {
        emit({.op = PtxStep::kLoadParam,
              .is_signed = type && type->is_signed,
              .result = named(name),
              .sources = {source_of(operands[1])},
              .size = size,
              .offset = std::exchange(offset, offset + size)});
      }
      return;
    }
    const bool is_private =
        instruction.has(".shared") || instruction.has(".local") || instruction.has(".param");
    for (std::size_t index = 0; index < operands.size(); ++index) {
      const PtxOperand& operand = operands[index];
      const int use = use_of_operand(instruction, index);
      if (!operand.is_address) {
        index == 0 ? forget(operand) : let_escape(instruction, operand);
      } else if (use != kNotUsed && !operand.names.empty() && (!is_private || instruction.opcode == "cp")) {
        program_.reads_flag |= reads_flag(instruction);
        emit({.op = use == kEscapes ? PtxStep::kEscape : PtxStep::kAccess,
              .access = use == kLoadedFrom ? PtxStep::kRead
                        : use == kStoredTo ? PtxStep::kWrite
                                           : PtxStep::kAtomic,
              .may_poll = may_poll(instruction),
              .sources = {named(operand.names[0]), size_of_access(instruction), expected_by(instruction)},
              .offset = operand.number.value_or(0)});
      }
    }
  }

  // False for an instruction that is not followed.
  bool add_arithmetic(const PtxInstruction& instruction) {
    using enum PtxStep::Op;
    static const std::map<std::string_view, std::pair<PtxStep::Op, std::size_t>> operations = {
        {"mov", {kMove, 1}},        {"cvt", {kMove, 1}},        {"cvta", {kMove, 1}},
        {"add", {kAdd, 2}},         {"sub", {kSubtract, 2}},    {"neg", {kSubtract, 1}},
        {"mul", {kMultiplyAdd, 2}}, {"mad", {kMultiplyAdd, 3}}, {"div", {kDivide, 2}},
        {"rem", {kRemainder, 2}},   {"shl", {kShiftLeft, 2}},   {"shr", {kShiftRight, 2}},
        {"bfe", {kExtract, 3}},     {"and", {kAnd, 2}},         {"or", {kOr, 2}},
        {"xor", {kXor, 2}},         {"not", {kXor, 1}},         {"min", {kMin, 2}},
        {"max", {kMax, 2}},         {"setp", {kCompare, 2}},    {"selp", {kSelect, 3}}};
    const std::string_view opcode = instruction.opcode;
    const std::vector<std::string_view>& modifiers = instruction.modifiers;
    const std::vector<PtxOperand>& operands = instruction.operands;
    const auto operation = operations.find(opcode);
    const auto type = modifiers.empty() ? std::nullopt : integer_type(modifiers.back());
    const auto is_vector = [](const PtxOperand& operand) { return operand.names.size() > 1; };
    if (operation == operations.end() || !type || operands.size() != operation->second.second + 1 ||
        operands[0].names.empty() || std::ranges::any_of(operands, is_vector) || instruction.has(".sat") ||
        instruction.has(".cc") || instruction.has(".relu"))
      return false;
    PtxStep step{operation->second.first, type->bits, type->bits, type->is_signed};
    for (std::size_t index = 1; index < operands.size(); ++index)
      step.sources[index - 1] = source_of(operands[index]);
    if (opcode == "cvt") {
      const auto to = modifiers.size() == 2 ? integer_type(modifiers[0]) : std::nullopt;
      // A narrow result in a wider register is extended by its own sign.
      if (!to || (to->is_signed && to->bits < 32)) return false;
      step.result_bits = to->bits;
    } else if (opcode == "neg") {
      step.sources = {0, step.sources[0]};
    } else if (opcode == "not") {
      step.sources[1] = literal(UINT64_MAX);
    } else if (opcode == "setp") {
      step.relation = relation_of(modifiers[0]);
      if (step.relation == 0) return false;
    } else if (instruction.has(".hi")) {
      if (opcode != "mul") return false;
      step.op = kMultiplyHigh;
    } else if (instruction.has(".wide")) {
      step.result_bits = static_cast<std::uint8_t>(std::min(2 * type->bits, 64));
    }
    step.result = named(operands[0].names[0]);
    emit(step);
    return true;
  }

  PtxProgram program_;
  std::unordered_map<std::string_view, std::uint32_t> registers_;  // The one with no name is never set.
  std::unordered_map<std::uint64_t, std::uint32_t> literals_;
  std::multimap<std::string_view, std::size_t> labels_;
  std::vector<std::pair<std::size_t, std::string_view>> jumps_;
  const PtxOperand* guard_ = nullptr;
  bool is_lost_ = false;
};

}  // namespace

std::optional<std::uint64_t> compute_step(const PtxStep& step, std::uint64_t first, std::uint64_t second,
                                          std::uint64_t third) {
  const auto widened = [&](std::uint64_t number) -> __int128_t {
    number = narrowed(number, step.source_bits, step.is_signed);
    return step.is_signed ? __int128_t{static_cast<std::int64_t>(number)} : __int128_t{number};
  };
  const __int128_t a = widened(first), b = widened(second);
  const auto product = [&] { return static_cast<__uint128_t>(a) * static_cast<__uint128_t>(b); };
  const auto low = [](auto number) { return static_cast<std::uint64_t>(number); };
  const std::uint64_t shift = std::min<std::uint64_t>(narrowed(second, 32), 64);
  switch (step.op) {
    case PtxStep::kAdd: return first + second;
    case PtxStep::kSubtract: return first - second;
    case PtxStep::kMultiplyAdd: return low(product()) + third;
    case PtxStep::kMultiplyHigh: return low(product() >> step.source_bits);
    case PtxStep::kDivide: return b != 0 ? std::optional(low(a / b)) : std::nullopt;
    case PtxStep::kRemainder: return b != 0 ? std::optional(low(a % b)) : std::nullopt;
    case PtxStep::kShiftLeft: return low(static_cast<__uint128_t>(a) << shift);
    case PtxStep::kShiftRight: return low(a >> shift);
    case PtxStep::kExtract:
      return third % 256 == 0 ? 0
                              : narrowed(low(a >> std::min<std::uint64_t>(second % 256, 64)),
                                         std::min(static_cast<unsigned>(third % 256), 64U), step.is_signed);
    case PtxStep::kAnd: return first & second;
    case PtxStep::kOr: return first | second;
    case PtxStep::kXor: return first ^ second;
    case PtxStep::kMin: return low(std::min(a, b));
    case PtxStep::kMax: return low(std::max(a, b));
    case PtxStep::kCompare:
      return (step.relation & (a < b    ? PtxStep::kLess
                               : a == b ? PtxStep::kEqual
                                        : PtxStep::kGreater)) != 0
                 ? 1
                 : 0;
    default: return low(a);
  }
}

std::optional<PtxProgram> PtxProgram::of(const PtxBody& body, std::span<const binary::Param> params) {
  if (body.instructions.size() > kMaxInstructions ||
      !std::ranges::equal(body.params, params, {}, &binary::PtxParam::size, &binary::Param::size))
    return std::nullopt;
  PtxCompiler compiler(body, params);
  for (const PtxInstruction& instruction : body.instructions) compiler.add(instruction);
  return compiler.finish();
}

}  // namespace kspy::collect
