#include "check/digest.h"

#include <fmt/format.h>

#include <algorithm>

#include "check/report.h"
#include "record/health.h"

namespace kspy::check {
namespace {

// It waits for the other ranks, and passes on what they send, so their trouble shows in it.
bool names_collective(const record::Finding& finding) {
  return finding.label.starts_with("nccl") || finding.label.find("nvshmem") != std::string::npos;
}

// An earlier error may have caused a later one, but a hang causes only other hangs. Of those, the ranks that
// differ from the rest hold the rest up. Advice on an idle GPU comes last, by the time lost.
auto likelihood_order(const record::Finding& finding) {
  const bool is_hang = finding.kind == "hang";
  return std::tuple(!finding.is_error(), is_hang, names_collective(finding), is_hang ? finding.processes : 0,
                    is_about_idle_gpu(finding), ~finding.lost_ns, finding.time_us.value_or(INT64_MAX),
                    finding.rank, finding.id);
}

}  // namespace

void Digest::add(record::Finding finding) {
  // A bug has the same key on each rank, or the same message if its log has no `fingerprint`.
  const std::string site = fmt::format("{}\n{}\n{}\n{}\n{}\n", finding.kind, finding.severity, finding.label,
                                       finding.caller, finding.layer);
  const std::array traits = {site + (finding.fingerprint.empty() ? finding.message : finding.fingerprint),
                             site + finding.message};
  std::size_t index = groups_.size();
  for (const std::string& trait : traits) {
    const auto found = index_by_trait_.find(trait);
    // What one process reports twice is two findings.
    if (found != index_by_trait_.end() && groups_[found->second].last_process != finding.process)
      index = std::min(index, found->second);
  }
  if (index == groups_.size()) {
    if (++count_by_kind_[finding.kind + finding.severity] > kMaxOfKind) return void(++left_out_);
    groups_.emplace_back();
    for (const std::string& trait : traits) index_by_trait_.try_emplace(trait, index);
  }
  finding.type = record::Finding::kType;
  finding.process = *texts_.emplace(finding.process).first;
  finding.host = *texts_.emplace(finding.host).first;
  Group& group = groups_[index];
  const bool is_earliest = group.processes == 0 || finding.time_us < group.earliest.time_us;
  group.last_process = finding.process;
  group.count += finding.times();
  group.processes += std::max<std::uint64_t>(finding.processes, 1);
  group.ranks.insert(finding.ranks.begin(), finding.ranks.end());
  if (finding.rank) group.ranks.insert(*finding.rank);
  if (is_earliest) group.earliest = std::move(finding);
}

std::vector<record::Finding> Digest::in_order() const {
  std::vector<record::Finding> findings;
  findings.reserve(groups_.size());
  for (const Group& group : groups_) {
    record::Finding& finding = findings.emplace_back(group.earliest);
    if (group.processes == 1) continue;
    finding.count = group.count;
    finding.processes = group.processes;
    finding.ranks.assign(group.ranks.begin(), group.ranks.end());
  }
  std::ranges::stable_sort(findings, {}, likelihood_order);
  for (record::Finding& finding : findings) {
    const record::Finding& first = findings.front();
    if (finding.kind != "hang" || !names_collective(finding) || first.rank == finding.rank) continue;
    const std::string hint = fmt::format("It may only be waiting for {}, whose {} comes first",
                                         record::name_of_process(first), first.kind);
    if (std::ranges::count(finding.details, hint) == 0) finding.details.push_back(hint);
  }
  return findings;
}

}  // namespace kspy::check
