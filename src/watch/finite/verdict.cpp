#include "watch/finite/verdict.h"

#include <numeric>

namespace kspy::watch {
namespace {

// A target's tallies, in one format.
struct Sighting {
  const Target& target;
  Tallied before, after;

  // A result is scanned to the end of its buffer, since its operator tells its size only later.
  bool has_sure_size() const {
    return target.view || (target.is_result && target.own_size != Tallied::kNowhere);
  }
  std::uint64_t end_of_bad(const Tallied& tally) const {
    return has_sure_size() ? std::min(tally.end_of_bad, target.own_size) : tally.end_of_bad;
  }
  // Allocators round up, and what they leave behind a tensor is not its own. With a sure size, the tensor has
  // at least so many.
  std::uint64_t count(const Tallied& tally, Sort sort) const {
    if (tally.first[sort] >= target.own_size) return 0;
    const std::uint64_t behind =
        (tally.end_of_bad - end_of_bad(tally)) / target.formats[target.own_format].size;
    return std::max(tally.count[sort] - std::min(behind, tally.count[sort] - 1), tally.written(sort));
  }
  bool is_overwritten() const { return target.is_whole && has_sure_size(); }
  bool has_changed() const {
    return !target.is_const && (is_overwritten() || before.checksum != after.checksum);
  }
  ByteRange bad_range(const Tallied& tally, std::uint64_t first) const {
    return {target.address + first, std::max(end_of_bad(tally), first) - first};
  }
};

// Nothing if the target was not scanned.
std::optional<Sighting> sight(const Scanned& scanned, const Target& target, std::size_t format) {
  if (scanned.results.empty() || format >= target.formats.size()) return std::nullopt;
  const ScanQueue::Result& result = scanned.results[target.first_region + format];
  if (result.is_unreadable) return std::nullopt;
  return Sighting{target, {result.before, target.formats[format]}, {result.after, target.formats[format]}};
}

// With a beta of 0, cuBLAS never reads the garbage in c.
bool has_zero_beta(const Scanned& scanned) {
  const auto beta = std::ranges::find(scanned.plan.targets, &Gemm::device_beta, &Target::operand);
  const auto seen = beta != scanned.plan.targets.end() ? sight(scanned, *beta, 0) : std::nullopt;
  return seen && seen->before.min == 0.0 && seen->before.max == 0.0;
}

// Empty if no element of the tensor lies at that place.
std::vector<std::uint64_t> index_at(const record::Tensor& tensor, std::uint64_t place) {
  std::uint64_t element = place / element_type_named(tensor.dtype).value_or(decode::ElementType()).size();
  if (!tensor.shape || !tensor.strides) return {element};
  const std::vector<std::int64_t>& strides = *tensor.strides;
  std::vector<std::size_t> axes(strides.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [&](std::size_t axis) { return strides[axis]; });
  std::vector<std::uint64_t> index(axes.size());
  for (const std::size_t axis : axes) {
    if (strides[axis] <= 0) continue;
    const auto stride = static_cast<std::uint64_t>(strides[axis]);
    index[axis] = std::min(element / stride, (*tensor.shape)[axis] - 1);
    element -= index[axis] * stride;
  }
  return element == 0 ? index : std::vector<std::uint64_t>();
}

record::Scan describe_scan(const Sighting& seen, bool is_after) {
  const Target& target = seen.target;
  const Tallied& tally = is_after ? seen.after : seen.before;
  const std::string dtype = decode::ElementType{target.formats[target.own_format]}.name();
  const bool is_described = target.tensor && (target.view || target.tensor->dtype == dtype);
  record::Scan scan{.name = std::string(target.name),
                    .buffer = target.buffer.describe(target.address),
                    .tensor = is_described ? *target.tensor : record::Tensor{dtype},
                    .is_output = is_after,
                    .whole_range = !target.view && target.size > target.own_size,
                    .nans = seen.count(tally, kNan),
                    .infinities = seen.count(tally, kInfinity),
                    .min = tally.min,
                    .max = tally.max};
  scan.whole_range = scan.whole_range || (!target.view && target.own_size == Tallied::kNowhere);
  if (scan.infinities > 0) scan.negative_infinities = std::min(tally.negative_infinities, scan.infinities);
  if (scan.nans + scan.infinities == 0) return scan;
  const Sort sort = scan.nans > 0 ? kNan : kInfinity;
  const bool may_be_old = is_after && !seen.has_sure_size() && tally.written(sort) > 0;
  scan.first_index = index_at(scan.tensor, may_be_old ? tally.first_fresh[sort] : tally.first[sort]);
  return scan;
}

}  // namespace

void Verdict::take_inputs_of(const Verdict& earlier) {
  bad_inputs.insert(bad_inputs.end(), earlier.bad_inputs.begin(), earlier.bad_inputs.end());
  greatest_input = std::max(greatest_input, earlier.greatest_input);
  has_input = has_input || earlier.has_input;
  if (doubt.empty()) doubt = earlier.doubt;
}

void describe_scans(const Scanned& scanned, bool is_after, std::vector<record::Scan>& scans) {
  const bool may_work_in_place =
      std::ranges::count(scanned.plan.targets, Target::kFloats, &Target::content) == 1;
  for (const Target& target : scanned.plan.targets) {
    const auto seen =
        target.content == Target::kFloats ? sight(scanned, target, target.own_format) : std::nullopt;
    if (!seen) continue;
    const bool is_input = target.is_read || (!target.is_output && !target.is_result &&
                                             (!seen->has_changed() || may_work_in_place));
    const bool is_bad_output = (seen->has_changed() || target.is_result) &&
                               seen->count(seen->after, kNan) + seen->count(seen->after, kInfinity) > 0;
    if (is_after ? is_bad_output : is_input) scans.push_back(describe_scan(*seen, is_after));
  }
}

class Judge::Hearing {
 public:
  Hearing(Judge& judge, const Scanned& scanned, bool is_last)
      : judge_(judge), writers_(judge.writers_), scanned_(scanned), is_last_(is_last) {}

  Verdict hold() {
    std::vector<Sighting> outputs;  // They are judged once all inputs are known.
    const bool ignores_c = scanned_.launch.gemm && has_zero_beta(scanned_);
    for (const Target& target : scanned_.plan.targets) {
      verdict_.has_input = verdict_.has_input || target.is_read || !target.is_output;
      // Until a GEMM's last kernel has run, its result means nothing.
      if (target.operand == &Gemm::result ? !is_last_ : target.operand == &Gemm::c && ignores_c) continue;
      if (target.content != Target::kWorkspace && target.content != Target::kNoFloats) add(target, outputs);
    }
    for (const Sighting& output : outputs) add_output(output);
    if (!scanned_.plan.why_incomplete.empty()) verdict_.leave_out(scanned_.plan.why_incomplete);
    if (verdict_.may_have_written && !verdict_.has_written() && verdict_.why_unchecked.empty()) {
      verdict_.why_unchecked =
          judge_.with_infinities_
              ? "an output held the same non-finite values before, which it may have written again"
              : "an output held the same NaNs before, which it may have written again";
    }
    return std::move(verdict_);
  }

 private:
  void add(const Target& target, std::vector<Sighting>& outputs) {
    const std::optional<Sighting> seen = sight(scanned_, target, target.own_format);
    if (target.content != Target::kInts && !target.why_unchecked.empty())
      verdict_.leave_out(target.why_unchecked);
    if (target.content == Target::kUntyped) verdict_.leave_out("a pointer has no type");
    if (!seen) return add_unscanned(target);
    if (target.content != Target::kFloats) return add_untyped(target);
    for (const Sort sort : kSorts) {
      if (seen->count(seen->before, sort) > 0) add_input(*seen, sort);
    }
    if (target.is_read)
      verdict_.greatest_input = std::max(verdict_.greatest_input, seen->before.max.value_or(0));
    if (!target.is_const) return outputs.push_back(*seen);
    if (!seen->before.has_bad() && is_dense(target)) change(Change::kFoundClean, target.range());
  }

  static bool is_dense(const Target& target) {
    return !target.view || target.view->dense_bytes() >= target.size;
  }

  void change(Change::Kind kind, ByteRange range) {
    if (range.size > 0) verdict_.changes.push_back({kind, range});
  }

  void add_unscanned(const Target& target) {
    if (target.content == Target::kInts) return;
    verdict_.leave_out("the GPU cannot read the memory behind a pointer");
    if (!target.is_const) change(Change::kMaybeBadWrite, target.range());
    if (!target.is_output) suspect_sources_in(target.range());
  }

  void suspect_sources_in(ByteRange range) {
    const Write write = writers_.find(range);
    for (const Sort sort : kSorts) {
      if (write.writer && write.writer->sources[sort])
        verdict_.bad_inputs.push_back(
            {sort, {write.writer, false}, "an input that was not scanned had some"});
    }
  }

  // One type's bits are another's NaN, so those count only where something may have written one.
  void add_untyped(const Target& target) {
    std::optional<Sighting> likeliest;
    for (std::size_t format = 0; format < target.formats.size(); ++format) {
      const std::optional<Sighting> seen = sight(scanned_, target, format);
      if (!seen) continue;
      if (!likeliest || seen->after.written(kNan) > likeliest->after.written(kNan)) likeliest.emplace(*seen);
      const bool is_input = target.content == Target::kInts || !seen->has_changed();
      for (const Sort sort : kSorts) {
        if (!is_input || seen->before.count[sort] == 0) continue;
        const Write write = writers_.find(seen->bad_range(seen->before, seen->before.first[sort]));
        if (write.writer)
          verdict_.bad_inputs.push_back(
              {sort, {write.writer, false}, "an input of no float type had the bits of some"});
      }
    }
    if (target.content != Target::kUntyped || !likeliest) return;
    if (!target.is_output) suspect_sources_in(target.range());
    if (likeliest->has_changed()) note_changes(*likeliest, Change::kMaybeBadWrite);
  }

  std::pair<std::uint32_t, std::uint32_t> pointer_of(const Target& target) const {
    return {scanned_.launch.kernel->definition.id, target.offset};
  }

  // For a pointer that nothing says to be read. A sort in place also replaces each bad value, but has no
  // other input.
  bool has_overwritten(const Sighting& seen, Sort sort, const BadInput& input) {
    const auto is_input = [](const Target& other) {
      return other.is_const && other.content == Target::kFloats;
    };
    if (seen.target.is_result && (!input.write.writer || input.is_garbage)) return true;
    if (!seen.has_changed()) return false;
    if (!seen.after.has_bad()) judge_.pure_outputs_.insert(pointer_of(seen.target));
    // Arithmetic in place also turns a NaN into one of another class, but heals none.
    const bool has_healed = seen.after.count[sort] < seen.before.count[sort];
    const std::uint64_t others = has_healed ? seen.after.written(sort) : seen.after.fresh[sort];
    if (others == seen.after.count[sort] && std::ranges::any_of(scanned_.plan.targets, is_input)) return true;
    // With other arguments, such as a beta, the kernel may read what it overwrote. So only garbage is
    // excused.
    const bool is_unwritten = !input.write.writer && !input.write.is_certain;
    return input.is_garbage || (is_unwritten && judge_.pure_outputs_.contains(pointer_of(seen.target)));
  }

  void add_input(const Sighting& seen, Sort sort) {
    const Target& target = seen.target;
    if (target.is_output && !target.is_read) return;
    BadInput input{
        .sort = sort,
        .write = writers_.find(seen.bad_range(seen.before, seen.before.first[sort])),
        .is_exact = target.view.has_value(),
        .is_negative = sort == kInfinity && seen.before.negative_infinities == seen.before.count[sort]};
    // A graph's tensors take turns in its memory, with no word from the allocator.
    const bool is_reused = scanned_.launch.is_in_graph() && target.buffer.is_tensor;
    input.is_garbage = input.write.writer ? input.write.writer->has_garbage
                                          : is_reused || (!input.write.is_certain &&
                                                          writers_.has_seen_all_writes(target.buffer));
    if (!target.is_read && has_overwritten(seen, sort, input)) return;
    if (!target.is_read && seen.has_changed()) {
      input.doubt = "its output had some before, and it may work in place";
    } else if (!(target.is_read && input.is_exact) && !(input.write.writer && input.write.is_certain)) {
      input.doubt = "an input's buffer had some, which may lie behind the tensor";
    }
    input.write.is_certain = input.write.is_certain && input.doubt.empty();
    verdict_.bad_inputs.push_back(std::move(input));
  }

  // At least so many.
  std::uint64_t count_written(const Sighting& seen, Sort sort) const {
    const Tallied &before = seen.before, &after = seen.after;
    const std::uint64_t all = seen.count(after, sort);
    if (all == 0 || seen.is_overwritten()) return all;
    // A result may have padding that nothing writes, so its bad values count only once it has a new one.
    const bool is_result = seen.target.is_result && seen.has_sure_size();
    if (after.written(sort) > 0) {
      if (is_result) return all;
      return seen.target.view || after.fresh[sort] == 0 ? after.written(sort) : after.fresh[sort];
    }
    if (is_result && judge_.convicted_.contains(scanned_.launch.kernel->definition.id)) return all;
    if (all > before.count[sort]) return all - before.count[sort];
    const bool has_other_bits = sort == kNan && before.count == after.count && after.count[kInfinity] == 0 &&
                                before.bad_checksum != after.bad_checksum;
    if (has_other_bits) return all;
    if (!has_passed_on(seen, sort)) return 0;
    return is_result ? all : 1;
  }

  // Once a program has bad values, the allocator keeps handing out blocks that hold the very same ones.
  bool has_passed_on(const Sighting& seen, Sort sort) const {
    const Target& target = seen.target;
    const auto is_cause = [&](const BadInput& input) {
      return input.sort == sort && input.source() && input.doubt.empty();
    };
    return (target.is_output || (target.is_result && is_last_)) && !target.is_read && seen.has_sure_size() &&
           std::ranges::any_of(verdict_.bad_inputs, is_cause);
  }

  bool is_copy_of_input(const Tallied& output) const {
    return output.min && std::ranges::any_of(scanned_.plan.targets, [&](const Target& other) {
             const auto seen = sight(scanned_, other, other.own_format);
             return seen && !seen->has_changed() && seen->before.count == output.count &&
                    seen->before.min == output.min && seen->before.max == output.max;
           });
  }

  void add_bad_output(const Sighting& seen, BySort<std::uint64_t> wrote) {
    const Target& target = seen.target;
    for (const Sort sort : kSorts) verdict_.wrote[sort] += wrote[sort];
    if (wrote[kInfinity] > 0 && seen.after.negative_infinities < seen.after.count[kInfinity])
      verdict_.wrote_only_negative = false;
    verdict_.wrote_only_temporaries = verdict_.wrote_only_temporaries && target.is_temporary;
    verdict_.is_copy = is_copy_of_input(seen.after);
    if (!target.tensor) return;
    const std::string& name = target.tensor->name;
    verdict_.wrote_weight =
        verdict_.wrote_weight || (wrote[kNan] > 0 && !name.empty() && !name.ends_with(".grad"));
    verdict_.wrote_scalar = verdict_.wrote_scalar || (target.tensor->shape && target.tensor->shape->empty());
  }

  void add_output(const Sighting& seen) {
    const Target& target = seen.target;
    const BySort<std::uint64_t> wrote = {count_written(seen, kNan), count_written(seen, kInfinity)};
    const BySort<std::uint64_t> left = {seen.count(seen.after, kNan), seen.count(seen.after, kInfinity)};
    const bool has_written = wrote != BySort<std::uint64_t>{};
    if (has_written) add_bad_output(seen, wrote);
    if (seen.has_changed() || target.is_result || target.is_read) {
      verdict_.has_output = true;
      verdict_.has_clean_output = verdict_.has_clean_output || left == BySort<std::uint64_t>{};
      for (const Sort sort : kSorts) verdict_.leaves[sort] = verdict_.leaves[sort] || left[sort] > 0;
    }
    const Change::Kind rest = !is_dense(target) ? Change::kKeptBad
                              : target.is_whole || (target.is_result && seen.has_changed())
                                  ? Change::kCleanWrite
                                  : Change::kFoundClean;
    if (has_written && wrote == left) return note_bad_write(seen, rest, Change::kBadWrite);
    if (has_written) return note_bad_write(seen, rest, Change::kMaybeBadWrite);
    note_changes(seen, rest);
    const bool has_counted = left[kNan] > 0 || (judge_.with_infinities_ && left[kInfinity] > 0);
    if (!has_counted || target.is_read || (target.is_result && !is_last_)) return;
    const ByteRange kept = seen.bad_range(seen.after, seen.after.first_bad());
    const Write earlier = writers_.find(kept);
    if (!earlier.writer || !earlier.writer->has_source()) verdict_.may_have_written = true;
    change(Change::kKeptBad, kept);
  }

  // `rest` is for the bytes around the bad values. With kKeptBad nothing is said of those, as they have gaps.
  void note_around(const Sighting& seen, Change::Kind rest) {
    if (rest == Change::kKeptBad) return;
    const Target& target = seen.target;
    const std::uint64_t size =
        rest == Change::kCleanWrite ? std::min(target.size, target.own_size) : target.size;
    if (rest == Change::kCleanWrite && !target.view && target.own_size == Tallied::kNowhere)
      rest = Change::kFoundClean;
    const std::uint64_t end = std::min(seen.after.end_of_bad, size);
    change(rest, {target.address, std::min(seen.after.first_bad(), size)});
    if (seen.after.has_bad()) change(rest, {target.address + end, size - end});
  }

  void note_bad_write(const Sighting& seen, Change::Kind rest, Change::Kind kind) {
    note_around(seen, rest);
    change(kind, seen.bad_range(seen.after, seen.after.first_bad()));
  }

  void note_changes(const Sighting& seen, Change::Kind rest) {
    const Tallied& after = seen.after;
    if (after.written(kNan) + after.written(kInfinity) == 0) return note_around(seen, rest);
    const bool are_all_new =
        after.written(kNan) == after.count[kNan] && after.written(kInfinity) == after.count[kInfinity];
    note_bad_write(seen, rest, are_all_new ? Change::kBadWrite : Change::kMaybeBadWrite);
  }

  Judge& judge_;
  LastWriters& writers_;
  const Scanned& scanned_;
  bool is_last_;
  Verdict verdict_;
};

Verdict Judge::judge(const Scanned& scanned, bool is_last) { return Hearing(*this, scanned, is_last).hold(); }

void Judge::apply(const Verdict& verdict, const std::shared_ptr<Writer>& writer) {
  for (const auto& [kind, range] : verdict.changes) {
    if (kind == Change::kCleanWrite) {
      writers_.add(range, {nullptr, true});
    } else if (kind == Change::kFoundClean) {
      writers_.clear(range);
    } else if (!writer) {
      continue;
    } else if (kind == Change::kBadWrite || (kind == Change::kMaybeBadWrite && verdict.has_written())) {
      writers_.add(range, {writer, kind == Change::kBadWrite});
    } else if (kind == Change::kMaybeBadWrite) {
      writers_.add_where(range, {writer, false},
                         [](const Write& write) { return !write.writer || !write.writer->has_source(); });
    } else {
      const auto keeper = std::make_shared<Writer>(*writer);
      keeper->is_awaiting_reader = false;
      keeper->has_garbage = true;
      writers_.add_where(range, {keeper, false}, [](const Write& write) { return !write.writer; });
    }
  }
}

}  // namespace kspy::watch
