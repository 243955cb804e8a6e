// Runs a capture's steps, judges their results, and reports to people or as JSON Lines.
#include "replay/replay.h"

#include "binary/kernel_name.h"
#include "binary/mapped_file.h"
#include "record/writer.h"
#include "replay/differences.h"
#include "replay/foreign_addresses.h"
#include "replay/opening.h"

namespace kspy::replay {
namespace {

using record::kAlways, record::kIfSet;

constexpr int kReruns = 20;
// A kernel that did nothing at all would pass every check of such a capture.
constexpr const char* kNoResult = "the capture holds no result to compare";

struct MismatchLine {
  std::string_view verdict, message;
  std::optional<std::uint64_t> seq;
  std::optional<std::string_view> label;
  std::vector<Difference> tensors;
  std::string_view type = "mismatch";

  static constexpr void fields(auto& field) {
    field("type", &MismatchLine::type, kAlways);
    field("verdict", &MismatchLine::verdict, kAlways);
    field("message", &MismatchLine::message, kAlways);
    field("seq", &MismatchLine::seq, kIfSet);
    field("label", &MismatchLine::label, kIfSet);
    field("tensors", &MismatchLine::tensors, kIfSet);
  }
};

struct TimingLine {
  std::uint64_t seq = 0;
  std::string_view label;
  std::uint64_t count = 0;
  std::int64_t median_ns = 0, min_ns = 0, max_ns = 0;
  std::string_view type = "timing";

  static constexpr void fields(auto& field) {
    field("type", &TimingLine::type, kAlways);
    field("seq", &TimingLine::seq, kAlways);
    field("label", &TimingLine::label, kAlways);
    field("count", &TimingLine::count, kAlways);
    field("median_ns", &TimingLine::median_ns, kAlways);
    field("min_ns", &TimingLine::min_ns, kAlways);
    field("max_ns", &TimingLine::max_ns, kAlways);
  }
};

struct Totals {
  std::string_view type = "replay", gpu;
  bool matches = false;
  std::uint64_t launches = 0, transfers = 0, checked = 0;
  std::vector<std::string> not_checked;
  std::uint64_t differs = 0, varies = 0, follows = 0;  // Steps.

  static constexpr void fields(auto& field) {
    field("type", &Totals::type, kAlways);
    field("gpu", &Totals::gpu, kAlways);
    field("matches", &Totals::matches, kAlways);
    field("launches", &Totals::launches, kAlways);
    field("transfers", &Totals::transfers, kAlways);
    field("checked", &Totals::checked, kAlways);
    field("not_checked", &Totals::not_checked, kAlways);
    field("differs", &Totals::differs, kAlways);
    field("varies", &Totals::varies, kAlways);
    field("follows", &Totals::follows, kAlways);
  }
};

enum class Verdict : std::uint8_t {
  kMatches,
  kIsClose,           // Within the tolerance.
  kMatchesSometimes,  // The step varies, and one of its runs gave what was recorded.
  kFollows,           // It does not match, and takes what an earlier step got wrong.
  kVaries,            // It does not match, and does not agree with itself either.
  kDiffers,           // It gives one result, and not the recorded one.
};

const Operation* first_launch_of(const Step& step) {
  const auto first = std::ranges::find_if(step.operations, &Operation::is_launch);
  return first != step.operations.end() ? &*first : nullptr;
}

// Runs steps, judges their results, and remembers which memory differs from the recorded run's.
class Verifier {
 public:
  explicit Verifier(Machine& machine) : machine_(machine) {}

  // `is_close` is asked about a step that does not match. If it says yes, it has put the recorded results in
  // place.
  Verdict run(const Step& step, const std::function<bool()>& is_close) {
    expected_ = expected_of(step);
    machine_.save(expected_, before_);
    for (const Operation& operation : step.operations) {
      if (!operation.is_upload()) continue;
      for (const record::Piece& piece : *operation.pieces) set_right(piece);
    }
    const Verdict verdict = judge(step, is_close);
    for (const Result& result : expected_) set_right(result);
    if (verdict == Verdict::kIsClose) return verdict;
    for (std::size_t index = 0; index < expected_.size(); ++index) {
      const ByteRange range = expected_[index].bytes();
      if (hashes_[index] != expected_[index].hash) wrong_.assign(range.address, range.end(), true);
    }
    return verdict;
  }

  // Puts back what the last step changed.
  void undo() const { Machine::restore(before_); }

  // The range has been given what the recorded run had there.
  void set_right(const record::Range& range) { wrong_.erase(range.bytes().address, range.bytes().end()); }
  bool is_wrong(const ByteRange& range) { return !wrong_.overlapping(range.address, range.end()).empty(); }

 private:
  bool runs_and_matches(const Step& step) {
    machine_.run(step.operations);
    hashes_.clear();
    for (const Result& result : expected_) hashes_.push_back(machine_.hash_of(result.bytes()));
    return std::ranges::equal(hashes_, expected_, {}, {}, &Result::hash);
  }

  // The step's results count too: a launch may update memory outside its buffers, and a hash spans the gaps
  // between the bytes that changed.
  bool takes_wrong_data(const Step& step) {
    const auto has_wrong_data = [this](const record::Range& range) { return is_wrong(range.bytes()); };
    return std::ranges::any_of(step.buffers, has_wrong_data) ||
           std::ranges::any_of(expected_, has_wrong_data) ||
           std::ranges::any_of(step.operations, [this](const Operation& each) {
             return each.kind == Operation::kCopy && is_wrong(extent_of(each, *each.source));
           });
  }

  Verdict judge(const Step& step, const std::function<bool()>& is_close) {
    if (runs_and_matches(step)) return Verdict::kMatches;
    if (takes_wrong_data(step)) return Verdict::kFollows;
    if (is_close()) return Verdict::kIsClose;
    const std::vector<std::string> first = hashes_;
    bool varies = false;
    for (int rerun = 0; rerun < kReruns; ++rerun) {
      undo();
      if (runs_and_matches(step)) return Verdict::kMatchesSometimes;
      varies = varies || hashes_ != first;
    }
    return varies ? Verdict::kVaries : Verdict::kDiffers;
  }

  Machine& machine_;
  std::vector<Result> expected_;     // Of the step at hand.
  std::vector<std::string> hashes_;  // Of its last run.
  Machine::Snapshot before_;
  RangeMap<bool> wrong_;
};

class Report {
 public:
  Report(const Captured& capture, bool as_json) : capture_(capture), as_json_(as_json) {}

  // "launch 7, scale,"
  std::string name_of(const Step& step) {
    const Operation* launch = launch_to_name(step);
    if (launch == nullptr) return "a copy or a memset";
    const char* graph =
        launch == blamed_in(capture_, step) ? "the graph whose fault was in " : "the graph that starts with ";
    return fmt::format("{}launch {}, {},", step.operations.size() > 1 ? graph : "", *launch->seq,
                       printable(label_of(*launch)));
  }

  // `caveat` is why a step that differs may not be at fault.
  void add(const Step& step, Verdict verdict, const std::string& caveat, const Differences& tensors) {
    const auto launches =
        static_cast<std::uint64_t>(std::ranges::count_if(step.operations, &Operation::is_launch));
    totals_.launches += launches;
    totals_.transfers += step.operations.size() - launches;
    results_ += step.results.size();
    steps_with_caveat_ += caveat.empty() ? 0 : 1;
    has_launch_result_ = has_launch_result_ || (launches > 0 && !step.results.empty());
    if (step.results.empty() && step.checks.empty()) {
      launches_without_result_ += launches;
    } else if (verdict == Verdict::kFollows) {
      launches_following_ += launches;
    } else {
      totals_.checked += launches;
    }
    if (verdict == Verdict::kFollows) {
      ++totals_.follows;
    } else if (verdict == Verdict::kDiffers) {
      ++totals_.differs;
      print_mismatch(step, {"differs",
                            "gives another result than the recorded one, each time" +
                                (caveat.empty() ? "" : ", but it " + printable(caveat)),
                            {},
                            {},
                            tensors});
    } else if (verdict == Verdict::kVaries) {
      ++totals_.varies;
      print_mismatch(step,
                     {"varies",
                      "varies from run to run, as atomics make a kernel do. --rtol compares it as numbers",
                      {},
                      {},
                      tensors});
    } else if (verdict == Verdict::kIsClose) {
      has_used_tolerance_ = true;
      print_mismatch(step, {"close", "is within the tolerance", {}, {}, tensors});
    } else if (verdict == Verdict::kMatchesSometimes) {
      print_mismatch(step, {"matched_on_rerun", "varies from run to run, and a rerun matched"});
    }
  }

  // With no `error`, the step may have failed only because an earlier one left a mismatch.
  void stop_at(const Step& step, const char* error = nullptr) {
    stopped_at_ = name_of(step);
    has_failed_ = error != nullptr;
    if (has_failed_) print_mismatch(step, {"failed", fmt::format("ends the replay: {}", error)});
  }

  // `error` is empty if it has not faulted this time.
  void add_fault(const Step& step, const std::string& error) {
    has_failed_ = true;
    totals_.launches +=
        static_cast<std::uint64_t>(std::ranges::count_if(step.operations, &Operation::is_launch));
    const std::string captured = printable(step.fault);
    print_mismatch(step,
                   {"failed", error == step.fault
                                  ? fmt::format("fails with {}, as it did when it was captured", captured)
                                  : fmt::format("failed with {} when it was captured, and now {}", captured,
                                                error.empty() ? "does not" : "with " + error)});
  }

  void add_times(const Operation& launch, std::vector<double>& nanoseconds) {
    std::ranges::sort(nanoseconds);
    const double median = nanoseconds[nanoseconds.size() / 2];
    const auto screen = Progress::step_aside();
    if (as_json_) {
      return print_line(TimingLine{*launch.seq, label_of(launch), nanoseconds.size(), std::llround(median),
                                   std::llround(nanoseconds.front()), std::llround(nanoseconds.back())});
    }
    if (!std::exchange(has_heading_, true))
      fmt::print("{:>8} {:>10} {:>10} {:>10}  KERNEL\n", "SEQ", "MEDIAN us", "MIN us", "MAX us");
    fmt::print("{:>8} {:>10.1f} {:>10.1f} {:>10.1f}  {}\n", *launch.seq, median / 1000,
               nanoseconds.front() / 1000, nanoseconds.back() / 1000, printable(label_of(launch)));
  }

  // Returns the exit status.
  int finish(const std::string& gpu_name) {
    totals_.gpu = gpu_name;
    totals_.matches = status() == 0;
    totals_.not_checked = not_checked();
    if (as_json_) {
      print_line(totals_);
    } else {
      for (const std::string& reason : totals_.not_checked)
        fmt::print("not checked: {}\n", printable(reason));
      fmt::print("replayed {} and {} on {}: {}\n", counted(totals_.launches, "launch", "launches"),
                 counted(totals_.transfers, "copy or memset", "copies or memsets"), gpu_name, outcome());
    }
    flush_out();
    return status();
  }

 private:
  static void print_line(const auto& line) { fmt::print("{}\n", record::json_of(line)); }

  const Operation* launch_to_name(const Step& step) const {
    const Operation* blamed = blamed_in(capture_, step);
    return blamed != nullptr ? blamed : first_launch_of(step);
  }

  const std::string& label_of(const Operation& launch) {
    std::string& label = labels_[*launch.kernel_id];
    if (label.empty()) label = binary::KernelName(capture_.kernels.at(*launch.kernel_id).symbol).label;
    return label;
  }

  void print_mismatch(const Step& step, MismatchLine line) {
    if (const Operation* launch = launch_to_name(step)) {
      line.seq = launch->seq;
      line.label = label_of(*launch);
    }
    const auto screen = Progress::step_aside();
    if (as_json_) return print_line(line);
    fmt::print("{} {}\n", name_of(step), line.message);
    for (const Difference& tensor : line.tensors) fmt::print("  {}\n", tensor.text());
  }

  std::string outcome() const {
    if (has_failed_) return "it failed";
    if (totals_.differs + totals_.varies > 0) {
      return fmt::format("steps that differ: {}, that vary: {}, that cannot be verified because of those: {}",
                         totals_.differs, totals_.varies, totals_.follows);
    }
    if (!has_launch_result_) return kNoResult;
    return fmt::format("{}{}{}",
                       results_ == 1 ? "its results match" : fmt::format("all {} results match", results_),
                       has_used_tolerance_ ? " within the tolerance" : "",
                       capture_.missing.empty() ? "" : ", but the capture may lack launches");
  }

  std::vector<std::string> not_checked() const {
    std::vector<std::string> reasons = capture_.missing;
    if (launches_without_result_ > 0) {
      reasons.push_back(counted(launches_without_result_, "launch", "launches") +
                        " with no pointer into a buffer, and no change to memory");
    }
    if (steps_with_caveat_ > 0) {
      reasons.push_back("whether what the capture does not hold is why " +
                        counted(steps_with_caveat_, "step differs", "steps differ"));
    }
    if (!stopped_at_.empty()) {
      reasons.push_back(fmt::format("{} which failed{}, and all that follows it", stopped_at_,
                                    has_failed_ ? "" : " after an earlier mismatch"));
    }
    if (!capture_.cut.empty())
      reasons.push_back("what came after the capture was cut short: " + capture_.cut);
    if (!as_json_) return reasons;  // The text's last line says the rest.
    if (launches_following_ > 0)
      reasons.push_back(counted(launches_following_, "launch", "launches") + " behind an earlier mismatch");
    if (!has_launch_result_ && stopped_at_.empty()) reasons.emplace_back(kNoResult);
    return reasons;
  }

  int status() const {
    if (has_failed_ || totals_.differs > steps_with_caveat_) return 1;
    const bool has_doubt = totals_.varies + steps_with_caveat_ > 0 || !capture_.missing.empty();
    return has_doubt || !has_launch_result_ ? kCannotTell : 0;
  }

  const Captured& capture_;
  bool as_json_;
  std::map<std::uint32_t, std::string> labels_;  // By kernel id.
  Totals totals_;
  std::uint64_t results_ = 0, launches_following_ = 0, launches_without_result_ = 0, steps_with_caveat_ = 0;
  bool has_launch_result_ = false, has_failed_ = false, has_heading_ = false, has_used_tolerance_ = false;
  std::string stopped_at_;  // The name of a step that failed.
};

struct Replay {
  const Captured& capture;
  const ReplayOptions& options;
  Machine machine;
  ForeignAddresses foreign;
  Verifier verifier{machine};
  Report report{capture, options.as_json};
  Machine::Snapshot after = {};       // The step that is being timed.
  std::optional<Logged> logged = {};  // Read when a step first needs it.

  void run() {
    const auto timed_steps = static_cast<std::uint64_t>(std::ranges::count_if(
        capture.all<Step>(), [](const Step* step) { return first_launch_of(*step) != nullptr; }));
    const Progress progress("replaying", capture.events.size() + timed_steps * options.repeat);
    for (const Captured::Event& event : capture.events) {
      Progress::advance(1);
      if (const auto* region = std::get_if<record::Region>(&event)) {
        machine.add(*region);
        verifier.set_right(*region);
      } else if (const auto* contents = std::get_if<record::Contents>(&event)) {
        for (const record::Piece& piece : contents->pieces) {
          machine.write(piece);
          verifier.set_right(piece);
        }
      } else if (!run_step(std::get<Step>(event))) {
        return;
      }
    }
  }

  void refuse_if(const Step& step, const std::string& cause) {
    if (!cause.empty()) throw cannot_replay(options, report.name_of(step) + " " + cause);
  }

  // Leaves the recorded results in memory. Returns why the step cannot be compared as numbers, if so.
  std::string compare_numbers(const Step& step, Differences& differences) {
    if (step.operations.size() != 1 || first_launch_of(step) == nullptr)
      return "is not one launch, which a tolerance needs";
    if (!has_saved_results(step))
      return "has only the hashes of its results, so a tolerance cannot be applied";
    if (!logged) logged.emplace(options.folder, capture, capture.launches());
    verifier.undo();
    const Footprint footprint(
        capture, *logged, step, step.operations[0],
        [this](const ByteRange& range) { return machine.read(range); }, options.dtypes);
    machine.run(step.operations);
    const Images actual = footprint.read();
    verifier.undo();
    machine.write_results(step);
    differences = Differences(footprint, actual, footprint.read(), options.tolerance);
    const std::string lack = differences.lack_of_types();
    return lack.empty() ? "" : "cannot be compared as numbers: " + lack;
  }

  void run_faulting_step(const Step& step) try {
    machine.run(step.operations);
    report.add_fault(step, "");
  } catch (const DriverError& error) {
    report.add_fault(step, error_name(error.result));
  }

  // Returns false if the GPU cannot go on. An edited capture gets no excuse, since the edit is the cause.
  bool run_step(const Step& step) try {
    if (!step.fault.empty()) return run_faulting_step(step), false;
    Differences tensors;
    std::string caveat;
    const Verdict verdict = verifier.run(step, [&] {
      if (options.tolerance) caveat = compare_numbers(step, tensors);
      return !tensors.empty() && tensors.match();
    });
    if (!options.is_edited && (verdict == Verdict::kDiffers || verdict == Verdict::kVaries))
      refuse_if(step, foreign.explain_results(step, machine));
    const bool may_have_excuse = !options.is_edited && verdict == Verdict::kDiffers;
    if (may_have_excuse && caveat.empty()) caveat = foreign.explain_difference(step);
    report.add(step, verdict, verdict == Verdict::kDiffers ? caveat : "", tensors);
    if (options.repeat > 0 && first_launch_of(step) != nullptr) time_step(step);
    return true;
  } catch (const DriverError& error) {
    if (error.result == CUDA_ERROR_OUT_OF_MEMORY) throw;
    if (error.result == CUDA_ERROR_LAUNCH_TIMEOUT && !options.is_edited)
      refuse_if(step, fmt::format("has not ended in {} s. If it is only slow, raise --timeout. Or it may "
                                  "wait for work that ran beside it, and a replay runs one at a time",
                                  options.timeout_seconds));
    if (!options.is_edited && verifier.is_wrong({0, UINT64_MAX})) {
      report.stop_at(step);
    } else {
      if (!options.is_edited && is_bad_address(error.result)) refuse_if(step, foreign.explain_fault(step));
      report.stop_at(step, error.what());
    }
    return false;
  }

  // Each run starts from the same state, and the verified results are put back afterwards.
  void time_step(const Step& step) {
    std::vector<std::vector<double>> times(step.operations.size());
    machine.save(expected_of(step), after);
    for (std::uint32_t run = 0; run < options.repeat; ++run) {
      Progress::advance(1);
      verifier.undo();
      const std::vector<double> once = machine.time(step.operations);
      for (std::size_t index = 0; index < once.size(); ++index) times[index].push_back(once[index]);
    }
    Machine::restore(after);
    for (std::size_t index = 0; index < times.size(); ++index) {
      if (step.operations[index].is_launch()) report.add_times(step.operations[index], times[index]);
    }
  }
};

}  // namespace

int replay_capture(const ReplayOptions& options) {
  const Captured capture = open_capture(options);
  const AddressSpace space(capture);
  const binary::MappedFile memory(capture.memory_file);
  require_intact(capture, options, memory.bytes());

  Replay replay{capture,
                options,
                {capture, memory.bytes(), space, options.timeout_seconds},
                {capture, memory.bytes(), space}};
  replay.run();
  return replay.report.finish(replay.machine.gpu_name());
}

}  // namespace kspy::replay
