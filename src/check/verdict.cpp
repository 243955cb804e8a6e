#include "check/verdict.h"

#include <fmt/ranges.h>

#include <ranges>

#include "check/digest.h"
#include "check/logged_process.h"
#include "check/report.h"
#include "check/statuses.h"
#include "log/line_reader.h"
#include "record/writer.h"

namespace kspy::check {
namespace {

// A kind of bug that only an option finds, and the options that do. The first is the one to suggest.
struct OptionalCheck {
  std::string_view bugs;
  std::array<std::string_view, 2> options;
};

constexpr std::string_view kHangs = "hangs";
constexpr auto kOptionalChecks =
    std::to_array<OptionalCheck>({{"which launch faults", {kLocateOption, kSyncOption}},
                                  {kHangs, {kLocateOption, kLocateOption}},
                                  {"NaNs", {kFiniteOption, kInfinityOption}},
                                  {"races, stale pointers and idle time", {kCheckOption, kCheckOption}},
                                  {"stray writes", {kBoundsOption, kBoundsOption}}});

constexpr std::size_t kMaxListedReasons = 20;

std::string process_count(std::uint64_t count) { return counted(count, "process", "processes"); }

void add_coverage(record::Coverage& total, const record::Coverage& part) {
  total.option = part.option;
  total.checked += part.checked;
  for (const record::Unchecked& unchecked : part.unchecked) {
    const auto same = std::ranges::find(total.unchecked, unchecked.reason, &record::Unchecked::reason);
    same != total.unchecked.end() ? void(same->count += unchecked.count)
                                  : total.unchecked.push_back(unchecked);
  }
}

class LogSurvey {
 public:
  Digest digest;
  std::vector<std::string> checked, unchecked;
  std::vector<std::string> doubts;  // Any of these keeps the runs from being called fine.

  LogSurvey(const std::vector<std::string>& paths, const LaunchText& launch_text)
      : launch_text_([this, &launch_text](const record::KernelCall& launch,
                                          std::span<const record::NamedValue> constants) {
          return launch_text(&launch == shortened_ ? with_arguments() : launch, constants);
        }) {
    const Progress progress = log::begin_reading(paths);
    for (const std::string& path : paths) read(path);
    for (auto& [id, process] : processes_) add_process(process);
    describe_options();
    describe_holes();
  }

 private:
  // How many, and the first.
  struct Cases {
    std::uint64_t count = 0;
    std::string first;

    void add(std::string_view name, std::uint64_t more = 1) {
      if (count == 0) first = name;
      count += more;
    }

    std::string as_processes() const {
      return count == 1 ? first : fmt::format("{}, such as {}", process_count(count), first);
    }
  };

  LoggedProcess& process_of(const record::Record& record) {
    // jq may have dropped the id.
    const std::string name = record.process.empty() ? record::name_of_process(record) : "";
    const std::string_view id = record.process.empty() ? name : record.process;
    if (const auto found = processes_.find(id); found != processes_.end()) return found->second;
    return processes_.try_emplace(std::string(id), record, launch_text_).first->second;
  }

  // The launch at hand, read again in full.
  const record::Launch& with_arguments() {
    whole_ = {};
    parser_.read(reader_.value().json(), whole_);
    return whole_;
  }

  void read(const std::string& path) {
    const std::string name = path == "-" ? "stdin" : path;
    const record::Reader& reader = reader_.emplace(path, record::Reader::Options{.skips_arguments = true});
    while (const record::Record* record = reader_->next()) {
      LoggedProcess& process = process_of(*record);
      const record::Launch* launch = shortened_ = record->as<record::Launch>();
      process.take(launch != nullptr && process.wants_arguments(*launch) ? with_arguments() : *record);
      if (launch != nullptr) {
        if (launch->has_failed() || !launch->fault.empty()) note_failure(*launch);
      } else if (const auto* spot = record->as<record::BlindSpot>();
                 spot != nullptr && blind_spots_.size() < kMaxListedReasons) {
        blind_spots_.insert(spot->message);
      }
    }
    const record::LogHealth& health = reader.health();
    if (health.records > 0 && !health.is_kspys) throw std::runtime_error(name + " is not a log of kspy's");
    if (health.records == 0) empty_.add(name);
    if (health.is_cut || health.is_damaged()) broken_.add(name);
    if (health.ended_early || health.lost > 0) with_gaps_.add(name);
    lost_ += health.lost;
  }

  void note_failure(const record::Launch& launch) {
    const bool has_faulted = !launch.fault.empty() || is_fault_status(launch.status);
    has_faulted_ |= has_faulted;
    if (!has_faulted && launch.status != "unfinished" && !is_refusal_status(launch.status))
      failed_.add(launch.status);
  }

  void add_process(LoggedProcess& process) {
    const std::vector<record::Finding> findings = process.finish();
    for (const record::Finding& finding : findings) digest.add(finding);
    const LoggedProcess::Facts& facts = process.facts();
    // Before its end, only a dump writes a process's coverage.
    if (facts.has_begun && !facts.has_ended)
      (facts.coverage.empty() ? unended_ : dumped_).add(process.name());
    if (facts.findings > findings.size()) lacking_findings_ += facts.findings - findings.size();
    has_left_out_error_ |= facts.has_left_out_error;
    caps_.insert(facts.caps.begin(), facts.caps.end());
    // A launcher's or a data loader's process says nothing of the run.
    if (facts.launches == 0 && facts.has_ended) return;
    ++working_;
    launches_ += facts.launches;
    if (facts.options.empty()) without_options_.add(process.name());
    for (const auto& [option, coverage] : facts.coverage) add_coverage(coverage_[option], coverage);
    for (const std::string& option : facts.options) {
      if (!facts.coverage.contains(option)) without_coverage_[option].add(process.name());
    }
    for (const auto& [bugs, options] : kOptionalChecks) {
      // --sync finds only some.
      if (bugs == kHangs && std::ranges::count(findings, "hang", &record::Finding::kind) > 0) continue;
      if (std::ranges::find_first_of(facts.options, options) == facts.options.end()) ++not_looking_[bugs];
    }
  }

  void describe_options() {
    if (launches_ > 0)
      checked.push_back(fmt::format("{} of {}, for refused launches",
                                    counted(launches_, "launch", "launches"), process_count(working_)));
    std::uint64_t total = 0;
    for (const auto& [option, coverage] : coverage_) {
      checked.push_back(describe_coverage(coverage, false));
      total += coverage.checked;
    }
    describe_missing_options();
    for (const auto& [option, cases] : without_coverage_) {
      unchecked.push_back(
          fmt::format("the log does not say how much {} checked in {}", option, cases.as_processes()));
    }
    if (without_options_.count > 0) {
      doubts.push_back(without_options_.count == working_
                           ? "the run had no checking option"
                           : without_options_.first + " had no checking option");
    } else if (total == 0 && coverage_.empty() && !without_coverage_.empty()) {
      doubts.emplace_back("the log does not say what its options checked");
    } else if (total == 0) {
      doubts.push_back(fmt::format("no launch could be checked{}{}", coverage_.empty() ? "" : " with ",
                                   fmt::join(std::views::keys(coverage_), " or ")));
    }
  }

  // Neighbours that have one remedy share a line.
  void describe_missing_options() {
    std::string last_remedy;
    for (const auto& [bugs, options] : kOptionalChecks) {
      const std::uint64_t count = not_looking_[bugs];
      if (count == 0) continue;
      const std::string remedy = fmt::format(
          "{}. Use kspy run {}", count < working_ ? " in " + process_count(count) : "", options[0]);
      if (std::exchange(last_remedy, remedy) == remedy) {
        unchecked.back().insert(unchecked.back().size() - remedy.size(), fmt::format(" or {}", bugs));
      } else {
        unchecked.push_back(std::string(bugs) + remedy);
      }
    }
  }

  void add_hole(std::string what, std::string doubt) {
    unchecked.push_back(std::move(what));
    doubts.push_back(std::move(doubt));
  }

  void describe_holes() {
    const auto logs = [](const Cases& cases) {
      return cases.count == 1 ? cases.first : fmt::format("{} and {} more", cases.first, cases.count - 1);
    };
    if (with_gaps_.count > 0) {
      add_hole(fmt::format("{} missing from {}. If that is for its size, use --last or a larger --max-size",
                           lost_ > 0 ? counted(lost_, "launch is", "launches are") : "records are",
                           logs(with_gaps_)),
               "a log has a gap");
    }
    if (broken_.count > 0) add_hole("what is cut off or damaged in " + logs(broken_), "a log is not whole");
    if (empty_.count > 0) add_hole("there is no record in " + logs(empty_), "a log is empty");
    if (unended_.count > 0) {
      unchecked.push_back(
          fmt::format("the end of {}. If it still runs, kspy ctl PID dump writes what is held back",
                      unended_.as_processes()));
    }
    if (dumped_.count > 0) unchecked.push_back("what came after the last dump of " + dumped_.as_processes());
    if (unended_.count + dumped_.count > 0) doubts.emplace_back("a process has no end");
    if (lacking_findings_ > 0) {
      add_hole(fmt::format("the log has lost {} that the run made",
                           counted(lacking_findings_, "finding", "findings")),
               "findings are missing");
    }
    if (has_left_out_error_) doubts.emplace_back("findings were left out");
    if (has_faulted_) doubts.emplace_back("the GPU has faulted");
    if (failed_.count > 0)
      unchecked.push_back(fmt::format("{} not run, the first for {}",
                                      counted(failed_.count, "launch did", "launches did"), failed_.first));
    for (const std::string& message : blind_spots_) unchecked.push_back("a blind spot: " + message);
    unchecked.insert(unchecked.end(), caps_.begin(), caps_.end());
    if (digest.left_out() > 0) {
      unchecked.push_back(fmt::format("only {} findings of a kind are shown, and {} more are left out",
                                      Digest::kMaxOfKind, digest.left_out()));
    }
  }

  const LaunchText launch_text_;
  std::optional<record::Reader> reader_;
  const record::Launch* shortened_ = nullptr;  // The record at hand, if it is a launch.
  record::Parser parser_;
  record::Launch whole_;
  std::map<std::string, LoggedProcess, std::less<>> processes_;
  std::uint64_t working_ = 0, launches_ = 0, lost_ = 0, lacking_findings_ = 0;
  Cases empty_, broken_, with_gaps_, unended_, dumped_, without_options_, failed_;
  std::map<std::string, Cases> without_coverage_;
  std::map<std::string, record::Coverage> coverage_;
  std::map<std::string_view, std::uint64_t> not_looking_;  // How many processes, by the kind of bug.
  std::set<std::string> blind_spots_, caps_;
  bool has_faulted_ = false, has_left_out_error_ = false;
};

}  // namespace

Answer print_verdict(const std::vector<std::string>& paths, bool as_json, const LaunchText& launch_text) {
  const LogSurvey survey(paths, launch_text);
  const std::vector<record::Finding> findings = survey.digest.in_order();
  for (const record::Finding& finding : findings)
    write_out(as_json ? record::line_of(finding)
                      : fmt::format("{}\n\n", fmt::join(report_lines(finding), "\n")));
  flush_out();

  const auto tell = [&](const std::string& line) {
    as_json ? say_text(line) : write_out(printable(line) + '\n');
  };
  for (const std::string& line : survey.checked) tell("Checked: " + line);
  for (const std::string& line : survey.unchecked) tell("Not checked: " + line);
  const auto errors = std::ranges::count_if(findings, &record::Finding::is_error);
  const std::string counts = count_text(errors, findings.size() - errors);
  if (errors > 0) {
    tell(counts);
    return Answer::kWrong;
  }
  const std::string found = findings.empty() ? "No findings" : "No errors, and " + counts;
  if (survey.doubts.empty()) {
    tell(found);
    return Answer::kFine;
  }
  tell(fmt::format("{}, but kspy cannot tell that all is well: {}", found, fmt::join(survey.doubts, "; ")));
  return Answer::kCannotTell;
}

}  // namespace kspy::check
