#include "collect/order/thread_sampler.h"

#include <set>

#include "base/ranges.h"
#include "record/ordering.h"

namespace kspy::collect {
namespace {

using record::volume_of;
using Bits = std::optional<std::uint64_t>;

// Of a register that holds either.
PtxValue either(const PtxValue& one, const PtxValue& other) {
  if (one == other) return one;
  return {0, PtxValue::kUnknown, false, one.pointer == other.pointer ? one.pointer : PtxValue::kNoPointer};
}

// What one thread does through one pointer, by one kind of access.
struct ThreadAccesses {
  std::vector<ByteRange> certain;  // In order, with neighbours joined.
  ByteRange conditional;           // Around those that depend on unknown values.
  bool has_unknown_address = false;
};

struct ThreadResult {
  std::uint64_t block = 0;
  std::vector<std::array<ThreadAccesses, PtxStep::kAccessCount>> by_pointer;
  bool has_loop = false;
};

// Follows both ways of a branch that is not known, in one pass. While another way is open, an assignment may
// not happen.
class ThreadRun {
 public:
  ThreadRun(const PtxProgram& program, wire::Bytes params, std::span<const std::uint32_t> pointers,
            SampledLaunch& sampled)
      : program_(program), steps_(program.steps), params_(params), pointers_(pointers), sampled_(sampled) {}

  ThreadResult run(const wire::Shape& shape, std::uint64_t block, std::uint64_t thread) {
    result_ = {block, decltype(result_.by_pointer)(pointers_.size())};
    registers_ = program_.registers;
    registers_[PtxProgram::kLane] = {thread % 32, PtxValue::kKnown};
    for (std::uint32_t axis = 0; axis < 3; ++axis) {
      registers_[PtxProgram::kThread + axis] = {thread % shape.block[axis], PtxValue::kKnown};
      registers_[PtxProgram::kBlock + axis] = {block % shape.grid[axis], PtxValue::kKnown};
      registers_[PtxProgram::kBlockSize + axis] = {shape.block[axis], PtxValue::kKnown};
      registers_[PtxProgram::kGridSize + axis] = {shape.grid[axis], PtxValue::kKnown};
      thread /= shape.block[axis];
      block /= shape.grid[axis];
    }
    is_visited_.assign(steps_.size(), false);
    work_left_ = 16 * steps_.size();
    for (open_ = {0}; !open_.empty();) follow(open_.extract(open_.begin()).value());
    for (auto& accesses : result_.by_pointer)
      std::ranges::for_each(accesses, join_neighbours, &ThreadAccesses::certain);
    return std::move(result_);
  }

 private:
  static void join_neighbours(std::vector<ByteRange>& ranges) {
    std::ranges::sort(ranges);
    std::vector<ByteRange> joined;
    for (const ByteRange range : ranges) {
      !joined.empty() && range.address <= joined.back().end()
          ? void(joined.back() = hull_of(joined.back(), range))
          : joined.push_back(range);
    }
    ranges = std::move(joined);
  }

  // Until this way ends or jumps.
  void follow(std::size_t at) {
    for (; at < steps_.size(); ++at) {
      if (is_visited_[at]) return void(result_.has_loop = true);
      is_visited_[at] = true;
      if (!open_.empty()) open_.erase(at);
      const PtxStep& step = steps_[at];
      const PtxValue& guard = registers_[step.guard];
      const bool is_sure = guard.is_known();
      if (is_sure && ((guard.bits & 1) != 0) == step.is_guard_negated) continue;
      if (step.op < PtxStep::kBranch) {
        carry_out(step, is_sure && open_.empty());
      } else if (step.op == PtxStep::kBranch && step.offset < steps_.size() && is_visited_[step.offset]) {
        note_if_polling(step.offset, at);
        leave_loop(at, step.offset);
        if (step.guard == 0) return;
      } else {
        if (step.op == PtxStep::kBranch) open_.insert(step.offset);
        if (is_sure) return;
      }
    }
  }

  // Such a loop loads what others store meanwhile, and ends when the data says so. A compare-and-swap that
  // expects an unknown value only updates its word.
  void note_if_polling(std::size_t first, std::size_t last) {
    const std::span loop = std::span(steps_).subspan(first, last + 1 - std::min(first, last));
    const auto is_unsure_exit = [&](const PtxStep& step) {
      return step.op == PtxStep::kBranch && (&step == &loop.back() || step.offset > last) &&
             !registers_[step.guard].is_known();
    };
    if (std::ranges::none_of(loop, is_unsure_exit)) return;
    for (const PtxStep& load : loop) {
      if (!load.may_poll || !registers_[load.sources[2]].is_known()) continue;
      const std::int16_t pointer = registers_[load.sources[0]].pointer;
      (pointer >= 0 ? sampled_.by_pointer[static_cast<std::size_t>(pointer)].is_polled
                    : sampled_.polls_elsewhere) = true;
    }
  }

  // Skips the later rounds, after which any of its exits may be taken.
  void leave_loop(std::size_t from, std::size_t to) {
    result_.has_loop = true;
    for (std::size_t at = std::min(from, to); at <= std::max(from, to); ++at) {
      const PtxStep& step = steps_[at];
      if (step.op < PtxStep::kAccess)
        registers_[step.result] = {0, PtxValue::kUnknown, false, registers_[step.result].pointer};
      if (step.op == PtxStep::kBranch && step.offset > from) open_.insert(step.offset);
    }
    // Only a damaged kernel has so many loops within each other.
    work_left_ -= std::min(work_left_, std::max(from, to) - std::min(from, to));
    if (work_left_ == 0) is_visited_.assign(steps_.size(), true), open_.clear();
  }

  void carry_out(const PtxStep& step, bool is_certain) {
    const PtxValue& source = registers_[step.sources[0]];
    if (step.op == PtxStep::kEscape) return step.is_data ? void() : let_escape(source);
    if (step.op == PtxStep::kAccess) return access(step, source, is_certain);
    const PtxValue value = step.op == PtxStep::kLoadParam ? load(step, source) : evaluate(step);
    PtxValue& result = registers_[step.result];
    if (is_certain || result.state == PtxValue::kUnset) return void(result = value);
    if (result.pointer != value.pointer) let_escape(result), let_escape(value);
    result = either(result, value);
  }

  std::int16_t pointer_at(std::uint64_t offset) const {
    const auto found = std::ranges::lower_bound(pointers_, offset);
    return found != pointers_.end() && *found == offset ? static_cast<std::int16_t>(found - pointers_.begin())
                                                        : PtxValue::kNoPointer;
  }

  // A TMA descriptor begins with its pointer.
  std::int16_t pointer_in(const PtxValue& value) const {
    return value.is_in_params ? pointer_at(value.bits) : value.pointer;
  }

  void let_escape(const PtxValue& value) {
    if (const std::int16_t pointer = pointer_in(value); pointer >= 0)
      sampled_.by_pointer[static_cast<std::size_t>(pointer)].escapes = true;
  }

  void access(const PtxStep& step, const PtxValue& address, bool is_certain) {
    const PtxValue& size = registers_[step.sources[1]];
    const std::int16_t pointer =
        address.is_in_params && size.is_known() ? PtxValue::kNoPointer : pointer_in(address);
    if (pointer < 0 || (size.is_known() && size.bits == 0)) return;
    ThreadAccesses& accesses = result_.by_pointer[static_cast<std::size_t>(pointer)][step.access];
    const ByteRange range{address.bits + step.offset, size.bits};
    if (!address.is_known() || !size.is_known() || range.end() <= range.address) {
      accesses.has_unknown_address = true;
    } else if (is_certain) {
      accesses.certain.push_back(range);
    } else {
      accesses.conditional = hull_of(accesses.conditional, range);
    }
  }

  PtxValue load(const PtxStep& step, const PtxValue& address) const {
    const std::uint64_t offset = address.bits + step.offset;
    if (!address.is_in_params || offset > params_.size() || step.size > params_.size() - offset)
      return {0, PtxValue::kUnknown};
    std::uint64_t bits = 0;
    std::memcpy(&bits, &params_[offset], step.size);
    return {narrowed(bits, 8 * step.size, step.is_signed), PtxValue::kKnown, false,
            step.size == sizeof bits ? pointer_at(offset) : PtxValue::kNoPointer};
  }

  PtxValue evaluate(const PtxStep& step) {
    const PtxValue &first = registers_[step.sources[0]], &second = registers_[step.sources[1]],
                   &third = registers_[step.sources[2]];
    if (step.op == PtxStep::kSelect) {
      if (!third.is_known() && first.pointer != second.pointer) let_escape(first), let_escape(second);
      PtxValue chosen = !third.is_known() ? either(first, second) : (third.bits & 1) != 0 ? first : second;
      if (chosen.state == PtxValue::kUnset) chosen.state = PtxValue::kUnknown;
      return chosen;
    }
    // An index that is out of range masks an access whatever the data says.
    for (const PtxValue* mask : {&first, &second}) {
      if (step.result_bits == 1 && mask->is_known() &&
          step.op == ((mask->bits & 1) != 0 ? PtxStep::kOr : PtxStep::kAnd))
        return *mask;
    }
    const Bits bits = first.is_known() && second.is_known() && third.is_known()
                          ? compute_step(step, first.bits, second.bits, third.bits)
                          : std::nullopt;
    PtxValue value{narrowed(bits.value_or(0), step.result_bits),
                   bits ? PtxValue::kKnown : PtxValue::kUnknown};
    // The distance between two pointers points nowhere.
    if (step.op == PtxStep::kCompare || step.result_bits < 64 || (first.pointer >= 0 && second.pointer >= 0))
      return value;
    value.pointer =
        step.op == PtxStep::kMultiplyAdd ? third.pointer : std::max(first.pointer, second.pointer);
    value.is_in_params = bits && (first.is_in_params || second.is_in_params || third.is_in_params);
    return value;
  }

  const PtxProgram& program_;
  const std::vector<PtxStep>& steps_;
  wire::Bytes params_;
  std::span<const std::uint32_t> pointers_;
  SampledLaunch& sampled_;

  std::vector<PtxValue> registers_;
  std::vector<bool> is_visited_;
  std::set<std::size_t> open_;  // Where the other ways go on.
  std::size_t work_left_ = 0;
  ThreadResult result_;
};

// Blocks, and threads within them: those where a bounds check or a mask would show.
std::set<std::pair<std::uint64_t, std::uint64_t>> threads_to_sample(const wire::Shape& shape,
                                                                    wire::Bytes params) {
  const std::uint64_t last_block = volume_of(shape.grid) - 1, last_thread = volume_of(shape.block) - 1;
  std::set<std::pair<std::uint64_t, std::uint64_t>> threads = {{0, 0},
                                                               {0, std::min<std::uint64_t>(1, last_thread)},
                                                               {0, shape.block[0] - 1},
                                                               {0, last_thread},
                                                               {std::min<std::uint64_t>(1, last_block), 0},
                                                               {shape.grid[0] - 1, last_thread},
                                                               {last_block / 2, (last_thread + 1) / 2},
                                                               {last_block, 0},
                                                               {last_block, last_thread}};
  // A word of the arguments may be a count, and then that thread is the last to pass the check.
  constexpr std::size_t kMostThreads = 12;
  while (const auto count =
             threads.size() < kMostThreads ? wire::take<std::uint32_t>(params) : std::nullopt) {
    if (*count > 1 && (*count - 1) / (last_thread + 1) <= last_block)
      threads.emplace((*count - 1) / (last_thread + 1), (*count - 1) % (last_thread + 1));
  }
  return threads;
}

class AccessSummary {
 public:
  // The threads are in order.
  AccessSummary(std::span<const ThreadResult> threads, std::size_t pointer, std::size_t access)
      : is_write_(access == PtxStep::kWrite) {
    for (const ThreadResult& thread : threads) {
      const ThreadAccesses& each = *by_thread_.emplace_back(&thread.by_pointer[pointer][access]);
      if (!each.certain.empty())
        certain_ = hull_of(certain_, hull_of(each.certain.front(), each.certain.back()));
      if (thread.block == 0) in_first_block_ = certain_;
      conditional_ = hull_of(conditional_, each.conditional);
      has_unknown_address_ = has_unknown_address_ || each.has_unknown_address;
      has_loop_ = has_loop_ || thread.has_loop;
    }
  }

  void add_to(std::vector<Touch>& touches, std::string_view access, std::uint64_t blocks,
              std::uint64_t block_size) const {
    using record::Use;
    const bool is_dense = fills_hull(blocks, block_size);
    if (is_dense) {
      touches.push_back({access, Use::kAll, certain_});
    } else if (certain_.size > 0) {
      const auto is_active = [](const ThreadAccesses* each) { return !each->certain.empty(); };
      const ByteRange first = (*std::ranges::find_if(by_thread_, is_active))->certain.front();
      const ByteRange last =
          (*std::find_if(by_thread_.rbegin(), by_thread_.rend(), is_active))->certain.back();
      touches.push_back({access, Use::kAll, first});
      if (last != first) touches.push_back({access, Use::kAll, last});
    } else if (conditional_.size > 0) {
      touches.push_back({access, Use::kSome, conditional_});
    } else {
      if (has_unknown_address_) touches.push_back({access, Use::kSome});
      return;
    }
    if (!is_dense || has_loop_ || has_unknown_address_ || conditional_.size > 0) {
      touches.push_back({access, Use::kMaybe});
    } else if (const std::uint64_t bytes = blocks * block_size * bytes_of(by_thread_[0]);
               bytes > certain_.size) {
      // The last thread is past the end, which lies somewhere in the last block.
      touches.push_back({access, Use::kMaybe, ByteRange{certain_.end(), bytes - certain_.size}});
    }
  }

 private:
  static std::uint64_t bytes_of(const ThreadAccesses* thread) {
    std::uint64_t bytes = 0;
    for (const ByteRange range : thread->certain) bytes += range.size;
    return bytes;
  }

  // Neighbouring threads touch neighbouring bytes, and all of them together have just enough.
  bool fills_hull(std::uint64_t blocks, std::uint64_t block_size) const {
    const std::vector<ByteRange>& first = by_thread_[0]->certain;
    if (by_thread_.size() == 1) return first.size() == 1;
    const std::vector<ByteRange>& second = by_thread_[1]->certain;
    if (first.empty() || second.empty() || first[0].end() != second[0].address) return false;
    // A mask that is not at the end leaves a hole.
    if (!std::ranges::is_sorted(by_thread_, std::greater(), bytes_of)) return false;
    // Many threads may read one byte, as those of a GEMM do, so then their number proves nothing.
    const std::uint64_t block_bytes = block_size * bytes_of(by_thread_[0]);
    if (!is_write_ && blocks > 1 && in_first_block_.size != block_bytes) return false;
    const __uint128_t bytes = __uint128_t{blocks} * block_bytes;
    return bytes >= certain_.size && bytes - certain_.size < block_bytes;
  }

  bool is_write_;
  std::vector<const ThreadAccesses*> by_thread_;
  ByteRange certain_, conditional_, in_first_block_;
  bool has_unknown_address_ = false, has_loop_ = false;
};

}  // namespace

const SampledLaunch& ThreadSampler::touches(const wire::Shape& shape, wire::Bytes params,
                                            std::span<const std::uint32_t> pointers) {
  constexpr std::size_t kRememberedBytes = std::size_t{256} << 10, kBytesOfTouches = 512;
  std::string key(binary::as_text(params));
  key.append(binary::as_text(wire::bytes_of(shape.grid)))
      .append(binary::as_text(wire::bytes_of(shape.block)))
      .append(binary::as_text(std::as_bytes(pointers)));
  if (const auto known = remembered_.find(key); known != remembered_.end()) return known->second;
  if (remembered_.size() * (key.size() + kBytesOfTouches) > kRememberedBytes) remembered_.clear();
  SampledLaunch& sampled = remembered_[key];
  sampled.by_pointer.resize(pointers.size());
  const std::uint64_t blocks = volume_of(shape.grid), block_size = volume_of(shape.block);
  if (blocks == 0 || block_size == 0) return sampled;

  ThreadRun run(program_, params, pointers, sampled);
  std::vector<std::byte> without_pointers(params.begin(), params.end());
  for (const std::uint32_t offset : pointers) {
    if (offset + sizeof(std::uint64_t) <= params.size())
      std::memset(&without_pointers[offset], 0, sizeof(std::uint64_t));
  }
  std::vector<ThreadResult> threads;
  for (const auto& [block, thread] : threads_to_sample(shape, without_pointers))
    threads.push_back(run.run(shape, block, thread));
  constexpr std::array kAccesses = {record::Use::kRead, record::Use::kWrite, record::Use::kAtomic};
  for (std::size_t pointer = 0; pointer < pointers.size(); ++pointer) {
    for (std::size_t access = 0; access < kAccesses.size(); ++access)
      AccessSummary(threads, pointer, access)
          .add_to(sampled.by_pointer[pointer].known, kAccesses[access], blocks, block_size);
  }
  return sampled;
}

}  // namespace kspy::collect
