#include "collect/output/holds.h"

#include "record/writer.h"

namespace kspy::collect {
namespace {

constexpr std::size_t kMaxLaunchBytes = 128'000'000;
constexpr std::size_t kMaxRecordBytes = 32'000'000;

// A kernel may never end, and the log must still show it.
constexpr std::int64_t kLongestWaitUs = 60'000'000;
constexpr std::int64_t kLongestWatchedOperatorUs = 60'000'000;
constexpr std::size_t kMaxWaitingBytes = 64'000'000;

// These say how far the log can be trusted, so age does not make them dispensable.
bool is_warning(std::string_view type) {
  return type == record::Gap::kType || type == record::BlindSpot::kType || type == record::Notice::kType ||
         type == record::LayoutCheck::kType;
}

}  // namespace

Held::Held(std::shared_ptr<const record::Record> other)
    : record(std::move(other)), bytes(record::line_of(*record).size()) {}

std::size_t FlightRecorder::keep(Held held) {
  Entry entry{std::move(held), seen_++, launches_seen_};
  if (entry.held.record) {
    keep_record(std::move(entry));
    return 0;
  }
  ++launches_seen_;
  launch_bytes_ += launches_.emplace_back(std::move(entry)).held.bytes;
  return trim(true);
}

std::size_t FlightRecorder::trim(bool spares_unjudged) {
  std::size_t dropped = 0;
  for (; launches_.size() > capacity_ || launch_bytes_ > kMaxLaunchBytes; launches_.pop_front()) {
    Entry& oldest = launches_.front();
    if (spares_unjudged && oldest.held.launch->awaits_verdict() && launch_bytes_ <= kMaxLaunchBytes) break;
    launch_bytes_ -= oldest.held.bytes;
    if (oldest.held.launch->is_cited()) {
      cited_.push_back(std::move(oldest));
    } else {
      ++dropped;
    }
  }
  return dropped;
}

void FlightRecorder::drop_unwanted() {
  for (auto& [type, entries] : records_by_type_) {
    while (entries.size() > capacity_ && entries.front().launches_before < first_kept_launch() &&
           !is_warning(type)) {
      record_bytes_ -= entries.front().held.bytes;
      entries.pop_front();
    }
  }
}

void FlightRecorder::keep_record(Entry entry) {
  record_bytes_ += entry.held.bytes;
  records_by_type_[entry.held.record->type].push_back(std::move(entry));
  drop_unwanted();
  while (record_bytes_ > kMaxRecordBytes) {
    auto& [type, entries] =
        *std::ranges::max_element(records_by_type_, {}, [](const auto& each) { return each.second.size(); });
    const Entry& oldest = entries.front();
    launches_before_overflow_ = std::max(launches_before_overflow_.value_or(0), oldest.launches_before);
    if (const auto* gap = oldest.held.record->as<record::Gap>()) lost_earlier_ += gap->lost;
    has_lost_warning_ = has_lost_warning_ || is_warning(type);
    record_bytes_ -= oldest.held.bytes;
    entries.pop_front();
  }
}

FlightRecorder::Overflow FlightRecorder::overflow() const {
  const std::uint64_t wanted = std::min<std::uint64_t>(launches_seen_, capacity_);
  const auto is_wanted = [&](const Entry& each) { return each.launches_before >= launches_seen_ - wanted; };
  return {launches_before_overflow_ >= first_kept_launch() || has_lost_warning_,
          wanted - launches_.size() - std::ranges::count_if(cited_, is_wanted), lost_earlier_};
}

std::vector<Held> FlightRecorder::take_all() {
  drop_unwanted();
  FlightRecorder kept = std::exchange(*this, FlightRecorder(capacity_));
  for (auto& [type, entries] : kept.records_by_type_)
    std::ranges::move(entries, std::back_inserter(kept.launches_));
  std::ranges::move(kept.cited_, std::back_inserter(kept.launches_));
  std::ranges::sort(kept.launches_, {}, &Entry::number);
  std::vector<Held> all;
  all.reserve(kept.launches_.size());
  for (Entry& entry : kept.launches_) all.push_back(std::move(entry.held));
  return all;
}

void TimeHold::keep(Held held) {
  const Launch* launch = held.launch.get();
  if (launch != nullptr && launch->time && launch->status != 0 && launch->status != wire::kStatusUnfinished)
    launch->time->give_up("the launch failed");
  bytes_ += queue_.emplace_back(std::move(held)).bytes;
}

bool TimeHold::awaits_outputs() const {
  return std::ranges::any_of(queue_,
                             [](const Held& held) { return held.launch && held.launch->awaits_outputs(); });
}

std::optional<Held> TimeHold::take_ready(std::int64_t attended_us) {
  if (queue_.empty()) return std::nullopt;
  const Launch* launch = queue_.front().launch.get();
  // The check itself sees to it that this ends.
  if (launch != nullptr && launch->awaits_verdict() && bytes_ <= kMaxWaitingBytes) return std::nullopt;
  if (launch != nullptr && launch->awaits_outputs() && bytes_ <= kMaxWaitingBytes) {
    // The launches before it may have been waited for, so this counts from when its turn came.
    std::int64_t& since_us = launch->origin.tensors->call->awaited_since_us;
    if (since_us == 0) since_us = attended_us;
    // Watching takes its time, but a call that hangs must soon have its `pending` record.
    const Launch* newest = queue_.back().launch.get();
    const bool is_patient = launch->observation && (newest == nullptr || !newest->is_pending);
    if (attended_us - since_us <= (is_patient ? kLongestWatchedOperatorUs : kLongestOperatorUs))
      return std::nullopt;
  }
  if (launch == nullptr || !launch->time || !launch->time->is_awaited) return take_first({});
  if (attended_us - launch->read_us > kLongestWaitUs) return take_first("its time had not come after 60 s");
  if (bytes_ > kMaxWaitingBytes) return take_first("64 MB of later records were waiting for it");
  return std::nullopt;
}

Held TimeHold::take_first(std::string_view why_untimed) {
  Held first = std::move(queue_.front());
  queue_.pop_front();
  bytes_ -= first.bytes;
  if (first.launch && first.launch->time) first.launch->time->give_up(why_untimed);
  return first;
}

}  // namespace kspy::collect
