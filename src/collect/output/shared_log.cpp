#include "collect/output/shared_log.h"

#include "base/messages.h"
#include "log/headway.h"
#include "record/writer.h"

namespace kspy::collect {
namespace {

using log::Part;

constexpr std::size_t kResumeBytes = std::size_t{256} << 10;
constexpr std::int64_t kResumeEvery = 100 * kMillisecond;
constexpr std::uint64_t kSmallDump = 8000;
constexpr std::size_t kMaxWaiting = 1000;

// The last room is shared as if at most this many processes wanted it, so that each gets enough to be of use.
constexpr std::uint64_t kMaxSharing = 16;

// Plain text should still be in the cache when it is written. Compression wants more to look back on.
constexpr std::size_t kPlainBatchBytes = std::size_t{256} << 10;
constexpr std::size_t kCompressedBatchBytes = std::size_t{2} << 20;

// A stream's room is endless, so the sum must not wrap around.
std::uint64_t plus(std::uint64_t room, std::uint64_t more) { return std::max(room, room + more); }

bool is_of_use(const std::optional<Backlog::Excerpt>& excerpt) {
  return excerpt && !excerpt->lacks_essential && (excerpt->kept_bytes > 0 || excerpt->dropped.lines == 0);
}

}  // namespace

void LossTally::add(const Losses& losses) {
  const std::lock_guard lock(mutex_);
  losses_.add(losses);
}

Losses LossTally::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(losses_, {});
}

bool LossTally::is_news(std::string_view reason) {
  const std::lock_guard lock(mutex_);
  return mentioned_.insert(reason).second;
}

Losses SharedLog::Process::losses_with(const Dropped& dropped) const {
  Losses all = losses;
  if (dropped.lines > 0) all.add(dropped.launches, reason);
  return all;
}

SharedLog::~SharedLog() {
  try {
    write_endings();
  } catch (const std::exception& error) {
    say_text(error.what());
  }
}

// Writes the `process` record if there is room.
SharedLog::Handle SharedLog::join(std::string opening, std::shared_ptr<const Author> author) {
  // An `end` has three counts and a flag more than a `gap`, and each may be a zstd frame.
  constexpr std::uint64_t kMoreForEnd = 110;
  const std::lock_guard lock(mutex_);
  const auto process = running_.insert(running_.end(), {{std::move(opening), std::move(author)}});
  const Dropped longest{1, std::uint64_t{1} << 40, 0, INT64_MAX};
  process->closing_bytes =
      2 * record::line_of(process->backlog.gap_record(longest, log::kDiskFullReason)).size() + kMoreForEnd;
  process->is_holding =
      !write_excerpt(*process, encode(*process, process->backlog.oldest(0, {})), Part::kRecords);
  return process;
}

void SharedLog::hold(Handle process, std::string_view text, std::span<const LineFacts> lines,
                     std::string_view reason) {
  const std::lock_guard lock(mutex_);
  process->is_holding = true;
  if (!reason.empty()) process->reason = reason;
  process->backlog.add(text, lines);

  std::vector<Backlog*> backlogs;
  std::uint64_t total = 0;
  for (std::list<Process>* processes : {&running_, &waiting_}) {
    for (Process& each : *processes) total += backlogs.emplace_back(&each.backlog)->bytes();
  }
  while (total > ending_text_bytes()) {
    Backlog& largest = **std::ranges::max_element(backlogs, {}, &Backlog::bytes);
    total -= largest.bytes();
    if (!largest.trim()) return;
    total += largest.bytes();
  }
}

// Turns the excerpt's text into the bytes that the sink stores, with the `end` of a process that has one.
Backlog::Excerpt SharedLog::encode(const Process& process, Excerpt excerpt) {
  if (process.end) excerpt.text += record::line_of(process.end(process.losses_with(excerpt.dropped)));
  if (is_compressed()) excerpt.text = std::string(compressor_.encode(excerpt.text));
  return excerpt;
}

// Nothing if not even a `gap` and the `end` fit.
std::optional<Backlog::Excerpt> SharedLog::newest_within(const Process& process, std::uint64_t limit) {
  for (std::size_t bytes = is_compressed() ? SIZE_MAX : limit;;) {
    Excerpt excerpt = encode(process, process.backlog.newest(bytes, process.reason));
    if (excerpt.text.size() <= limit) return excerpt;
    if (excerpt.kept_bytes == 0) return std::nullopt;
    const double share = 0.99 * static_cast<double>(limit) / static_cast<double>(excerpt.text.size());
    const auto fitting = static_cast<std::size_t>(static_cast<double>(excerpt.kept_bytes) * share);
    // The essential lines are tried alone before one of them is given up.
    bytes = std::min(std::max(fitting, excerpt.essential_bytes), excerpt.kept_bytes - 1);
  }
}

bool SharedLog::write_excerpt(Process& process, const Excerpt& excerpt, Part part) {
  // The closing bytes are reserved from the opening on, until the process has left.
  const int change = (process.has_left ? 0 : 1) - (process.backlog.has_opened() ? 1 : 0);
  const std::string_view refusal =
      write(excerpt.text, part, change * static_cast<std::int64_t>(process.closing_bytes));
  if (!refusal.empty()) {
    process.reason = refusal;
    return false;
  }
  process.losses = process.losses_with(excerpt.dropped);
  process.backlog.remove(excerpt);
  if (process.has_left && tally_) tally_->add(process.losses);
  return true;
}

// Writes the backlog if the log has room for ordinary records again.
void SharedLog::resume(Handle process) {
  const std::lock_guard lock(mutex_);
  const Backlog& backlog = process->backlog;
  while (process->is_holding && room(Part::kRecords).bytes > std::min(backlog.bytes(), kResumeBytes)) {
    const Excerpt oldest = encode(*process, backlog.oldest(kResumeBytes, process->reason));
    if (!write_excerpt(*process, oldest, Part::kRecords)) return;
    process->is_holding = !backlog.is_empty();
  }
}

void SharedLog::dump(Handle process) {
  const std::lock_guard lock(mutex_);
  if (process->backlog.is_empty()) return;
  // Most of the room is left for later dumps, and for the end.
  const std::uint64_t early = room(Part::kEarlyEnding).bytes;
  const auto holding = static_cast<std::uint64_t>(std::ranges::count(running_, true, &Process::is_holding));
  const std::uint64_t to_reserve = process->backlog.has_opened() ? 0 : process->closing_bytes;
  const std::uint64_t share = std::max(early / 4 / holding, std::min(early, kSmallDump));
  const std::optional<Excerpt> newest = newest_within(*process, share - std::min(share, to_reserve));
  if (!is_of_use(newest) || !write_excerpt(*process, *newest, Part::kEarlyEnding))
    say("{} has no room for a dump. Its newest records are kept for the end", name());
}

bool SharedLog::write_early_ending(Process& process) {
  if (!process.is_holding)
    return write_excerpt(process, encode(process, process.backlog.newest(0, {})), Part::kRecords);
  const std::uint64_t early = room(Part::kEarlyEnding).bytes;
  const std::uint64_t all = room(Part::kLastEnding).bytes;
  const auto others = static_cast<std::uint64_t>(std::ranges::count(running_, true, &Process::is_holding));
  const std::optional<Excerpt> ending =
      newest_within(process, plus(early / (others + 1), process.own_room()));
  if (!ending) return false;
  if (ending->kept_bytes < process.backlog.bytes()) {
    // The process would get more room by waiting.
    if (ending->lacks_essential || ending->essential_bytes == 0 || early < all / 2) return false;
    const bool may_lose_nothing = others == 0 && !process.backlog.has_dropped();
    if (may_lose_nothing &&
        encode(process, process.backlog.newest(SIZE_MAX, {})).text.size() <= plus(all, process.own_room()))
      return false;
  }
  return write_excerpt(process, *ending, Part::kEarlyEnding);
}

void SharedLog::leave(Handle process, EndRecord end) {
  const std::lock_guard lock(mutex_);
  process->has_left = true;
  process->end = std::move(end);
  waiting_.splice(waiting_.end(), running_, process);
  if (state() == log::SinkState::kBroken || write_early_ending(*process)) {
    waiting_.erase(process);
    return;
  }
  process->backlog.forget_unused_definitions();
  if (waiting_.size() <= kMaxWaiting) return;
  const auto oldest = std::ranges::find_if(
      waiting_, [](const Process& each) { return !each.backlog.has_opened() && !each.backlog.has_cited(); });
  if (oldest == waiting_.end()) return;
  leave_out(*oldest);
  waiting_.erase(oldest);
}

void SharedLog::leave_out(Process& process) {
  const Dropped dropped = process.backlog.newest(0, process.reason).dropped;
  process.losses.add(dropped.launches, process.reason);
  if (tally_) tally_->add(process.losses);
  if (process.backlog.has_opened()) return;
  LeftOut& all = left_out_;
  all.dropped.launches += dropped.launches + dropped.lost_earlier;
  all.dropped.time_us = std::max(all.dropped.time_us, dropped.time_us);
  record::Gap gap = process.backlog.gap_record(all.dropped, process.reason);
  gap.processes = ++all.processes;
  all.gap = record::line_of(gap);
}

// A quota, or another writer, can refuse bytes that the disk's figures had promised.
void SharedLog::write_last_ending(Process& process, std::optional<Excerpt> ending) {
  while (ending && !write_excerpt(process, *ending, Part::kLastEnding))
    ending = newest_within(process, ending->text.size() / 2);
  if (ending) return;
  if (!write_excerpt(process, encode(process, process.backlog.newest(0, process.reason)), Part::kLastEnding))
    leave_out(process);
}

void SharedLog::write_endings() {
  const std::lock_guard lock(mutex_);
  if (waiting_.empty()) return;
  release_disk_reserve();
  // The last to end is served first, then those that a message points to, then those whose start is in the
  // log, and then the newest of the others.
  std::vector<Process*> by_claim;
  for (auto process = waiting_.rbegin(); process != waiting_.rend(); ++process) by_claim.push_back(&*process);
  std::ranges::stable_sort(by_claim.begin() + 1, by_claim.end(), std::greater(), [](const Process* each) {
    return std::pair(each->backlog.has_cited(), each->backlog.has_opened());
  });

  std::uint64_t left = room(Part::kLastEnding).bytes / (running_.empty() ? 1 : 2);
  if (waiting_.size() > 1 || left_out_.processes > 0)
    left -= std::min(left, waiting_.front().closing_bytes / 2);
  std::map<const Process*, Excerpt> endings;
  std::uint64_t unserved = by_claim.size();
  for (const Process* process : by_claim) {
    const std::uint64_t share =
        std::max(left / std::min(unserved--, kMaxSharing), std::min(left / 2, kSmallDump));
    std::optional<Excerpt> ending = newest_within(*process, plus(share, process->own_room()));
    if (!is_of_use(ending)) ending = newest_within(*process, plus(left, process->own_room()));
    if (!ending) continue;
    left = plus(left, process->own_room()) - ending->text.size();
    endings.emplace(process, std::move(*ending));
  }

  for (Process& process : waiting_) {
    if (!endings.contains(&process)) leave_out(process);
  }
  if (left_out_.processes > 0) write(compressor_.encode(std::exchange(left_out_, {}).gap), Part::kLastEnding);
  for (Process& process : waiting_) {
    if (auto ending = endings.extract(&process)) write_last_ending(process, std::move(ending.mapped()));
  }
  waiting_.clear();
}

LogWriter::LogWriter(std::shared_ptr<SharedLog> shared, const record::Process& opening,
                     std::shared_ptr<const Author> author)
    : log_(std::move(shared)),
      process_(log_->join(record::line_of(opening), std::move(author))),
      compressor_(log_->is_compressed()) {}

LogWriter::~LogWriter() {
  try {
    if (!has_ended_) end(nullptr);
  } catch (const std::exception& error) {
    say_text(error.what());
  }
}

bool LogWriter::has_dropped() const {
  const std::lock_guard lock(log_->mutex_);
  return process_->backlog.has_dropped() || process_->losses.has_gaps();
}

LineFacts& LogWriter::add(const record::Record& record) {
  if (text_.size() >= (log_->is_compressed() ? kCompressedBatchBytes : kPlainBatchBytes)) flush();
  const std::size_t start = text_.size();
  record::write_line(text_, record);
  LineFacts& line = lines_.emplace_back();
  line.describe(record);
  line.size = text_.size() - start;
  return line;
}

// Near a limit, ever fewer lines are offered, so that the log goes on to the last line that fits. The rest
// go to the backlog. Returns why the log has refused them, if it has just done so.
std::string_view LogWriter::write_batch() {
  std::string_view text = text_.view();
  std::span<const LineFacts> lines = lines_;
  std::string_view refusal;
  for (std::size_t count = is_holding() ? 0 : lines.size(); count > 0;) {
    std::size_t bytes = 0;
    for (const LineFacts& line : lines.first(count)) bytes += line.size;
    refusal = log_->write(compressor_.encode(text.substr(0, bytes)), Part::kRecords);
    if (refusal.empty()) {
      text.remove_prefix(bytes);
      lines = lines.subspan(count);
    }
    count = refusal.empty() ? lines.size() : count / 2;
  }
  if (!lines.empty()) log_->hold(process_, text, lines, refusal);
  text_.clear();
  lines_.clear();
  return refusal;
}

void LogWriter::flush() {
  const std::int64_t began_ns = now_ns();
  std::string_view refusal = write_batch();
  log::Headway::of_thread()->writing_ns += now_ns() - began_ns;
  if (refusal.empty() && is_holding() && now_ns() >= next_attempt_ns_) {
    next_attempt_ns_ = now_ns() + kResumeEvery;
    log_->resume(process_);
    if (is_holding()) refusal = process_->reason;
  }
  if (!refusal.empty() && log_->tally_ && log_->tally_->is_news(refusal)) log_->say_it_is_full(refusal);
}

void LogWriter::dump() {
  next_attempt_ns_ = 0;
  flush();
  if (is_holding()) log_->dump(process_);
}

void LogWriter::end(EndRecord record) {
  next_attempt_ns_ = 0;
  flush();
  has_ended_ = true;
  log_->leave(process_, std::move(record));
}

std::optional<std::string> SavedFiles::save(std::span<const std::byte> body, std::string_view extension,
                                            std::string_view header) const {
  const std::optional<std::string> name = store_->save(body, extension, header);
  return name ? std::optional((from_log_ / *name).lexically_normal().native()) : std::nullopt;
}

}  // namespace kspy::collect
