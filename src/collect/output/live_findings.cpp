#include "collect/output/live_findings.h"

#include "base/messages.h"
#include "check/report.h"
#include "collect/output/process_log.h"

namespace kspy::collect {
namespace {

// In this time a program that only tried a launch has mostly made another.
constexpr std::int64_t kSayAfterUs = 300'000;
// The record gathers repeats meanwhile. An idle process's next flush can take another 2 s.
constexpr std::int64_t kWriteAfterUs = 2'500'000;

// Every rank of a job can have the same finding, so this counts for the whole collector.
void say_finding(const record::Finding& finding) {
  constexpr std::size_t kMaxOfEachKind = 10;
  static std::mutex mutex;
  static std::map<std::string, std::set<std::string>> said;
  const std::lock_guard lock(mutex);
  std::set<std::string>& of_kind = said[finding.kind + finding.severity];
  if (of_kind.size() > kMaxOfEachKind ||
      !of_kind.insert(finding.fingerprint + finding.label + finding.caller).second)
    return;
  if (of_kind.size() > kMaxOfEachKind) {
    say("further findings of the kind {} are only in the log", finding.kind);
  } else if (finding.is_error()) {
    std::ranges::for_each(check::report_lines(finding), say_text);
  } else {
    say_text(check::one_line(finding, true));
  }
}

}  // namespace

std::vector<std::shared_ptr<const record::Record>> LiveFindings::take_due(const check::FindingList& findings,
                                                                          const Author& author,
                                                                          std::int64_t now_us,
                                                                          Occasion occasion) {
  std::vector<std::shared_ptr<const record::Record>> due;
  told_.resize(findings.entries().size(), {now_us});
  for (std::size_t index = 0; index < told_.size(); ++index) {
    const auto& [finding, revision] = findings.entries()[index];
    Told& told = told_[index];
    const bool is_urgent = occasion != Occasion::kFlush || finding.kind == "fault" || finding.kind == "hang";
    const auto is_due = [&](std::int64_t after_us) {
      return is_urgent || now_us - told.since_us >= after_us;
    };
    const std::int64_t time_us = finding.time_us.value_or(now_us);
    // Advice on an idle GPU comes only at the end, where the closing lines have it.
    if (told.said_as != finding.severity && !check::is_about_idle_gpu(finding) && is_due(kSayAfterUs)) {
      told.said_as = finding.severity;
      say_finding(author.sign(record::Finding(finding), time_us));
    }
    const bool is_outdated = occasion == Occasion::kEnd && revision != told.written_revision;
    if ((told.written_as != finding.severity && is_due(kWriteAfterUs)) || is_outdated) {
      told.written_as = finding.severity;
      told.written_revision = revision;
      due.push_back(author.share(finding, time_us));
    }
  }
  for (const auto& [kind, has_left_out_error] : findings.capped_kinds()) {
    if (!capped_kinds_.insert(kind).second) continue;
    const record::Notice notice{.kind = std::string(check::kCapNotice), .message = check::describe_cap(kind)};
    say_once(notice.kind, notice.message);
    due.push_back(author.share(notice, now_us));
  }
  return due;
}

}  // namespace kspy::collect
