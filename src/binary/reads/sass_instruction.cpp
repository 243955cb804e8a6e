// Decodes SASS instructions: a table of opcodes, and the bit fields of their operands.
#include "binary/reads/sass_instruction.h"

#include <bitset>
#include <utility>

namespace kspy::binary::sass {
namespace {

using enum Operation;
using Kind = Operand::Kind;

// Counts of results that depend on other bits of the instruction.
constexpr Register kBySize = 100;
constexpr Register kTwoIfMarked = 101;
constexpr bool kUniform = true;

struct Opcode {
  Operation operation = kUnknown;
  Register results = 0;         // How many registers it writes.
  std::uint8_t predicates = 0;  // How many it may write.
  bool is_uniform = false;      // Its results are uniform registers.
};

// By the low 9 bits of an instruction. The next 3 say where the operands come from. A count that is too high
// only costs precision, as does an opcode that is missing.
constexpr auto kOpcodes = [] {
  std::array<Opcode, 512> table{};
  std::fill(&table[0x140], &table[0x160], Opcode{kUnknownJump});
  const auto add = [&](Opcode opcode,
                       std::initializer_list<std::pair<const char*, std::size_t>> instructions) {
    for (const auto& [mnemonic, code] : instructions) table[code] = opcode;
  };
  add({kLoadConstant, kBySize}, {{"LDC", 0x182}});
  add({kLoadConstant, kBySize, 0, kUniform},
      {{"ULDC", 0x0b9}, {"ULDC with an index", 0x0bb}, {"LDCU", 0x1ac}});
  add({kMove, kTwoIfMarked}, {{"MOV", 0x002}});
  add({kMove, 1, 1, kUniform}, {{"R2UR", 0x0ca}, {"R2UR before sm_90", 0x1c2}});
  add({kMove, kTwoIfMarked, 0, kUniform}, {{"UMOV", 0x082}});
  add({kAdd, 1}, {{"VIADD", 0x036}});
  add({kAdd, 1, 2}, {{"IADD3", 0x010}});
  add({kAdd, 1, 2, kUniform}, {{"UIADD3", 0x090}});
  add({kAdd, 2, 2, kUniform}, {{"UIADD3.64", 0x097}});
  add({kMultiplyAdd, 1}, {{"SHF", 0x019}, {"IMAD", 0x024}});
  add({kMultiplyAdd, 1, 1}, {{"LEA", 0x011}});
  add({kMultiplyAdd, 1, 0, kUniform}, {{"USHF", 0x099}, {"UIMAD", 0x0a4}});
  add({kMultiplyAdd, 1, 1, kUniform}, {{"ULEA", 0x091}});
  add({kMin, 1}, {{"IMNMX", 0x017}});
  add({kMin, 1, 2}, {{"VIMNMX", 0x048}});
  add({kMin, 1, 2, kUniform}, {{"UVIMNMX", 0x04a}});
  add({kLogic, 1, 1}, {{"LOP3", 0x012}});
  add({kLogic, kTwoIfMarked}, {{"SEL", 0x007}});
  add({kLogic, 1, 1, kUniform}, {{"ULOP3", 0x092}});
  add({kLogic, kTwoIfMarked, 0, kUniform}, {{"USEL", 0x087}});
  add({kPermute, 1}, {{"PRMT", 0x016}});
  add({kPermute, 1, 0, kUniform}, {{"UPRMT", 0x096}});
  add({kCompare, 0, 2}, {{"ISETP", 0x00c}});
  add({kCompare, 0, 2, kUniform}, {{"UISETP", 0x08c}});
  add({kPredicateLogic, 0, 2}, {{"PLOP3", 0x01c}});
  add({kStoreLocal, 0}, {{"STL", 0x187}});
  add({kLoadGeneric, kBySize}, {{"LD", 0x180}});
  add({kUseTensorMap, 0}, {{"UTMALDG", 0x1b4}, {"UTMASTG", 0x1b5}, {"UTMAREDG", 0x1b6}});
  add({kExternalCall, 0}, {{"CALL.ABS", 0x143}});
  add({kBranch, 0}, {{"BRA", 0x147}});
  add({kIndirectBranch, 0}, {{"BRX", 0x149}, {"BRXU", 0x158}});
  add({kCall, 0}, {{"CALL.REL", 0x144}});
  add({kStop, 0}, {{"EXIT", 0x14d}, {"RET", 0x150}});
  add({kOther, 0},
      {{"R2P", 0x004},           {"STSM", 0x044},         {"NOP", 0x118},       {"DEPBAR", 0x11a},
       {"ENDCOLLECTIVE", 0x11b}, {"BAR", 0x11d},          {"BSYNC", 0x141},     {"BREAK", 0x142},
       {"BSSY", 0x145},          {"YIELD", 0x146},        {"WARPSYNC", 0x148},  {"RPCMOV", 0x152},
       {"BMOV", 0x156},          {"BPT", 0x15c},          {"NANOSLEEP", 0x15d}, {"ST", 0x185},
       {"STG", 0x186},           {"STS", 0x188},          {"RED", 0x18e},       {"CCTL", 0x18f},
       {"MEMBAR", 0x192},        {"REDG", 0x1a6},         {"ERRBAR", 0x1ab},    {"LDGSTS", 0x1ae},
       {"LDGDEPBAR", 0x1af},     {"UTMACMDFLUSH", 0x1b7}, {"UTMACCTL", 0x1b9},  {"FENCE", 0x1c6},
       {"UCGABAR", 0x1c7}});
  add({kOther, 0, 1}, {{"FCHK", 0x102}});
  add({kOther, 0, 2}, {{"FSETP", 0x00b}, {"DSETP", 0x02a}, {"HSETP2", 0x034}});
  add({kOther, 1},
      {{"P2R", 0x003},   {"FSEL", 0x008},  {"FSET", 0x00a},  {"IABS", 0x013},      {"SGXT", 0x01a},
       {"BMSK", 0x01b},  {"FMUL", 0x020},  {"FADD", 0x021},  {"FFMA", 0x023},      {"HADD2", 0x030},
       {"HFMA2", 0x031}, {"HMUL2", 0x032}, {"HSET2", 0x033}, {"HFMA2.MMA", 0x035}, {"F2FP", 0x03e},
       {"I2FP", 0x045},  {"BREV", 0x101},  {"F2F", 0x104},   {"F2I", 0x105},       {"I2F", 0x106},
       {"FRND", 0x107},  {"MUFU", 0x108},  {"POPC", 0x109},  {"S2R", 0x119},       {"BMOV", 0x155}});
  add({kOther, 1, 1}, {{"VOTE", 0x006},
                       {"FMNMX", 0x009},
                       {"IMAD.HI", 0x027},
                       {"FLO", 0x100},
                       {"B2R", 0x11c},
                       {"SHFL", 0x189}});
  add({kOther, 1, 2}, {{"VIADDMNMX", 0x046}});
  add({kOther, 2}, {{"CS2R", 0x005},
                    {"DMUL", 0x028},
                    {"DADD", 0x029},
                    {"DFMA", 0x02b},
                    {"F2F.64", 0x110},
                    {"F2I.64", 0x111},
                    {"I2F.64", 0x112},
                    {"FRND.64", 0x113},
                    {"LEPC", 0x14e},
                    {"RPCMOV", 0x153}});
  add({kOther, 2, 1}, {{"IMAD.WIDE", 0x025}, {"SYNCS", 0x1a7}});
  add({kOther, 4}, {{"LDSM", 0x03b}, {"HMMA", 0x03c}, {"ATOMS", 0x18c}});
  add({kOther, 4, 1}, {{"ATOM", 0x18a}, {"ATOM.CAS", 0x18b}, {"ATOMG", 0x1a8}, {"ATOMG.CAS", 0x1a9}});
  add({kOther, kBySize}, {{"LDL", 0x183}, {"LDS", 0x184}});
  add({kOther, kBySize, 1}, {{"LDG", 0x181}});
  add({kOther, 0, 2, kUniform}, {{"UPLOP3", 0x09c}});
  add({kOther, 1, 0, kUniform}, {{"UFMUL", 0x056},
                                 {"UI2F", 0x05a},
                                 {"UP2UR", 0x083},
                                 {"USGXT", 0x09a},
                                 {"UBMSK", 0x09b},
                                 {"S2UR", 0x1c3},
                                 {"REDUX", 0x1c4}});
  add({kOther, 1, 1, kUniform}, {{"ELECT", 0x02f}, {"VOTEU", 0x086}, {"UFLO", 0x0bd}});
  add({kOther, 2, 0, kUniform}, {{"SYNCS", 0x1b2}});
  add({kOther, 2, 1, kUniform}, {{"UIMAD.WIDE", 0x0a5}});
  return table;
}();

// Where the second and third operands come from.
enum Form : std::uint8_t {
  kThirdIsImmediate = 2,
  kThirdIsConstant = 3,
  kSecondIsImmediate = 4,
  kSecondIsConstant = 5,
  kSecondIsUniform = 6,
  kThirdIsUniform = 7,
};

constexpr Operand kZero = {Kind::kImmediate, 0};
constexpr Operand kAlways = {Kind::kImmediate, UINT32_MAX};

class Decoder {
 public:
  Decoder(Bytes code, std::uint32_t architecture)
      : bits_(read<__uint128_t>(code, 0, "an instruction")),
        architecture_(architecture),
        code_(field(0, 9)),
        form_(field(9, 3)),
        opcode_(find_opcode()) {}

  Instruction decode() const {
    Instruction found{.operation = opcode_.operation, .guard = predicate(12, has_uniform_sources())};
    found.constant = opcode_.operation == kLoadConstant ? loaded_constant() : operand_constant();
    const Operand result = register_at(16, opcode_.is_uniform);
    if (result.kind == Kind::kRegister) {
      const Register file_end = opcode_.is_uniform ? kPredicates : kUniformRegisters;
      const auto first = static_cast<Register>(result.value);
      found.results = {first, std::min(result_count(), static_cast<Register>(file_end - first))};
    }
    // R2UR and ELECT write a uniform register beside a predicate that is not.
    const bool are_uniform = opcode_.is_uniform && !is_r2ur() && code_ != 0x02f;
    for (std::uint32_t index = 0; index < opcode_.predicates; ++index) {
      const Operand written = predicate(81 + 3 * index, are_uniform);
      if (written.kind == Kind::kRegister)
        found.predicates[index] = {static_cast<Register>(written.value), 1};
    }
    if (code_ == 0x004) found.predicates[1] = {kPredicates, kUniformPredicates - kPredicates};  // R2P
    if (!read_arithmetic(found)) found.operation = kOther;
    read_control_and_memory(found);
    return found;
  }

 private:
  std::uint32_t field(std::uint32_t first, std::uint32_t count) const {
    return static_cast<std::uint32_t>((bits_ >> first) & ((std::uint64_t{1} << count) - 1));
  }
  std::int64_t signed_field(std::uint32_t first, std::uint32_t count) const {
    return static_cast<std::int64_t>(static_cast<__int128_t>(bits_ << (128 - first - count)) >>
                                     (128 - count));
  }
  bool bit(std::uint32_t index) const { return field(index, 1) != 0; }
  bool is_blackwell() const { return architecture_ >= 100; }
  bool is_r2ur() const { return code_ == 0x0ca || code_ == 0x1c2; }
  bool has_uniform_sources() const { return opcode_.is_uniform && !is_r2ur(); }

  Opcode find_opcode() const {
    if (is_blackwell() && code_ == 0x017) return {kOther, 2, 2};  // IMNMX.64
    if (is_blackwell() && code_ == 0x035) return bit(73) ? Opcode{kAdd, 2, 1} : Opcode{kAdd, 1, 1};  // IADD
    return kOpcodes[code_];
  }

  std::uint32_t access_bytes() const {
    constexpr std::array<std::uint32_t, 8> kSizes = {1, 1, 2, 2, 4, 8, 16, 32};
    return kSizes[field(73, 3)];
  }

  Register result_count() const {
    if (opcode_.results == kBySize) return static_cast<Register>((access_bytes() + 3) / 4);
    if (opcode_.results == kTwoIfMarked) return is_blackwell() && (bit(80) || has_swapped_operands()) ? 2 : 1;
    return opcode_.results;
  }

  bool has_swapped_operands() const {
    return form_ == kThirdIsImmediate || form_ == kThirdIsConstant || form_ == kThirdIsUniform;
  }

  // The last register of each file is always zero.
  Operand register_at(std::uint32_t first, bool is_uniform) const {
    const std::uint32_t width = is_uniform && !is_blackwell() ? 6 : 8;
    const std::uint32_t number = field(first, width);
    if (number == (1U << width) - 1) return kZero;
    return {Kind::kRegister, number + (is_uniform ? kUniformRegisters : 0U)};
  }

  // The last predicate is always true.
  Operand predicate(std::uint32_t first, bool is_uniform) const {
    const std::uint32_t number = field(first, 3);
    if (number == 7) return {Kind::kImmediate, UINT32_MAX, bit(first + 3)};
    return {Kind::kRegister, number + (is_uniform ? kUniformPredicates : kPredicates), bit(first + 3)};
  }

  std::optional<ConstantRead> loaded_constant() const {
    const bool is_ldcu = code_ == 0x1ac;
    const bool is_bindless = bit(91) && !is_ldcu && code_ != 0x0bb;
    if (field(54, 5) != 0 || is_bindless) return std::nullopt;
    return ConstantRead{static_cast<std::int32_t>(is_ldcu ? signed_field(37, 17) : signed_field(38, 16)),
                        access_bytes(), field(73, 3) == 1 || field(73, 3) == 3,
                        code_ == 0x0b9 ? kZero : register_at(24, opcode_.is_uniform)};
  }

  // Before Blackwell, arithmetic can take an operand straight from a constant bank.
  std::optional<ConstantRead> operand_constant() const {
    const bool is_conversion = code_ >= 0x110 && code_ <= 0x113;
    const bool is_arithmetic = code_ < 0x080 || (code_ >= 0x100 && code_ <= 0x113);
    if (is_blackwell() || !is_arithmetic || (form_ != kSecondIsConstant && form_ != kThirdIsConstant) ||
        field(54, 5) != 0 || bit(91)) {
      return std::nullopt;
    }
    const bool is_wide = (code_ >= 0x028 && code_ <= 0x02b) || (is_conversion && field(84, 2) == 3) ||
                         ((code_ == 0x025 || code_ == 0x027) && form_ == kThirdIsConstant);
    return ConstantRead{static_cast<std::int32_t>(signed_field(40, 14) * 4), is_wide ? 8U : 4U};
  }

  // The operand that may be an immediate, a constant or a uniform register.
  Operand flexible_operand(bool may_be_negated) const {
    Operand operand;
    switch (form_) {
      case kThirdIsImmediate:
      case kSecondIsImmediate: return {Kind::kImmediate, field(32, 32)};
      case kThirdIsConstant:
      case kSecondIsConstant: operand.kind = operand_constant() ? Kind::kConstant : Kind::kUnknown; break;
      case kSecondIsUniform:
      case kThirdIsUniform: operand = register_at(32, true); break;
      default: operand = register_at(32, has_uniform_sources());
    }
    operand.is_negated = may_be_negated && bit(63);
    return operand;
  }

  std::array<Operand, 3> three_sources(bool may_be_negated) const {
    Operand first = register_at(24, has_uniform_sources());
    Operand last = register_at(64, has_uniform_sources());
    first.is_negated = may_be_negated && bit(72);
    last.is_negated = may_be_negated && bit(75);
    if (has_swapped_operands()) return {first, last, flexible_operand(may_be_negated)};
    return {first, flexible_operand(may_be_negated), last};
  }

  bool read_comparison(Instruction& found) const {
    constexpr std::array<std::uint8_t, 4> kAndOrXor = {0xF0 & 0xCC, 0xF0 | 0xCC, 0xF0 ^ 0xCC, 0};
    found.sources = three_sources(false);
    found.sources[2] = predicate(87, opcode_.is_uniform);
    found.relation = static_cast<std::uint8_t>(field(76, 3));
    found.table = kAndOrXor[field(74, 2)];
    found.is_signed = bit(73);
    return !bit(72) && !bit(80) && !has_swapped_operands();  // Not for 64 bits.
  }

  // LEA and a left shift multiply by a power of two.
  bool read_multiply_add(Instruction& found) const {
    found.sources = three_sources(true);
    auto& [a, b, c] = found.sources;
    if (code_ % 0x80 == 0x011) {
      c = std::exchange(b, {Kind::kImmediate, 1U << field(75, 5)});
      return field(73, 2) == 0 && !bit(80) && !has_swapped_operands();
    }
    if (code_ % 0x80 != 0x019) return !bit(72) && !bit(74);
    const bool is_plain = form_ == kSecondIsImmediate && b.value < 32 && field(72, 9) == 0b110;  // SHF.L.U32
    b.value = 1U << (b.value % 32);
    c = kZero;
    return is_plain;
  }

  // A predicate's value has all bits set or none, so SEL is logic too.
  bool read_selection(Instruction& found) const {
    constexpr std::uint8_t kFirstIfThird = (0xF0 & 0xAA) | (0xCC & 0x55);
    found.sources = three_sources(false);
    auto& [a, b, c] = found.sources;
    c = predicate(87, opcode_.is_uniform);
    if (std::exchange(c.is_negated, false)) std::swap(a, b);
    found.table = kFirstIfThird;
    return !has_swapped_operands();
  }

  // False for a variant that carries, saturates, or works on parts of a register.
  bool read_arithmetic(Instruction& found) const {
    switch (opcode_.operation) {
      case kMove:
        found.sources[0] = is_r2ur() ? register_at(24, false) : flexible_operand(false);
        return !has_swapped_operands() && (code_ != 0x002 || field(72, 4) == 0xF) && field(84, 5) == 0;
      case kAdd:
        found.sources = three_sources(true);
        if (code_ == 0x035 || code_ == 0x036) found.sources[2] = kZero;
        return !bit(74) && !has_swapped_operands() && (code_ != 0x036 || field(72, 10) == 0);
      case kMultiplyAdd: return read_multiply_add(found);
      case kMin:
        found.sources = {register_at(24, opcode_.is_uniform), flexible_operand(false), kZero};
        found.operation = bit(90) ? kMax : kMin;
        found.is_signed = bit(code_ == 0x017 ? 73 : 72);
        return field(87, 3) == 7 && (code_ == 0x017 || field(73, 4) == 0) && !has_swapped_operands();
      case kLogic:
        if (code_ % 0x80 == 0x007) return read_selection(found);
        found.sources = three_sources(false);
        found.table = static_cast<std::uint8_t>(field(72, 8));
        return true;
      case kPermute: found.sources = three_sources(false); return field(72, 3) == 0;
      case kCompare: return read_comparison(found);
      case kPredicateLogic:
        found.sources = {predicate(87, false), predicate(77, false), predicate(68, bit(67))};
        found.table = static_cast<std::uint8_t>(field(72, 5) << 3 | field(64, 3));
        return form_ == kSecondIsImmediate;
      default: return true;
    }
  }

  void read_control_and_memory(Instruction& found) const {
    if (found.operation == kStoreLocal) {
      found.sources[0] = register_at(32, false);
      found.stored = static_cast<std::uint8_t>((access_bytes() + 3) / 4);
    }
    if (found.operation == kUseTensorMap) found.sources[0] = register_at(24, true);
    if (!found.ends_block()) return;
    found.distance =
        4 * (architecture_ < 90 ? signed_field(34, 48) : signed_field(34, 48) * 256 + field(16, 8));
    found.sources = {predicate(87, false), kAlways, kAlways};
    if (found.operation == kCall && bit(91)) found.operation = kUnknownJump;
    if (found.operation != kBranch) return;
    // BRA.U names a uniform predicate. Other modes, such as BRA.DIV, depend on the state of the warp.
    if (form_ == kThirdIsImmediate) found.sources[1] = predicate(24, true);
    if (form_ == kThirdIsImmediate ? bit(84) : field(32, 2) != 0) found.sources[2] = {};
  }

  __uint128_t bits_;
  std::uint32_t architecture_;
  std::uint32_t code_;
  std::uint32_t form_;
  Opcode opcode_;
};

// The registers that hold the complement of a number, and so -1 - index.
using Complements = std::bitset<kUniformRegisters>;

// Whether the instruction makes an address of such a register, or by a negative step.
bool goes_backwards(__uint128_t bits, Complements& complements) {
  constexpr unsigned kLea = 0x011, kLop3 = 0x012, kWideImad = 0x025;
  const auto opcode = static_cast<unsigned>(bits % kOpcodes.size());
  const auto byte_at = [&](unsigned first) { return static_cast<std::uint8_t>(bits >> first); };
  const bool is_negative = (bits >> 63 & 1) != 0, has_immediate = (bits >> 9 & 7) == kSecondIsImmediate;
  const bool scales_complement = (opcode == kLea || opcode == kWideImad) && complements[byte_at(24)];
  if (kOpcodes[opcode].results > 0 && !kOpcodes[opcode].is_uniform) {
    const std::uint8_t table = byte_at(72);
    complements[byte_at(16)] = opcode == kLop3 && (table == 0x0F || table == 0x33 || table == 0x55);
  }
  // The complement may also come after the scaling, as an exclusive or with minus the element's size.
  const bool flips_offset = opcode == kLop3 && has_immediate && byte_at(72) == 0x3C &&
                            static_cast<std::uint32_t>(bits >> 32) >= 0xFFFFFF00;
  return scales_complement || flips_offset || (is_negative && opcode == kWideImad && has_immediate);
}

// Whether all loads, or all stores, have negative offsets. A stencil has offsets of both signs.
class OffsetSigns {
 public:
  void add(__uint128_t bits, bool is_load) {
    ((bits >> 63 & 1) != 0 ? has_negative_ : has_other_).set(is_load ? 0 : 1);
  }
  bool are_only_negative() const { return (has_negative_ & ~has_other_).any(); }

 private:
  std::bitset<2> has_negative_, has_other_;
};

}  // namespace

bool is_known_architecture(std::uint32_t architecture) {
  constexpr auto kKnown = std::to_array<std::uint32_t>({75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121});
  return std::ranges::binary_search(kKnown, architecture);
}

std::int32_t address_slot(std::uint32_t architecture) {
  return architecture < 90 ? 0x40 : architecture == 90 ? 0x198 : 0x348;
}

Instruction decode(Bytes code, std::uint32_t architecture) { return Decoder(code, architecture).decode(); }

Habits habits_of(Bytes code, std::uint32_t architecture) {
  constexpr unsigned kLoad = 0x180, kLoadGlobal = 0x181, kStore = 0x185, kStoreGlobal = 0x186, kFence = 0x192;
  constexpr unsigned kAtomicGlobal = 0x1a8;
  // ATOM and RED, with their forms for global memory, for floats and with a comparison. RED has no result.
  constexpr std::array kAtomics = {0x18aU, 0x18bU, 0x1a2U, 0x1a3U, 0x1a8U, 0x1a9U};
  constexpr std::array kReductions = {0x18eU, 0x1a6U};
  Habits habits;
  bool has_atomic = false;
  Complements complements;
  OffsetSigns offsets;
  const unsigned system_scope = architecture >= 80 ? 10 : 11;
  std::optional<std::int64_t> last_poll;
  for (std::size_t at = 0; is_known_architecture(architecture) && at + kInstructionBytes <= code.size();
       at += kInstructionBytes) {
    const auto bits = read<__uint128_t>(code, at, "an instruction");
    const auto opcode = static_cast<unsigned>(bits % kOpcodes.size());
    // STRONG.GPU or STRONG.SYS.
    const auto scope = static_cast<unsigned>(bits >> 77) % 16;
    const bool is_strong = scope >= 10 || (scope == 7 && architecture >= 80);
    const bool is_atomic = std::ranges::count(kAtomics, opcode) > 0;
    has_atomic |= is_atomic || std::ranges::count(kReductions, opcode) > 0;
    habits.stores_plainly |= opcode == kStoreGlobal;
    habits.may_signal |=
        has_atomic || opcode == kFence || (is_strong && (opcode == kStore || opcode == kStoreGlobal));
    const bool is_load = opcode == kLoad || opcode == kLoadGlobal;
    const bool has_no_operand = static_cast<std::uint8_t>(bits >> 32) == UINT8_MAX;  // As atomicAdd(flag, 0).
    // Only STRONG.SYS, since __ldcg is strong too.
    const bool is_volatile = is_load && scope == system_scope;
    habits.may_poll |= is_volatile || (opcode == kAtomicGlobal && has_no_operand);
    habits.may_go_backwards |= goes_backwards(bits, complements);
    if (opcode == kLoadGlobal || opcode == kStoreGlobal) offsets.add(bits, is_load);
    constexpr unsigned kAlwaysTrue = 7;
    habits.has_conditions |= (bits >> 12) % 8 != kAlwaysTrue;
    if (is_atomic || (is_strong && is_load)) last_poll = at;
    if (last_poll && kOpcodes[opcode].operation == kBranch) {
      habits.may_poll |= static_cast<std::int64_t>(at + kInstructionBytes) +
                             decode(code.subspan(at), architecture).distance <=
                         *last_poll;
    }
  }
  habits.stores_plainly &= !has_atomic;
  habits.may_go_backwards |= offsets.are_only_negative();
  return habits;
}

}  // namespace kspy::binary::sass
