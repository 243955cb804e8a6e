// What the checks of faults and hangs share: one launch that was running is blamed, and of several none is.
#pragma once

#include <fmt/format.h>

#include <set>

#include "base/text.h"
#include "check/check.h"
#include "record/progress.h"

namespace kspy::check {

// Why a launch is a suspect under --sync, which can only wait for a whole replay.
constexpr std::string_view kIsInFailedGraph = "it is in the graph that failed";

struct Suspect {
  record::Named launch;
  bool is_running = false;  // As against "may be".
  std::string reason;
  std::uint64_t elapsed_ns = 0, queued = 0, omitted = 0;
  std::optional<record::Related> replay;
};

inline Suspect suspect_of(Reporter& reporter, const record::Unended& launch) {
  Suspect suspect{reporter.name(launch), launch.state == record::Unended::kRunning,
                  launch.reason,         launch.elapsed_ns,
                  launch.queued,         launch.omitted};
  if (!launch.seq) suspect.launch.call = launch.is_copy() ? "" : "kernels that kspy cannot see";
  if (!launch.replay_caller.empty())
    suspect.replay = {
        {.caller = launch.replay_caller, .call = "cuGraphLaunch", .stack_id = launch.replay_stack_id},
        "replayed the graph"};
  return suspect;
}

inline record::Related related_call(const record::HostCall& call, std::string role) {
  return {{.caller = call.caller, .call = call.api, .stack_id = call.stack_id}, std::move(role)};
}

// Returns whether the finding now blames a launch. If not, it lists the candidates, and says why.
inline bool blame(record::Finding& finding, const std::vector<Suspect>& suspects) {
  const bool is_sure = suspects.size() == 1 && suspects[0].is_running && suspects[0].omitted == 0;
  if (is_sure) static_cast<record::Named&>(finding) = suspects[0].launch;
  std::set<std::string> reasons, replays;
  std::uint64_t omitted = 0;
  for (const Suspect& suspect : suspects) {
    if (!is_sure) finding.related.push_back({suspect.launch, "candidate"});
    if (!suspect.reason.empty() && reasons.insert(suspect.reason).second)
      finding.details.push_back("a candidate is listed because " + suspect.reason);
    omitted += suspect.omitted;
  }
  for (const Suspect& suspect : suspects) {
    if (suspect.replay && replays.insert(suspect.replay->caller).second)
      finding.related.push_back(*suspect.replay);
  }
  if (omitted > 0)
    finding.details.push_back(counted(omitted, "more candidate is", "more candidates are") + " not listed");
  return is_sure;
}

inline bool is_only_a_copy(const std::vector<Suspect>& suspects) {
  return suspects.size() == 1 && !suspects[0].launch.seq &&
         suspects[0].launch.label == record::Unended::kCopy;
}

inline std::string name_of_candidates(const std::vector<Suspect>& suspects) {
  if (is_only_a_copy(suspects)) return "what was probably a copy or a memset";
  std::uint64_t count = 0;
  for (const Suspect& suspect : suspects) count += 1 + suspect.omitted;
  return count == 1 ? "a launch that kspy cannot be sure of" : fmt::format("one of {} launches", count);
}

}  // namespace kspy::check
