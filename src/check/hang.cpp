// Finds the launches that had been running for long when their process or their context ended, and a process
// that had been waiting for streams which could not go on.
#include "check/checks.h"
#include "check/suspects.h"

namespace kspy::check {
namespace {

using record::Occasion;

constexpr std::uint64_t kHangsAfterNs = 900'000'000;

bool is_ending(std::string_view occasion) {
  return occasion == Occasion::kEnd || occasion == Occasion::kExit || occasion == Occasion::kContextEnd;
}

class HangCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    const auto* launch = record.as<record::Unended>();
    const auto* wait = record.as<record::Waiting>();
    if (launch != nullptr && is_ending(launch->occasion)) {
      if (launch->occasion != end_.occasion) finish();
      end_.occasion = launch->occasion;
      add(*launch);
    } else if (wait != nullptr && wait->occasion == Occasion::kEnd) {
      end_.others.push_back(related_call(*wait, "waited for " + duration_text(wait->elapsed_ns)));
      // A launch's own call can take long to load its code.
      end_.has_long_wait |= !wait->seq && wait->elapsed_ns >= kHangsAfterNs;
    } else if (!end_.occasion.empty() && record.as<record::Kernel>() == nullptr &&
               record.as<record::Stack>() == nullptr) {
      finish();
    }
  }

  bool wants_launch(bool /*has_failed*/) const override { return false; }

  void finish() override {
    if (!end_.hung.empty()) {
      report_launches();
    } else if (end_.has_long_wait && end_.held_up_ns.value_or(0) >= kHangsAfterNs) {
      report_standstill();
    }
    end_ = {};
  }

 private:
  // What the records of one occasion have said so far.
  struct End {
    std::string occasion;
    std::vector<Suspect> hung;
    std::vector<record::Related> others;
    std::optional<std::uint64_t> held_up_ns;  // For how long no stream has begun its next launch.
    bool has_long_wait = false;
  };

  void add(const record::Unended& launch) {
    const bool is_queued = launch.state == record::Unended::kQueued;
    end_.held_up_ns = std::min(end_.held_up_ns.value_or(UINT64_MAX), is_queued ? launch.elapsed_ns : 0);
    if (launch.is_under_way() && launch.elapsed_ns >= kHangsAfterNs) {
      end_.hung.push_back(suspect_of(reporter(), launch));
    } else if (launch.seq) {
      end_.others.push_back({reporter().name(launch), is_queued ? "had not begun" : "had not ended"});
    }
  }

  void report_launches() {
    record::Finding finding;
    const bool is_sure = blame(finding, end_.hung);
    std::uint64_t elapsed_ns = UINT64_MAX, queued = 0;
    for (const Suspect& suspect : end_.hung) {
      elapsed_ns = std::min(elapsed_ns, suspect.elapsed_ns);
      queued += suspect.queued;
    }
    finding.message =
        fmt::format("the GPU had been in {} for {} when the {}",
                    is_sure ? "this launch" : name_of_candidates(end_.hung), duration_text(elapsed_ns),
                    end_.occasion == Occasion::kExit  ? "process exited with status 0"
                    : end_.occasion == Occasion::kEnd ? "process ended"
                                                      : "context ended");
    if (queued > 0)
      finding.details.push_back(counted(queued, "later launch was", "later launches were") + " still queued");
    finding.remedy = end_.occasion == Occasion::kExit
                         ? "Unless it is a persistent kernel, synchronize before the exit"
                         : "Look for a lock, a barrier, another stream or another rank that it waits for";
    report(fmt::format("{} {}", end_.hung[0].launch.label, end_.hung[0].launch.caller), std::move(finding));
  }

  void report_standstill() {
    report(
        "standstill",
        {.message = fmt::format("no stream had begun its next launch for {} when the process ended",
                                duration_text(end_.held_up_ns.value_or(0))),
         .remedy = "Look for the event, the value, the copy or the host function that the streams wait for"});
  }

  // A program may leave a persistent kernel running on purpose.
  void report(const std::string& place, record::Finding finding) {
    finding.kind = "hang";
    finding.severity = end_.occasion == Occasion::kExit ? record::Finding::kAdvice : record::Finding::kError;
    finding.related.insert(finding.related.end(), end_.others.begin(), end_.others.end());
    if (finding.is_error())
      finding.remedy += ". While a job hangs, `kspy ctl PID where` shows each of its processes";
    const std::string key = fmt::format("hang {} {}", finding.severity, place);
    reporter().report(key, std::move(finding));
  }

  End end_;
};

}  // namespace

std::unique_ptr<Check> make_hang_check(Reporter& reporter) { return std::make_unique<HangCheck>(reporter); }

}  // namespace kspy::check
