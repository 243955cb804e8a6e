// Finds the launches that had been running for long when their process or their context ended.
#include "check/checks.h"
#include "check/suspects.h"

namespace kspy::check {
namespace {

using record::Occasion;

constexpr std::uint64_t kHangsAfterNs = 900'000'000;

class HangCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    const auto* launch = record.as<record::Unended>();
    const auto* wait = record.as<record::Waiting>();
    if (launch != nullptr &&
        (launch->occasion == Occasion::kEnd || launch->occasion == Occasion::kContextEnd)) {
      if (launch->occasion != occasion_) finish();
      occasion_ = launch->occasion;
      add(*launch);
    } else if (wait != nullptr && wait->occasion == Occasion::kEnd) {
      others_.push_back(related_call(*wait, "waited for " + duration_text(wait->elapsed_ns)));
    } else if (!occasion_.empty() && record.as<record::Kernel>() == nullptr &&
               record.as<record::Stack>() == nullptr) {
      finish();
    }
  }

  bool wants_launch(bool /*has_failed*/) const override { return false; }

  void finish() override {
    if (!hung_.empty()) report();
    occasion_.clear();
    hung_.clear();
    others_.clear();
  }

 private:
  void add(const record::Unended& launch) {
    if (launch.is_under_way() && launch.elapsed_ns >= kHangsAfterNs) {
      hung_.push_back(suspect_of(reporter(), launch));
    } else if (launch.seq) {
      others_.push_back({reporter().name(launch),
                         launch.state == record::Unended::kQueued ? "had not begun" : "had not ended"});
    }
  }

  void report() {
    record::Finding finding{.kind = "hang", .severity = std::string(record::Finding::kError)};
    const bool is_sure = blame(finding, hung_);
    std::uint64_t elapsed_ns = UINT64_MAX, queued = 0;
    for (const Suspect& suspect : hung_) {
      elapsed_ns = std::min(elapsed_ns, suspect.elapsed_ns);
      queued += suspect.queued;
    }
    finding.message =
        fmt::format("the GPU had been in {} for {} when the {} ended",
                    is_sure ? "this launch" : name_of_candidates(hung_), duration_text(elapsed_ns),
                    occasion_ == Occasion::kEnd ? "process" : "context");
    if (queued > 0)
      finding.details.push_back(counted(queued, "later launch was", "later launches were") + " still queued");
    finding.related.insert(finding.related.end(), others_.begin(), others_.end());
    finding.remedy =
        "Look for a lock, a barrier, another stream or another rank that it waits for. While a job hangs, "
        "`kspy ctl "
        "PID where` shows each of its processes";
    reporter().report(fmt::format("hang {} {}", hung_[0].launch.label, hung_[0].launch.caller),
                      std::move(finding));
  }

  std::string occasion_;  // Of the records that are being gathered.
  std::vector<Suspect> hung_;
  std::vector<record::Related> others_;
};

}  // namespace

std::unique_ptr<Check> make_hang_check(Reporter& reporter) { return std::make_unique<HangCheck>(reporter); }

}  // namespace kspy::check
