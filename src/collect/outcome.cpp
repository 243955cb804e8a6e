#include "collect/outcome.h"

#include <fmt/format.h>

#include "base/text.h"
#include "check/report.h"

namespace kspy::collect {
namespace {

std::string explain(const std::string& reason) {
  if (reason == "max_size") return "it reached its size limit (--max-size)";
  if (reason == "disk_full") return "its disk was short of space";
  if (reason == "memory_limit") return "--last had no more memory for them";
  if (reason == "stalled") return "the collector stopped answering, and the program ran on untraced";
  if (reason == "unreadable") return "the process had not finished writing them, or had overwritten them";
  return "of a gap with the reason " + reason;
}

}  // namespace

void Losses::add(const Losses& other) {
  for (const auto& [reason, launches] : other.by_reason_) add(launches, reason);
}

std::uint64_t Losses::launches() const {
  std::uint64_t total = 0;
  for (const auto& [reason, launches] : by_reason_) total += launches;
  return total;
}

std::string Losses::describe() const {
  std::string text = "the log lacks ";
  std::string_view separator;
  for (const auto& [reason, launches] : by_reason_) {
    text.append(separator).append(launches > 0 ? counted(launches, "launch", "launches") : "records");
    text.append(", because ").append(explain(reason));
    separator = ", and ";
  }
  return text;
}

Coverage Coverage::of(const record::Coverage& record) {
  Coverage coverage;
  coverage.add_checked(record.checked);
  for (const auto& [count, reason, example] : record.unchecked)
    coverage.add_unchecked(reason, {example}, count);
  return coverage;
}

void Coverage::add_unchecked(std::string_view reason, Example example, std::uint64_t count) {
  if (count == 0) return;
  auto entry = unchecked_.find(reason);
  if (entry == unchecked_.end()) entry = unchecked_.emplace(reason, Unchecked()).first;
  Unchecked& unchecked = entry->second;
  if (unchecked.count == 0 || example.weight > unchecked.example.weight)
    unchecked.example = std::move(example);
  unchecked.count += count;
}

void Coverage::add(const Coverage& other) {
  checked_ += other.checked_;
  for (const auto& [reason, unchecked] : other.unchecked_)
    add_unchecked(reason, unchecked.example, unchecked.count);
}

record::Coverage Coverage::as_record(std::string_view option) const {
  record::Coverage record{.option = std::string(option), .checked = checked_};
  record.unchecked.reserve(unchecked_.size());
  for (const auto& [reason, unchecked] : unchecked_)
    record.unchecked.push_back({unchecked.count, reason, unchecked.example.name});
  return record;
}

std::string Coverage::describe(std::string_view option, bool has_seen_all) const {
  return check::describe_coverage(as_record(option)) +
         (has_seen_all ? "" : ". Other kernels may have run unseen");
}

void KernelMatches::note(const record::LaunchQueries& asked, const binary::KernelName& kernel) {
  for (const auto* list : {&asked.kernels, &asked.excluded}) {
    for (const binary::KernelQuery& query : *list) {
      if (queries.contains(query.text())) continue;
      labels.add(kernel.label);
      if (query.matches(kernel)) queries.insert(query.text());
    }
  }
}

void KernelMatches::add(const KernelMatches& other) {
  queries.insert(other.queries.begin(), other.queries.end());
  labels.add(other.labels);
}

}  // namespace kspy::collect
