// The launches that --check-bounds saw writing outside their own tensors.
#include <fmt/ranges.h>

#include "base/text.h"
#include "check/checks.h"
#include "check/report.h"
#include "record/overrun.h"

namespace kspy::check {
namespace {

using record::Overrun, record::Victim;

constexpr std::string_view kStrayKind = "stray_write";

std::string byte_count_text(std::uint64_t count) { return counted(count, "byte", "bytes"); }

std::string victim_text(const Victim& victim, bool is_short = false) {
  if (!victim.buffer) return "free memory";
  if (!victim.unused.empty()) return fmt::format("the padding of buf{}", victim.buffer->id);
  const std::string size = victim.tensor || is_short ? "" : " of " + byte_count_text(victim.buffer->size);
  return tensor_text("", {victim.buffer->id}, victim.tensor.value_or(record::Tensor())) + size;
}

std::string stray_message(const Overrun& facts) {
  const auto in_use = std::ranges::find(facts.victims, "", &Victim::unused);
  const auto named = in_use != facts.victims.end() ? in_use : facts.victims.begin();
  return fmt::format("{} wrote {} {} {} of {}{}", facts.label.empty() ? "a launch" : facts.label,
                     facts.is_cut ? "at least" : "up to", byte_count_text(facts.distance),
                     facts.is_before ? "before the start" : "past the end",
                     tensor_text(facts.name, facts.buffer, facts.tensor.value_or(record::Tensor())),
                     named != facts.victims.end() ? ", into " + victim_text(*named) : "");
}

// "the first 512 bytes of buf4 float32[256]"
std::string damage_text(const Victim& victim) {
  const std::string bytes = byte_count_text(victim.size), name = victim_text(victim, true);
  if (!victim.buffer || !victim.unused.empty()) return fmt::format("{} of {}", bytes, name);
  const std::uint64_t offset = victim.buffer->offset;
  return offset == 0 ? fmt::format("the first {} of {}", bytes, name)
                     : fmt::format("bytes {} to {} of {}", offset, offset + victim.size - 1, name);
}

std::string changes_text(const Overrun& facts) {
  std::string text = "it changed " + byte_count_text(facts.changed_bytes);
  std::uint64_t listed = 0;
  for (const Victim& victim : facts.victims) {
    text += (listed == 0 ? ", within " : ", and ") + damage_text(victim);
    listed += victim.size;
  }
  if (listed > 0 && facts.gap + listed < facts.distance) text += ", and more";
  return facts.is_cut ? text + ". kspy looked no further" : text;
}

std::string owned_text(const Overrun& facts) {
  return fmt::format(
      "its own {} has {}{}", tensor_text(facts.name, facts.buffer, {}), byte_count_text(facts.size),
      facts.gap > 0 ? ", and the nearest change is " + byte_count_text(facts.gap) + " away" : "");
}

std::string_view doubt_text(std::string_view doubt) {
  if (doubt == Overrun::kView)
    return "That is in the same storage, so the kernel may take the view for the address of more";
  if (doubt == Overrun::kConst)
    return "The kernel has a const pointer there, and may have cast the const away";
  return "The program has set a __device__ variable, which may point there";
}

std::string_view stray_remedy(const Overrun& facts) {
  if (facts.is_before) return "Look for a negative index or offset";
  if (facts.gap > 0) return "Look for an index or a stride that is too large";
  return "Mask the stores of the last block, or compare the size that the kernel is given with the tensor's";
}

record::Finding stray_finding(const Overrun& facts) {
  record::Finding finding;
  static_cast<record::Named&>(finding) = facts;
  finding.time_us = facts.time_us;
  finding.kind = kStrayKind;
  finding.severity = facts.doubt.empty() ? record::Finding::kError : record::Finding::kAdvice;
  finding.message = stray_message(facts);
  finding.remedy = stray_remedy(facts);
  finding.count = facts.count > 1 ? facts.count : 0;
  finding.details = {changes_text(facts), owned_text(facts)};
  if (!facts.doubt.empty()) finding.details.emplace_back(doubt_text(facts.doubt));
  return finding;
}

class StrayWriteCheck final : public Check {
 public:
  using Check::Check;

  void take(const record::Record& record) override {
    const auto* facts = record.as<Overrun>();
    if (facts == nullptr) return;
    const std::string key = fmt::format("{} {} {}", kStrayKind, facts->label, facts->caller);
    record::Finding latest = stray_finding(*facts);
    const auto replace = [&](record::Finding& finding) {
      static_cast<record::Record&>(latest) = finding;
      latest.id = finding.id;
      latest.fingerprint = finding.fingerprint;
      finding = latest;
    };
    if (!reporter().amend(key, replace)) reporter().report(key, std::move(latest));
  }
};

}  // namespace

std::unique_ptr<Check> make_stray_write_check(Reporter& reporter) {
  return std::make_unique<StrayWriteCheck>(reporter);
}

}  // namespace kspy::check
