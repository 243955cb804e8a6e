#include "check/logged_process.h"

namespace kspy::check {
namespace {

void keep_fuller(record::Finding& kept, const record::Finding& other) {
  const auto fullness = [](const record::Finding& each) {
    return std::pair(each.times(), each.related.size());
  };
  if (fullness(other) <= fullness(kept)) return;
  const std::uint64_t id = kept.id;
  kept = other;
  kept.id = id;
}

}  // namespace

LoggedProcess::LoggedProcess(const record::Record& first, const LaunchText& launch_text)
    : launch_text_(launch_text), id_(first.process), host_(first.host), pid_(first.pid) {}

void LoggedProcess::store(const record::Finding& finding) {
  constexpr std::size_t kMaxStored = 10'000;
  if (stored_.size() >= kMaxStored) {
    facts_.has_left_out_error |= finding.is_error();
    return;
  }
  record::Finding& kept = stored_[{finding.id, finding.id == 0 ? finding.message : ""}];
  if (finding.count >= kept.count) kept = finding;
}

void LoggedProcess::take(const record::Record& record) {
  // A rank can become known late.
  if (record.rank) rank_ = record.rank;
  if (record.as<record::Launch>() != nullptr) {
    ++facts_.launches;
  } else if (const auto* finding = record.as<record::Finding>()) {
    return store(*finding);
  } else if (const auto* process = record.as<record::Process>()) {
    // A log that is given twice must not make everything recur.
    if (std::exchange(facts_.has_begun, true)) {
      finish_checks();
      facts_.launches = 0;
    }
    facts_.options = process->checks;
  } else if (const auto* coverage = record.as<record::Coverage>()) {
    facts_.coverage[coverage->option] = *coverage;
  } else if (const auto* notice = record.as<record::Notice>();
             notice != nullptr && notice->kind == kCapNotice) {
    facts_.caps.insert(notice->message);
  }
  if (!checks_) checks_ = std::make_unique<Checks>(launch_text_);
  checks_->take(record);
  if (const auto* end = record.as<record::End>()) {
    facts_.has_ended = true;
    facts_.findings = end->findings;
    facts_.launches = std::max(facts_.launches, end->recorded.value_or(0) + end->filtered + end->lost);
    finish_checks();
  }
}

void LoggedProcess::finish_checks() {
  if (!checks_) return;
  checks_->finish();
  for (const auto& [finding, revision] : checks_->findings().entries())
    keep_fuller(rerun_.try_emplace(finding.fingerprint, finding).first->second, finding);
  for (const auto& [kind, has_left_out_error] : checks_->findings().capped_kinds()) {
    facts_.caps.insert(describe_cap(kind));
    facts_.has_left_out_error |= has_left_out_error;
  }
  checks_.reset();
}

std::vector<record::Finding> LoggedProcess::finish() {
  finish_checks();
  std::vector<record::Finding> all;
  all.reserve(stored_.size() + rerun_.size());
  std::vector<record::Finding*> unmatched;
  for (auto& [key, stored] : stored_) {
    record::Finding& finding = all.emplace_back(std::move(stored));
    if (const auto again = rerun_.extract(finding.fingerprint)) {
      keep_fuller(finding, again.mapped());
    } else {
      unmatched.push_back(&finding);
    }
  }
  const std::uint64_t last_id = all.empty() ? 0 : all.back().id;
  for (auto& each : rerun_) {
    record::Finding& finding = each.second;
    // With fewer fields to go by, a check can give the same launch another key.
    const bool is_stored = std::ranges::any_of(unmatched, [&](const record::Finding* stored) {
      return stored->kind == finding.kind && stored->seq == finding.seq && stored->label == finding.label;
    });
    finding.id += last_id;
    if (!is_stored) all.push_back(std::move(finding));
  }
  for (record::Finding& finding : all) {
    record::Record& common = finding;
    const std::optional<std::int64_t> time_us = common.time_us;
    common = heading();
    common.time_us = time_us;
  }
  stored_.clear();
  rerun_.clear();
  return all;
}

}  // namespace kspy::check
