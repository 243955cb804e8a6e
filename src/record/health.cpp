#include "record/health.h"

#include "base/messages.h"
#include "base/text.h"

namespace kspy::record {
namespace {

constexpr std::size_t kMaxReasonBytes = 200;

std::uint64_t less_by(std::uint64_t amount, std::uint64_t part) { return amount - std::min(amount, part); }

std::string launches(std::uint64_t count) { return counted(count, "launch", "launches"); }

std::string were_lost(std::uint64_t count) {
  return (count > 0 ? counted(count, "launch was", "launches were") : "records were") + " lost";
}

std::string shown(std::string_view reason) {
  return printable(reason.empty() ? "unknown" : reason.substr(0, kMaxReasonBytes));
}

}  // namespace

std::uint64_t SeqSet::add(std::uint64_t first, std::uint64_t last) {
  const auto reaches = [](std::uint64_t end, std::uint64_t start) {
    return start <= end || start - end == 1;
  };
  const auto shared = [&](const auto& run) -> std::uint64_t {
    const std::uint64_t from = std::max(first, run.first);
    const std::uint64_t to = std::min(last, run.second);
    return from <= to ? to - from + 1 : 0;
  };
  std::uint64_t repeats = 0;
  auto next = last_by_first_.upper_bound(first);
  auto run = next;
  if (run != last_by_first_.begin() && reaches(std::prev(run)->second, first)) {
    repeats = shared(*--run);
    run->second = std::max(run->second, last);
  } else if (last_by_first_.size() < kMaxRuns) {
    run = last_by_first_.emplace_hint(next, first, last);
  } else {
    return 0;
  }
  for (; next != last_by_first_.end() && reaches(run->second, next->first);
       next = last_by_first_.erase(next)) {
    repeats += shared(*next);
    run->second = std::max(run->second, next->second);
  }
  return repeats;
}

std::uint64_t SeqSet::add(const SeqSet& other) {
  std::uint64_t repeats = 0;
  for (const auto& [first, last] : other.last_by_first_) repeats += add(first, last);
  return repeats;
}

std::optional<std::uint64_t> SeqSet::first_hole() const {
  if (last_by_first_.size() < 2) return std::nullopt;
  return last_by_first_.begin()->second + 1;
}

std::string describe_gap(const Gap& gap) {
  return fmt::format("{} here (reason: {})", were_lost(gap.lost), shown(gap.reason));
}

std::string name_of_process(const Record& record) {
  Text name;
  if (record.rank) name << "rank " << *record.rank << ", ";
  if (!record.host.empty()) name << record.host << ", ";
  return std::string((name << "pid " << record.pid).view());
}

Ledger::Process& Ledger::process_of(const Record& record) {
  if (const auto found = processes_.find(record.process); found != processes_.end()) return found->second;
  return processes_[std::string(record.process)] = {.pid = record.pid};
}

void Ledger::note_launch(const Launch& launch) {
  // Numbers of different processes would look like repeats.
  if (launch.process.empty()) return void(++unowned_launches_);
  Process& process = process_of(launch);
  if (!launch.seq) {
    ++process.unnumbered;
  } else if (process.seqs.add(*launch.seq, *launch.seq) > 0) {
    ++health.repeated;
  } else {
    ++process.numbered;
    process.lowest = std::min(process.lowest, *launch.seq);
    process.highest = std::max(process.highest, *launch.seq);
  }
}

void Ledger::note_early_end(std::string_view reason) {
  if (!std::exchange(health.ended_early, true)) early_reason_ = fmt::format(" (reason: {})", shown(reason));
}

void Ledger::note(const Record& record) {
  ++health.records;
  // jq may have dropped `process`.
  health.is_kspys |= !record.process.empty() || record.type == Launch::kType ||
                     record.type == Kernel::kType || record.type == Mark::kType;
  if (const auto* launch = record.as<Launch>()) {
    note_launch(*launch);
  } else if (record.type == record::Process::kType) {
    process_of(record).has_begun = true;
  } else if (const auto* end = record.as<End>()) {
    process_of(record).end = *end;
    if (!end->complete) note_early_end(end->reason);
  } else if (const auto* gap = record.as<Gap>()) {
    // A gap with `processes` stands for those that had no room at all, and only borrows another's name.
    lost_processes_ += gap->processes;
    (gap->processes > 0 ? health.lost : process_of(record).lost_by_gaps) += gap->lost;
    note_early_end(gap->reason);
  } else if (record.type == BlindSpot::kType) {
    ++health.blind_spots;
  }
}

void Ledger::count(const Process& process) {
  if (process.has_begun && !process.end && health.unended++ == 0) first_unended_pid_ = process.pid;
  const End end = process.end.value_or(End{.lost = process.lost_by_gaps});
  health.lost += end.lost;
  const std::uint64_t present = process.numbered + process.unnumbered;
  std::uint64_t absent = 0;
  if (end.recorded) {
    absent = less_by(*end.recorded, present);
    health.missing += absent;
  } else if (process.numbered > 0) {
    absent = less_by(less_by(process.highest - process.lowest, present - 1), end.lost + end.filtered);
    health.skipped += absent;
  }
  // The first hole may be one that the log accounts for.
  if (absent == 0 || end.lost > 0 || end.filtered > 0 || !first_hole_.empty()) return;
  if (end.recorded && process.lowest > 0) return;
  if (const std::optional<std::uint64_t> seq = process.seqs.first_hole())
    first_hole_ = fmt::format(", first at seq {} of pid {}", *seq, process.pid);
}

void Ledger::close(const std::string& name, EarlierLaunches* earlier) {
  for (const auto& [id, process] : processes_) {
    count(process);
    if (earlier == nullptr || process.numbered == 0) continue;
    EarlierLaunches::Process& known =
        earlier->processes.try_emplace(id, EarlierLaunches::Process{name, {}}).first->second;
    const std::uint64_t shared = known.seqs.add(process.seqs);
    if (shared > 0 && shared_with_earlier_ == 0) earlier_log_ = known.log;
    shared_with_earlier_ += shared;
  }
  health.missing = less_by(health.missing, unowned_launches_);
}

void Ledger::warn_of_text(const std::string& name) const {
  if (health.records > 0 && !health.is_kspys) say("{} has no record that kspy wrote", name);
  if (const auto [count, first] = health.damaged; count > 0) {
    say("{} is damaged at line {}{}. Every whole record was read", name, first,
        count > 1 ? ", and at " + counted(count - 1, "more line", "more lines") : "");
  }
  if (const auto [count, first] = health.other_text; count > 0) {
    say("{} has other text among its records, in {} from line {}. Only the records were read", name,
        counted(count, "line", "lines"), first);
  }
  if (const auto [count, first] = health.misfits; count > 0) {
    say(R"({} has a field of the wrong type in {}, first "{}" at line {}. Such fields were not read)", name,
        counted(count, "record", "records"), health.first_misfit, first);
  }
  if (health.records + health.damaged.count + health.other_text.count == 0 && !health.is_cut)
    say("{} is empty", name);
}

void Ledger::warn_of_launches(const std::string& name, std::uint64_t last_line, bool is_being_written,
                              bool counts_repeats_once) const {
  if (is_being_written && (health.is_cut || health.unended > 0)) {
    say("{} is incomplete: it is still being written", name);
  } else if (health.is_cut) {
    say("{} is incomplete: it is cut short at line {}", name, last_line);
  } else if (health.unended > 0) {
    say("{} is incomplete: pid {} has no end record{}", name, first_unended_pid_,
        health.unended > 1 ? fmt::format(", nor do {} more", health.unended - 1) : "");
  }
  if (health.ended_early || health.lost > 0) {
    const std::string processes = ", with all records of " + counted(lost_processes_, "process", "processes");
    say("{} is incomplete: {}{}{}", name, were_lost(health.lost), lost_processes_ > 0 ? processes : "",
        early_reason_);
  }
  if (health.missing > 0) {
    say("{} lacks {} that kspy recorded{}. Lines were filtered out or lost afterwards", name,
        launches(health.missing), first_hole_);
  } else if (health.skipped > 0 && !is_being_written) {
    say("{} skips {}{}. It has no end record that tells whether a filter left them out", name,
        launches(health.skipped), first_hole_);
  }
  if (health.repeated > 0)
    say("{} repeats {}, counted {}", name, launches(health.repeated), counts_repeats_once ? "once" : "twice");
  if (shared_with_earlier_ > 0)
    say("{} repeats {} of {}, counted twice", name, launches(shared_with_earlier_), earlier_log_);
  if (health.blind_spots > 0) {
    say("{} names {} where kernels may have run unseen: see its blind_spot records", name,
        counted(health.blind_spots, "place", "places"));
  }
}

}  // namespace kspy::record
