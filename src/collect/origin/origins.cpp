#include "collect/origin/origins.h"

#include <fmt/format.h>

#include "binary/bytes.h"
#include "record/writer.h"
#include "wire/events.h"

namespace kspy::collect {
namespace {

// Past these the catalog starts again, so that its memory does not grow with the run.
constexpr std::size_t kMaxDefinitions = 100'000;
constexpr std::size_t kMaxUnwrittenBytes = 32'000'000;
constexpr std::size_t kMaxStacks = 10'000;

std::string_view take_text(std::string_view& texts) {
  const std::string_view text = texts.substr(0, texts.find('\0'));
  texts.remove_prefix(std::min(text.size() + 1, texts.size()));
  return text;
}

std::shared_ptr<const Operator> read_operator(std::string_view text, std::optional<wire::Bytes> words) {
  Operator op = Operator::innermost_of(split_at_nul(text));
  op.bytes = text.size() + (words ? words->size() : 0);
  if (words) {
    const auto shapes = std::make_shared<std::vector<std::vector<std::int64_t>>>();
    while (const auto rank = wire::take<std::int64_t>(*words)) {
      std::vector<std::int64_t>& shape = shapes->emplace_back();
      while (std::ssize(shape) < *rank && words->size() >= sizeof(std::int64_t))
        shape.push_back(wire::take<std::int64_t>(*words).value());
    }
    op.shapes = shapes;
  }
  return std::make_shared<Operator>(std::move(op));
}

}  // namespace

void StackCatalog::define(wire::Bytes bytes) {
  const wire::StackEvent event = wire::take<wire::StackEvent>(bytes).value();
  auto stack = std::make_shared<Stack>();
  stack->is_python = event.is_python != 0;
  stack->is_truncated = event.is_truncated != 0;
  while (stack->frames.size() < event.frame_count) {
    const auto header = wire::take<wire::FrameHeader>(bytes);
    if (!header || std::uint64_t{header->file_size} + header->function_size > bytes.size()) return;
    const std::string file(binary::as_text(bytes.first(header->file_size)));
    const std::string function(binary::as_text(bytes.subspan(header->file_size, header->function_size)));
    bytes = bytes.subspan(file.size() + function.size());
    stack->frames.push_back(stack->is_python ? record::Frame{.function = function,
                                                             .file = file,
                                                             .line = static_cast<std::int64_t>(header->place)}
                                             : record::Frame{.path = file, .offset = header->place});
  }
  if (event.starts_generation != 0 || stacks_.size() > kMaxStacks) {
    last_generation_ = std::exchange(stacks_, {});
    joined_.clear();
  }
  stacks_[event.key] = std::move(stack);
}

std::shared_ptr<Stack> StackCatalog::find(std::uint64_t key) const {
  for (const Stacks* stacks : {&stacks_, &last_generation_}) {
    if (const auto found = stacks->find(key); found != stacks->end()) return found->second;
  }
  return nullptr;
}

std::shared_ptr<Stack> StackCatalog::join(const std::shared_ptr<Stack>& inner,
                                          const std::shared_ptr<Stack>& outer) {
  if (!inner || !outer || !outer->is_python) return inner ? inner : outer;
  if (joined_.size() > kMaxStacks) joined_.clear();
  std::shared_ptr<Stack>& joined = joined_[{inner, outer}];
  if (!joined) {
    joined =
        std::make_shared<Stack>(Stack{true, inner->is_truncated || outer->is_truncated, inner->frames, {}});
    if (!inner->is_truncated)
      joined->frames.insert(joined->frames.end(), outer->frames.begin(), outer->frames.end());
  }
  return joined;
}

std::vector<record::Frame> StackCatalog::with_symbols(const std::vector<record::Frame>& frames) {
  std::vector<record::Frame> named;
  for (const record::Frame& frame : frames) {
    // A library can be unloaded, built again and loaded again.
    struct stat status{};
    const bool is_file = stat(frame.path.c_str(), &status) == 0 && S_ISREG(status.st_mode);
    Library& library = libraries_[frame.path];
    if (!library.symbols || library.file != wire::identity_of(status)) {
      library.file = wire::identity_of(status);
      library.symbols.emplace(is_file ? frame.path : "");
    }
    // A return address is past its call, which may have been the last of its line or its function.
    for (const auto& [function, file, line] : library.symbols->places_at(frame.offset - 1))
      named.push_back({function, file, frame.path, static_cast<std::int64_t>(line), frame.offset});
  }
  return named;
}

void StackCatalog::prepare_record(const Launch& launch, const Author& author) {
  Stack& stack = *launch.origin.stack;
  record::Stack record{.kind = stack.is_python ? "python" : "native",
                       .frames = stack.is_python ? stack.frames : with_symbols(stack.frames),
                       .truncated = stack.is_truncated};
  if (definitions_.size() > kMaxDefinitions || unwritten_bytes_ > kMaxUnwrittenBytes) {
    definitions_.clear();
    unwritten_bytes_ = 0;
  }
  const std::string json = record::json_of(record);
  std::shared_ptr<StackDefinition>& known = definitions_[std::hash<std::string>()(json)];
  if (!known) {
    known = std::make_shared<StackDefinition>();
    known->id = record.id = ++last_id_;
    known->caller = caller_of(record.frames, launch.kernel ? launch.kernel->name : binary::KernelName(),
                              process_.environment);
    unwritten_bytes_ += json.size() + record.frames.size() * sizeof(record::Frame);
    known->unwritten = author.share(std::move(record), launch.time_us);
  }
  stack.definition = known;
}

void OriginTable::apply(wire::Bytes bytes) {
  const wire::OriginEvent event = wire::take<wire::OriginEvent>(bytes).value();
  const wire::Bytes shapes = wire::take_part(bytes, event.shape_words * sizeof(std::int64_t));
  Thread& thread = threads_[event.tid];
  thread.runs_backward = event.occasion == wire::Occasion::kBackwardLaunch;
  thread.stack = stacks_.find(event.stack);
  thread.started_ranges = binary::as_text(wire::take_part(bytes, event.process_range_bytes));
  thread.pushed_ranges = binary::as_text(wire::take_part(bytes, event.thread_range_bytes));
  const std::string_view names = binary::as_text(wire::take_part(bytes, event.operator_bytes));
  thread.op = names.empty()
                  ? nullptr
                  : read_operator(names, event.has_shapes != 0 ? std::optional(shapes) : std::nullopt);
  thread.hlo = nullptr;
  has_seen_operators_ |= !names.empty();

  follow_backward(event, thread);
  if (event.occasion == wire::Occasion::kThreadEnds) threads_.erase(event.tid);
}

void OriginTable::apply_xla_scope(wire::Bytes bytes) {
  const auto event = wire::take<wire::XlaScopeEvent>(bytes).value();
  const auto found = threads_.find(event.tid);
  // A callback can run PyTorch within XLA, and then its operator is the innermost.
  if (found == threads_.end() || found->second.op || event.range_count > wire::kMaxRanges) return;
  Thread& thread = found->second;
  thread.hlo =
      xla_.operation_in(wire::take_part(bytes, event.range_count * sizeof(wire::XlaRange)), thread.stack);
  has_seen_operators_ |= thread.hlo != nullptr;
}

void OriginTable::apply_xla_node(const wire::XlaNodeEvent& event) {
  if (const auto thread = threads_.find(event.tid); thread != threads_.end())
    xla_.add_node(event.node, thread->second.hlo);
}

Origin OriginTable::with_hlo(Origin origin, const std::shared_ptr<const HloOperation>& of_node) {
  if (of_node && of_node->module == origin.hlo->module) origin.hlo = of_node;
  origin.op = origin.hlo->op;
  origin.stack = stacks_.join(origin.hlo->stack, origin.stack);
  if (options_.tensors) origin.tensors = std::make_shared<TensorScope>(TensorScope{origin.hlo->layer});
  return origin;
}

void OriginTable::take_replay(Origin& origin, const Origin& replay,
                              const std::shared_ptr<const HloOperation>& added_by) {
  origin.ranges = replay.ranges;
  if (!origin.stack) origin.stack = replay.stack;
  if (replay.hlo) origin = with_hlo(replay, origin.hlo ? origin.hlo : added_by);
}

void OriginTable::follow_backward(const wire::OriginEvent& event, const Thread& thread) {
  // A pass that throws is never seen to end.
  constexpr std::size_t kMaxNested = 16;
  if (event.occasion == wire::Occasion::kBackwardBegins) {
    std::vector<BackwardPass>& passes = passes_[event.tid];
    if (passes.size() == kMaxNested) passes.erase(passes.begin());
    passes.push_back({thread.stack, thread.pushed_ranges});
  } else if (const auto found = passes_.find(event.tid); found != passes_.end()) {
    if (event.occasion == wire::Occasion::kBackwardEnds) found->second.pop_back();
    if (event.occasion == wire::Occasion::kThreadEnds || found->second.empty()) passes_.erase(found);
  }
}

std::shared_ptr<const NvtxRanges> OriginTable::read_ranges(std::string_view text) {
  if (text.empty()) return nullptr;
  auto ranges = std::make_shared<NvtxRanges>(NvtxRanges{.bytes = text.size()});
  while (!text.empty()) {
    const std::string_view domain = take_text(text);
    const std::string_view name = take_text(text);
    const std::string& with_domain =
        ranges->names.emplace_back(domain.empty() ? std::string(name) : fmt::format("{}:{}", domain, name));
    for (const auto& query : options_.ranges) ranges->is_selected |= query.matches(name, with_domain);
    if (!options_.ranges.empty()) range_names_.add(with_domain);
  }
  return ranges;
}

// With several backward passes under way, there is no telling whose work a thread does.
const OriginTable::BackwardPass* OriginTable::pass_of(const Thread& thread) const {
  return thread.runs_backward && passes_.size() == 1 ? &passes_.begin()->second.back() : nullptr;
}

std::shared_ptr<Stack> OriginTable::stack_of(std::uint32_t tid, std::uint64_t key) {
  const auto thread = passes_.empty() ? threads_.end() : threads_.find(tid);
  const BackwardPass* pass = thread != threads_.end() ? pass_of(thread->second) : nullptr;
  return pass != nullptr ? stacks_.join(stacks_.find(key), pass->stack) : stacks_.find(key);
}

Origin OriginTable::look_up(std::uint32_t tid) {
  const auto found = threads_.find(tid);
  if (found == threads_.end()) return {};
  Thread& thread = found->second;
  const BackwardPass* pass = pass_of(thread);

  scratch_ = thread.started_ranges;
  if (pass != nullptr) scratch_ += pass->pushed_ranges;
  scratch_ += thread.pushed_ranges;
  if (scratch_ != thread.last_ranges) thread.ranges = read_ranges(thread.last_ranges = scratch_);
  return {pass != nullptr ? stacks_.join(thread.stack, pass->stack) : thread.stack, thread.ranges, thread.op,
          nullptr, thread.hlo};
}

}  // namespace kspy::collect
