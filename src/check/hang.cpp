// Finds the launches that had been running for long, and a process that had been waiting for streams which
// could not go on. --locate tells that when a process or a context ends, or else at the log's last dump.
// Without it, --sync tells what it had been waiting for.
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

// What the records of one occasion say.
struct Scene {
  std::string occasion;
  bool is_by_sync = false;
  std::vector<Suspect> hung;
  std::vector<record::Related> others;
  std::optional<std::uint64_t> held_up_ns;  // For how long no stream has begun its next launch.
  bool has_wait = false, has_long_wait = false;

  void add(Reporter& reporter, const record::Unended& launch) {
    const bool is_queued = launch.state == record::Unended::kQueued;
    occasion = launch.occasion;
    held_up_ns = std::min(held_up_ns.value_or(UINT64_MAX), is_queued ? launch.elapsed_ns : 0);
    if (launch.is_under_way() && launch.elapsed_ns >= kHangsAfterNs) {
      hung.push_back(suspect_of(reporter, launch));
    } else if (launch.seq) {
      others.push_back({reporter.name(launch), is_queued ? "had not begun" : "had not ended"});
    }
  }

  void add(const record::Waiting& wait) {
    others.push_back(related_call(wait, "waited for " + duration_text(wait.elapsed_ns)));
    has_wait = true;
    // A launch's own call can take long to load its code.
    has_long_wait |= !wait.seq && wait.elapsed_ns >= kHangsAfterNs;
  }
};

// A program may leave a persistent kernel running on purpose.
void report_hang(Reporter& reporter, const Scene& scene, const std::string& place, record::Finding finding) {
  finding.kind = "hang";
  const bool is_dump = scene.occasion == Occasion::kDump;
  const bool may_be_meant = scene.occasion == Occasion::kExit || (is_dump && !scene.has_wait);
  finding.severity = may_be_meant ? record::Finding::kAdvice : record::Finding::kError;
  finding.related.insert(finding.related.end(), scene.others.begin(), scene.others.end());
  if (is_dump && may_be_meant)
    finding.details.emplace_back("No thread was waiting for the GPU, so it may be a persistent kernel");
  if (finding.is_error() && !is_dump && !scene.is_by_sync)
    finding.remedy += ". While a job hangs, `kspy ctl PID where` shows each of its processes";
  const std::string key = fmt::format("hang {} {}", finding.severity, place);
  reporter.report(key, std::move(finding));
}

void report_hung_launches(Reporter& reporter, const Scene& scene) {
  record::Finding finding;
  const bool is_sure = blame(finding, scene.hung);
  std::uint64_t elapsed_ns = UINT64_MAX, queued = 0;
  for (const Suspect& suspect : scene.hung) {
    elapsed_ns = std::min(elapsed_ns, suspect.elapsed_ns);
    queued += suspect.queued;
  }
  finding.message = fmt::format("{} {} for {} when the {}",
                                scene.is_by_sync ? "--sync had been waiting in" : "the GPU had been in",
                                is_sure ? "this launch" : name_of_candidates(scene.hung),
                                duration_text(elapsed_ns), occasion_text(scene.occasion));
  if (queued > 0)
    finding.details.push_back(counted(queued, "later launch was", "later launches were") + " still queued");
  finding.remedy = scene.occasion == Occasion::kExit
                       ? "Unless it is a persistent kernel, synchronize before the exit"
                       : "Look for a lock, a barrier, another stream or another rank that it waits for";
  if (scene.is_by_sync && !is_sure) finding.remedy = "Run it again with --locate, which names the launch";
  const record::Named& first = scene.hung[0].launch;
  report_hang(reporter, scene, fmt::format("{} {}", first.label, first.caller), std::move(finding));
}

void report_standstill(Reporter& reporter, const Scene& scene) {
  report_hang(
      reporter, scene, "standstill",
      {.message = fmt::format("no stream had begun its next launch for {} when the {}",
                              duration_text(scene.held_up_ns.value_or(0)), occasion_text(scene.occasion)),
       .remedy = "Look for the event, the value, the copy or the host function that the streams wait for"});
}

void judge_scene(Reporter& reporter, const Scene& scene) {
  if (!scene.hung.empty()) {
    report_hung_launches(reporter, scene);
  } else if (scene.has_long_wait && scene.held_up_ns.value_or(0) >= kHangsAfterNs) {
    report_standstill(reporter, scene);
  }
}

// The records of one ending follow each other, with only their kernels and stacks between them.
class HangAtEnding final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    const auto* launch = record.as<record::Unended>();
    const auto* wait = record.as<record::Waiting>();
    if (launch != nullptr && is_ending(launch->occasion)) {
      if (launch->occasion != scene_.occasion) finish();
      scene_.add(reporter(), *launch);
    } else if (wait != nullptr && wait->occasion == Occasion::kEnd) {
      scene_.add(*wait);
    } else if (!scene_.occasion.empty() && record.as<record::Kernel>() == nullptr &&
               record.as<record::Stack>() == nullptr) {
      finish();
    }
  }

  void finish() override { judge_scene(reporter(), std::exchange(scene_, {})); }

 private:
  Scene scene_;
};

// A dump counts only if the log shows nothing that came after it.
class HangAtLastDump final : public Check {
 public:
  using Check::Check;

  // A dump ends with its coverage, which is all that it has if the GPU is idle.
  void take(const record::Record& record) override {
    const auto* launch = record.as<record::Unended>();
    const auto* wait = record.as<record::Waiting>();
    const auto* coverage = record.as<record::Coverage>();
    const bool is_last = coverage != nullptr && coverage->option == kLocateOption;
    const std::string_view occasion = launch != nullptr ? launch->occasion
                                      : wait != nullptr ? wait->occasion
                                                        : "";
    if (occasion == Occasion::kDump || is_last) {
      if (std::exchange(is_whole_, is_last)) scene_ = {};
      if (launch != nullptr) scene_.add(reporter(), *launch);
      if (wait != nullptr) scene_.add(*wait);
    } else if (!scene_.occasion.empty() && (!occasion.empty() || has_gone_on(record))) {
      scene_ = {};
    }
  }

  void finish() override { judge_scene(reporter(), std::exchange(scene_, {})); }

 private:
  // A trace that stops before its process does ends with a dump, and then with the launches that it held.
  bool has_gone_on(const record::Record& record) const {
    const auto* end = record.as<record::End>();
    return end != nullptr ? end->reason != "stopped" : is_whole_ && record.as<record::Launch>() != nullptr;
  }

  Scene scene_;
  bool is_whole_ = false;
};

// With --sync and no marks, a hang is a wait that does not end. The driver's own call can take long to
// load the code, so it is such a wait only under CUDA_LAUNCH_BLOCKING.
class HangUnderSync final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    if (const auto* process = record.as<record::Process>()) {
      is_on_ = std::ranges::count(process->checks, kSyncOption) > 0 &&
               std::ranges::count(process->checks, kLocateOption) == 0;
    }
    if (!is_on_) return;
    if (const auto* launch = record.as<record::Launch>()) add(*launch);
    if (const auto* coverage = record.as<record::Coverage>();
        coverage != nullptr && coverage->option == kSyncOption)
      has_awaited_others_ = coverage->unchecked.size() == 1 && coverage->unchecked[0].count == 1;
    if (record.as<record::End>() != nullptr) conclude();
  }

  bool wants_launch(bool has_failed) const override { return has_failed && is_on_; }

 private:
  void add(const record::Launch& launch) {
    constexpr std::size_t kMaxListed = 64;
    if (!launch.awaited_ns) return;
    const auto suspect = [&] {
      return Suspect{.launch = reporter().name(launch), .elapsed_ns = *launch.awaited_ns};
    };
    if (launch.awaited == record::Awaited::kKernel) {
      if (for_kernels_.size() == kMaxListed) return void(++for_kernels_.back().omitted);
      for_kernels_.push_back(suspect());
    } else if (!for_earlier_work_ || *launch.awaited_ns > for_earlier_work_->elapsed_ns) {
      for_earlier_work_ = suspect();
    }
  }

  void conclude() {
    Scene scene{std::string(Occasion::kEnd), true};
    for (Suspect& suspect : std::exchange(for_kernels_, {})) {
      suspect.is_running = has_awaited_others_;
      if (suspect.elapsed_ns >= kHangsAfterNs) scene.hung.push_back(std::move(suspect));
    }
    const std::optional<Suspect> held_up = std::exchange(for_earlier_work_, {});
    if (held_up) scene.others.push_back({held_up->launch, "had not begun"});
    if (!scene.hung.empty()) return report_hung_launches(reporter(), scene);
    if (!held_up || held_up->elapsed_ns < kHangsAfterNs) return;
    report_hang(
        reporter(), scene, "earlier work",
        {.message = fmt::format("--sync had been waiting for the work before a launch for {} when the {}",
                                duration_text(held_up->elapsed_ns), occasion_text(scene.occasion)),
         .remedy = "Run it again with --locate, which tells what the GPU was in"});
  }

  bool is_on_ = false, has_awaited_others_ = false;
  std::vector<Suspect> for_kernels_;
  std::optional<Suspect> for_earlier_work_;  // The longest.
};

// One check, since the collector asks each prompt one about every launch.
class HangCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    at_ending_.take(record);
    at_last_dump_.take(record);
    under_sync_.take(record);
  }

  bool wants_launch(bool has_failed) const override { return under_sync_.wants_launch(has_failed); }

  void finish() override {
    at_ending_.finish();
    at_last_dump_.finish();
  }

 private:
  HangAtEnding at_ending_{reporter()};
  HangAtLastDump at_last_dump_{reporter()};
  HangUnderSync under_sync_{reporter()};
};

}  // namespace

std::unique_ptr<Check> make_hang_check(Reporter& reporter) { return std::make_unique<HangCheck>(reporter); }

}  // namespace kspy::check
