#include "wire/ring_reader.h"

#include <sched.h>

namespace kspy::wire {
namespace {

// Waiting for a call keeps the log in order. Waiting for long would keep it from being live.
constexpr std::int64_t kPatience = 30 * kMillisecond;

// When an unfinished slot has kept the program waiting for this long, the tracing ends instead.
constexpr std::uint64_t kGiveUpAfterStall = 5 * kSecond;

// `head` runs ahead of the ring by at most one slot for each waiting thread.
constexpr std::uint64_t kMaxLead = std::uint64_t{1} << 32;

// Each thread sends one large event at a time. Only threads that died halfway leave more unfinished.
constexpr std::size_t kMaxSplitEvents = 256;

constexpr std::uint64_t kReleaseEvery = kRingBytes / 16;

}  // namespace

SlotWord RingReader::word_at(std::uint64_t position) const {
  return SlotWord(memory_.word(position).load(std::memory_order_acquire));
}

std::uint64_t RingReader::readable_end() {
  const RingControl& control = memory_.control();
  const std::uint64_t reserved = head();
  if (reserved - cursor_ > kMaxLead || reserved % kCellBytes != 0 || control.tail.load() != released_ ||
      (control.closed.load() != 0 && !is_abandoned())) {
    damaged_ = true;
  }
  return std::clamp(reserved - reserved % kCellBytes, cursor_, std::max(cursor_, released_ + kRingBytes));
}

std::uint64_t RingReader::unready_end(std::uint64_t position, std::uint64_t end) const {
  if (const SlotWord word = word_at(position); word.is_for(position)) return position + word.bytes();
  do {
    position += kCellBytes;
  } while (position < end && !word_at(position).is_for(position));
  return position;
}

bool RingReader::deliver(EventHandler& handler, std::uint64_t& position, bool detach) {
  SlotWord word = word_at(position);
  if (!word.is_for(position) || word.state() == SlotState::kWriting) return false;
  if (word.state() == SlotState::kInCall) {
    if (!detach) return false;
    std::uint64_t seen = word.bits();
    const SlotWord detached = word.with(SlotState::kDetached);
    word = memory_.word(position).compare_exchange_strong(seen, detached.bits()) ? detached : SlotWord(seen);
    if (!word.is_for(position)) return false;
  }
  const Bytes payload(memory_.payload(position), word.bytes() - sizeof(std::uint64_t));
  if (word.kind() == EventKind::kPart) {
    join(handler, payload);
  } else if (word.kind() != EventKind::kPadding) {
    handler.on_event({word.kind(), word.state(), word.status(), position, payload});
  }
  position += word.bytes();
  return true;
}

void RingReader::join(EventHandler& handler, Bytes piece) {
  const PartEvent part = take<PartEvent>(piece).value();
  if (part.total <= kMaxEventBytes || part.total > kMaxMessageBytes) {
    if (part.offset == 0) handler.on_lost_slot();
    return;
  }
  if (part.offset == 0) {
    if (split_events_.size() >= kMaxSplitEvents) {
      split_events_.erase(split_events_.begin());
      handler.on_lost_slot();
    }
    split_events_[part.first_position].clear();
  }
  // If an earlier piece is missing, its loss has been reported.
  const auto event = split_events_.find(part.first_position);
  if (event == split_events_.end() || event->second.size() != part.offset || part.offset >= part.total)
    return;
  piece = piece.first(std::min({piece.size(), kMaxPartBytes, part.total - part.offset}));
  event->second.insert(event->second.end(), piece.begin(), piece.end());
  if (event->second.size() < part.total) return;
  const auto whole = split_events_.extract(event);
  handler.on_event({part.kind, SlotState::kDone, 0, part.first_position, whole.mapped()});
}

void RingReader::give_up(EventHandler& handler, std::uint64_t begin, std::uint64_t end) {
  while (begin < end) {
    if (deliver(handler, begin, true)) continue;
    if (const SlotWord word = word_at(begin); word.is_for(begin)) {
      handler.on_event({word.kind(), SlotState::kWriting, 0, begin,
                        Bytes(memory_.payload(begin), word.bytes() - sizeof(std::uint64_t))});
    } else if (!is_untouched(begin)) {
      handler.on_lost_slot();
    }
    begin = unready_end(begin, end);
  }
}

// A thread publishes its slot before it calls the driver. So a slot that it never began stands for no launch,
// while one that was overwritten may.
bool RingReader::is_untouched(std::uint64_t position) const {
  return !damaged_ && digest(word_at(position).bits()) == old_words_[position % kRingBytes / kCellBytes];
}

bool RingReader::has_dead_writer(std::uint64_t position) const {
  const SlotWord word = word_at(position);
  if (!word.is_for(position) || word.kind() != EventKind::kLaunch) return false;
  Bytes payload(memory_.payload(position), sizeof(Call));
  return is_thread_gone_(take<Call>(payload)->tid);
}

// A slot is never reused while its thread may live, since that thread would write over another's event.
void RingReader::revisit_holes(EventHandler& handler) {
  std::vector<Hole> still_open;
  for (const Hole& hole : holes_) {
    for (std::uint64_t position = hole.begin; position < hole.end; cursor_ = std::max(cursor_, position)) {
      if (deliver(handler, position, true)) continue;
      const std::uint64_t end = unready_end(position, hole.end);
      if (has_dead_writer(position)) {
        give_up(handler, position, end);
      } else {
        still_open.push_back({position, end, hole.stalled_ns_at_start});
        damaged_ = damaged_ || stalled_ns() - hole.stalled_ns_at_start > kGiveUpAfterStall;
      }
      position = end;
    }
  }
  holes_ = std::move(still_open);
}

bool RingReader::poll(EventHandler& handler, std::int64_t now, std::uint64_t limit) {
  const RingControl& control = memory_.control();
  doorbell_ = control.doorbell.load();
  // Read before the holes are, so that no thread's later event can overtake its own earlier one.
  const std::uint64_t end = readable_end();
  if (damaged_) return false;
  if (!holes_.empty()) revisit_holes(handler);

  const std::uint64_t start = cursor_;
  const std::uint64_t stop = std::min({end, limit, start + kReleaseEvery});
  while (cursor_ < stop) {
    if (deliver(handler, cursor_, false)) continue;
    if (blocked_at_ != cursor_) {
      blocked_at_ = cursor_;
      blocked_since_ = now;
    }
    const bool overdue = now - blocked_since_ >= kPatience;
    const bool urgent = control.waiters.load() != 0 || end - cursor_ > kRingBytes / 2;
    if ((overdue || urgent) && deliver(handler, cursor_, true)) continue;
    if (!overdue) break;
    const std::uint64_t hole_end = unready_end(cursor_, end);
    // With no slot behind it, its length is unknown, and nothing is held up.
    if (hole_end >= end && end < released_ + kRingBytes) {
      awaited_until_ = end;
      break;
    }
    holes_.push_back({std::exchange(cursor_, hole_end), hole_end, stalled_ns()});
  }
  release();
  return cursor_ != start;
}

void RingReader::drain(EventHandler& handler) {
  std::uint64_t end = readable_end();
  for (const Hole& hole : std::exchange(holes_, {})) give_up(handler, hole.begin, hole.end);
  if (damaged_) {
    // `head` means nothing now, but an unbroken chain of slots is still the program's.
    end = released_ + kRingBytes;
    while (cursor_ < end && deliver(handler, cursor_, true)) {
    }
    return;
  }
  give_up(handler, cursor_, end);
  cursor_ = std::max(cursor_, end);
}

void RingReader::release() {
  const std::uint64_t position = holes_.empty() ? cursor_ : holes_.front().begin;
  if (position == released_) return;
  for (std::uint64_t cell = released_; cell < position; cell += kCellBytes)
    old_words_[cell % kRingBytes / kCellBytes] = digest(word_at(cell).bits());
  // A scribble since the last look must not be painted over: a writer may have believed it.
  if (memory_.control().tail.exchange(position) != released_) damaged_ = true;
  released_ = position;
  notify_writers();
}

void RingReader::notify_writers() {
  RingControl& control = memory_.control();
  control.progress.fetch_add(1);
  if (control.waiters.load() != 0) futex_wake(control.progress);
}

void RingReader::reply(std::uint32_t request, std::optional<Bytes> answer) {
  RingControl& control = memory_.control();
  if (answer && answer->size() <= control.reply.size()) {
    std::copy(answer->begin(), answer->end(), control.reply.begin());
    control.reply_size = static_cast<std::int32_t>(answer->size());
  } else {
    control.reply_size = -1;
  }
  control.replied.store(request);
  notify_writers();
}

std::optional<std::int32_t> RingReader::await_served(std::uint32_t request, std::int64_t timeout_ns) const {
  const RingControl& control = memory_.control();
  if (const std::uint32_t seen = control.served.load(); seen != request)
    futex_wait(control.served, seen, timeout_ns);
  return control.served.load() == request ? std::optional(control.served_status) : std::nullopt;
}

void RingReader::sleep(std::int64_t timeout_ns) const {
  futex_wait(memory_.control().doorbell, doorbell_, timeout_ns);
}

bool RingReader::spin(std::int64_t timeout_ns) const {
  const std::uint64_t seen = head();
  const auto is_quiet = [&] { return memory_.control().doorbell.load() == doorbell_ && head() == seen; };
  for (const std::int64_t start = now_ns(); is_quiet(); sched_yield()) {
    if (now_ns() - start > timeout_ns) return false;
  }
  return true;
}

void RingReader::wake() const {
  memory_.control().doorbell.fetch_add(1);
  futex_wake(memory_.control().doorbell);
}

void RingReader::close() {
  memory_.control().closed.store(1);
  notify_writers();
}

}  // namespace kspy::wire
