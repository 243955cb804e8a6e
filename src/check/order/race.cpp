// Two uses of one memory that nothing orders, of which one writes.
#include "check/checks.h"
#include "check/order/history.h"
#include "check/order/sites.h"

namespace kspy::check {
namespace {

using Access = PastUse::Access;
using Extent = PastUse::Extent;

constexpr std::string_view kRaceKind = "race";

// What two unordered uses amount to, from the least to the worst.
enum class Clash : std::uint8_t {
  kNone,
  kUnknownUse,
  kUnknownAccess,
  kUnknownExtent,
  kUnknownOrder,
  kLikely,
  kRace,
  kEarlyReuse
};

PastUse past_use_of(const record::Use& use, std::shared_ptr<const Actor> actor) {
  using record::Use;
  return {std::move(actor),
          {use.address(), use.size, use.repeats},
          use.access == Use::kRead     ? Access::kRead
          : use.access == Use::kWrite  ? Access::kWrite
          : use.access == Use::kAtomic ? Access::kAtomic
                                       : Access::kUnknown,
          use.extent == Use::kAll    ? Extent::kAll
          : use.extent == Use::kSome ? Extent::kSome
                                     : Extent::kMaybe,
          use.buffer ? use.buffer->id : 0,
          use.buffer ? ByteRange{use.address() - use.buffer->offset, use.buffer->size} : ByteRange(),
          use.buffer && use.buffer->kind == record::Buffer::kTensor,
          use.name,
          use.inferred,
          !use.doubt.empty()};
}

bool allocates(const PastUse& use) { return use.actor->named.label == record::Work::kAllocation; }
bool frees(const PastUse& use) { return use.actor->named.label.starts_with("cuMemFree"); }

// Only PyTorch's own allocator reports its blocks, but its tensors are seen under any.
bool is_pytorchs(const record::Work& work) {
  const auto is_tensor = [](const record::Use& use) {
    return (use.buffer && use.buffer->kind == record::Buffer::kTensor) || use.is_pytorchs;
  };
  return !work.op.empty() || (is_python_line(work.caller) && std::ranges::any_of(work.uses, is_tensor));
}

// Of two uses that seem to meet.
bool may_be_harmless(const PastUse& earlier, const PastUse& later) {
  // The other arguments of a kernel with only SASS may give each launch its own elements.
  const bool may_take_turns =
      earlier.is_inferred && later.is_inferred && earlier.actor->named.label == later.actor->named.label;
  return may_take_turns || earlier.actor->is_from_pageable;
}

Clash clash_of(const PastUse& earlier, const PastUse& later) {
  const bool is_given_again = earlier.buffer_id != later.buffer_id && earlier.is_tensor == later.is_tensor &&
                              earlier.buffer.overlaps(later.buffer);
  // The driver gives memory out again only behind its free. PyTorch allows a free at any time, under every
  // allocator, and it is the next owner that must wait.
  if (allocates(later) || (is_given_again && (allocates(earlier) || frees(earlier))) ||
      (frees(later) && (is_given_again || earlier.actor->is_pytorchs)))
    return Clash::kNone;
  const auto [weaker, stronger] = std::minmax(earlier.access, later.access);
  if (stronger == Access::kRead || (weaker == Access::kAtomic && stronger == Access::kAtomic))
    return Clash::kNone;
  const std::optional<bool> overlaps = earlier.footprint.overlaps(later.footprint);
  if (overlaps == false) return Clash::kNone;
  // A graph's allocations and frees have no records.
  const bool may_be_graphs_own =
      is_given_again && !later.is_tensor && (earlier.actor->named.graph || later.actor->named.graph);
  if (earlier.extent == Extent::kMaybe || later.extent == Extent::kMaybe || may_be_graphs_own)
    return Clash::kUnknownUse;
  // A new tensor is written before it is read, so it does not matter who does what.
  if (is_given_again) return Clash::kEarlyReuse;
  if (stronger == Access::kUnknown || (stronger == Access::kAtomic && weaker == Access::kUnknown))
    return Clash::kUnknownAccess;
  const auto surely_meets = [&](const PastUse& whole, const PastUse& other) {
    return whole.extent == Extent::kAll &&
           (other.extent == Extent::kAll ? overlaps.has_value() : whole.footprint.covers(other.footprint));
  };
  if (surely_meets(earlier, later) || surely_meets(later, earlier))
    return may_be_harmless(earlier, later) ? Clash::kLikely : Clash::kRace;
  const bool is_same_pointer =
      earlier.extent == later.extent && earlier.footprint.address == later.footprint.address;
  return is_same_pointer ? Clash::kLikely : Clash::kUnknownExtent;
}

std::string_view why_undecided(Clash clash) {
  if (clash == Clash::kUnknownUse)
    return "kspy cannot tell if memory that two streams point to is used by both";
  if (clash == Clash::kUnknownOrder)
    return "a flag, a semaphore, a host function or a graph's event may order two uses of its memory";
  if (clash == Clash::kUnknownAccess)
    return "kspy cannot tell a read from a write of memory that two streams use";
  return "kspy cannot tell if two streams use the same part of a buffer";
}

std::string_view verb_of(const PastUse& use) {
  if (allocates(use)) return "allocates";
  if (frees(use)) return "frees";
  return use.access == Access::kRead ? "reads" : use.access == Access::kUnknown ? "uses" : "writes";
}

std::string stream_of(const Actor& actor) {
  if (actor.is_on_host) return "the host";
  return actor.is_on_default_stream ? "the default stream" : fmt::format("stream {}", actor.moment.stream);
}

// Where a wait would have to go.
std::string line_of(const Actor& actor) {
  const std::string& caller = actor.replayed_by ? actor.replayed_by->caller : actor.named.caller;
  if (place_of(caller, "") == caller) return caller;
  if (actor.replayed_by) return "the graph's launch";
  return actor.named.seq ? fmt::format("launch {}", *actor.named.seq) : "the " + actor.named.label;
}

// The report of one pair of uses.
class RaceReport {
 public:
  RaceReport(Clash clash, const PastUse& earlier, const PastUse& later)
      : clash_(clash),
        earlier_(earlier),
        later_(later),
        first_(earlier.actor->named),
        second_(later.actor->named) {}

  record::Finding finding() const {
    record::Finding finding;
    static_cast<record::Named&>(finding) = second_;
    finding.kind = kRaceKind;
    finding.severity = clash_ == Clash::kLikely ? record::Finding::kAdvice : record::Finding::kError;
    finding.message = message();
    finding.remedy = remedy();
    finding.related.push_back({first_, clash_ == Clash::kEarlyReuse
                                           ? "may still use it"
                                           : fmt::format("{} it", verb_of(earlier_))});
    if (const auto& site = later_.actor->replayed_by)
      finding.related.push_back(related_site(*site, "replayed the graph"));
    if (const auto& site = earlier_.actor->replayed_by; site && !is_within_graph())
      finding.related.push_back(related_site(*site, "replayed the earlier graph"));
    if (earlier_.is_doubted || later_.is_doubted) {
      finding.details.push_back(doubt_of_use(record::Use::kEnd));
    } else if (clash_ == Clash::kLikely) {
      finding.details.emplace_back(
          earlier_.actor->is_from_pageable
              ? "A copy from pageable memory can return before its data has reached the GPU"
              : "kspy cannot tell if they touch the same elements. If not, all is well");
    }
    return finding;
  }

 private:
  bool is_within_graph() const { return earlier_.actor->moment == later_.actor->moment; }
  std::string first_stream() const { return stream_of(*earlier_.actor); }
  std::string second_stream() const { return stream_of(*later_.actor); }

  std::string message() const {
    const std::string memory = memory_text(
        later_.buffer_id, later_.name.empty() && clash_ != Clash::kEarlyReuse ? earlier_.name : later_.name);
    const std::string here = is_within_graph() ? "" : " on " + second_stream();
    const std::string there = is_within_graph() ? " in another branch of the graph" : " on " + first_stream();
    if (clash_ == Clash::kEarlyReuse) {
      return fmt::format(
          "{} {} {}{}, which the allocator has given out again while {} may still use it{}, as {}",
          subject_of(second_), verb_of(later_), memory, here, subject_of(first_), there,
          memory_text(earlier_.buffer_id, earlier_.name));
    }
    return fmt::format("{} {} {}{}, and nothing orders that after {}, which {} it{}", subject_of(second_),
                       verb_of(later_), memory, here, subject_of(first_), verb_of(earlier_), there);
  }

  std::string remedy() const {
    const Actor &first = *earlier_.actor, &second = *later_.actor;
    if (is_within_graph()) {
      return "Add an edge between the two nodes. In a graph capture, have the later one's stream wait for "
             "the other's, with wait_stream or cudaStreamWaitEvent";
    }
    if (second.is_on_host) {
      return fmt::format("Before {}, wait for {}: synchronize it, or an event that is recorded after {}",
                         line_of(second), first_stream(), line_of(first));
    }
    if (!first.is_pytorchs && !second.is_pytorchs) {
      const auto argument = [](const Actor& actor) {
        return actor.is_on_default_stream ? "0" : stream_of(actor);
      };
      return fmt::format(
          "Call cudaEventRecord(event, {}) after {}, and cudaStreamWaitEvent({}, event) before {}",
          argument(first), line_of(first), argument(second), line_of(second));
    }
    const std::string_view awaited = first.is_on_default_stream ? "torch.cuda.default_stream()" : "other";
    const std::string wait =
        fmt::format("have {} wait for {}: torch.cuda.{}_stream().wait_stream({})", second_stream(),
                    first_stream(), second.is_on_default_stream ? "default" : "current", awaited);
    if (clash_ != Clash::kEarlyReuse) return fmt::format("Before {}, {}", line_of(second), wait);
    return fmt::format(
        "If the earlier tensor was not allocated on {}, call tensor.record_stream({}) before it is freed. "
        "Or before {}, {}",
        first_stream(), awaited, line_of(second), wait);
  }

  Clash clash_;
  const PastUse &earlier_, &later_;
  const record::Named &first_, &second_;
};

class RaceCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    if (const auto* work = record.as<record::Work>()) {
      take_work(*work);
    } else if (const auto* sync = record.as<record::Sync>()) {
      ordering_.follow(*sync);
    }
  }

  const record::Coverage* coverage() const override { return &coverage_; }

 private:
  struct Pair {
    Clash clash = Clash::kNone;
    std::shared_ptr<const PastUse> earlier, later;
  };

  void take_work(const record::Work& work) {
    const std::optional<Moment> moment = ordering_.submit(work);
    if (!moment && !work.is_on_host) return count_unchecked(name_work(work), "its stream is not known");
    const bool may_return_early = work.transfer == record::Work::kFromPageable && !work.graph &&
                                  work.api.find("Async") == std::string_view::npos;
    // The host's work is over before any later work begins, as one of no moment is.
    const auto actor = std::make_shared<const Actor>(
        Actor{name_work(work), work.replayed_by, moment.value_or(Moment()), work.serial, work.branch,
              work.place, may_return_early, work.stream_kind == record::Ordered::kLegacy, !moment,
              moment && ordering_.is_obscured(moment->stream), is_pytorchs(work)});
    const Pair worst = add_uses(work, actor);
    if (worst.clash >= Clash::kLikely) report(worst);
    count(work, *actor, worst);
  }

  // Returns their worst clash with an earlier use.
  Pair add_uses(const record::Work& work, const std::shared_ptr<const Actor>& actor) {
    const History::IsOrdered is_ordered = [&](const Actor& earlier) {
      // A pool's memory can be freed before its allocation has run.
      if (actor->is_on_host) return earlier.named.label == record::Work::kAllocation;
      if (earlier.moment != actor->moment) return ordering_.precedes(earlier.moment, actor->moment.stream);
      return earlier.branch == work.branch ||
             (earlier.branch < work.follows.size() && work.follows[earlier.branch] >= earlier.place);
    };
    Pair worst;
    std::shared_ptr<const PastUse> later;
    const History::Visit judge = [&](const std::shared_ptr<const PastUse>& earlier) {
      Clash clash = clash_of(*earlier, *later);
      if (earlier->is_doubted || later->is_doubted) clash = std::min(clash, Clash::kLikely);
      if (actor->is_obscured || earlier->actor->is_obscured || ordering_.may_be_over(earlier->actor->moment))
        clash = std::min(clash, Clash::kUnknownOrder);
      if (clash > worst.clash ||
          (clash == worst.clash && worst.earlier && earlier->actor->serial > worst.earlier->actor->serial))
        worst = {clash, earlier, later};
    };
    for (const record::Use& use : work.uses) {
      if (is_freed(use)) continue;
      later = std::make_shared<const PastUse>(past_use_of(use, actor));
      history_.add(later, is_ordered, judge);
    }
    return worst;
  }

  void count(const record::Work& work, const Actor& actor, const Pair& worst) {
    std::string_view unchecked = work.skipped;
    if (std::ranges::any_of(work.uses, is_freed) && std::ranges::none_of(work.uses, is_surely_stale))
      unchecked = "kspy cannot tell if it uses a pointer to freed memory";
    if (ordering_.take_overflow())
      unchecked = "over 256 streams had unfinished work, so kspy forgot the earlier work";
    if (history_.take_overflow())
      unchecked = "memory had too many unordered uses, so kspy forgot the earlier ones";
    if (worst.clash != Clash::kNone && worst.clash < Clash::kRace) {
      unchecked = why_undecided(worst.clash);
      // A copy is no launch, so the doubt is the launch's that it may race with.
      if (const Actor& earlier = *worst.earlier->actor; !work.seq && earlier.named.seq) {
        if (!std::exchange(earlier.counts_as_checked, false)) return;
        --coverage_.checked;
        return count_unchecked(earlier.named, unchecked);
      }
    }
    if (!unchecked.empty()) return count_unchecked(actor.named, unchecked);
    actor.counts_as_checked = true;
    coverage_.checked += work.seq ? 1 : 0;
  }

  void report(const Pair& pair) {
    const Actor &first = *pair.earlier->actor, &second = *pair.later->actor;
    // In a loop, the next write also races with this read.
    std::array places = {place_of(first.named.caller, first.named.label),
                         place_of(second.named.caller, second.named.label)};
    std::ranges::sort(places);
    const std::string key =
        fmt::format("{} {} {} {}", kRaceKind, pair.clash == Clash::kLikely, places[0], places[1]);
    if (!reporter().recurs(key)) {
      reporter().report(key, RaceReport(pair.clash, *pair.earlier, *pair.later).finding());
      reporter().await_call(key);
    }
    // One missing wait is one finding, however many launches it leaves unordered.
    if (pair.clash != Clash::kLikely) ordering_.assume_wait(second.named.stream, first.moment.stream);
  }

  void count_unchecked(const record::Named& work, std::string_view why_unchecked) {
    constexpr std::size_t kMaxReasons = 32;
    std::vector<record::Unchecked>& rows = coverage_.unchecked;
    if (const auto row = std::ranges::find(rows, why_unchecked, &record::Unchecked::reason);
        row != rows.end()) {
      ++row->count;
    } else if (rows.size() < kMaxReasons) {
      rows.push_back(
          {1, std::string(why_unchecked),
           work.seq ? fmt::format("launch {}, {}", *work.seq, work.label) : fmt::format("a {}", work.label)});
    }
  }

  Ordering ordering_;
  History history_{ordering_};
  record::Coverage coverage_{.option = std::string(kCheckOption)};
};

}  // namespace

std::unique_ptr<Check> make_race_check(Reporter& reporter) { return std::make_unique<RaceCheck>(reporter); }

}  // namespace kspy::check
