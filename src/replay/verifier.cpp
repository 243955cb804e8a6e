#include "replay/verifier.h"

#include <algorithm>

namespace kspy::replay {
namespace {

constexpr int kReruns = 20;

}  // namespace

std::vector<std::string> Verifier::run_once(const Capture::Step& step) {
  for (const Capture::Operation& operation : step.operations) machine_.start(operation);
  machine_.wait();
  std::vector<std::string> hashes(step.results.size());
  std::ranges::transform(step.results, hashes.begin(),
                         [this](const Capture::Result& result) { return machine_.hash_of(result); });
  return hashes;
}

bool Verifier::takes_wrong_data(const Capture::Step& step) const {
  std::vector<Capture::Range> taken = step.buffers;
  for (const Capture::Operation& operation : step.operations) {
    const auto* transfer = std::get_if<Capture::Transfer>(&operation);
    if (transfer != nullptr && transfer->source) taken.push_back(transfer->extent(*transfer->source));
  }
  return std::ranges::any_of(taken, [this](const Capture::Range& range) {
    return std::ranges::any_of(wrong_, [&](const Capture::Range& wrong) { return wrong.overlaps(range); });
  });
}

Verdict Verifier::judge(const Capture::Step& step) {
  const auto is_recorded = [&](const std::vector<std::string>& hashes) {
    return std::ranges::equal(hashes, step.results, {}, {}, &Capture::Result::hash);
  };
  const std::vector<std::string> first = run_once(step);
  if (is_recorded(first)) return Verdict::kMatches;
  if (takes_wrong_data(step)) return Verdict::kFollows;
  bool varies = false;
  for (int rerun = 0; rerun < kReruns; ++rerun) {
    machine_.restore(step.results, Machine::kBefore);
    const std::vector<std::string> hashes = run_once(step);
    if (is_recorded(hashes)) return Verdict::kMatchesSometimes;
    varies = varies || hashes != first;
  }
  return varies ? Verdict::kVaries : Verdict::kDiffers;
}

Verdict Verifier::run(const Capture::Step& step) {
  machine_.save(step.results, Machine::kBefore);
  const Verdict verdict = judge(step);
  for (const Capture::Result& result : step.results) {
    std::erase_if(wrong_, [&](const Capture::Range& wrong) {
      return result.address <= wrong.address && wrong.end() <= result.end();
    });
    if (verdict >= Verdict::kFollows) wrong_.push_back(result);
  }
  return verdict;
}

}  // namespace kspy::replay
