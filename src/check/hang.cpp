// Finds the launches that had been running for long when their process or their context ended, and a process
// that had been waiting for streams which could not go on. If a process's log has no end, its last dump
// counts.
#include "check/checks.h"
#include "check/suspects.h"

namespace kspy::check {
namespace {

using record::Occasion;

constexpr std::uint64_t kHangsAfterNs = 900'000'000;

bool is_ending(std::string_view occasion) {
  return occasion == Occasion::kEnd || occasion == Occasion::kExit || occasion == Occasion::kContextEnd;
}

std::string_view occasion_text(std::string_view occasion) {
  if (occasion == Occasion::kExit) return "process exited with status 0";
  if (occasion == Occasion::kDump) return "log was last dumped";
  return occasion == Occasion::kEnd ? "process ended" : "context ended";
}

class HangCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    const auto* launch = record.as<record::Unended>();
    const auto* wait = record.as<record::Waiting>();
    follow_dumps(record, launch, wait);
    follow_sync(record);
    if (launch != nullptr && is_ending(launch->occasion)) {
      if (launch->occasion != end_.occasion) conclude();
      add(end_, *launch);
    } else if (wait != nullptr && wait->occasion == Occasion::kEnd) {
      add(end_, *wait);
    } else if (!end_.occasion.empty() && record.as<record::Kernel>() == nullptr &&
               record.as<record::Stack>() == nullptr) {
      conclude();
    }
  }

  bool wants_launch(bool has_failed) const override { return has_failed && has_only_sync_; }

  void finish() override {
    conclude();
    end_ = std::exchange(dump_, {});
    conclude();
  }

 private:
  // What the records of one occasion have said so far.
  struct End {
    std::string occasion;
    std::vector<Suspect> hung;
    std::vector<record::Related> others;
    std::optional<std::uint64_t> held_up_ns;  // For how long no stream has begun its next launch.
    bool has_wait = false, has_long_wait = false;
  };

  // With --sync and no marks, a launch that hangs is one whose call does not return.
  void follow_sync(const record::Record& record) {
    constexpr std::size_t kMaxUnfinished = 64;
    if (const auto* process = record.as<record::Process>()) {
      has_only_sync_ = std::ranges::count(process->checks, kSyncOption) > 0 &&
                       std::ranges::count(process->checks, kLocateOption) == 0;
    } else if (!has_only_sync_) {
      return;
    } else if (const auto* launch = record.as<record::Launch>();
               launch != nullptr && launch->status == "unfinished") {
      if (unfinished_.size() == kMaxUnfinished) return void(++unfinished_.back().first.omitted);
      unfinished_.emplace_back(Suspect{reporter().name(*launch)}, launch->time_us.value_or(INT64_MAX));
    } else if (const auto* coverage = record.as<record::Coverage>();
               coverage != nullptr && coverage->option == kSyncOption) {
      has_awaited_others_ = coverage->unchecked.size() == 1 && coverage->unchecked[0].count == 1;
    } else if (record.as<record::End>() != nullptr) {
      const std::int64_t end_us = record.time_us.value_or(0);
      for (auto& [suspect, since_us] : std::exchange(unfinished_, {})) {
        suspect.elapsed_ns =
            since_us < end_us
                ? (static_cast<std::uint64_t>(end_us) - static_cast<std::uint64_t>(since_us)) * 1000
                : 0;
        suspect.is_running = has_awaited_others_;
        if (suspect.elapsed_ns >= kHangsAfterNs) end_.hung.push_back(std::move(suspect));
      }
      end_.occasion = Occasion::kEnd;
    }
  }

  // A dump ends with its coverage, which is all that it has if the GPU is idle.
  void follow_dumps(const record::Record& record, const record::Unended* launch,
                    const record::Waiting* wait) {
    const auto* coverage = record.as<record::Coverage>();
    const bool is_last = coverage != nullptr && coverage->option == kLocateOption;
    const std::string_view occasion = launch != nullptr ? launch->occasion
                                      : wait != nullptr ? wait->occasion
                                                        : "";
    if (occasion == Occasion::kDump || is_last) {
      if (std::exchange(is_dump_whole_, is_last)) dump_ = {};
      if (launch != nullptr) add(dump_, *launch);
      if (wait != nullptr) add(dump_, *wait);
    } else if (!dump_.occasion.empty() && (!occasion.empty() || has_gone_on(record))) {
      dump_ = {};
    }
  }

  // A trace that stops before its process does ends with a dump, and then with the launches that it held.
  bool has_gone_on(const record::Record& record) const {
    const auto* end = record.as<record::End>();
    return end != nullptr ? end->reason != "stopped"
                          : is_dump_whole_ && record.as<record::Launch>() != nullptr;
  }

  void add(End& end, const record::Unended& launch) {
    const bool is_queued = launch.state == record::Unended::kQueued;
    end.occasion = launch.occasion;
    end.held_up_ns = std::min(end.held_up_ns.value_or(UINT64_MAX), is_queued ? launch.elapsed_ns : 0);
    if (launch.is_under_way() && launch.elapsed_ns >= kHangsAfterNs) {
      end.hung.push_back(suspect_of(reporter(), launch));
    } else if (launch.seq) {
      end.others.push_back({reporter().name(launch), is_queued ? "had not begun" : "had not ended"});
    }
  }

  static void add(End& end, const record::Waiting& wait) {
    end.others.push_back(related_call(wait, "waited for " + duration_text(wait.elapsed_ns)));
    end.has_wait = true;
    // A launch's own call can take long to load its code.
    end.has_long_wait |= !wait.seq && wait.elapsed_ns >= kHangsAfterNs;
  }

  void conclude() {
    if (!end_.hung.empty()) {
      report_launches();
    } else if (end_.has_long_wait && end_.held_up_ns.value_or(0) >= kHangsAfterNs) {
      report_standstill();
    }
    end_ = {};
  }

  void report_launches() {
    record::Finding finding;
    const bool is_sure = blame(finding, end_.hung);
    std::uint64_t elapsed_ns = UINT64_MAX, queued = 0;
    for (const Suspect& suspect : end_.hung) {
      elapsed_ns = std::min(elapsed_ns, suspect.elapsed_ns);
      queued += suspect.queued;
    }
    finding.message = fmt::format("{} {} for {} when the {}",
                                  has_only_sync_ ? "--sync had been waiting in" : "the GPU had been in",
                                  is_sure ? "this launch" : name_of_candidates(end_.hung),
                                  duration_text(elapsed_ns), occasion_text(end_.occasion));
    if (queued > 0)
      finding.details.push_back(counted(queued, "later launch was", "later launches were") + " still queued");
    finding.remedy = end_.occasion == Occasion::kExit
                         ? "Unless it is a persistent kernel, synchronize before the exit"
                         : "Look for a lock, a barrier, another stream or another rank that it waits for";
    if (has_only_sync_ && !is_sure) finding.remedy = "Run it again with --locate, which names the launch";
    report(fmt::format("{} {}", end_.hung[0].launch.label, end_.hung[0].launch.caller), std::move(finding));
  }

  void report_standstill() {
    report(
        "standstill",
        {.message = fmt::format("no stream had begun its next launch for {} when the {}",
                                duration_text(end_.held_up_ns.value_or(0)), occasion_text(end_.occasion)),
         .remedy = "Look for the event, the value, the copy or the host function that the streams wait for"});
  }

  // A program may leave a persistent kernel running on purpose.
  void report(const std::string& place, record::Finding finding) {
    finding.kind = "hang";
    const bool is_dump = end_.occasion == Occasion::kDump;
    const bool may_be_meant = end_.occasion == Occasion::kExit || (is_dump && !end_.has_wait);
    finding.severity = may_be_meant ? record::Finding::kAdvice : record::Finding::kError;
    finding.related.insert(finding.related.end(), end_.others.begin(), end_.others.end());
    if (is_dump && may_be_meant)
      finding.details.emplace_back("No thread was waiting for the GPU, so it may be a persistent kernel");
    if (finding.is_error() && !is_dump && !has_only_sync_)
      finding.remedy += ". While a job hangs, `kspy ctl PID where` shows each of its processes";
    const std::string key = fmt::format("hang {} {}", finding.severity, place);
    reporter().report(key, std::move(finding));
  }

  End end_, dump_;
  bool is_dump_whole_ = false;
  bool has_only_sync_ = false, has_awaited_others_ = false;
  std::vector<std::pair<Suspect, std::int64_t>> unfinished_;  // With the times of their calls.
};

}  // namespace

std::unique_ptr<Check> make_hang_check(Reporter& reporter) { return std::make_unique<HangCheck>(reporter); }

}  // namespace kspy::check
