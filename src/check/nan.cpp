// Where the NaNs of --check-finite and the infinities of --check-inf began.
#include <fmt/ranges.h>

#include "base/text.h"
#include "check/checks.h"
#include "check/report.h"
#include "record/nonfinite.h"

namespace kspy::check {
namespace {

using record::Nonfinite;

constexpr std::string_view kNanKind = "nan";

std::string nans_text(std::uint64_t count) { return counted(count, "NaN", "NaNs"); }
std::string infinities_text(std::uint64_t count) { return counted(count, "infinity", "infinities"); }

std::string scan_line(const record::Scan& scan) {
  std::vector<std::string> parts;
  if (scan.nans > 0) parts.push_back(nans_text(scan.nans));
  if (scan.infinities > 0)
    parts.push_back(infinities_text(scan.infinities) +
                    (scan.negative_infinities == scan.infinities ? " (-inf)" : ""));
  if (!scan.first_index.empty())
    parts.push_back(fmt::format("the first{} at [{}]", parts.size() > 1 ? " NaN" : "",
                                fmt::join(scan.first_index, ", ")));
  // What lies behind an output would widen its range.
  if (scan.min && scan.max && !(scan.is_output && scan.whole_range))
    parts.push_back(
        fmt::format("{}from {:.6g} to {:.6g}", parts.empty() ? "" : "the others ", *scan.min, *scan.max));
  return fmt::format(
      "{} {}{}: {}", scan.is_output ? "output" : "input", tensor_text(scan.name, scan.buffer, scan.tensor),
      scan.whole_range && !scan.is_output ? ", up to the end of its buffer" : "", fmt::join(parts, ", "));
}

bool has_role(const Nonfinite& facts, std::string_view role) {
  return std::ranges::any_of(facts.related,
                             [&](const record::Related& each) { return each.role.starts_with(role); });
}

bool had_infinity(const Nonfinite& facts) {
  return std::ranges::any_of(facts.scans,
                             [](const record::Scan& scan) { return !scan.is_output && scan.infinities > 0; });
}

// The product of two such numbers is too large for a float32.
bool had_huge_input(const Nonfinite& facts) {
  static constexpr double kHuge = 2e19;
  return std::ranges::any_of(facts.scans, [](const record::Scan& scan) {
    return !scan.is_output && !scan.whole_range && scan.tensor.dtype != "float64" && scan.max > kHuge;
  });
}

std::string nan_message(const Nonfinite& facts) {
  const std::string values = facts.of_infinities ? infinities_text(facts.made) : nans_text(facts.made);
  const std::string_view some = facts.of_infinities ? "infinities" : "NaNs";
  const std::string kernel = facts.label.empty() ? "a launch" : facts.label;
  if (facts.cause == Nonfinite::kGiven) {
    return fmt::format("{} went into {}, and no checked launch made them: {}", some, kernel,
                       facts.reason.empty() ? "kspy did not see what wrote that input" : facts.reason);
  }
  if (facts.cause == Nonfinite::kUnsure)
    return fmt::format("{} wrote {}, but may only have passed them on: {}", kernel, values, facts.reason);
  if (facts.cause == Nonfinite::kUninitialized) {
    return fmt::format("{} computed {} from memory that seems uninitialized{}{}", kernel, values,
                       facts.reason.empty() ? "" : ", though ", facts.reason);
  }
  if (facts.cause == Nonfinite::kAsked)
    return fmt::format("{} stored {} as the program asked, and the program went on to compute with that",
                       kernel, values);
  return fmt::format("{} made {} from inputs with {}", kernel, values,
                     had_infinity(facts) && !facts.of_infinities ? "infinities but no NaN" : "none");
}

std::string_view fate_text(std::string_view fate) {
  if (fate == Nonfinite::kHost) return "They reached the host";
  if (fate == Nonfinite::kWeights) return "They reached the model's weights or buffers";
  if (fate == Nonfinite::kScalar) return "They reached a scalar, such as a loss";
  if (fate == Nonfinite::kScaleExhausted)
    return "GradScaler skips every step, and its scale is down to 1, so this is no overflow that it can "
           "handle";
  if (fate == Nonfinite::kUndecided)
    return "GradScaler may handle this, but no step had succeeded since when the trace ended";
  return "";
}

std::string nan_remedy(const Nonfinite& facts) {
  if (facts.cause == Nonfinite::kGiven) return "Check that input where it is loaded or written";
  if (facts.cause == Nonfinite::kUnsure)
    return "kspy run --stats --seq shows what this launch read. A layout gives its pointers their types and "
           "lengths";
  if (facts.cause == Nonfinite::kUninitialized)
    return "Write all of that input first, or allocate it with torch.zeros";
  if (facts.cause == Nonfinite::kAsked) return "Remove them before the arithmetic, as with torch.nan_to_num";
  const std::string to_infinity = "a division by 0, a log of 0, or numbers too large for the type";
  if (facts.of_infinities) return "Look in the inputs' ranges for " + to_infinity;
  if (facts.label.starts_with("fill<"))
    return "The operator has no answer for its input, as for the mean of no elements or the log of a "
           "negative determinant";
  if (has_role(facts, Nonfinite::kInfinityRole))
    return "Start with the launch that made the infinity, and look for " + to_infinity;
  if (has_role(facts, Nonfinite::kMaskRole))
    return "If the mask is the cause, a whole row is masked, or its -inf is multiplied by 0";
  if (had_infinity(facts)) return "An infinity went in: kspy run --check-inf says where it began";
  if (facts.call.find("Infinity") != std::string::npos)
    return "One of its scalars is infinite, and 0 x inf is a NaN. For a mask, use masked_fill or torch.where";
  if (had_huge_input(facts)) return "An input is so large that its products overflow. Look for where it grew";
  return "Look in the inputs' ranges for a log or a root of a negative number, 0 / 0, or an overflow inside "
         "the kernel";
}

bool is_advice(const Nonfinite& facts) {
  return facts.fate == Nonfinite::kUndecided ||
         (facts.cause == Nonfinite::kAsked && facts.fate != Nonfinite::kWeights);
}

record::Finding finding_of(const Nonfinite& facts) {
  record::Finding finding;
  finding.time_us = facts.time_us;
  finding.kind = kNanKind;
  finding.severity = is_advice(facts) ? record::Finding::kAdvice : record::Finding::kError;
  finding.message = nan_message(facts);
  finding.remedy = nan_remedy(facts);
  // A launch that was given them is not to blame.
  if (facts.cause == Nonfinite::kGiven) {
    finding.related.push_back({facts, "first used by"});
  } else {
    static_cast<record::Named&>(finding) = facts;
  }
  finding.related.insert(finding.related.end(), facts.related.begin(), facts.related.end());
  std::ranges::transform(facts.scans, std::back_inserter(finding.details), scan_line);
  if (const std::string_view fate = fate_text(facts.fate); !fate.empty()) finding.details.emplace_back(fate);
  return finding;
}

class NanCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    if (const auto* launch = record.as<record::Launch>()) {
      if (!has_facts_ && (launch->wrote_nonfinite > 0 || launch->input_writer)) take_alone(*launch);
    } else if (const auto* facts = record.as<Nonfinite>()) {
      has_facts_ = true;
      if (facts->is_harmful()) take_facts(*facts);
    } else if (const auto* process = record.as<record::Process>()) {
      has_facts_ = !process->checks.empty();
    }
  }

 private:
  struct Totals {
    std::uint64_t count = 0, spread = 0;
  };

  void take_facts(const Nonfinite& facts) {
    constexpr std::size_t kMostRecords = 1000;
    constexpr std::string_view kSpreadText = "They spread to ";
    const std::string key = fmt::format("{} {} {} {} {} {}", kNanKind, facts.cause, facts.of_infinities,
                                        is_advice(facts), facts.label, facts.caller);
    if (totals_.size() >= kMostRecords) return;
    totals_[key][facts.id] = {facts.count, facts.spread};
    Totals all;
    for (const auto& [id, totals] : totals_[key])
      all = {all.count + totals.count, all.spread + totals.spread};
    const auto update = [&](record::Finding& finding) {
      finding.count = all.count > 1 ? all.count : 0;
      std::erase_if(finding.details, [&](const std::string& line) { return line.starts_with(kSpreadText); });
      if (all.spread > 0)
        finding.details.push_back(std::string(kSpreadText) +
                                  counted(all.spread, "more launch", "more launches"));
      const auto last = std::ranges::find(facts.related, Nonfinite::kLastRole, &record::Related::role);
      if (last == facts.related.end()) return;
      std::erase_if(finding.related, [&](const record::Related& each) { return each.role == last->role; });
      finding.related.push_back(*last);
    };
    if (reporter().amend(key, update)) return;
    record::Finding finding = finding_of(facts);
    update(finding);
    reporter().report(key, std::move(finding));
  }

  // A log of kspy 0.1 has only the fields of its launches.
  void take_alone(const record::Launch& launch) {
    const bool is_source = launch.clean_inputs.value_or(false);
    if (!is_source && !latest_key_.empty()) {
      if (launch.wrote_nonfinite > 0)
        reporter().relate(latest_key_, {reporter().name(launch), std::string(Nonfinite::kSpreadRole)});
      return;
    }
    if (launch.wrote_nonfinite == 0) return;
    latest_key_ = fmt::format("{} {} {}", kNanKind, launch.label, launch.caller.value_or(""));
    if (reporter().recurs(latest_key_)) return;
    std::string how = is_source ? " from inputs with none" : ", but may only have passed them on";
    if (const auto& writer = launch.input_writer) {
      how += fmt::format(": they {} from {}launch {}", writer->inferred ? "may have come" : "came",
                         writer->kind == record::Launch::kType ? "" : "a " + writer->kind + " before ",
                         writer->seq);
    }
    record::Finding finding;
    static_cast<record::Named&>(finding) = reporter().name(launch);
    finding.kind = kNanKind;
    finding.severity = record::Finding::kError;
    finding.message =
        fmt::format("{} wrote {}{}", launch.label,
                    counted(launch.wrote_nonfinite, "NaN or infinity", "NaNs or infinities"), how);
    finding.remedy = "Run it again under kspy run --check-finite, to see each input's range";
    reporter().report(latest_key_, std::move(finding));
  }

  bool has_facts_ = false;  // The log has `nonfinite` records for whatever matters.
  std::map<std::string, std::map<std::uint64_t, Totals>>
      totals_;  // By the finding's key and the record's id.
  std::string latest_key_;
};

}  // namespace

std::unique_ptr<Check> make_nan_check(Reporter& reporter) { return std::make_unique<NanCheck>(reporter); }

}  // namespace kspy::check
