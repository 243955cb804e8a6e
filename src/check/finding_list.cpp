#include "check/finding_list.h"

#include <fmt/format.h>

#include "base/text.h"
#include "log/content_store.h"

namespace kspy::check {
namespace {

constexpr std::size_t kMaxRelated = 32;
constexpr std::size_t kMaxCallColumns = 1000;
constexpr std::size_t kFramesShown = 6;

// Beyond these, a report lacks a kernel's constants, or has only the caller of a stack.
constexpr std::size_t kMaxKernelsKept = 10'000;
constexpr std::size_t kMaxStacksKept = 50'000;
constexpr std::size_t kMaxFramesKept = 100'000;

bool is_frame_of(const record::Frame& frame, std::string_view caller) {
  if (frame.line == 0) return !caller.empty() && frame.function.starts_with(caller);
  return caller == fmt::format("{}:{}", frame.file.substr(frame.file.rfind('/') + 1), frame.line);
}

// Two frames of module.py lie between any PyTorch module and the next, and the C library's are below main.
bool is_plumbing(const record::Frame& frame) {
  return frame.file.ends_with("/torch/nn/modules/module.py") || frame.path.ends_with("/libc.so.6") ||
         frame.function == "_start";
}

// Such as SqrtBackward0. Empty outside a backward pass, or without --ops.
std::string_view autograd_node_of(const record::KernelCall& launch) {
  std::string_view step;
  if (launch.op_parents) {
    for (const std::string& parent : *launch.op_parents) {
      if (record::is_autograd_step(parent)) step = parent;
    }
  }
  if (record::is_autograd_step(launch.op.value_or(""))) step = launch.op.value_or("");
  const std::size_t space = step.find(' ');
  return space == std::string_view::npos ? step : step.substr(space + 1);
}

}  // namespace

std::string describe_cap(std::string_view kind) {
  return fmt::format(
      "a process has more than {} different findings of the kind {}. The later ones are left out",
      kMaxFindingsOfKind, kind);
}

void FindingList::keep_definition(const record::Record& record) {
  if (const auto* stack = record.as<record::Stack>()) return keep_stack(*stack);
  const auto* kernel = record.as<record::Kernel>();
  if (kernel != nullptr && !kernel->constants.empty() && constants_.size() < kMaxKernelsKept)
    constants_.try_emplace(kernel->id, kernel->constants);
}

void FindingList::keep_stack(const record::Stack& stack) {
  if (stacks_.size() >= kMaxStacksKept || frames_.size() >= kMaxFramesKept) return;
  const auto [kept, is_new] = stacks_.try_emplace(stack.id);
  if (!is_new) return;
  for (const record::Frame& frame : stack.frames) {
    if (is_plumbing(frame)) continue;
    const auto& [function, file, path, line, offset] = frame;
    const std::string key = fmt::format("{} {} {} {} {}", line, offset, function, file, path);
    kept->second.push_back(&frames_.try_emplace(key, frame).first->second);
  }
}

void FindingList::add_frames(record::Named& named) const {
  const auto stack = named.stack_id && named.frames.empty() ? stacks_.find(*named.stack_id) : stacks_.end();
  if (stack == stacks_.end()) return;
  const std::vector<const record::Frame*>& frames = stack->second;
  auto frame =
      std::ranges::find_if(frames, [&](const auto* each) { return is_frame_of(*each, named.caller); });
  if (frame == frames.end()) frame = frames.begin();
  for (; frame != frames.end() && named.frames.size() < kFramesShown; ++frame)
    named.frames.push_back(**frame);
}

void FindingList::complete(record::Finding& finding) const {
  if (finding.related.size() > kMaxRelated) {
    finding.unlisted += finding.related.size() - kMaxRelated;
    finding.related.resize(kMaxRelated);
  }
  add_frames(finding);
  for (record::Related& related : finding.related) add_frames(related);
}

record::Named name_launch(const record::KernelCall& launch, std::span<const record::NamedValue> constants,
                          const LaunchText& launch_text) {
  record::Named named{.seq = launch.seq,
                      .label = std::string(launch.label),
                      .caller = std::string(launch.caller.value_or("")),
                      .layer = std::string(launch.layer.value_or("")),
                      .stack_id = launch.stack_id,
                      .stream = launch.stream,
                      .graph = launch.graph};
  if (launch_text) named.call = cut_to(launch_text(launch, constants), kMaxCallColumns);
  // Its line is that of the forward operator, so nothing else tells the two apart.
  if (const std::string_view node = autograd_node_of(launch); !node.empty()) {
    const bool has_comment = named.call.find("  // ") != std::string::npos;
    named.call += fmt::format("{}in the backward pass ({})", has_comment ? ", " : "  // ", node);
  }
  return named;
}

record::Named FindingList::name(const record::KernelCall& launch) {
  std::span<const record::NamedValue> constants;
  if (const auto kept = constants_.find(launch.kernel_id.value_or(0)); kept != constants_.end())
    constants = kept->second;
  return name_launch(launch, constants, launch_text_);
}

record::Finding* FindingList::revise(std::string_view key) {
  const auto found = index_by_key_.find(key);
  if (found == index_by_key_.end()) return nullptr;
  Entry& entry = entries_[found->second];
  ++entry.revision;
  return &entry.finding;
}

bool FindingList::recurs(std::string_view key) {
  record::Finding* finding = revise(key);
  if (finding != nullptr) finding->count = finding->times() + 1;
  return finding != nullptr;
}

void FindingList::report(std::string_view key, record::Finding finding) {
  constexpr std::size_t kFingerprintDigits = 16;
  if (recurs(key)) return;
  std::size_t& of_kind = count_by_kind_[finding.kind];
  if (of_kind == kMaxFindingsOfKind) {
    capped_kinds_[finding.kind] |= finding.is_error();
    return;
  }
  ++of_kind;
  // A check may know better when it happened.
  static_cast<record::Record&>(finding) = {.time_us = finding.time_us ? finding.time_us : time_us_};
  finding.id = entries_.size() + 1;
  finding.fingerprint = log::content_hash(std::as_bytes(std::span(key))).substr(0, kFingerprintDigits);
  complete(finding);
  index_by_key_.emplace(key, entries_.size());
  entries_.push_back({std::move(finding)});
}

bool FindingList::amend(std::string_view key, const std::function<void(record::Finding&)>& change) {
  record::Finding* finding = revise(key);
  if (finding == nullptr) return false;
  change(*finding);
  complete(*finding);
  return true;
}

void FindingList::await_call(std::string_view key) {
  const auto found = index_by_key_.find(key);
  if (found == index_by_key_.end()) return;
  if (const std::optional<std::uint64_t> seq = entries_[found->second].finding.seq)
    awaited_calls_.emplace(*seq, found->second);
}

void FindingList::add_call(const record::Launch& launch) {
  while (const auto awaited = awaited_calls_.extract(launch.seq.value())) {
    Entry& entry = entries_[awaited.mapped()];
    entry.finding.call = name(launch).call;
    ++entry.revision;
  }
}

void FindingList::relate(std::string_view key, record::Related consequence) {
  record::Finding* finding = revise(key);
  if (finding == nullptr) return;
  const auto traits = [](const record::Related& each) {
    return std::tie(each.role, each.label, each.caller, each.layer, each.stream);
  };
  if (const auto like = std::ranges::find(finding->related, traits(consequence), traits);
      like != finding->related.end()) {
    like->count = std::max<std::uint64_t>(like->count, 1) + 1;
  } else if (finding->related.size() < kMaxRelated) {
    add_frames(finding->related.emplace_back(std::move(consequence)));
  } else {
    ++finding->unlisted;
  }
}

}  // namespace kspy::check
