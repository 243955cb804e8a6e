// A launch, a copy or a graph's node that uses freed memory.
#include "check/checks.h"
#include "check/order/sites.h"

namespace kspy::check {
namespace {

constexpr std::string_view kStaleKind = "stale_pointer";

std::string_view stale_remedy(const record::Work& work) {
  if (!work.graph)
    return "Free it only after its last use, and keep no raw pointer for longer than its owner";
  return is_python_line(work.caller)
             ? "A graph holds only addresses. Keep a reference to that tensor for as long as the graph is "
               "replayed"
             : "A graph holds only addresses. Free that memory after the last replay, or update the node";
}

record::Finding stale_finding(const record::Work& work, const record::Use& use) {
  record::Finding finding;
  static_cast<record::Named&>(finding) = name_work(work);
  finding.kind = kStaleKind;
  finding.severity = use.doubt.empty() ? record::Finding::kError : record::Finding::kAdvice;
  if (!use.doubt.empty()) finding.details.push_back(doubt_of_use(use.doubt));
  finding.message = fmt::format("{} {} {}, which has been freed{}{}", subject_of(finding),
                                use.access == record::Use::kRead ? "reads"
                                : use.access.empty()             ? "is given"
                                                                 : "writes",
                                memory_text(use.buffer.value().id, use.name),
                                work.graph ? " since the graph captured it" : "",
                                use.reused_by ? ", and given to another owner" : "");
  finding.remedy = stale_remedy(work);
  const auto relate = [&](const std::optional<record::Site>& site, const char* role) {
    if (site && !site->caller.empty()) finding.related.push_back(related_site(*site, role));
  };
  relate(use.allocated_by, "allocated it");
  relate(use.freed_by, "freed it");
  relate(use.reused_by, "was given its memory");
  relate(work.replayed_by, "replayed the graph");
  return finding;
}

class StalePointerCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    const auto* work = record.as<record::Work>();
    if (work == nullptr) return;
    auto use = std::ranges::find_if(work->uses, is_surely_stale);
    if (use == work->uses.end()) use = std::ranges::find_if(work->uses, is_stale);
    if (use == work->uses.end()) return;
    // All the launches that one early free hits are one finding.
    const std::string key =
        fmt::format("{}{} {} {}", kStaleKind, use->doubt, use->allocated_by.value_or(record::Site()).caller,
                    place_of(use->freed_by.value_or(record::Site()).caller, work->label));
    if (!reporter().recurs(key)) {
      reporter().report(key, stale_finding(*work, *use));
      return reporter().await_call(key);
    }
    bool is_other = false;
    reporter().amend(key, [&](const record::Finding& first) {
      is_other = first.caller != work->caller || first.label != work->label;
    });
    if (is_other) reporter().relate(key, {name_work(*work), "uses it too"});
  }
};

}  // namespace

std::unique_ptr<Check> make_stale_pointer_check(Reporter& reporter) {
  return std::make_unique<StalePointerCheck>(reporter);
}

}  // namespace kspy::check
