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

// Its results count too: a launch may update memory outside its buffers, and a hash spans the gaps between
// the bytes that changed.
bool Verifier::takes_wrong_data(const Capture::Step& step) {
  std::vector<Capture::Range> taken = step.buffers;
  taken.insert(taken.end(), expected_.begin(), expected_.end());
  for (const Capture::Operation& operation : step.operations) {
    const auto* transfer = std::get_if<Capture::Transfer>(&operation);
    if (transfer != nullptr && transfer->source) taken.push_back(transfer->extent(*transfer->source));
  }
  return std::ranges::any_of(taken, [this](const Capture::Range& range) {
    return !wrong_.overlapping(range.address, range.end()).empty();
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
  for (const Capture::Operation& operation : step.operations) {
    if (const auto* upload = std::get_if<Capture::Upload>(&operation)) set_right(upload->pieces);
  }
  const Verdict verdict = judge(step);
  for (const Capture::Result& result : expected_) set_right(result);
  for (std::size_t index = 0; index < expected_.size(); ++index) {
    const Capture::Result& result = expected_[index];
    if (hashes_[index] != result.hash) wrong_.assign(result.address, result.end(), true);
  }
  return verdict;
}

void Verifier::set_right(const std::vector<Capture::Piece>& pieces) {
  for (const Capture::Piece& piece : pieces) set_right(piece);
}

void Verifier::set_right(const Capture::Range& range) { wrong_.erase(range.address, range.end()); }

}  // namespace kspy::replay
