// Runs each selected launch as it was captured and with the changes, and compares their results and times.
#include "base/text.h"
#include "binary/mapped_file.h"
#include "record/writer.h"
#include "replay/differences.h"
#include "replay/edit/margins.h"
#include "replay/edit/variant.h"
#include "replay/expected.h"
#include "replay/player.h"

namespace kspy::replay {
namespace {

using record::kAlways, record::kIfSet;
using Variant = LoadedBuild::Variant;

// One of the two.
struct Side {
  record::Dim3 grid{}, block{};
  int registers = 0, shared_bytes = 0, local_bytes = 0;
  std::optional<std::int64_t> median_ns;

  static constexpr void fields(auto& field) {
    field("grid", &Side::grid, kAlways);
    field("block", &Side::block, kAlways);
    field("registers", &Side::registers, kAlways);
    field("shared_bytes", &Side::shared_bytes, kAlways);
    field("local_bytes", &Side::local_bytes, kAlways);
    field("median_ns", &Side::median_ns, kIfSet);
  }
};

struct Trial {
  static constexpr std::string_view kMatches = "matches", kDiffers = "differs", kFailed = "failed",
                                    kUnknown = "unknown";

  std::uint64_t seq = 0;
  std::string label;
  std::string_view verdict = kUnknown;
  std::string message = {};  // Why it failed, or why that is unknown.
  std::vector<std::string> notes = {};
  std::vector<Difference> tensors = {};
  Side captured = {}, changed = {};
  std::uint64_t count = 0;
  std::optional<double> ratio, ratio_low, ratio_high;
  std::string_view type = "trial";

  static constexpr void fields(auto& field) {
    field("type", &Trial::type, kAlways);
    field("seq", &Trial::seq, kAlways);
    field("label", &Trial::label, kAlways);
    field("verdict", &Trial::verdict, kAlways);
    field("message", &Trial::message, kIfSet);
    field("notes", &Trial::notes, kAlways);
    field("tensors", &Trial::tensors, kAlways);
    field("captured", &Trial::captured, kAlways);
    field("changed", &Trial::changed, kAlways);
    field("count", &Trial::count, kIfSet);
    field("ratio", &Trial::ratio, kIfSet);
    field("ratio_low", &Trial::ratio_low, kIfSet);
    field("ratio_high", &Trial::ratio_high, kIfSet);
  }
};

struct TrialTotals {
  std::string_view gpu;
  bool matches = false;
  std::uint64_t launches = 0, checked = 0, differs = 0;
  std::vector<std::string> not_checked;
  std::string_view type = "replay";

  static constexpr void fields(auto& field) {
    field("type", &TrialTotals::type, kAlways);
    field("gpu", &TrialTotals::gpu, kAlways);
    field("matches", &TrialTotals::matches, kAlways);
    field("launches", &TrialTotals::launches, kAlways);
    field("checked", &TrialTotals::checked, kAlways);
    field("not_checked", &TrialTotals::not_checked, kAlways);
    field("differs", &TrialTotals::differs, kAlways);
  }
};

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(std::lround(share * static_cast<double>(values.size() - 1)))];
}

// Triton compiles a kernel anew for an integer that is no multiple of 16.
void note_lost_alignment(const Operation& launch, const Operation& edited, const std::vector<Entry>& entries,
                         std::vector<std::string>& notes) {
  const std::vector<std::byte> was = params_of(launch), is = params_of(edited);
  for (const Entry& entry : entries) {
    const std::optional<decode::Scalar> scalar = entry.scalar();
    if (!scalar || decode::ElementType{*scalar}.is_floating()) continue;
    if (static_cast<unsigned>(was[entry.offset]) % 16 == 0 &&
        static_cast<unsigned>(is[entry.offset]) % 16 != 0)
      notes.push_back(fmt::format(
          "Triton may have compiled it for a {} that is a multiple of 16. --with its .py compiles it anew",
          entry.name));
  }
}

// One launch, from the moment at which memory is as it found it.
class Bench {
 public:
  Bench(const ReplayOptions& options, Machine& machine, Machine::Snapshot& before, Footprint& footprint,
        const Operation& launch, Variant variant, Trial& trial)
      : options_(options),
        machine_(machine),
        before_(before),
        footprint_(footprint),
        launch_(launch),
        variant_(std::move(variant)),
        trial_(trial) {
    trial.notes = variant_.notes;
    trial.captured = side_of(launch);
    trial.changed = side_of(variant_.launch);
    const int more = trial.changed.shared_bytes - trial.captured.shared_bytes;
    if (more > static_cast<int>(*variant_.launch.shared_bytes) - static_cast<int>(*launch.shared_bytes) &&
        more > 0)
      trial.notes.push_back(
          fmt::format("it needs {} bytes more shared memory than the captured kernel", more));
  }

  // After a fault, the GPU cannot go on.
  void run(const Step& step, const AddressSpace& space) {
    if (!step.fault.empty()) {
      save_inputs();
      if (result_of(variant_.launch))
        trial_.message =
            fmt::format("it no longer fails with {}, but the capture has no results to compare", step.fault);
      return;
    }
    const Expected expected(machine_, footprint_, step, launch_);
    if (!expected.note.empty()) trial_.notes.push_back(expected.note);
    save_inputs();
    const Margins margins(footprint_, space);
    const std::optional<Differences> differences = differences_with_enough_shared(expected.images);
    if (!differences) return;
    trial_.tensors = *differences;
    judge(*differences, expected.images, step);
    time();
    look_for_overruns(margins);
    Machine::restore(before_);
    if (expected.has_cleared) change_memory(machine_, footprint_, footprint_.before, expected.images);
  }

 private:
  void save_inputs() {
    std::vector<Result> ranges(footprint_.areas.size());
    std::ranges::transform(footprint_.areas, ranges.begin(), [](const Area& area) {
      return Result{{record::Address(area.range.address), area.range.size}};
    });
    machine_.save(ranges, before_);
  }

  Side side_of(const Operation& launch) const {
    const auto attribute = [&](CUfunction_attribute which) { return machine_.attribute_of(launch, which); };
    return {*launch.grid, *launch.block, attribute(CU_FUNC_ATTRIBUTE_NUM_REGS),
            attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) + static_cast<int>(*launch.shared_bytes),
            attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)};
  }

  // Nothing if the changed launch faults.
  std::optional<Images> result_of(const Operation& changed) try {
    Machine::restore(before_);
    const Machine::Loan loan(machine_, variant_.variables);
    machine_.run(changed);
    return footprint_.read();
  } catch (const DriverError& error) {
    if (!is_fault(error.result)) {
      const int most = machine_.attribute_of(changed, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
      const bool is_too_large = most > 0 && std::cmp_greater(volume_of(*changed.block), most);
      throw std::runtime_error(fmt::format(
          "the driver refuses launch {} with a grid of ({}), a block of ({}) and {} bytes of "
          "dynamic shared memory: {}",
          trial_.seq, fmt::join(*changed.grid, ", "), fmt::join(*changed.block, ", "), *changed.shared_bytes,
          is_too_large ? fmt::format("its blocks can have at most {} threads", most) : error.what()));
    }
    trial_.verdict = Trial::kFailed;
    trial_.message = error.result == CUDA_ERROR_LAUNCH_TIMEOUT ? error.what()
                                                               : "it fails with " + error_name(error.result);
    return std::nullopt;
  }

  std::optional<Differences> differences_of(const Operation& changed, const Images& expected) {
    const std::optional<Images> actual = result_of(changed);
    return actual ? std::optional(Differences(footprint_, *actual, expected, options_.tolerance))
                  : std::nullopt;
  }

  // A cubin does not say how much dynamic shared memory it needs, and a fault cannot be undone. So it first
  // runs with all that there is. Blocks that must fit the GPU together cannot have that.
  std::optional<Differences> differences_with_enough_shared(const Images& expected) {
    const Operation& changed = variant_.launch;
    const int most = Machine::device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) -
                     machine_.attribute_of(changed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    const bool is_together = changed.cooperative || changed.cluster ||
                             machine_.attribute_of(changed, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH) > 1;
    if (!variant_.may_lack_shared || is_together || std::cmp_less_equal(most, *changed.shared_bytes))
      return differences_of(changed, expected);
    const Operation roomy = with_shared_bytes(changed, static_cast<std::uint32_t>(most));
    const std::optional<Differences> with_room = differences_of(roomy, expected);
    if (!with_room) return std::nullopt;
    std::optional<Differences> found = differences_of(changed, expected);
    if (found && (found->match() || !with_room->match())) return found;
    // A kernel that varies can match once by chance.
    const auto matches_again = [&](int) { return differences_of(roomy, expected).value_or(*found).match(); };
    if (found && !std::ranges::all_of(std::views::iota(0, kReruns), matches_again)) return found;
    throw std::runtime_error(fmt::format(
        "{} needs more dynamic shared memory than the captured {} bytes: with {} it {}, and with "
        "{} it does not. Give it what it needs with --shared",
        options_.changes.file.empty() ? "that block" : options_.changes.file, *launch_.shared_bytes,
        *changed.shared_bytes, found ? "gives other results" : "faults", most));
  }

  // A difference is not the change's doing if the captured kernel shows it too.
  void judge(const Differences& differences, const Images& expected, const Step& step) {
    if (differences.match()) {
      trial_.verdict = differences.has_result() ? Trial::kMatches : Trial::kUnknown;
      if (!differences.has_result())
        trial_.message = "it changed no memory, so there is no result to compare";
      return;
    }
    trial_.message = differences.lack_of_types();
    for (int rerun = 0; rerun < kReruns && trial_.message.empty(); ++rerun) {
      Machine::restore(before_);
      machine_.run(launch_);
      const Differences own(footprint_, footprint_.read(), expected, options_.tolerance);
      const auto is_explained = [&](const Difference& each) {
        const auto same = std::ranges::find(own, each.name, &Difference::name);
        constexpr double kFarWorse = 100;
        return each.differing == 0 || (same != own.end() && same->differing > 0 &&
                                       each.max_error.value_or(0) <= kFarWorse * same->max_error.value_or(0));
      };
      if (std::ranges::all_of(differences, is_explained)) {
        trial_.message = fmt::format(
            "the captured kernel does not repeat its own results{}, as with atomics. Give {} --rtol or "
            "--atol",
            options_.tolerance ? " that closely" : "", options_.tolerance ? "a larger" : "it room with");
        if (!step.not_held.empty())
          trial_.message +=
              fmt::format(". Or it uses what the capture lacks: {}", fmt::join(step.not_held, "; "));
      }
    }
    trial_.verdict = trial_.message.empty() ? Trial::kDiffers : Trial::kUnknown;
  }

  void look_for_overruns(const Margins& margins) {
    const Images changed = margins.after([&] { time_once(true); });
    if (margins.are_untouched(changed)) return;
    for (const std::string& overrun : margins.overruns(changed, margins.after([&] { time_once(false); }))) {
      trial_.notes.push_back(overrun);
      trial_.verdict = Trial::kDiffers;
      trial_.message.clear();
    }
  }

  double time_once(bool is_changed) {
    Machine::restore(before_);
    const Machine::Loan loan(machine_, is_changed ? variant_.variables : std::vector<Machine::Twin>());
    return machine_.time_cold(is_changed ? variant_.launch : launch_);
  }

  // In pairs, so that a change of the clock's rate meets both, and each goes first in turn.
  void time() {
    constexpr std::uint32_t kLeastPairs = 5, kMostPairs = 30;
    const std::int64_t deadline = now_ns() + 200 * kMillisecond;
    std::array<std::vector<double>, 2> times;
    std::vector<double> ratios;
    time_once(false);  // The first run loads the code.
    while (options_.repeat > 0 ? ratios.size() < options_.repeat
                               : ratios.size() < (now_ns() < deadline ? kMostPairs : kLeastPairs)) {
      for (const std::size_t side : {ratios.size() % 2, 1 - ratios.size() % 2})
        times[side].push_back(time_once(side == 1));
      ratios.push_back(times[1].back() / std::max(times[0].back(), 1.0));
    }
    trial_.count = ratios.size();
    trial_.captured.median_ns = std::llround(quantile(times[0], 0.5));
    trial_.changed.median_ns = std::llround(quantile(times[1], 0.5));
    trial_.ratio = quantile(ratios, 0.5);
    trial_.ratio_low = quantile(ratios, 0.1);
    trial_.ratio_high = quantile(ratios, 0.9);
  }

  static constexpr int kReruns = 5;

  const ReplayOptions& options_;
  Machine& machine_;
  Machine::Snapshot& before_;
  Footprint& footprint_;
  const Operation& launch_;
  Variant variant_;
  Trial& trial_;
};

class TrialReport {
 public:
  explicit TrialReport(const ReplayOptions& options) : options_(options) {}

  void add(const Trial& trial, const Footprint& footprint) {
    ++totals_.launches;
    has_failed_ = trial.verdict == Trial::kFailed;
    totals_.differs += has_failed_ || trial.verdict == Trial::kDiffers ? 1 : 0;
    totals_.checked += trial.verdict != Trial::kUnknown ? 1 : 0;
    if (trial.verdict == Trial::kUnknown) {
      not_checked(fmt::format("launch {}, {}: {}", trial.seq, trial.label, trial.message));
      // A launch with nothing to do casts no doubt on the others.
      has_doubt_ = has_doubt_ || !trial.tensors.empty() || !trial.ratio;
    }
    if (std::ranges::any_of(footprint.areas, [](const Area& area) { return area.idle_bytes > 0; }))
      not_checked("writes to the idle end of a pool of more than 1 GiB");
    const auto screen = Progress::step_aside();
    options_.as_json ? fmt::print("{}\n", record::json_of(trial)) : print(trial);
  }

  void not_checked(const std::string& reason) {
    if (std::ranges::count(totals_.not_checked, reason) == 0) totals_.not_checked.push_back(reason);
  }
  bool has_failed() const { return has_failed_; }

  int finish(std::string_view gpu_name) {
    const int status = totals_.differs > 0 ? 1 : has_doubt_ || totals_.checked == 0 ? kCannotTell : 0;
    totals_.gpu = gpu_name;
    totals_.matches = status == 0;
    if (options_.as_json) return fmt::print("{}\n", record::json_of(totals_)), status;
    for (const std::string& reason : totals_.not_checked) fmt::print("not checked: {}\n", printable(reason));
    const auto& tolerance = options_.tolerance;
    const std::string measure =
        tolerance ? fmt::format("within --rtol {} --atol {}", tolerance->relative, tolerance->absolute)
                  : "to the bit";
    fmt::print("tried {} on {}: {}\n", counted(totals_.launches, "launch", "launches"), gpu_name,
               has_failed_   ? "it failed"
               : status == 1 ? fmt::format("{} not match {}", counted(totals_.differs, "does", "do"), measure)
               : status == 0 ? "the results match " + measure
                             : "cannot tell");
    return status;
  }

 private:
  static void print_side(std::string_view name, const Side& side) {
    const auto extents = [](const record::Dim3& each) {
      return fmt::to_string(fmt::join(std::span(each).first(each[2] > 1 ? 3 : each[1] > 1 ? 2 : 1), ","));
    };
    fmt::print("  {:<9} {:>9} {:>9} {:>7} {:>6} {:>11} {:>9}\n", name,
               side.median_ns ? duration_text(static_cast<std::uint64_t>(*side.median_ns)) : "-",
               side.registers, side.shared_bytes, side.local_bytes, extents(side.grid), extents(side.block));
  }

  void print(const Trial& trial) {
    fmt::print("launch {}, {}: {}\n", trial.seq, printable(trial.label),
               trial.verdict == Trial::kFailed    ? trial.message
               : trial.verdict == Trial::kUnknown ? "cannot tell"
                                                  : trial.verdict);
    for (const std::string& note : trial.notes) {
      if (said_.insert(trial.label + note).second) fmt::print("  note: {}\n", printable(note));
    }
    for (const Difference& tensor : trial.tensors) fmt::print("  {}\n", tensor.text());
    fmt::print("  {:<9} {:>9} {:>9} {:>7} {:>6} {:>11} {:>9}\n", "", "TIME", "REGISTERS", "SHARED", "LOCAL",
               "GRID", "BLOCK");
    print_side("captured", trial.captured);
    print_side("changed", trial.changed);
    if (trial.ratio)
      fmt::print("  time ratio {:.3f}, from {:.3f} to {:.3f} in the middle 80% of {} pairs\n", *trial.ratio,
                 *trial.ratio_low, *trial.ratio_high, trial.count);
  }

  const ReplayOptions& options_;
  TrialTotals totals_;
  std::set<std::string> said_;
  bool has_doubt_ = false, has_failed_ = false;
};

}  // namespace

int try_changes(const ReplayOptions& options) {
  const Changes& changes = options.changes;
  const Captured capture = open_capture(options);
  const AddressSpace space(capture);
  const binary::MappedFile memory(capture.memory_file);
  require_intact(capture, options, memory.bytes());
  std::vector<const Operation*> wanted = selected_launches(capture, options);
  Logged logged(options.folder, capture, wanted);

  // Which kernels the file has is not known yet, so another one may well lack an argument.
  std::vector<Operation> changed;
  for (const Operation* launch : wanted) {
    try {
      changed.push_back(with_arguments(*launch, logged.launches.at(*launch->seq).entries, changes.arguments));
    } catch (const std::invalid_argument&) {
      changed.push_back(*launch);
    }
  }
  std::map<std::uint32_t, Build> builds;
  if (!changes.file.empty()) {
    builds = build_kernels(changes, logged, changed);
    std::erase_if(wanted, [&](const Operation* launch) { return !builds.contains(*launch->kernel_id); });
    take_types_from_source(options, builds, wanted, logged);
  }
  const auto symbol_of = [&](const Operation* launch) {
    return capture.kernels.at(*launch->kernel_id).symbol;
  };
  const bool has_several =
      std::cmp_less(std::ranges::count(wanted, symbol_of(wanted[0]), symbol_of), wanted.size());
  if (has_several && (changes.grid || changes.block || changes.shared_bytes || !changes.arguments.empty()))
    throw std::invalid_argument(
        "--grid, --block, --shared and --arg are for one kernel. Choose it with --kernel or --seq");
  require_known_names(capture, logged, options.dtypes);

  Machine machine(capture, memory.bytes(), space, options.timeout_seconds);
  std::map<std::uint32_t, LoadedBuild> loaded;
  Machine::Snapshot before;
  TrialReport report(options);
  const Progress progress("trying", wanted.size());
  std::size_t left = wanted.size();
  play(capture, machine, wanted, [&](const Step& step, const Operation& launch) {
    const Operation edited =
        with_arguments(launch, logged.launches.at(*launch.seq).entries, changes.arguments);
    Variant variant{with_shape(edited, changes)};
    variant.may_lack_shared = changes.block && !changes.shared_bytes && launch.shared_bytes > 0U;
    if (const std::uint32_t id = *launch.kernel_id; builds.contains(id))
      variant = loaded.try_emplace(id, builds.at(id), changes.file, capture, launch, machine)
                    .first->second.variant_of(edited, changes);
    if (!changes.file.ends_with(".py") && !logged.kernels.at(*launch.kernel_id).constants.empty())
      note_lost_alignment(launch, edited, logged.launches.at(*launch.seq).entries, variant.notes);
    Footprint footprint(
        capture, logged, step, launch, [&](const ByteRange& range) { return machine.read(range); },
        options.dtypes);
    Trial trial{*launch.seq, label_of(capture, launch)};
    Bench(options, machine, before, footprint, launch, std::move(variant), trial).run(step, space);
    report.add(trial, footprint);
    Progress::advance(1);
    --left;
    return !report.has_failed();
  });
  if (left > 0) report.not_checked(counted(left, "launch", "launches") + " behind the one that failed");
  if (!capture.cut.empty()) report.not_checked("what came after the capture was cut short: " + capture.cut);
  return report.finish(machine.gpu_name());
}

}  // namespace kspy::replay
