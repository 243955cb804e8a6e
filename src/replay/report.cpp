#include "replay/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "binary/kernel_name.h"
#include "log/progress.h"
#include "log/record.h"
#include "log/text.h"
#include "log/words.h"

namespace kspy::replay {

const std::string& Report::label_of(const Capture::Launch& launch) {
  std::string& label = labels_[launch.kernel_id];
  if (label.empty()) label = binary::KernelName(capture_.kernels.at(launch.kernel_id).symbol).label;
  return label;
}

void Report::print_problem(const Capture::Step& step, std::string_view verdict,
                           std::string_view explanation) {
  const auto first = std::ranges::find_if(
      step.operations, [](const auto& each) { return std::holds_alternative<Capture::Launch>(each); });
  log::Record record;
  record.set("type", "mismatch").set("verdict", verdict).set("message", explanation);
  std::string name = "a copy or a memset";
  if (first != step.operations.end()) {
    const auto& launch = std::get<Capture::Launch>(*first);
    record.set("seq", launch.seq).set("label", label_of(launch));
    name = fmt::format("{}launch {}, {},", step.operations.size() > 1 ? "the graph that starts with " : "",
                       launch.seq, log::printable(label_of(launch)));
  }
  const auto screen = log::Progress::step_aside();
  fmt::print("{}", as_json_ ? record.line() : fmt::format("{} {}\n", name, explanation));
}

void Report::add(const Capture::Step& step, Verdict verdict) {
  ++verdicts_[static_cast<std::size_t>(verdict)];
  results_ += step.results.size();
  for (const Capture::Operation& operation : step.operations)
    ++(std::holds_alternative<Capture::Launch>(operation) ? launches_ : transfers_);
  if (verdict == Verdict::kDiffers)
    print_problem(step, "differs", "gives another result than the recorded one, each time");
  if (verdict == Verdict::kVaries)
    print_problem(step, "varies", "varies from run to run, as atomics make a kernel do");
  if (verdict == Verdict::kMatchesSometimes)
    print_problem(step, "matched_on_rerun", "varies from run to run, and a rerun matched");
}

void Report::add_failure(const Capture::Step& step, std::string_view error) {
  has_failed_ = true;
  print_problem(step, "failed", fmt::format("ends the replay: {}", error));
}

void Report::add_times(const Capture::Launch& launch, std::vector<double> nanoseconds) {
  std::ranges::sort(nanoseconds);
  const double median = nanoseconds[nanoseconds.size() / 2];
  const auto screen = log::Progress::step_aside();
  if (as_json_) {
    log::Record record;
    record.set("type", "timing")
        .set("seq", launch.seq)
        .set("label", label_of(launch))
        .set("count", nanoseconds.size());
    record.set("median_ns", std::llround(median))
        .set("min_ns", std::llround(nanoseconds.front()))
        .set("max_ns", std::llround(nanoseconds.back()));
    return fmt::print("{}", record.line());
  }
  if (!std::exchange(has_heading_, true))
    fmt::print("{:>8} {:>10} {:>10} {:>10}  KERNEL\n", "SEQ", "MEDIAN us", "MIN us", "MAX us");
  fmt::print("{:>8} {:>10.1f} {:>10.1f} {:>10.1f}  {}\n", launch.seq, median / 1000,
             nanoseconds.front() / 1000, nanoseconds.back() / 1000, log::printable(label_of(launch)));
}

std::string Report::outcome() const {
  if (has_failed_) return "it failed";
  if (steps_with(Verdict::kDiffers) + steps_with(Verdict::kVaries) > 0) {
    return fmt::format("steps that differ: {}, that vary: {}, that cannot be verified because of those: {}",
                       steps_with(Verdict::kDiffers), steps_with(Verdict::kVaries),
                       steps_with(Verdict::kFollows));
  }
  return results_ > 0 ? fmt::format("all {} results match", results_)
                      : "the capture holds no result to compare";
}

int Report::finish(const std::string& gpu_name) const {
  constexpr int kOnlyVaries = 3;
  const std::uint64_t differs = steps_with(Verdict::kDiffers);
  const std::uint64_t varies = steps_with(Verdict::kVaries);
  const std::uint64_t follows = steps_with(Verdict::kFollows);
  const int status = has_failed_ || differs > 0 ? 1 : varies > 0 ? kOnlyVaries : 0;
  if (as_json_) {
    log::Record record;
    record.set("type", "replay")
        .set("gpu", gpu_name)
        .set("matches", status == 0)
        .set("launches", launches_)
        .set("transfers", transfers_);
    fmt::print("{}", record.set("differs", differs).set("varies", varies).set("follows", follows).line());
    return status;
  }
  fmt::print("replayed {} and {} on {}: {}\n", log::counted(launches_, "launch", "launches"),
             log::counted(transfers_, "copy or memset", "copies or memsets"), gpu_name, outcome());
  return status;
}

}  // namespace kspy::replay
