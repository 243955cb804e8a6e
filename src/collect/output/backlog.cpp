#include "collect/output/backlog.h"

#include <algorithm>

#include "record/progress.h"
#include "record/writer.h"

namespace kspy::collect {
namespace {

constexpr std::size_t kNeverTrimmedBytes = std::size_t{32} << 10;
constexpr std::size_t kShortRunBytes = std::size_t{4} << 10;
constexpr std::size_t kFewDefinitions = 1000;

std::array<Backlog::DefinitionId, 2> references_of(const LineFacts& line) {
  return {{{line.kernel_id, 0}, {0, line.stack_id}}};
}

}  // namespace

void Dropped::add(const Dropped& later) {
  if (lines == 0) time_us = later.time_us;
  lines += later.lines;
  launches += later.launches;
  lost_earlier += later.lost_earlier;
}

void LineFacts::describe(const record::Record& record) {
  const record::KernelCall* call = record.as<record::Launch>();
  if_dropped = {.lines = 1, .launches = call != nullptr ? 1U : 0U, .time_us = record.time_us.value_or(0)};
  if (call == nullptr) call = record.as<record::GraphNode>();
  if (call == nullptr) call = record.as<record::Pending>();
  if (call == nullptr) call = record.as<record::Unended>();
  if (call != nullptr) {
    kernel_id = call->kernel_id.value_or(0);
    stack_id = call->stack_id.value_or(0);
  } else if (const auto* gap = record.as<record::Gap>()) {
    if_dropped.lost_earlier = gap->lost;
  } else if (const auto* kernel = record.as<record::Kernel>()) {
    kernel_id = kernel->id;
    if_dropped = {};
  } else if (const auto* stack = record.as<record::Stack>()) {
    stack_id = stack->id;
    if_dropped = {};
  }
}

void Backlog::add(std::string_view text, std::span<const LineFacts> lines) {
  for (const LineFacts& facts : lines) {
    if (facts.if_dropped.launches > 0) bytes_since_launch_ = 0;
    Line line{facts, std::string(text.substr(0, facts.size)), bytes_since_launch_ > kShortRunBytes};
    text.remove_prefix(line.size);
    bytes_ += line.size;
    if (line.if_dropped.launches == 0) bytes_since_launch_ += line.size;
    has_cited_ = has_cited_ || line.is_cited;
    // A definition keeps its place as a line that only refers to it.
    if (line.if_dropped.lines == 0)
      definitions_[{line.kernel_id, line.stack_id}] = {line.owner, std::exchange(line.text, {})};
    lines_.push_back(std::move(line));
  }
  if (definitions_.size() > 2 * definitions_when_tidied_ + kFewDefinitions) forget_unused_definitions();
}

void Backlog::forget_unused_definitions() {
  std::set<DefinitionId> used;
  for (const Line& line : lines_) {
    for (const DefinitionId& id : references_of(line)) used.insert(id);
  }
  std::erase_if(definitions_,
                [&](const auto& each) { return each.second.owner.expired() && !used.contains(each.first); });
  definitions_when_tidied_ = definitions_.size();
}

Backlog::Excerpt Backlog::choose_newest(std::size_t bytes) const {
  Excerpt excerpt{.is_kept = std::vector<bool>(lines_.size())};
  const auto keep = [&](std::size_t index) {
    if (excerpt.is_kept[index]) return true;
    if (lines_[index].size > bytes - excerpt.kept_bytes) return false;
    excerpt.is_kept[index] = true;
    excerpt.kept_bytes += lines_[index].size;
    return true;
  };

  std::optional<std::size_t> last_launch;
  std::size_t in_long_runs = 0;
  for (std::size_t index = 0; const Line& line : lines_) {
    if (line.is_cited && !keep(index)) excerpt.lacks_essential = true;
    if (line.size > 0 && line.if_dropped.launches > 0) last_launch = index;
    if (line.is_in_long_run) in_long_runs += line.size;
    ++index;
  }
  if (last_launch && !keep(*last_launch)) excerpt.lacks_essential = true;
  excerpt.essential_bytes = excerpt.kept_bytes;

  // A process may free thousands of buffers as it ends. Such runs leave half of the room to the launches.
  const std::size_t left = bytes - excerpt.kept_bytes;
  std::size_t for_long_runs = left - std::min(left / 2, bytes_ - in_long_runs - excerpt.kept_bytes);
  for (std::size_t index = lines_.size(); index-- > 0;) {
    const Line& line = lines_[index];
    const bool is_passed_over = line.is_in_long_run && line.size > for_long_runs;
    if (line.is_in_long_run) for_long_runs -= std::min(line.size, for_long_runs);
    if (!is_passed_over && !keep(index)) break;
  }
  return excerpt;
}

bool Backlog::trim() {
  if (bytes_ <= kNeverTrimmedBytes) return false;
  const Excerpt excerpt = choose_newest(bytes_ / 8 * 7);
  if (excerpt.lacks_essential) return false;
  std::size_t count = 0;
  for (std::size_t index = 0; index < lines_.size(); ++index) {
    Line line = std::move(lines_[index]);
    if (!excerpt.is_kept[index]) line = {{.if_dropped = line.if_dropped}};
    has_dropped_ = has_dropped_ || (line.size == 0 && line.if_dropped.lines > 0);
    if (line.size == 0 && count > 0 && lines_[count - 1].size == 0) {
      lines_[count - 1].if_dropped.add(line.if_dropped);
    } else {
      lines_[count++] = std::move(line);
    }
  }
  lines_.resize(count);
  bytes_ = excerpt.kept_bytes;
  return true;
}

record::Gap Backlog::gap_record(const Dropped& dropped, std::string_view reason) const {
  const std::uint64_t lost = dropped.launches + dropped.lost_earlier;
  return author_->sign(record::Gap{.lost = lost, .reason = std::string(reason)}, dropped.time_us);
}

// Makes the text: each kept line behind its definitions, and a `gap` wherever lines are missing.
void Backlog::compose(Excerpt& excerpt, std::string_view reason) const {
  excerpt.text = opening_;
  excerpt.text.reserve(opening_.size() + excerpt.kept_bytes / 16 * 17);
  Dropped gap;
  const auto close_gap = [&] {
    if (gap.lines > 0) excerpt.text += record::line_of(gap_record(gap, reason));
    excerpt.dropped.add(std::exchange(gap, {}));
  };
  for (std::size_t index = 0; index < excerpt.is_kept.size(); ++index) {
    const Line& line = lines_[index];
    if (!excerpt.is_kept[index] || line.size == 0) {
      gap.add(line.if_dropped);
      continue;
    }
    close_gap();
    for (const DefinitionId& id : references_of(line)) {
      const auto definition = definitions_.find(id);
      if (definition != definitions_.end() && excerpt.definitions.insert(id).second)
        excerpt.text += definition->second.text;
    }
    excerpt.text += line.text;
  }
  close_gap();
}

Backlog::Excerpt Backlog::newest(std::size_t bytes, std::string_view reason) const {
  Excerpt excerpt = choose_newest(bytes);
  compose(excerpt, reason);
  return excerpt;
}

Backlog::Excerpt Backlog::oldest(std::size_t bytes, std::string_view reason) const {
  Excerpt excerpt;
  while (excerpt.is_kept.size() < lines_.size() && excerpt.kept_bytes < bytes) {
    excerpt.kept_bytes += lines_[excerpt.is_kept.size()].size;
    excerpt.is_kept.push_back(true);
  }
  compose(excerpt, reason);
  for (const auto& [id, definition] : definitions_) {
    if (excerpt.definitions.insert(id).second) excerpt.text += definition.text;
  }
  return excerpt;
}

void Backlog::remove(const Excerpt& excerpt) {
  opening_.clear();
  for (std::size_t count = 0; count < excerpt.is_kept.size(); ++count) {
    bytes_ -= lines_.front().size;
    lines_.pop_front();
  }
  if (lines_.empty()) has_dropped_ = has_cited_ = false;
  for (const DefinitionId& id : excerpt.definitions) definitions_.erase(id);
}

}  // namespace kspy::collect
