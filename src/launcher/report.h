// The final report on stderr: what a run recorded or, if nothing, the likely reason.
#pragma once

#include <fmt/ranges.h>

#include "base/messages.h"
#include "binary/extent.h"
#include "binary/mapped_file.h"
#include "check/digest.h"
#include "check/report.h"
#include "collect/process_trace.h"
#include "launcher/next_step.h"

namespace kspy::launcher {

// Safe on many threads.
class Report {
 public:
  // `program` is the path that `kspy run` started, or empty under a bare preload.
  Report(const collect::TraceOptions& options, std::string program)
      : options_(options), program_(std::move(program)) {}

  void add(const collect::Outcome& outcome) {
    if (outcome.is_cut_short) add_gap();
    if (!outcome.failure.empty()) add_untraced(outcome.failure);
    const std::lock_guard lock(mutex_);
    ++processes_;
    counts_.recorded += outcome.counts.recorded;
    counts_.filtered += outcome.counts.filtered;
    counts_.lost += outcome.counts.lost;
    counts_.losses.add(outcome.counts.losses);
    counts_.failed += outcome.counts.failed;
    if (counts_.first_failure.empty()) counts_.first_failure = outcome.counts.first_failure;
    if (total_.driver_failure.empty()) total_.driver_failure = outcome.driver_failure;
    if (total_.blind_spot.empty()) total_.blind_spot = outcome.blind_spot;
    total_.kernel_matches.add(outcome.kernel_matches);
    total_.range_names.add(outcome.range_names);
    total_.layers.add(outcome.layers);
    if (outcome.has_operators) total_.has_operators = true;
    total_.scanned.add(outcome.scanned);
    total_.guarded.add(outcome.guarded);
    total_.ordered.add(outcome.ordered);
    for (const record::Finding& finding : outcome.findings) digest_.add(finding);
    for (const auto& [label, count] : outcome.recorded_by_label) {
      if (count > 0) total_.recorded_by_label[label] += count;
    }
  }

  // A process ran untraced, wholly or from some point on. The report repeats the first such message.
  void add_untraced(const std::string& message) {
    const std::lock_guard lock(mutex_);
    add_gap();
    ++untraced_;
    if (total_.failure.empty()) total_.failure = message;
  }

  // The same for a process whose log cannot be written, of which the user has been told.
  void add_gap() { has_gap_ = true; }

  // Launches that the processes counted as recorded, and that their logs had no room for.
  void add_dropped(const collect::Losses& losses) {
    const std::lock_guard lock(mutex_);
    counts_.recorded -= std::min(counts_.recorded, losses.launches());
    counts_.lost += losses.launches();
    counts_.losses.add(losses);
  }

  bool has_processes() const { return processes_ > 0; }

  // `hidden_process` describes one that kspy could not look into, in case nothing was recorded.
  void print(const std::vector<std::string>& logs, const std::string& hidden_process) {
    const std::lock_guard lock(mutex_);
    // What kspy did not see cannot be said not to have happened.
    const bool has_seen_all = !has_gap_ && counts_.lost == 0;
    if (counts_.recorded == 0 && has_seen_all) {
      say("{}: {}", options_.is_debugged() ? "there was no stop" : "no launches were recorded",
          counts_.filtered > 0 ? which_filters() : why_no_launch(hidden_process));
    }
    if (counts_.recorded > 0 && !options_.is_debugged()) print_recorded(logs, has_seen_all);
    print_findings(logs, !has_gap_ && !counts_.losses.has_unseen() && total_.blind_spot.empty(),
                   is_watched());
    print_losses();
    if (is_watched()) print_closing_line(logs);
  }

  // While processes run on, only what has been found and lost so far is certain.
  void print_so_far(const std::vector<std::string>& logs) {
    const std::lock_guard lock(mutex_);
    if (has_processes()) print_findings(logs, false, false);
    print_losses();
    if (!options_.checks().empty())
      say("some processes run on. What is found in them from now on is only in the log: see kspy check");
  }

 private:
  static constexpr std::size_t kSummaryRows = 5;

  // Someone at a terminal waits for a log. Scripts get only what has gone wrong.
  bool is_watched() const {
    return counts_.recorded > 0 && !options_.is_debugged() && !program_.empty() && options_.output != "-" &&
           isatty(STDERR_FILENO) != 0;
  }

  std::string which_filters() const {
    const std::vector<std::string> unmatched = unmatched_in(options_.kernels);
    const std::string all = "left out all " + std::to_string(counts_.filtered);
    if (!unmatched.empty() && unmatched.size() == options_.kernels.size()) {
      return fmt::format("--kernel {}, since none matches '{}'{}", all, fmt::join(unmatched, "' or '"),
                         hint_on_kernel(unmatched.front()));
    }
    const std::vector<std::string_view> filters = options_.filters();
    // Without the option, it was kspy ctl or the API that paused.
    if (filters.empty()) return "a pause " + all;
    return fmt::format(
        "{} {}{}{}{}", fmt::join(filters, " and "), all, hint_on_ranges(), hint_on_layers(),
        options_.paused ? ". kspy ctl PID resume, or kspy.trace() in Python, ends the pause" : "");
  }

  std::vector<std::string> unmatched_in(const std::vector<binary::KernelQuery>& queries) const {
    std::vector<std::string> unmatched;
    for (const binary::KernelQuery& query : queries) {
      if (!total_.kernel_matches.queries.contains(query.text())) unmatched.push_back(query.text());
    }
    return unmatched;
  }

  std::string hint_on_kernel(const std::string& query) const {
    const SeenNames& labels = total_.kernel_matches.labels;
    return labels.empty() ? "" : ". The closest kernels were " + labels.closest_to(query);
  }

  std::string hint_on_ranges() const {
    if (options_.ranges.empty()) return "";
    if (total_.range_names.empty()) return ". No launch was inside an NVTX range";
    return ". The closest ranges were " + total_.range_names.closest_to(options_.ranges.front().text());
  }

  std::string hint_on_layers() const {
    if (options_.layers.empty()) return "";
    if (total_.layers.empty()) return ". No launch was inside a module of a PyTorch model";
    return ". The closest layers were " + total_.layers.closest_to(options_.layers.front().text());
  }

  std::string why_no_launch(const std::string& hidden_process) const {
    if (!total_.driver_failure.empty())
      return "cuInit failed with " + total_.driver_failure + ". See kspy doctor";
    if (!total_.blind_spot.empty()) return total_.blind_spot;
    if (has_processes()) return "the program used CUDA but launched no kernel";
    if (is_statically_linked())
      return program_ + " is statically linked, so no library can be preloaded into it";
    if (changes_user()) return program_ + " is setuid or setgid, so the loader ignores LD_PRELOAD";
    if (!hidden_process.empty())
      return hidden_process + ", where kspy can neither trace it nor see if it used CUDA";
    if (access("/dev/nvidiactl", F_OK) != 0 && access("/dev/dxg", F_OK) != 0) {
      return "no process used CUDA, and this machine has no NVIDIA GPU. Without one, only a program built "
             "with "
             "nvcc -cudart shared gets as far as a launch";
    }
    return "no process used CUDA. If one should have, something may have dropped LD_PRELOAD on the way, "
           "as sudo, ssh and docker do";
  }

  bool is_statically_linked() const try {
    const binary::MappedFile file(program_);
    if (binary::read<std::uint32_t>(file.bytes(), 0, "") != binary::kElfMagic) return false;
    const auto header = binary::read<Elf64_Ehdr>(file.bytes(), 0, "");
    for (std::uint64_t index = 0; index < header.e_phnum; ++index) {
      const auto segment =
          binary::read<Elf64_Phdr>(file.bytes(), header.e_phoff + index * sizeof(Elf64_Phdr), "");
      if (segment.p_type == PT_INTERP) return false;
    }
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }

  bool changes_user() const {
    struct stat file{};
    return stat(program_.c_str(), &file) == 0 &&
           (((file.st_mode & S_ISUID) != 0 && file.st_uid != getuid()) ||
            ((file.st_mode & S_ISGID) != 0 && file.st_gid != getgid()));
  }

  void print_recorded(const std::vector<std::string>& logs, bool has_seen_all) const {
    if (counts_.first_failure == "cudaErrorInsufficientDriver" ||
        counts_.first_failure == "cudaErrorNoDevice") {
      say("{} failed with {}: this machine has no GPU, or no driver new enough for the program. "
          "The records show what the program asked for",
          counted(counts_.failed, "launch", "launches"), counts_.first_failure);
    } else if (counts_.failed > 0 && counts_.failed == counts_.recorded && digest_.in_order().empty()) {
      say("every recorded launch failed, the first with {}. Check what CUDA's earlier calls returned, and "
          "see kspy doctor",
          counts_.first_failure);
    }
    if (is_watched()) {
      say("{} of {} in {}", counted(counts_.recorded, "launch", "launches"),
          counted(total_.recorded_by_label.size(), "kernel", "kernels"),
          counted(processes_, "process", "processes"));
      if (!print_summary(logs)) print_most_launched();
    }
    if (has_seen_all) {
      print_unmatched("--kernel", options_.kernels);
      print_unmatched("--exclude", options_.excluded);
    }
    if (options_.ops && options_.checks().empty() && options_.capture.empty() && !total_.has_operators &&
        has_seen_all)
      say("{} saw no operator of PyTorch's launch a kernel", options_.tensors ? "--tensors" : "--ops");
  }

  void print_unmatched(std::string_view option, const std::vector<binary::KernelQuery>& queries) const {
    for (const std::string& query : unmatched_in(queries))
      say("no launch matched {} '{}'{}", option, query, hint_on_kernel(query));
  }

  void print_closing_line(const std::vector<std::string>& logs) const {
    if (logs.empty() || options_.output == "/dev/null") return;
    const std::string step =
        next_step(options_, logs, digest_.in_order(), total_.recorded_by_label.size() > kSummaryRows);
    say("the log is {}{}{}", logs.front(),
        logs.size() > 1 ? fmt::format(" and {} more", logs.size() - 1) : "", step.empty() ? "" : ". " + step);
  }

  // Prints the first rows of `kspy summary`, unless that would take long, or a log is a pipe and cannot be
  // read again.
  bool print_summary(const std::vector<std::string>& logs) const try {
    constexpr std::uint64_t kMaxLaunches = 200'000;
    if (counts_.recorded > kMaxLaunches || !can_read_again(options_, logs)) return false;
    const std::vector<std::string> lines = options_.readers.summarize(logs, kSummaryRows);
    std::ranges::for_each(lines, say_text);
    return !lines.empty();
  } catch (const std::exception&) {
    return false;
  }

  void print_most_launched() const {
    using Row = std::pair<std::string, std::uint64_t>;
    std::vector<Row> rows(total_.recorded_by_label.begin(), total_.recorded_by_label.end());
    std::ranges::stable_sort(rows, std::greater(), &Row::second);
    rows.resize(std::min(rows.size(), kSummaryRows));
    for (const auto& [label, count] : rows) say("{:>10}  {}", count, label);
  }

  void print_findings(const std::vector<std::string>& logs, bool has_seen_all, bool has_closing_line) const {
    const std::string_view option = options_.check_infinities ? check::kInfinityOption : check::kFiniteOption;
    if (options_.checks_data()) say_text(total_.scanned.describe(option, has_seen_all));
    if (options_.check_bounds) say_text(total_.guarded.describe(check::kBoundsOption, has_seen_all));
    if (options_.check) say_text(total_.ordered.describe(check::kCheckOption, has_seen_all));
    const std::vector<record::Finding> findings = digest_.in_order();
    if (!findings.empty()) {
      const bool is_file = can_read_again(options_, logs);
      const bool says_more = !options_.is_debugged() && !(has_closing_line && is_file);
      remind_of(findings,
                says_more ? ". To read more: kspy check " + (is_file ? as_arguments(logs) : "LOG") : "");
    }
    const auto is_unnamed_fault = [](const record::Finding& each) {
      return each.kind == "fault" && !each.seq;
    };
    if (!options_.locate && std::ranges::any_of(findings, is_unnamed_fault))
      say("the GPU reports a fault at some later call. To name the launch that made it, run with --locate");
  }

  void remind_of(std::span<const record::Finding> findings, const std::string& advice) const {
    constexpr std::size_t kMaxLines = 10;
    const auto errors = std::ranges::count_if(findings, &record::Finding::is_error);
    say("{}{}{}", check::count_text(errors, findings.size() - errors),
        findings.size() > kMaxLines ? fmt::format(", of which the first {} follow", kMaxLines) : "", advice);
    for (const record::Finding& finding : findings.first(std::min(findings.size(), kMaxLines)))
      say("  {}", check::one_line(finding, processes_ > 1));
  }

  void print_losses() const {
    if (untraced_ > 0) {
      say("{}: {} ran untraced. {}: {}",
          counts_.recorded == 0 ? "no launches were recorded" : "the log is incomplete",
          counted(untraced_, "process", "processes"), untraced_ == 1 ? "The cause" : "The first",
          total_.failure);
    }
    if (counts_.losses.has_gaps()) say_text(counts_.losses.describe());
  }

  const collect::TraceOptions& options_;
  std::string program_;
  std::atomic<std::uint64_t> processes_ = 0;
  std::atomic<bool> has_gap_ = false;

  std::mutex mutex_;  // For the rest.
  std::uint64_t untraced_ = 0;
  check::Digest digest_;
  collect::Outcome total_;
  collect::Counts& counts_ = total_.counts;
};

}  // namespace kspy::launcher
