#include "check/order/ordering.h"

#include <algorithm>

namespace kspy::check {
namespace {

using record::Sync;

// A graph's replays wait for each other, as if each recorded an event. No handle is this large.
std::uint64_t event_of_graph(std::uint32_t id) { return ~std::uint64_t{id}; }

bool may_be_same(std::optional<std::int32_t> device, std::optional<std::int32_t> other) {
  return !device || !other || device == other;
}

}  // namespace

bool Ordering::has_ended(Moment moment) const {
  const auto stream = streams_.find(moment.stream);
  return stream == streams_.end() || moment.tick <= stream->second.ended;
}

bool Ordering::has_ended(const Clock& clock) const {
  return std::ranges::all_of(clock, [&](Moment moment) { return has_ended(moment); });
}

bool Ordering::precedes(Moment moment, std::uint64_t stream) const {
  const auto found = streams_.find(stream);
  if (found == streams_.end()) return has_ended(moment);
  const Clock& clock = found->second.clock;
  const auto known = std::ranges::lower_bound(clock, moment.stream, {}, &Moment::stream);
  return (known != clock.end() && known->stream == moment.stream && known->tick >= moment.tick) ||
         has_ended(moment);
}

bool Ordering::is_obscured(std::uint64_t stream) const {
  return std::ranges::any_of(unseen_,
                             [&](const UnseenWaits& waits) { return precedes(waits.first, stream); });
}

bool Ordering::may_be_over(Moment moment) const {
  const auto stream = streams_.find(moment.stream);
  return moment.tick <= doubted_ || stream == streams_.end() || moment.tick <= stream->second.signalled;
}

void Ordering::join(Clock& clock, const Clock& other) {
  scratch_.clear();
  std::ranges::merge(clock, other, std::back_inserter(scratch_), {}, &Moment::stream, &Moment::stream);
  clock.clear();
  for (const Moment moment : scratch_) {
    if (!clock.empty() && clock.back().stream == moment.stream) {
      clock.back().tick = std::max(clock.back().tick, moment.tick);
    } else if (!has_ended(moment)) {
      clock.push_back(moment);
    }
  }
}

// A missing record may have ordered anything.
void Ordering::note_serial(const record::Ordered& call) {
  if (std::exchange(next_serial_, call.serial + 1) == call.serial) return;
  forgotten_ = now_;
  replay_.reset();
}

// Any call on a stream, an event's too, makes the legacy stream and the blocking ones wait for each other.
Ordering::Stream& Ordering::enter(const record::Ordered& call) {
  if (streams_.size() >= kMaxStreams && !streams_.contains(call.stream.value())) {
    streams_.clear();
    unseen_.clear();
    has_overflowed_ = true;
  }
  Stream& stream = streams_.try_emplace(call.stream.value(), Stream{.ended = now_}).first->second;
  stream.device = call.device;
  stream.is_legacy = call.stream_kind == record::Ordered::kLegacy;
  stream.is_blocking = call.stream_kind != record::Ordered::kNonBlocking;
  stream.has_news = true;
  if (!stream.is_blocking) return stream;
  for (auto& [id, other] : streams_) {
    if (&other == &stream || !other.is_blocking || !may_be_same(other.device, stream.device)) continue;
    if (other.is_legacy ||
        (stream.is_legacy && std::exchange(other.has_news, !other.device || !stream.device)))
      join(stream.clock, other.clock);
  }
  return stream;
}

Moment Ordering::tick(std::uint64_t id, Stream& stream) {
  const auto own = std::ranges::lower_bound(stream.clock, id, {}, &Moment::stream);
  const Moment moment{id, ++now_};
  own != stream.clock.end() && own->stream == id ? void(*own = moment)
                                                 : void(stream.clock.insert(own, moment));
  return moment;
}

void Ordering::record_event(std::uint64_t event, Clock clock) {
  constexpr std::size_t kFewEvents = 1024;
  if (events_.size() >= sweep_events_at_) {
    std::erase_if(events_, [&](const auto& each) { return has_ended(each.second); });
    sweep_events_at_ = 2 * events_.size() + kFewEvents;
  }
  events_[event] = std::move(clock);
}

std::optional<Moment> Ordering::submit(const record::Work& work) {
  note_serial(work);
  const std::optional<record::GraphPlace> before =
      std::exchange(replay_, work.stream ? work.graph : std::nullopt);
  if (!work.stream) return std::nullopt;
  if (!work.graph || !before || before->id != work.graph->id || before->replay != work.graph->replay) {
    Stream& stream = enter(work);
    if (work.graph) join(stream.clock, events_[event_of_graph(work.graph->id)]);
    last_ = tick(*work.stream, stream);
    if (work.graph) record_event(event_of_graph(work.graph->id), stream.clock);
  }
  if (work.polls) wait_unseen(last_);
  if (work.signals) signal(last_.stream);
  return last_;
}

void Ordering::assume_wait(std::optional<std::uint64_t> stream, std::uint64_t awaited) {
  const auto other = streams_.find(awaited);
  if (other == streams_.end()) return;
  if (!stream) return finish(Clock(other->second.clock));
  if (const auto waiting = streams_.find(*stream); waiting != streams_.end())
    join(waiting->second.clock, other->second.clock);
}

// Of its stream, or else of all on its device.
Ordering::Clock Ordering::clock_of(const Sync& sync) {
  if (sync.stream) return enter(sync).clock;
  Clock all;
  for (const auto& [id, stream] : streams_) {
    if (may_be_same(stream.device, sync.device)) join(all, stream.clock);
  }
  return all;
}

void Ordering::finish(const Clock& clock) {
  for (const Moment moment : clock) {
    if (const auto stream = streams_.find(moment.stream); stream != streams_.end())
      stream->second.ended = std::max(stream->second.ended, moment.tick);
  }
  // Whatever such a wait was for has finished too.
  for (UnseenWaits& waits : unseen_) {
    if (!has_ended(waits.first)) continue;
    doubted_ = now_;
    waits.first = {waits.first.stream,
                   std::min(streams_.at(waits.first.stream).ended + 1, waits.latest.tick)};
  }
  std::erase_if(unseen_, [&](const UnseenWaits& waits) { return has_ended(waits.latest); });
  std::erase_if(streams_, [&](const auto& each) { return has_ended(each.second.clock); });
}

// Anyone may act on a signal.
void Ordering::signal(std::uint64_t id) {
  if (is_obscured(id)) doubted_ = now_;
  for (const Moment moment : streams_.at(id).clock) {
    if (const auto stream = streams_.find(moment.stream); stream != streams_.end())
      stream->second.signalled = std::max(stream->second.signalled, moment.tick);
  }
}

void Ordering::wait_unseen(Moment moment) {
  const auto earlier =
      std::ranges::find(unseen_, moment.stream, [](const UnseenWaits& each) { return each.first.stream; });
  earlier != unseen_.end() ? void(earlier->latest = moment) : unseen_.push_back({moment, moment});
}

void Ordering::follow(const Sync& sync) {
  note_serial(sync);
  replay_.reset();
  const auto event = static_cast<std::uint64_t>(sync.event.value_or(record::Address::kNull));
  if (sync.action == Sync::kRecordEvent) return record_event(event, clock_of(sync));
  if (sync.action == Sync::kWaitUnseen || sync.action == Sync::kSignal) {
    if (!sync.stream) return void(doubted_ = now_);
    Stream& stream = enter(sync);
    return sync.action == Sync::kSignal ? signal(*sync.stream) : wait_unseen(tick(*sync.stream, stream));
  }
  if (sync.event) {
    const auto recorded = events_.find(event);
    const Clock none;
    const Clock& clock = recorded != events_.end() ? recorded->second : none;
    // A wait of a whole context is taken for one of the host's.
    return sync.action == Sync::kWaitEvent && sync.stream ? join(enter(sync).clock, clock) : finish(clock);
  }
  finish(clock_of(sync));
}

}  // namespace kspy::check
