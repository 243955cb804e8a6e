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
bool Verifier::takes_wrong_data(const Capture::Step& step) const {
  std::vector<Capture::Range> taken = step.buffers;
  taken.insert(taken.end(), expected_.begin(), expected_.end());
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
  for (const Capture::Operation& operation : step.operations) {
    if (const auto* upload = std::get_if<Capture::Upload>(&operation)) set_right(upload->pieces);
  }
  const Verdict verdict = judge(step);
  for (const Capture::Result& result : expected_) set_right(result);
  for (std::size_t index = 0; index < expected_.size(); ++index) {
    if (hashes_[index] != expected_[index].hash) wrong_.push_back(expected_[index]);
  }
  return verdict;
}

void Verifier::set_right(const std::vector<Capture::Piece>& pieces) {
  for (const Capture::Piece& piece : pieces) set_right(piece);
}

void Verifier::set_right(const Capture::Range& range) {
  std::vector<Capture::Range> left;
  for (const Capture::Range& wrong : wrong_) {
    if (wrong.address < range.address)
      left.push_back({wrong.address, std::min(wrong.end(), range.address) - wrong.address});
    const std::uint64_t above = std::max(wrong.address, range.end());
    if (above < wrong.end()) left.push_back({above, wrong.end() - above});
  }
  wrong_ = std::move(left);
}

}  // namespace kspy::replay
