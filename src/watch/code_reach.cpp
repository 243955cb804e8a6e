#include "watch/code_reach.h"

#include <bit>
#include <cstring>
#include <map>

#include "base/ranges.h"

namespace kspy::watch {
namespace {

using collect::narrowed;
using collect::PtxProgram;
using collect::PtxStep;
using collect::PtxValue;
using Wide = __int128_t;

constexpr std::size_t kGridAxes = 6;  // A thread's x, y and z, and then its block's.
constexpr std::uint8_t kAnyAxis = (1 << kGridAxes) - 1, kByData = 1 << kGridAxes;

struct Limits {
  Wide least, most;
};

// The numbers from `first` to `first + spread`, modulo 2 to the `bits`.
struct Interval {
  std::uint64_t first = 0, spread = UINT64_MAX;
  std::uint8_t bits = 64;
  std::uint8_t varies_with = kByData;  // A bit for each axis. 0 if there is no spread.
  std::int16_t pointer = PtxValue::kNoPointer;
  bool is_in_params = false, is_set = true;

  static Interval of(Limits limits, unsigned bits, std::uint8_t varies_with) {
    const std::uint64_t all = narrowed(UINT64_MAX, bits);
    const auto spread = static_cast<std::uint64_t>(std::min<__uint128_t>(
        static_cast<__uint128_t>(limits.most) - static_cast<__uint128_t>(limits.least), all));
    return {spread == all ? 0 : narrowed(static_cast<std::uint64_t>(limits.least), bits), spread,
            static_cast<std::uint8_t>(bits), spread > 0 ? varies_with : std::uint8_t{0}};
  }

  // As an instruction of that type sees it.
  Limits as(unsigned width, bool is_signed) const {
    const std::uint64_t all = narrowed(UINT64_MAX, std::min<unsigned>(width, bits));
    is_signed = is_signed && width <= bits;
    const Wide least =
        is_signed ? Wide{static_cast<std::int64_t>(narrowed(first, width, true))} : Wide{first & all};
    const Wide top = is_signed ? all / 2 : all;
    return least + spread <= top ? Limits{least, least + spread} : Limits{top - all, top};
  }

  friend bool operator==(const Interval&, const Interval&) = default;
};

// Of a function that only rises or only falls with each of its arguments.
Limits at_corners(Limits a, Limits b, auto function) {
  const auto [least, most] = std::minmax({function(a.least, b.least), function(a.least, b.most),
                                          function(a.most, b.least), function(a.most, b.most)});
  return {least, most};
}

Wide bits_up_to(Wide number) { return (Wide{1} << std::bit_width(static_cast<std::uint64_t>(number))) - 1; }

// A number is the bits that all of its interval share, and some lower ones.
Limits combine_bits(PtxStep::Op op, Limits a, Limits b) {
  const Wide open_a = bits_up_to(a.least ^ a.most), open_b = bits_up_to(b.least ^ b.most);
  const Wide sure_a = a.least & ~open_a, sure_b = b.least & ~open_b;
  if (op == PtxStep::kXor)
    return {(sure_a ^ sure_b) & ~(open_a | open_b), (sure_a ^ sure_b) | open_a | open_b};
  if (op == PtxStep::kOr) {
    return {std::max({a.least, b.least, sure_a | sure_b}),
            std::min(a.most + b.most, sure_a | open_a | sure_b | open_b)};
  }
  if (open_a == 0) std::swap(a, b);
  // Such a mask only rounds down what varies.
  const auto cleared = static_cast<std::uint64_t>(~b.least & (open_a | open_b));
  if (b.least == b.most && (cleared & (cleared + 1)) == 0) return {a.least & b.least, a.most & b.least};
  return {sure_a & sure_b, std::min({a.most, b.most, (sure_a | open_a) & (sure_b | open_b)})};
}

Limits remainders(Limits a, Limits b) {
  const bool has_one_quotient = a.least / b.most == a.most / b.least;
  if (!has_one_quotient) return {0, std::min(a.most, b.most - 1)};
  return at_corners(a, b, [quotient = a.least / b.most](Wide x, Wide y) { return x - quotient * y; });
}

Limits compare_limits(std::uint8_t relation, Limits a, Limits b) {
  const int possible = (a.least < b.most ? PtxStep::kLess : 0) | (a.most > b.least ? PtxStep::kGreater : 0) |
                       (a.least <= b.most && b.least <= a.most ? PtxStep::kEqual : 0);
  return {(possible & ~relation) == 0 ? 1 : 0, (possible & relation) != 0 ? 1 : 0};
}

std::optional<Limits> limits_of_field(const PtxStep& step, const Interval& source, const Interval& start,
                                      const Interval& length) {
  if (start.spread > 0 || length.spread > 0 || start.first > 63 || length.first - 1 > 62 ||
      (step.is_signed && start.first + length.first > step.source_bits))
    return std::nullopt;
  const Wide mask = (Wide{1} << length.first) - 1, top = step.is_signed ? mask / 2 : mask;
  const Limits whole = source.as(step.source_bits, false);
  const Limits field =
      combine_bits(PtxStep::kAnd, {whole.least >> start.first, whole.most >> start.first}, {mask, mask});
  return field.most <= top ? field : Limits{top - mask, top};
}

// Nothing if the result can be any number.
std::optional<Limits> limits_of(const PtxStep& step, const Interval& first, const Interval& second,
                                const Interval& third) {
  using enum PtxStep::Op;
  const unsigned width = step.source_bits;
  // The low bits of a product are the same either way, and two signed factors cannot overflow.
  const bool is_low_product = step.op == kMultiplyAdd && step.result_bits == width;
  const bool is_signed = is_low_product || (step.is_signed && (step.op < kAnd || step.op > kXor));
  const Limits a = first.as(width, is_signed), b = second.as(width, is_signed), shift = second.as(32, false);
  const auto from = [](const Interval& each) { return Limits{each.first, Wide{each.first} + each.spread}; };
  const auto sum = [](Limits x, Limits y) { return Limits{x.least + y.least, x.most + y.most}; };
  const auto corners = [&](auto function) { return at_corners(a, b, function); };
  switch (step.op) {
    case kMove: return step.result_bits <= std::min<unsigned>(width, first.bits) ? from(first) : a;
    case kAdd: return sum(first.bits < width ? a : from(first), second.bits < width ? b : from(second));
    case kSubtract: return Limits{a.least - b.most, a.most - b.least};
    case kMultiplyAdd:
      if (width == 64 && !is_signed) break;
      return sum(corners([](Wide x, Wide y) { return x * y; }), third.as(step.result_bits, true));
    case kMultiplyHigh:
      return corners([&](Wide x, Wide y) {
        return is_signed
                   ? x * y >> width
                   : static_cast<Wide>(static_cast<__uint128_t>(x) * static_cast<__uint128_t>(y) >> width);
      });
    case kDivide:
      if (b.least <= 0) break;
      return corners([](Wide x, Wide y) { return x / y; });
    case kRemainder:
      if (a.least < 0 || b.least <= 0) break;
      return remainders(a, b);
    case kShiftLeft:
      if (shift.most > 62) break;
      return at_corners(first.as(width, true), shift, [](Wide x, Wide y) { return x * (Wide{1} << y); });
    case kShiftRight: return at_corners(a, shift, [](Wide x, Wide y) { return x >> std::min<Wide>(y, 64); });
    case kExtract: return limits_of_field(step, first, second, third);
    case kXor:
      if (const Wide all = narrowed(UINT64_MAX, width); b.least == all)
        return Limits{all - a.most, all - a.least};
      [[fallthrough]];
    case kAnd:
    case kOr: return combine_bits(step.op, a, b);
    case kMin: return corners([](Wide x, Wide y) { return std::min(x, y); });
    case kMax: return corners([](Wide x, Wide y) { return std::max(x, y); });
    case kCompare: return compare_limits(step.relation, a, b);
    default: break;
  }
  return std::nullopt;
}

class CodeReach {
 public:
  CodeReach(const PtxProgram& program, wire::Bytes params, std::span<const std::uint32_t> pointers)
      : program_(program),
        steps_(program.steps),
        params_(params),
        pointers_(pointers),
        uses_(pointers.size()) {}

  // Nothing if it has given up.
  std::optional<std::vector<std::optional<ByteRange>>> find(const wire::Shape& shape, std::int64_t most_steps,
                                                            bool is_exact) {
    work_left_ = most_steps;
    is_exact_ = is_exact;
    Box all{}, first{};
    for (std::size_t axis = 0; axis < kGridAxes; ++axis)
      all[axis].most = std::max(axis < 3 ? shape.block[axis] : shape.grid[axis - 3], 1U) - 1;
    // The first and the last threads most likely touch both ends, so that the others need no closer look.
    for (std::vector<Box> boxes = {all, first}; !boxes.empty() && work_left_ > 0;) {
      Box lower = boxes.back();
      boxes.pop_back();
      const std::uint8_t axes = run(shape, lower) & kAnyAxis;
      if (axes == 0) continue;
      const auto axis = static_cast<std::size_t>(std::bit_width(axes) - 1);
      Box upper = lower;
      lower[axis].most = (lower[axis].least + lower[axis].most) / 2;
      upper[axis].least = lower[axis].most + 1;
      boxes.insert(boxes.end(), {lower, upper});
    }
    if (work_left_ <= 0) return std::nullopt;
    std::vector<std::optional<ByteRange>> found(uses_.size());
    for (std::size_t index = 0; index < found.size(); ++index) {
      // A pointer that is stored, or seems unused, may have come back by a way that is not followed.
      const auto& [seen, bound, is_lost, is_stored] = uses_[index];
      if (!is_lost && ((bound.size > 0 && !is_stored) || !has_unknown_pointer_)) found[index] = bound;
    }
    return found;
  }

 private:
  using Box = std::array<Limits, kGridAxes>;
  using Registers = std::vector<Interval>;

  struct PointerUses {
    ByteRange seen;   // By boxes that could not be more exact.
    ByteRange bound;  // Of all. It may be a little wider.
    bool is_lost = false;
    bool is_stored = false;  // In global memory.
  };

  Registers start_of(const wire::Shape& shape, const Box& box) {
    Registers registers(program_.registers.size());
    std::ranges::transform(program_.registers, registers.begin(), [](const PtxValue& value) {
      return value.is_known() ? Interval{value.bits, 0, 64, 0, PtxValue::kNoPointer, value.is_in_params}
                              : Interval{.is_set = value.state != PtxValue::kUnset};
    });
    for (std::size_t axis = 0; axis < kGridAxes; ++axis) {
      const Wide size = axis < 3 ? shape.block[axis] : shape.grid[axis - 3];
      registers[PtxProgram::kThread + axis] =
          Interval::of(box[axis], 32, static_cast<std::uint8_t>(1 << axis));
      registers[PtxProgram::kBlockSize + axis] = Interval::of({size, size}, 32, 0);
    }
    const auto thread = [&](Wide Limits::* end) {
      return box[0].*end + shape.block[0] * (box[1].*end + shape.block[1] * box[2].*end);
    };
    const auto threads = std::span(registers).subspan(PtxProgram::kThread, 3);
    registers[PtxProgram::kLane] =
        Interval::of(remainders({thread(&Limits::least), thread(&Limits::most)}, {32, 32}), 32,
                     threads[0].varies_with | threads[1].varies_with | threads[2].varies_with);
    work_left_ -= std::ssize(registers);
    return registers;
  }

  // Returns the axes along which the box must be halved, or 0. Where the data decides, it takes both ways,
  // the one that is further behind first, and joins them where they meet.
  std::uint8_t run(const wire::Shape& shape, const Box& box) {
    ways_ = {};
    ways_[0] = start_of(shape, box);
    rounds_.clear();
    decided_.assign(steps_.size(), false);
    while (!ways_.empty() && work_left_ > 0) {
      auto way = ways_.extract(ways_.begin());
      registers_ = std::move(way.mapped());
      if (const std::uint8_t axes = follow(way.key()); axes != 0) return axes;
    }
    return 0;
  }

  std::uint8_t follow(std::size_t at) {
    for (; at < steps_.size() && --work_left_ > 0; ++at) {
      if (!ways_.empty() && ways_.begin()->first <= at) return add_way(at, std::move(registers_)), 0;
      const PtxStep& step = steps_[at];
      const Limits guard = registers_[step.guard].as(1, false);
      const std::uint8_t doubt = guard.least != guard.most ? registers_[step.guard].varies_with : 0;
      if (step.op == PtxStep::kBranch) decided_[at] = step.guard != 0 && doubt == 0;
      if (doubt == 0 && (guard.least != 0) == step.is_guard_negated) continue;
      if (step.op < PtxStep::kBranch) {
        if (const std::uint8_t axes = carry_out(step, doubt); axes != 0) return axes;
        continue;
      }
      if (doubt != 0 && (doubt & kByData) == 0) return doubt;
      if (step.op == PtxStep::kBranch && step.offset < steps_.size())
        jump(at, step.offset, doubt != 0 ? Registers(registers_) : std::move(registers_));
      if (doubt == 0) break;
      work_left_ -= std::ssize(registers_) / 4;
    }
    return 0;
  }

  void add_way(std::size_t at, Registers registers) {
    const auto [known, is_new] = ways_.try_emplace(at, std::move(registers));
    if (is_new) return;
    // NOLINTNEXTLINE(bugprone-use-after-move): try_emplace takes it only for a new entry.
    std::ranges::transform(
        known->second, registers, known->second.begin(),
        [this](const Interval& one, const Interval& other) { return either(one, other, kByData); });
    work_left_ -= std::ssize(known->second) / 4;
  }

  // A loop that counts is followed round by round. In any other, what changes can be anything.
  void jump(std::size_t from, std::size_t to, Registers registers) {
    if (to > from) return add_way(to, std::move(registers));
    bool is_counted = false;
    for (std::size_t at = to; at <= from; ++at) {
      const bool may_end_loop = at == from || steps_[at].offset > from || steps_[at].offset < to;
      is_counted = is_counted || (decided_[at] && may_end_loop);
      decided_[at] = false;
    }
    work_left_ -= static_cast<std::int64_t>(from - to) / 8;
    if (is_counted) {
      rounds_.erase(rounds_.lower_bound(to), rounds_.upper_bound(from));
      return add_way(to, std::move(registers));
    }
    const auto [round, is_first] = rounds_.try_emplace(from, registers);
    if (!is_first) {
      std::ranges::transform(
          round->second, registers, registers.begin(), [this](const Interval& was, const Interval& is) {
            const Interval joined = either(was, is, kByData);
            return was == joined || !was.is_set ? joined : Interval{.pointer = joined.pointer};
          });
      work_left_ -= std::ssize(registers);
      if (std::exchange(round->second, registers) == registers) return;
    }
    add_way(to, std::move(registers));
  }

  Interval either(const Interval& one, const Interval& other, std::uint8_t doubt) {
    if (one == other || !other.is_set) return one;
    if (!one.is_set) return other;
    if (one.pointer != other.pointer || one.is_in_params || other.is_in_params) {
      lose(one), lose(other);
      return {};
    }
    // A register has one width, but a literal has all.
    const unsigned bits = std::min(one.bits, other.bits);
    if (one.bits != other.bits && (one.bits > bits ? one : other).as(64, false).most >> bits != 0)
      return {.pointer = one.pointer};
    const Limits a = one.as(bits, true), b = other.as(bits, true);
    Interval joined = Interval::of({std::min(a.least, b.least), std::max(a.most, b.most)}, bits,
                                   one.varies_with | other.varies_with | doubt);
    joined.pointer = one.pointer;
    return joined;
  }

  void lose(const Interval& value) {
    if (value.pointer >= 0) uses_[static_cast<std::size_t>(value.pointer)].is_lost = true;
    // Any pointer among the parameters may be loaded through it.
    if (value.is_in_params) work_left_ = 0;
  }

  std::uint8_t carry_out(const PtxStep& step, std::uint8_t doubt) {
    const Interval& source = registers_[step.sources[0]];
    if (step.op == PtxStep::kEscape && step.is_data && source.pointer >= 0) {
      uses_[static_cast<std::size_t>(source.pointer)].is_stored = true;
      return 0;
    }
    if (step.op == PtxStep::kEscape) return lose(source), 0;
    if (step.op == PtxStep::kAccess) return access(step, source, doubt);
    if (step.op == PtxStep::kLoadParam && source.is_in_params && source.spread > 0) {
      if ((source.varies_with & kByData) == 0) return source.varies_with;
      lose(source);
    }
    const Interval value = step.op == PtxStep::kLoadParam ? load(step, source) : evaluate(step);
    // The last register takes the results for those that can also hold what is not followed.
    if (step.result + 1 == registers_.size()) return lose(value), 0;
    Interval& result = registers_[step.result];
    result = doubt == 0 ? value : either(result, value, doubt);
    return 0;
  }

  std::uint8_t access(const PtxStep& step, const Interval& address, std::uint8_t doubt) {
    constexpr std::uint64_t kMostSpread = std::uint64_t{1} << 40, kLeastSlack = 256;
    if (address.is_in_params) lose(address);
    has_unknown_pointer_ |= address.pointer < 0;
    if (address.pointer < 0) return 0;
    PointerUses& uses = uses_[static_cast<std::size_t>(address.pointer)];
    const Interval& size = registers_[step.sources[1]];
    const auto most_size = static_cast<std::uint64_t>(size.as(32, false).most);
    if (uses.is_lost || most_size == 0) return 0;
    const ByteRange range{address.first + step.offset, address.spread + most_size};
    const bool is_sane =
        address.spread < kMostSpread && range.address < range.end() && most_size < UINT32_MAX;
    const std::uint64_t slack = is_exact_ ? 0 : uses.seen.size / 64 + kLeastSlack;
    if (!is_sane || range.address + slack < uses.seen.address || range.end() > uses.seen.end() + slack) {
      // A mask is the likelier cause.
      if (const std::uint8_t axes = (doubt | size.varies_with) & kAnyAxis; axes != 0) return axes;
      if (const std::uint8_t axes = address.varies_with & kAnyAxis; axes != 0) return axes;
      uses.is_lost = !is_sane;
      uses.seen = hull_of(uses.seen, range);
    }
    uses.bound = hull_of(uses.bound, range);
    return 0;
  }

  Interval load(const PtxStep& step, const Interval& address) {
    const std::uint64_t offset = address.first + step.offset;
    if (!address.is_in_params || offset > params_.size() || step.size > params_.size() - offset) return {};
    Interval value{0, 0, 64, 0};
    std::memcpy(&value.first, &params_[offset], step.size);
    value.first = narrowed(value.first, 8 * step.size, step.is_signed);
    const auto pointer = std::ranges::find(pointers_, offset);
    if (pointer != pointers_.end()) value.pointer = static_cast<std::int16_t>(pointer - pointers_.begin());
    // A struct may be copied in halves.
    if (step.size < sizeof value.first) lose(value);
    return value;
  }

  Interval evaluate(const PtxStep& step) {
    const Interval &first = registers_[step.sources[0]], &second = registers_[step.sources[1]],
                   &third = registers_[step.sources[2]];
    if (step.op == PtxStep::kSelect) {
      const auto given = [](Interval each) { return each.is_set = true, each; };
      const Limits choice = third.as(1, false);
      return choice.least != choice.most ? either(given(first), given(second), third.varies_with)
                                         : given(choice.least != 0 ? first : second);
    }
    const std::uint8_t varies_with = first.varies_with | second.varies_with | third.varies_with;
    std::optional<Limits> limits;
    if (varies_with != 0) {
      limits = limits_of(step, first, second, third);
    } else if (const auto number = collect::compute_step(step, first.first, second.first, third.first)) {
      limits = {*number, *number};
    }
    Interval value = Interval::of(limits.value_or(Limits{0, UINT64_MAX}), step.result_bits,
                                  varies_with != 0 ? varies_with : kByData);
    // The distance between two places behind one pointer points nowhere.
    constexpr Wide kFar = Wide{1} << 32;
    const bool is_distance = step.op == PtxStep::kSubtract && first.pointer >= 0 &&
                             first.pointer == second.pointer && value.as(64, true).least > -kFar &&
                             value.as(64, true).most < kFar;
    if (step.op == PtxStep::kCompare || is_distance) return value;
    for (const Interval* source : {&first, &second, &third}) {
      if (source->pointer < 0 && !source->is_in_params) continue;
      const bool has_other = value.is_in_params || (value.pointer >= 0 && value.pointer != source->pointer);
      if (step.result_bits < 64 || has_other) lose(value), lose(*source);
      value.pointer = source->pointer;
      value.is_in_params = source->is_in_params;
    }
    return value;
  }

  const PtxProgram& program_;
  const std::vector<PtxStep>& steps_;
  wire::Bytes params_;
  std::span<const std::uint32_t> pointers_;
  std::vector<PointerUses> uses_;
  bool is_exact_ = false;
  bool has_unknown_pointer_ = false;  // Some access goes through none of them.
  std::int64_t work_left_ = 0;        // In steps.

  // Of the run that is under way.
  Registers registers_;
  std::map<std::size_t, Registers> ways_;    // By the step at which each goes on.
  std::map<std::size_t, Registers> rounds_;  // By the branch back of a loop that does not count.
  std::vector<bool> decided_;                // Those branches whose guard was known in this round.
};

}  // namespace

std::vector<std::optional<ByteRange>> reach_of_code(const PtxProgram& program, const wire::Shape& shape,
                                                    wire::Bytes params,
                                                    std::span<const std::uint32_t> pointers,
                                                    std::int64_t most_steps) {
  // Exact ranges are the same for two builds of a kernel, whose captures can then be compared.
  auto found = CodeReach(program, params, pointers).find(shape, most_steps / 4, true);
  if (!found) found = CodeReach(program, params, pointers).find(shape, most_steps - most_steps / 4, false);
  return found.value_or(std::vector<std::optional<ByteRange>>(pointers.size()));
}

}  // namespace kspy::watch
