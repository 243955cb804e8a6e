#include "analyze/diff/numbers/pairs.h"

#include <fmt/format.h>

#include <set>

#include "analyze/diff/align.h"

namespace kspy::analyze::numbers {
namespace {

using Outcome = Pair::Outcome;

constexpr std::size_t kNone = SIZE_MAX;
constexpr std::size_t kNearby = 32;  // In steps of the alignment.

void widen(decode::Array& array) {
  const decode::Scalar scalar = array.type.scalar;
  if (scalar.size == sizeof(double)) return;
  std::vector<double> wide(array.bytes.size() / scalar.size);
  for (std::size_t index = 0; index < wide.size(); ++index)
    wide[index] = decode::load_float(&array.bytes[index * scalar.size], scalar);
  const binary::Bytes bytes = std::as_bytes(std::span(wide));
  array.bytes.assign(bytes.begin(), bytes.end());
  array.type.scalar = {decode::Encoding::kFloat, sizeof(double)};
}

// Floats of any two formats can be compared.
std::string class_of(const Output& output, bool has_layer) {
  const decode::ElementType type = output.view.type;
  return fmt::format("{} {} {} {}", has_layer ? output.layer : "", output.is_backward, output.count(),
                     type.is_floating() ? (type.is_complex ? "complex" : "real") : type.name());
}

diff::Key key_of(const Output& output, bool is_across_fusion) {
  // A compiler may take the bias out of a GEMM.
  const bool is_any_gemm = is_across_fusion && output.is_gemm;
  const std::uint64_t digest =
      std::hash<std::string>()(class_of(output, true) + (is_any_gemm ? "" : output.op));
  return {digest, is_any_gemm ? digest : digest ^ output.form};
}

// One process's outputs, and what has become of each.
struct Ledger {
  struct Entry {
    std::size_t step = 0;          // Its place in the alignment.
    std::size_t partner = kNone;   // On the other side.
    std::size_t proposed = kNone;  // By the alignment.
    bool agrees = false;
    bool has_foreign_input = false;  // It comes from a tensor that the other build lacks.
    bool is_covered = false;         // It flows into an output that agrees.
    bool is_covered_in_layer = false;
    bool is_read_in_layer = false;
  };

  Ledger(Half of, bool is_across_fusion) : half(of), outputs(of.process.outputs), entries(outputs.size()) {
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      if (outputs[index].is_partial) continue;
      listed.push_back(index);
      keys.push_back(key_of(outputs[index], is_across_fusion));
    }
  }

  std::optional<decode::Array> load(std::size_t index, Stored Output::* moment) const {
    return half.side.load(half.process, outputs[index], outputs[index].*moment);
  }

  // Those without a partner, near that step, the last first.
  std::vector<std::size_t> loose_near(std::size_t step) const {
    const auto step_of = [this](std::size_t index) { return entries[index].step; };
    const auto first = std::ranges::lower_bound(listed, step - std::min(step, kNearby), {}, step_of);
    std::vector<std::size_t> found;
    for (auto each = std::ranges::upper_bound(listed, step + kNearby, {}, step_of); each != first;) {
      if (entries[*--each].partner == kNone) found.push_back(*each);
    }
    return found;
  }

  void follow_data() {
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      entries[index].has_foreign_input =
          std::ranges::any_of(outputs[index].sources, [this](std::size_t source) {
            const Entry& entry = entries[source];
            return !entry.agrees &&
                   (entry.has_foreign_input || (entry.partner == kNone && !outputs[source].is_partial));
          });
    }
    for (std::size_t index = outputs.size(); index-- > 0;) {
      const Entry& reader = entries[index];
      if (outputs[index].is_idle) continue;
      for (const std::size_t source : outputs[index].sources) {
        const bool is_in_layer = outputs[source].layer == outputs[index].layer;
        entries[source].is_covered |= reader.agrees || reader.is_covered;
        entries[source].is_covered_in_layer |= is_in_layer && (reader.agrees || reader.is_covered_in_layer);
        entries[source].is_read_in_layer |= is_in_layer;
      }
    }
  }

  // A compiler drops what nothing reads, such as the mean of a layer norm whose result has been checked.
  void cover_by_products() {
    std::set<std::uint64_t> checked;
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      if (entries[index].agrees || entries[index].is_covered) checked.insert(outputs[index].seq);
    }
    for (std::size_t index = 0; index < outputs.size(); ++index)
      entries[index].is_covered |= checked.contains(outputs[index].seq);
  }

  Half half;
  const std::vector<Output>& outputs;
  std::vector<Entry> entries;
  std::vector<std::size_t> listed;  // Those that take part in the alignment.
  std::vector<diff::Key> keys;
};

class Matcher {
 public:
  Matcher(Half a, Half b, decode::Tolerance tolerance)
      : is_across_fusion_(is_one_compiled(a, b)),
        a_(a, is_across_fusion_),
        b_(b, is_across_fusion_),
        tolerance_(tolerance) {}

  std::vector<Pair> run() {
    line_up();
    if (is_across_fusion_) join_inputs_of_layers();
    for (const std::size_t in_a : a_.listed) {
      if (const std::size_t in_b = a_.entries[in_a].proposed; in_b != kNone) join_if_agreeing(in_a, in_b);
    }
    // `x + eps` may agree with `x`, so what the alignment has left over chooses first.
    for (const bool takes_proposed : {false, true}) {
      for (const std::size_t in_a : a_.listed) look_for_counterpart(in_a, takes_proposed);
    }
    for (const std::size_t in_a : a_.listed) {
      const Ledger::Entry& entry = a_.entries[in_a];
      if (entry.partner == kNone && entry.proposed != kNone && b_.entries[entry.proposed].partner == kNone)
        join(in_a, entry.proposed);
    }
    a_.follow_data();
    b_.follow_data();
    if (is_across_fusion_) {
      a_.cover_by_products();
      b_.cover_by_products();
    } else {
      for (const std::size_t in_a : a_.listed | std::views::reverse) join_results_of_layer(in_a);
    }
    return conclude();
  }

 private:
  void line_up() {
    std::size_t next_a = 0, next_b = 0, place = 0;
    for (const diff::Step step : diff::align({a_.keys}, {b_.keys})) {
      const std::size_t in_a = step != diff::Step::kOnlyB ? a_.listed[next_a++] : kNone;
      const std::size_t in_b = step != diff::Step::kOnlyA ? b_.listed[next_b++] : kNone;
      if (in_a != kNone) a_.entries[in_a] = {.step = place, .proposed = in_b};
      if (in_b != kNone) b_.entries[in_b] = {.step = place, .proposed = in_a};
      if (step != diff::Step::kBoth)
        edits_.emplace_back(place, (in_a != kNone ? a_.outputs[in_a] : b_.outputs[in_b]).layer);
      ++place;
    }
  }

  void join_inputs_of_layers() {
    std::map<std::string, std::deque<std::size_t>> fed_by;
    for (const std::size_t in_b : b_.listed) {
      for (const std::string& feed : b_.outputs[in_b].feeds) fed_by[feed].push_back(in_b);
    }
    std::map<std::string, std::size_t> count_in_a;
    for (const std::size_t in_a : a_.listed) {
      for (const std::string& feed : a_.outputs[in_a].feeds) ++count_in_a[feed];
    }
    // The order tells which call is which only if both have all of them.
    std::erase_if(fed_by, [&](const auto& each) { return each.second.size() != count_in_a[each.first]; });
    for (const std::size_t in_a : a_.listed) {
      for (const std::string& feed : a_.outputs[in_a].feeds) {
        std::deque<std::size_t>& feeders = fed_by[feed];
        if (feeders.empty()) continue;
        if (a_.entries[in_a].partner == kNone && b_.entries[feeders.front()].partner == kNone &&
            class_of(a_.outputs[in_a], false) == class_of(b_.outputs[feeders.front()], false))
          join(in_a, feeders.front());
        feeders.pop_front();
      }
    }
    // Of the compiled code's other outputs, only the same product of the same layer is sure to mean the same.
    for (const std::size_t in_a : a_.listed) {
      const std::size_t in_b = a_.entries[in_a].proposed;
      if (in_b == kNone) continue;
      const Output &a = a_.outputs[in_a], &b = b_.outputs[in_b];
      const bool is_sure = (!a.is_compiled && !b.is_compiled) ||
                           (a.is_gemm && b.is_gemm && a.op == b.op && !a.layer.empty() && !a.is_backward);
      if (!is_sure || a_.entries[in_a].partner != kNone || b_.entries[in_b].partner != kNone)
        a_.entries[in_a].proposed = b_.entries[in_b].proposed = kNone;
    }
  }

  bool is_filtered() const { return a_.half.process.is_filtered || b_.half.process.is_filtered; }

  bool is_near_edit(std::size_t in_a) const {
    const std::size_t step = a_.entries[in_a].step;
    auto edit = std::ranges::lower_bound(edits_, step - std::min(step, kNearby), {}, &Edit::first);
    for (; edit != edits_.end() && edit->first <= step + kNearby; ++edit) {
      if (edit->second == a_.outputs[in_a].layer) return true;
    }
    return false;
  }

  // Gives B's elements A's values wherever neither launch changed them. Returns whether it could.
  bool hide_unchanged(std::size_t in_a, std::size_t in_b, const decode::Array& a, decode::Array& b) const {
    std::optional<decode::Array> a_before = a_.load(in_a, &Output::before);
    std::optional<decode::Array> b_before = b_.load(in_b, &Output::before);
    if (!a_before || !b_before) return false;
    for (decode::Array* before : {&*a_before, &*b_before}) {
      if (before->type != a.type) widen(*before);
    }
    const std::size_t size = a.type.size();
    for (std::size_t at = 0; at < a.bytes.size(); at += size) {
      if (std::memcmp(&a.bytes[at], &a_before->bytes[at], size) == 0 &&
          std::memcmp(&b.bytes[at], &b_before->bytes[at], size) == 0)
        std::memcpy(&b.bytes[at], &a.bytes[at], size);
    }
    return true;
  }

  // `is_all_written` leaves out no element.
  Pair judge(std::size_t in_a, std::size_t in_b, bool is_all_written) const {
    Pair pair{&a_.outputs[in_a], &b_.outputs[in_b], Outcome::kMissing};
    std::optional<decode::Array> a = a_.load(in_a, &Output::after), b = b_.load(in_b, &Output::after);
    if (!a || !b) {
      const Output& lacking = a ? *pair.b : *pair.a;
      pair.why_missing = lacking.after.empty() ? lacking.why_missing : "its .npy file is gone or damaged";
      return pair;
    }
    if (a->type != b->type) {
      widen(*a);
      widen(*b);
    }
    const bool is_typed = pair.a->is_typed && pair.b->is_typed;
    // An index that is nearly right is wrong.
    const auto tolerance = is_typed && a->type.is_floating() ? std::optional(tolerance_) : std::nullopt;
    const auto compare = [&] {
      pair.comparison = decode::compare(a->type, b->bytes, a->bytes, tolerance);
      pair.outcome = pair.comparison.differing == 0 ? Outcome::kAgrees
                     : is_typed                     ? Outcome::kParts
                                                    : Outcome::kUntyped;
    };
    compare();
    // An element that neither launch changed is garbage, or else an earlier launch has shown its difference.
    if (pair.outcome == Outcome::kAgrees || is_all_written || !hide_unchanged(in_a, in_b, *a, *b))
      return pair;
    compare();
    if (pair.outcome == Outcome::kAgrees && is_filtered()) pair.outcome = Outcome::kStale;
    return pair;
  }

  const Pair& judged(std::size_t in_a, std::size_t in_b) {
    const auto [entry, is_new] = judged_.try_emplace({in_a, in_b});
    if (is_new) entry->second = judge(in_a, in_b, false);
    return entry->second;
  }

  void join(std::size_t in_a, std::size_t in_b) {
    a_.entries[in_a].partner = in_b;
    b_.entries[in_b].partner = in_a;
    a_.entries[in_a].agrees = b_.entries[in_b].agrees =
        !are_idle(in_a, in_b) && judged(in_a, in_b).outcome == Outcome::kAgrees;
  }

  bool are_idle(std::size_t in_a, std::size_t in_b) const {
    return a_.outputs[in_a].is_idle && b_.outputs[in_b].is_idle;
  }

  // Where the builds do the same, there is no other choice.
  void join_if_agreeing(std::size_t in_a, std::size_t in_b) {
    if (are_idle(in_a, in_b) || !is_near_edit(in_a) || judged(in_a, in_b).outcome == Outcome::kAgrees)
      join(in_a, in_b);
  }

  std::vector<std::size_t> candidates_for(std::size_t in_a) const {
    if (a_.entries[in_a].partner != kNone || a_.outputs[in_a].is_idle) return {};
    std::vector<std::size_t> found = b_.loose_near(a_.entries[in_a].step);
    std::erase_if(found, [&, wanted = class_of(a_.outputs[in_a], !is_across_fusion_)](std::size_t in_b) {
      return b_.outputs[in_b].is_idle || class_of(b_.outputs[in_b], !is_across_fusion_) != wanted;
    });
    return found;
  }

  void look_for_counterpart(std::size_t in_a, bool takes_proposed) {
    for (const std::size_t in_b : candidates_for(in_a)) {
      const bool has_proposed = a_.entries[in_a].proposed != kNone || b_.entries[in_b].proposed != kNone;
      if (has_proposed == takes_proposed && judge(in_a, in_b, true).outcome == Outcome::kAgrees)
        return join(in_a, in_b);
    }
  }

  // What a layer returns has to agree, whichever operator made it.
  void join_results_of_layer(std::size_t in_a) {
    const auto is_result = [](const Ledger::Entry& entry) {
      return !entry.is_read_in_layer && !entry.is_covered;
    };
    if (!is_result(a_.entries[in_a])) return;
    for (const std::size_t in_b : candidates_for(in_a)) {
      if (is_result(b_.entries[in_b])) return join(in_a, in_b);
    }
  }

  std::vector<Pair> conclude() {
    std::vector<Pair> pairs;
    const auto add_lone = [&](const Ledger& side, std::size_t index, const Output* Pair::* member) {
      const Output& output = side.outputs[index];
      if (output.is_idle) return;
      Pair& pair = pairs.emplace_back(Pair{.why_missing = output.why_missing});
      pair.*member = &output;
      if (output.after.empty()) pair.outcome = Outcome::kMissing;
      if (side.entries[index].is_covered) pair.outcome = Outcome::kIntermediate;
    };
    for (const std::size_t in_a : a_.listed) {
      const Ledger::Entry& a = a_.entries[in_a];
      if (a.partner == kNone) add_lone(a_, in_a, &Pair::a);
      if (a.partner == kNone) continue;
      // In a loop, a launch may write what a launch that was filtered out had written.
      const bool is_idle = are_idle(in_a, a.partner);
      if (is_idle && !is_filtered()) continue;
      const Pair& as_judged = judged(in_a, a.partner);
      if (is_idle && as_judged.outcome != Outcome::kStale) continue;
      const Ledger::Entry& b = b_.entries[a.partner];
      Pair& pair = pairs.emplace_back(as_judged);
      // The same operator on other operands, as on a partial sum or on flipped rows.
      const bool has_other_operands =
          a.has_foreign_input || b.has_foreign_input || pair.a->form != pair.b->form;
      if (pair.outcome == Outcome::kParts && has_other_operands && is_near_edit(in_a) &&
          a.is_covered_in_layer && b.is_covered_in_layer)
        pair.outcome = Outcome::kIntermediate;
    }
    for (const std::size_t in_b : b_.listed) {
      if (b_.entries[in_b].partner == kNone) add_lone(b_, in_b, &Pair::b);
    }
    return pairs;
  }

  using Edit = std::pair<std::size_t, std::string_view>;  // A step that one side alone takes, and its layer.

  bool is_across_fusion_;
  Ledger a_, b_;
  decode::Tolerance tolerance_;
  std::vector<Edit> edits_;
  std::map<std::pair<std::size_t, std::size_t>, Pair> judged_;
};

}  // namespace

bool is_one_compiled(Half a, Half b) {
  return std::ranges::any_of(a.process.outputs, &Output::is_compiled) !=
         std::ranges::any_of(b.process.outputs, &Output::is_compiled);
}

std::vector<Pair> pair_outputs(Half a, Half b, decode::Tolerance tolerance) {
  return Matcher(a, b, tolerance).run();
}

}  // namespace kspy::analyze::numbers
