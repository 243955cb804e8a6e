#include "replay/verifier.h"

#include <algorithm>

namespace kspy::replay {
namespace {

constexpr int kReruns = 20;

}  // namespace

bool Verifier::run_once(const Capture::Step& step) {
  for (const Capture::Operation& operation : step.operations) machine_.start(operation);
  machine_.wait();
  hashes_.clear();
  for (const Capture::Result& result : expected_) hashes_.push_back(machine_.hash_of(result));
  return std::ranges::equal(hashes_, expected_, {}, {}, &Capture::Result::hash);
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
  if (run_once(step)) return Verdict::kMatches;
  if (takes_wrong_data(step)) return Verdict::kFollows;
  const std::vector<std::string> first = hashes_;
  bool varies = false;
  for (int rerun = 0; rerun < kReruns; ++rerun) {
    machine_.restore(expected_, Machine::kBefore);
    if (run_once(step)) return Verdict::kMatchesSometimes;
    varies = varies || hashes_ != first;
  }
  return varies ? Verdict::kVaries : Verdict::kDiffers;
}

Verdict Verifier::run(const Capture::Step& step) {
  expected_ = step.verified();
  machine_.save(expected_, Machine::kBefore);
  const Verdict verdict = judge(step);
  for (std::size_t index = 0; index < expected_.size(); ++index) {
    const Capture::Result& result = expected_[index];
    std::erase_if(wrong_, [&](const Capture::Range& wrong) {
      return result.address <= wrong.address && wrong.end() <= result.end();
    });
    if (hashes_[index] != result.hash) wrong_.push_back(result);
  }
  return verdict;
}

}  // namespace kspy::replay
