#include "watch/finite/sources.h"

#include <fmt/format.h>

#include "watch/part.h"

namespace kspy::watch {
namespace {

using record::Nonfinite;
using Words = std::initializer_list<std::string_view>;

// A program that removes its bad values does so within these. A GradScaler comes when the gradients are
// whole.
constexpr std::uint64_t kMostSpread = 100;
constexpr std::int64_t kLongestLifeUs = 3'000'000, kLongestScaledLifeUs = 300'000'000;
constexpr std::size_t kMostStories = 200, kMostCited = 16, kUsersNamed = 2;

constexpr std::string_view kScalerCheck = "aten::_amp_foreach_non_finite_check_and_unscale_";
constexpr std::string_view kScalerUpdate = "aten::_amp_update_scale_";

bool has_word(std::string_view text, Words words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return text.find(word) != text.npos; });
}

std::string_view op_of(const Launch& launch) {
  return launch.origin.op ? std::string_view(launch.origin.op->name) : std::string_view();
}

bool is_within(const Launch& launch, Words words) {
  const auto matches = [&](const std::string& name) { return has_word(name, words); };
  const collect::Operator* op = launch.origin.op.get();
  return op != nullptr && (matches(op->name) || (op->parents && std::ranges::any_of(*op->parents, matches)));
}

// Inductor and XLA name a kernel for the operations that it fuses.
bool fuses(const Launch& launch, Words words) {
  const std::string& name = launch.kernel->name.name;
  return (launch.origin.hlo || name.starts_with("triton_")) && has_word(name, words);
}

bool only_moves(const Launch& launch) {
  return has_word(op_of(launch), {"copy", "cat", "index", "gather", "scatter", "where", "fill", "select",
                                  "flip", "roll", "pad", "broadcast", "slice", "transpose"});
}

// Such a launch computes nothing, so it can only have stored a number that the program gave it.
bool stores_constant(const Launch& launch, const Verdict& verdict) {
  const std::string_view op = op_of(launch);
  if (op.starts_with("aten::"))
    return has_word(op, {"fill", "nan_to_num"}) || op == "aten::scatter" || op == "aten::scatter_";
  return !verdict.has_input && fuses(launch, {"full", "fill", "broadcast"});
}

// ATen gives the mean of no elements, or the log of a negative determinant, by filling in a NaN.
bool has_no_answer(const Launch& launch) {
  return is_within(launch, {"::mean", "::var", "::std", "median", "quantile", "::logdet", "::nll_loss"}) &&
         !is_within(launch, {"empty", "resize"});
}

// Beside its result, which is finite. They have infinities for padding and for rows that are all masked.
bool saves_log_sums(const Launch& launch, const Verdict& verdict) {
  return verdict.has_clean_output && has_word(op_of(launch), {"attention", "attn", "ctc_loss"}) &&
         !has_word(op_of(launch), {"backward"});
}

bool makes_mask(const Launch& launch, const Verdict& verdict) {
  if (saves_log_sums(launch, verdict)) return true;
  return verdict.wrote_only_negative && (is_within(launch, {"sumexp", "log_softmax"}) ||
                                         fuses(launch, {"fill", "full", "where", "select", "triu", "tril",
                                                        "sumexp", "softmax", "broadcast", "pad", "scatter"}));
}

// An autotuner is timing the launch, on inputs that may mean nothing.
bool is_trial(const Launch& launch) {
  const auto is_timing = [](const record::Frame& frame) {
    return frame.file.ends_with("_inductor/runtime/benchmarking.py") ||
           (frame.file.ends_with("/autotuner.py") && frame.function.ends_with("_bench"));
  };
  return is_tried_by_xla(launch) ||
         (launch.origin.stack && std::ranges::any_of(launch.origin.stack->frames, is_timing));
}

bool is_called_by_scaler(const Launch& launch) {
  const auto is_scaling = [](const record::Frame& frame) {
    return frame.file.ends_with("grad_scaler.py") && has_word(frame.function, {"scale"});
  };
  return launch.origin.stack && std::ranges::any_of(launch.origin.stack->frames, is_scaling);
}

bool is_in_framework(const Launch& launch) {
  return launch.origin.op ||
         std::ranges::any_of(launch.bindings, [](const Binding& each) { return each.buffer.is_tensor; });
}

const BadInput* likeliest_cause(const Verdict& verdict, Sort sort) {
  const auto rank = [](const BadInput& input) {
    const std::shared_ptr<Source> source = input.source();
    const bool is_harmless = source ? source->is_mask || source->is_weak : input.is_garbage;
    return std::tuple(!is_harmless, source != nullptr, input.doubt.empty(), input.is_exact);
  };
  const BadInput* likeliest = nullptr;
  for (const BadInput& input : verdict.bad_inputs) {
    if (input.sort == sort && (likeliest == nullptr || rank(input) > rank(*likeliest))) likeliest = &input;
  }
  return likeliest;
}

// Copying uninitialized memory or the host's data is no use of it yet.
bool is_only_moved(const BadInput* input) {
  return input != nullptr && !input->source() &&
         (input->is_garbage || !input->write.writer || !input->write.writer->launch);
}

std::string describe_writer(const Writer& writer) {
  return writer.launch ? fmt::format("launch {}, {}", writer.seq, writer.launch->kernel->name.label)
                       : fmt::format("{} before launch {}", writer.what, writer.seq);
}

}  // namespace

bool Sources::is_skipped(const Source& source) const {
  return source.scaler_checks && scaler_.checks > *source.scaler_checks;
}

bool Sources::is_reportable(const Source& source) const {
  return !source.is_mask && (source.sort == kNan || with_infinities_);
}

void Sources::follow_scaler(const Case& at) {
  // As in Megatron and DeepSpeed, a scale of 1 is the least that can help.
  constexpr std::uint64_t kLeastSkips = 4;
  const std::string_view op = op_of(*at.launch);
  if (op == kScalerCheck) {
    scaler_.is_in_use = true;
    ++scaler_.checks;
    const BadInput* input = at.inputs[kNan] != nullptr ? at.inputs[kNan] : at.inputs[kInfinity];
    const std::shared_ptr<Source> first = std::exchange(scaler_.first, nullptr);
    // An unchecked launch, such as a collective, may have broken the trail.
    if (input != nullptr && !std::exchange(scaler_.is_skipping, true))
      scaler_.cause = input->source() ? input->source() : first;
  } else if (op == kScalerUpdate) {
    scaler_.skips_in_row = std::exchange(scaler_.is_skipping, false) ? scaler_.skips_in_row + 1 : 0;
    if (scaler_.skips_in_row >= kLeastSkips && at.verdict.greatest_input <= 1 && scaler_.cause &&
        scaler_.cause->scaler_checks)
      tell(*scaler_.cause, Nonfinite::kScaleExhausted);
  } else if (scaler_.is_skipping && at.launch->origin.tensors && !at.launch->origin.tensors->layer.empty()) {
    scaler_.is_skipping = false;
  }
}

// The launch has read bad values. Either it passes them on, or they end here.
void Sources::end_ways(const Case& at) {
  const Verdict& verdict = at.verdict;
  const bool has_kept = !verdict.has_written() && (verdict.leaves[kNan] || verdict.leaves[kInfinity]);
  for (const BadInput& input : verdict.bad_inputs) {
    const std::shared_ptr<Source> source = input.source();
    if (!source || has_kept || !verdict.why_unchecked.empty()) continue;
    if (std::exchange(input.write.writer->is_awaiting_reader, false)) {
      const auto& [nans, infinities] = input.write.writer->sources;
      if (nans) --nans->unread;
      if (infinities && infinities != nans) --infinities->unread;
    }
    // Any arithmetic may swallow an overflow, and give a wrong result.
    const Words remedies = {"nan_to_num", "where", "select", "fill", "clamp", "index"};
    const bool is_meant = input.sort == kNan || source->is_negative || is_within(*at.launch, remedies) ||
                          fuses(*at.launch, remedies);
    const bool is_left =
        verdict.leaves[kNan] || (verdict.leaves[input.sort] && !saves_log_sums(*at.launch, verdict));
    if (!is_meant || !verdict.has_output || is_left || !input.is_exact) continue;
    if (source->unread == 0) source->earlier_spread = source->spread;
    source->was_removed = true;
    source->remover = at.launch;
  }
}

// The source of the launch's bad values of that sort, if it only passes them on.
std::shared_ptr<Source> Sources::inherit(const Case& at, Sort sort) const {
  if (sort == kInfinity && saves_log_sums(*at.launch, at.verdict)) return nullptr;
  if (at.inputs[sort] != nullptr) return at.inputs[sort]->source();
  if (sort == kInfinity || at.inputs[kInfinity] == nullptr) return nullptr;
  const std::shared_ptr<Source> source = at.inputs[kInfinity]->source();
  if (!source || source->is_mask) return nullptr;
  const bool is_error = source->story != nullptr || (source->is_waiting && !source->is_negative);
  return source->is_weak || is_skipped(*source) || (with_infinities_ && is_error) ? source : nullptr;
}

// Names what went into the source's launch.
void Sources::trace_back(Source& source, const Case& at) const {
  // The products of such numbers overflow, whatever the mask.
  constexpr double kLargeInput = 1e18;
  if (const BadInput* input = at.inputs[source.sort]; input != nullptr && input->write.writer) {
    const Writer& writer = *input->write.writer;
    const bool is_sure = writers_.is_sure(input->write);
    const std::string unchecked =
        writer.why_unchecked.empty() ? "" : ", which is unchecked because " + writer.why_unchecked;
    source.doubt += fmt::format("{}they {} from {}{}", source.doubt.empty() ? "" : ", and ",
                                is_sure ? "came" : "may have come", describe_writer(writer), unchecked);
    if (writer.launch)
      source.involved.push_back({is_sure ? "written by" : "perhaps written by", writer.launch});
  }
  const BadInput* infinity = source.sort == kNan ? at.inputs[kInfinity] : nullptr;
  if (infinity == nullptr || !infinity->write.writer) return;
  const std::shared_ptr<Source> earlier = infinity->source();
  const Writer& writer = *infinity->write.writer;
  const bool was_stored = earlier && earlier->cause == Nonfinite::kAsked && !earlier->is_negative;
  if (earlier ? earlier->is_mask && !was_stored : infinity->is_negative) {
    if (at.verdict.greatest_input > kLargeInput) return;
    source.involved.push_back(
        earlier ? Involved{std::string(Nonfinite::kMaskRole), earlier->launch}
                : Involved{fmt::format("{} {}", Nonfinite::kMaskRole, describe_writer(writer))});
  } else if (was_stored || (earlier && earlier->cause == Nonfinite::kMade)) {
    source.involved.push_back({std::string(Nonfinite::kInfinityRole), earlier->launch});
  } else if (earlier) {
    source.involved.push_back({"an infinity that went in was first seen in", earlier->launch});
  } else {
    source.involved.push_back({"an infinity that went in may have come from " + describe_writer(writer)});
  }
}

std::shared_ptr<Source> Sources::begin(const Case& at, Sort sort) {
  const Launch& launch = *at.launch;
  const Verdict& verdict = at.verdict;
  const BadInput* input = at.inputs[sort];
  const auto source =
      std::make_shared<Source>(Source{.launch = at.launch,
                                      .sort = sort,
                                      .cause = Nonfinite::kMade,
                                      .made = verdict.wrote[sort],
                                      .is_negative = sort == kInfinity && verdict.wrote_only_negative});
  const BadInput* any_input = input != nullptr ? input : at.inputs[kInfinity];
  if (any_input != nullptr && any_input->is_garbage && any_input->doubt.empty()) {
    source->cause = Nonfinite::kUninitialized;
  } else if (input != nullptr) {
    source->cause = input->doubt.empty() ? Nonfinite::kGiven : Nonfinite::kUnsure;
    source->doubt = input->doubt;
  } else if (stores_constant(launch, verdict) && (sort != kNan || !has_no_answer(launch))) {
    source->cause = Nonfinite::kAsked;
  } else if (!verdict.doubt.empty()) {
    source->cause = Nonfinite::kUnsure;
    source->doubt = verdict.doubt;
  }
  const bool is_asked = source->cause == Nonfinite::kAsked;
  source->is_weak = is_asked || verdict.is_crowded || (input != nullptr && input->is_garbage) ||
                    source->cause == Nonfinite::kUninitialized;
  source->is_computed_with = !is_asked;
  source->is_mask = sort == kInfinity &&
                    (is_asked || makes_mask(launch, verdict) || (input != nullptr && input->is_negative));
  trace_back(*source, at);

  // The scaler cannot help with an infinity that the forward pass made.
  const auto is_from = [&](bool is_scaled) {
    return std::ranges::any_of(verdict.bad_inputs, [&](const BadInput& each) {
      const std::shared_ptr<Source> earlier = each.source();
      return earlier && !earlier->is_mask && earlier->scaler_checks.has_value() == is_scaled;
    });
  };
  const bool is_backward = is_within(launch, {"autograd::engine::"}) || is_called_by_scaler(launch);
  if (scaler_.is_skipping) {
    source->scaler_checks = 0;
  } else if (scaler_.is_in_use && is_backward && (is_from(true) || !is_from(false))) {
    source->scaler_checks = scaler_.checks;
    if (!source->is_mask && (!scaler_.first || sort < scaler_.first->sort)) scaler_.first = source;
  }
  return source;
}

void Sources::pass_on(const std::shared_ptr<Source>& source, const Case& at, bool is_new) {
  const Launch& launch = *at.launch;
  if (!is_new) {
    if (++source->spread <= kUsersNamed)
      source->involved.push_back({std::string(Nonfinite::kSpreadRole), at.launch});
    source->last_user = at.launch;
    source->is_computed_with = source->is_computed_with || !at.is_mover;
  }
  if (!is_new && source->story != nullptr) {
    ++source->story->spread;
    source->story->last_user = at.launch;
  }
  if (at.is_trial || !is_reportable(*source)) return;
  if (at.verdict.wrote_weight && !at.is_mover) return tell(*source, Nonfinite::kWeights);
  if (source->story != nullptr || (!is_new && is_skipped(*source))) return;
  if (source->is_weak) {
    if (at.verdict.wrote_scalar && source->is_computed_with && !is_skipped(*source))
      tell(*source, Nonfinite::kScalar);
    return;
  }
  // What an operator keeps to itself counts only if it comes out.
  if (at.verdict.wrote_only_temporaries) return;
  if (is_new && cited_kernels_.size() < kMostCited &&
      cited_kernels_.insert(launch.kernel->definition.id).second)
    launch.observation->is_cited = true;
  if (!is_in_framework(launch) ||
      (!source->scaler_checks && source->spread - source->earlier_spread >= kMostSpread))
    return tell(*source, Nonfinite::kStayed);
  if (std::exchange(source->is_waiting, true)) return;
  source->since_us = launch.read_us;
  waiting_.push_back(source);
}

void Sources::set_fields(const Case& at, bool is_asked) const {
  const Verdict& verdict = at.verdict;
  const BadInput* input = at.inputs[kNan];
  const BadInput* infinity = with_infinities_ ? at.inputs[kInfinity] : nullptr;
  if (input == nullptr || (infinity != nullptr && infinity->doubt.empty() && !input->doubt.empty()))
    input = infinity;
  const bool is_sure = input != nullptr && input->doubt.empty();
  record::Observation& seen = *at.launch->observation;
  seen.wrote_nonfinite = verdict.wrote[kNan] + (with_infinities_ ? verdict.wrote[kInfinity] : 0);
  if (seen.wrote_nonfinite > 0 && (is_sure || (input == nullptr && verdict.doubt.empty())))
    seen.clean_inputs = !is_sure && !is_asked;
  // Uninitialized memory does no harm if the launch does not pass it on, and torch.where need not.
  if (input == nullptr || !input->write.writer ||
      (seen.wrote_nonfinite == 0 && !(is_sure && input->is_exact)))
    return;
  const Writer& writer = *input->write.writer;
  seen.input_writer = {std::string(writer.kind), writer.seq, !writers_.is_sure(input->write)};
}

std::shared_ptr<Writer> Sources::follow(const SharedLaunch& launch, const Verdict& verdict,
                                        const std::function<std::vector<record::Scan>()>& describe) {
  const bool has_news = verdict.has_written() || !verdict.bad_inputs.empty();
  const Case at{launch,
                verdict,
                {likeliest_cause(verdict, kNan), likeliest_cause(verdict, kInfinity)},
                has_news && (verdict.is_copy || only_moves(*launch)),
                has_news && is_trial(*launch)};
  scaler_.is_in_use = scaler_.is_in_use || is_called_by_scaler(*launch);
  follow_scaler(at);
  if (!has_news && verdict.why_unchecked.empty()) return nullptr;
  if (!at.is_trial) end_ways(at);

  auto writer = std::make_shared<Writer>(Writer{.kind = record::Launch::kType,
                                                .seq = launch->seq,
                                                .launch = launch,
                                                .why_unchecked = verdict.why_unchecked});
  bool is_asked = false;
  for (const Sort sort : kSorts) is_asked = find_source(*writer, at, sort, describe) || is_asked;
  if (launch->observation) set_fields(at, is_asked);
  return verdict.has_written() ? open_way(writer, at) : writer;
}

// Gives the writer the source of its values of that sort. Returns whether the program has just asked for
// them.
bool Sources::find_source(Writer& writer, const Case& at, Sort sort,
                          const std::function<std::vector<record::Scan>()>& describe) {
  std::shared_ptr<Source>& source = writer.sources[sort];
  if (at.verdict.wrote[sort] == 0) {
    // An unchecked launch may pass them on.
    if (!at.verdict.why_unchecked.empty() && at.inputs[sort] != nullptr) source = at.inputs[sort]->source();
    return false;
  }
  if (at.is_mover && is_only_moved(at.inputs[sort])) return false;
  source = inherit(at, sort);
  if (!source && sort == kInfinity && at.verdict.wrote[kNan] > 0) {
    source = writer.sources[kNan];
    return false;
  }
  const bool is_new = !source;
  if (is_new) source = begin(at, sort);
  const bool is_asked = is_new && source->cause == Nonfinite::kAsked;
  if (is_new && (is_reportable(*source) || source->scaler_checks)) source->scans = describe();
  if (is_reportable(*source) && !at.is_trial && source->spread < kMostSpread)
    at.launch->observation->scans = is_new ? source->scans : describe();
  if (sort == kNan || source != writer.sources[kNan]) pass_on(source, at, is_new);
  return is_asked;
}

// Returns the writer that is to be named for the launch's bad values.
std::shared_ptr<Writer> Sources::open_way(const std::shared_ptr<Writer>& writer, const Case& at) {
  if (!writer->has_source()) {
    const BadInput* moved = at.inputs[at.verdict.wrote[kNan] > 0 ? kNan : kInfinity];
    if (moved != nullptr && moved->write.writer) return moved->write.writer;
    writer->has_garbage = true;
  } else if (!at.is_trial && !at.verdict.wrote_only_temporaries) {
    const auto& [nans, infinities] = writer->sources;
    writer->is_awaiting_reader = true;
    if (nans) ++nans->unread;
    if (infinities && infinities != nans) ++infinities->unread;
  }
  return writer;
}

void Sources::on_host_read(const Writer& writer) {
  for (const std::shared_ptr<Source>& source : writer.sources) {
    if (source && is_reportable(*source) && source->is_computed_with && !source->scaler_checks)
      tell(*source, Nonfinite::kHost);
  }
}

void Sources::decide(std::int64_t read_us) {
  std::erase_if(waiting_, [&](const std::shared_ptr<Source>& source) {
    if (source->story != nullptr) return true;
    if (is_skipped(*source)) {
      tell(*source, Nonfinite::kSkipped);
    } else if (source->was_removed && source->unread == 0) {
      tell(*source, Nonfinite::kRemoved);
    } else if (read_us - source->since_us > (source->scaler_checks ? kLongestScaledLifeUs : kLongestLifeUs)) {
      tell(*source, source->scaler_checks ? Nonfinite::kUndecided : Nonfinite::kStayed);
    } else {
      return false;
    }
    source->is_waiting = false;
    return true;
  });
  // A loop must not fill the log.
  for (auto& [key, story] : stories_) {
    const record::Nonfinite& written = story.record;
    if (written.is_harmful() && story.count + story.spread >= 2 * (written.count + written.spread))
      write(story);
  }
}

void Sources::finish() {
  constexpr std::uint64_t kNotableSkips = 3;
  decide(INT64_MAX);
  if (scaler_.skips_in_row >= kNotableSkips && scaler_.cause && scaler_.cause->scaler_checks)
    tell(*scaler_.cause, Nonfinite::kUndecided);
  for (auto& [key, story] : stories_) {
    if (story.count != story.record.count || story.spread != story.record.spread) write(story);
  }
}

void Sources::tell(Source& source, std::string_view fate) {
  const bool was_advice =
      source.story != nullptr && source.cause == Nonfinite::kAsked && source.story->record.fate != fate;
  if (source.story != nullptr && !(was_advice && fate == Nonfinite::kWeights)) return;
  const Launch& launch = *source.launch;
  const collect::Stack* stack = launch.origin.stack.get();
  const std::string key = fmt::format("{} {} {} {} {} {}", fate, source.cause, op_of(launch),
                                      source.sort == kNan, launch.kernel->name.label,
                                      stack != nullptr && stack->definition ? stack->definition->caller : "");
  const bool is_harmful = Nonfinite::is_harmful(fate);
  if (!stories_.contains(key) && stories_.size() >= (is_harmful ? 2 : 1) * kMostStories) return;
  Story& story = stories_[key];
  story.spread += source.spread;
  if (source.last_user) story.last_user = source.last_user;
  if (is_harmful) source.story = &story;
  if (is_harmful && source.cause == Nonfinite::kMade) judge_.convict(launch);
  if (story.count++ > 0) return;

  story.time_us = launch.time_us;
  story.record = {{},
                  name_of(trace_, launch),
                  stories_.size(),
                  std::string(source.cause),
                  std::string(fate),
                  source.doubt,
                  source.sort == kInfinity,
                  source.made,
                  source.scans};
  std::vector<Involved> involved = source.involved;
  if (fate == Nonfinite::kRemoved) involved.push_back({"removed by", source.remover});
  story.record.related.reserve(involved.size());
  for (const auto& [role, other] : involved)
    story.record.related.push_back({other ? name_of(trace_, *other) : record::Named(), role});
  write(story);
}

void Sources::write(Story& story) {
  record::Nonfinite& facts = story.record;
  facts.count = story.count;
  facts.spread = story.spread;
  std::erase_if(facts.related, [](const record::Related& each) { return each.role == Nonfinite::kLastRole; });
  if (story.last_user && std::ranges::count(facts.related, story.last_user->seq, &record::Related::seq) == 0)
    facts.related.push_back({name_of(trace_, *story.last_user), std::string(Nonfinite::kLastRole)});
  trace_.log.add_fact(trace_.log.author().sign(facts, story.time_us), false);
}

}  // namespace kspy::watch
