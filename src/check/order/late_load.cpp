// Kernels that were compiled or loaded after warm-up.
//
// Nothing marks a program's steps. A place that has launched three times is taken to be in a loop, and the
// longest pause between its launches for the length of a step. That is known only in the end: in the first
// step, a loop over layers looks like a loop over steps.
#include <unordered_set>

#include "base/text.h"
#include "check/checks.h"
#include "check/order/sites.h"

namespace kspy::check {
namespace {

constexpr std::uint64_t kLaunchesOfLoop = 3, kWarmUpSteps = 2;
constexpr std::int64_t kLeastLoadUs = 200;
constexpr std::size_t kMaxPlaces = 100'000, kMaxLoads = 10'000;

class LateLoadCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    benchmarks_.take(record);
    if (const auto* sync = record.as<record::Sync>()) return arrive(*sync);
    const auto* work = record.as<record::Work>();
    if (work == nullptr) return;
    arrive(*work);
    if (work->is_new_kernel) add_load(*work);
    if (benchmarks_.has(*work)) return;
    gaps_us_ = 0;
    if (work->seq && !work->continues_op) add_launch(*work);
  }

  void finish() override {
    std::map<std::string, std::vector<const Load*>> by_line;
    for (const Load& load : loads_) {
      if (is_late(load)) by_line["late_load " + load.launch.caller].push_back(&load);
    }
    std::vector<std::pair<std::string, record::Finding>> ranked;
    ranked.reserve(by_line.size());
    for (const auto& [key, loads] : by_line) ranked.emplace_back(key, advice_on(loads));
    std::ranges::stable_sort(ranked, std::greater(), [](const auto& each) { return each.second.lost_ns; });
    constexpr std::size_t kMaxShown = 10;
    for (auto& [key, finding] : std::span(ranked).first(std::min(ranked.size(), kMaxShown))) {
      if (finding.lost_ns >= kLeastLoadUs * 1000) reporter().report(key, std::move(finding));
    }
  }

 private:
  // Of one kernel from one stack and layer. All are counted in launches.
  struct Place {
    std::uint64_t count = 0, first = 0, last = 0, longest_pause = 0;
    std::optional<std::uint32_t> stack_id;
  };
  struct Load {
    record::Named launch;
    std::int64_t time_us;
    std::uint64_t index, lost_us;
    const Place* loop;
    bool is_again;  // A loop has run a kernel of its name, so it was compiled again.
  };

  static std::size_t hash_of(std::string_view text) { return std::hash<std::string_view>()(text); }

  // A lazy load lies within the launch, and so before the next call.
  void arrive(const record::Ordered& call) {
    const bool is_continuous = std::exchange(next_serial_, call.serial + 1) == call.serial;
    const std::int64_t since_us = std::exchange(until_us_, call.return_us());
    const std::int64_t gap_us =
        is_continuous && since_us > 0 ? std::max(call.start_us(), since_us) - since_us : 0;
    (std::exchange(was_load_, false) ? loads_.back().lost_us : gaps_us_) +=
        static_cast<std::uint64_t>(gap_us);
  }

  void add_load(const record::Work& work) {
    if (loop_ == nullptr || loads_.size() == kMaxLoads) return;
    loads_.push_back({name_work(work), work.start_us(), launches_, std::exchange(gaps_us_, 0), loop_,
                      loop_labels_.contains(hash_of(work.label))});
    was_load_ = true;
  }

  void add_launch(const record::Work& work) {
    const std::size_t key = (hash_of(work.label) * 31 + hash_of(work.layer)) * 31 + work.stack_id.value_or(0);
    ++launches_;
    if (places_.size() >= kMaxPlaces && !places_.contains(key)) return;
    Place& place = places_.try_emplace(key, Place{0, launches_, launches_, 1, work.stack_id}).first->second;
    place.longest_pause = std::max(place.longest_pause, launches_ - std::exchange(place.last, launches_));
    if (++place.count >= kLaunchesOfLoop) loop_ = &place;
    if (place.count == kLaunchesOfLoop) loop_labels_.insert(hash_of(work.label));
  }

  bool is_late(const Load& load) const {
    const Place& loop = *load.loop;
    if (load.index - loop.first < kWarmUpSteps * loop.longest_pause) return false;
    // A loop that has ended, and was the smaller part of the run, only prepared for the rest.
    const bool was_prelude = loop.last <= load.index && 2 * (loop.last - loop.first) < launches_;
    return !was_prelude || load.is_again || load.launch.stack_id == loop.stack_id;
  }

  static record::Finding advice_on(const std::vector<const Load*>& loads) {
    const Load& first = *loads.front();
    record::Finding finding;
    static_cast<record::Named&>(finding) = first.launch;
    finding.time_us = first.time_us;
    finding.kind = "late_load";
    finding.severity = record::Finding::kAdvice;
    finding.count = loads.size() > 1 ? loads.size() : 0;
    for (const Load* load : loads) finding.lost_ns += load->lost_us * 1000;
    const bool is_again = std::ranges::any_of(loads, &Load::is_again);
    finding.message = fmt::format(
        "{} compiled or loaded{} after warm-up, and the host took {} around {}",
        loads.size() == 1 ? first.launch.label + " was" : fmt::format("{} kernels were", loads.size()),
        is_again ? " again" : "", duration_text(finding.lost_ns),
        loads.size() == 1 ? "its first launch" : "their first launches");
    finding.remedy = first.launch.label.starts_with("triton_")
                         ? "Warm up with every shape, or pad to a few. TORCH_LOGS=recompiles says why "
                           "torch.compile compiles again"
                     : is_python_line(first.launch.caller)
                         ? "Warm up with every shape, dtype and constexpr, or pad to a few shapes"
                         : "Launch it once during warm-up, or set CUDA_MODULE_LOADING=EAGER";
    return finding;
  }

  std::unordered_map<std::size_t, Place> places_;
  const Place* loop_ = nullptr;  // The latest place that is in a loop.
  std::unordered_set<std::size_t> loop_labels_;
  Benchmarks benchmarks_;
  std::vector<Load> loads_;
  bool was_load_ = false;
  std::int64_t until_us_ = 0;
  std::uint64_t gaps_us_ = 0;  // The host's time since the last work of a step.
  std::uint64_t next_serial_ = 0, launches_ = 0;
};

}  // namespace

std::unique_ptr<Check> make_late_load_check(Reporter& reporter) {
  return std::make_unique<LateLoadCheck>(reporter);
}

}  // namespace kspy::check
