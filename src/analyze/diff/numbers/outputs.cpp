#include "analyze/diff/numbers/outputs.h"

#include <fmt/ranges.h>

#include <set>

#include "analyze/tensor_text.h"
#include "record/reader.h"

namespace kspy::analyze::numbers {
namespace {

namespace fs = std::filesystem;
using record::Argument;
using record::View;

constexpr std::uint64_t kMaxTensorBytes = std::uint64_t{4} << 30;
constexpr const char* kNoValues = "the run had neither --values nor --capture";

// One pointer of a launch, or one operand of its GEMM.
struct Use {
  Output output;  // What it would be as one.
  std::uint64_t address = 0;
  record::Buffer buffer;
  std::string access;
  bool is_workspace = false;

  // A pool's tensors share one buffer.
  std::pair<std::uint64_t, std::uint64_t> place() const {
    return {buffer.id, buffer.kind == record::Buffer::kTensor ? 0 : buffer.offset};
  }
  ByteRange buffer_range() const { return {address - buffer.offset, buffer.size}; }
  ByteRange span() const { return {address, output.view.span_bytes()}; }
  bool may_write() const { return access != Argument::kRead && !is_workspace; }
};

struct Call {
  Output site;
  std::uint32_t tid = 0;
  std::string whole;  // Is the same for the kernels of one operator or GEMM. Empty if it has none.
  std::vector<Use> uses;
  std::string why_blind;  // If what it wrote is not known.
  std::vector<ByteRange> other_buffers;
  bool follows_trial = false;  // That may have written its results already.
};

std::string_view kind_of(const record::Buffer& buffer) {
  return buffer.kind == record::Buffer::kTensor ? record::Buffer::kTensor : record::Buffer::kAllocation;
}

// Without a shape, a tensor runs to the end of its buffer.
Use use_of(const Call& call, std::string argument, std::uint64_t address, const record::Buffer& buffer,
           const record::Tensor& tensor) {
  Use use{call.site, address, buffer};
  use.buffer.kind = kind_of(buffer);  // The reader reuses its text.
  Output& output = use.output;
  const std::uint64_t room = buffer.size - std::min(buffer.size, buffer.offset);
  const std::optional<decode::ElementType> type = record::element_type_named(tensor.dtype);
  output.argument = std::move(argument);
  output.tensor = tensor;
  output.view = View::of(tensor, room).value_or(View::flat(type.value_or(decode::ElementType()), room));
  // A kernel can take any tensor as bytes, or as unsigned words.
  output.is_typed = type && !(tensor.inferred && tensor.dtype.starts_with("uint"));
  output.why_missing = kNoValues;
  return use;
}

// The files of --values hold the elements in a row.
void take_files(Output& output, const std::string& dtype, const std::vector<std::uint64_t>& shape,
                const record::Statistics& after) {
  output.after.file = after.file;
  if (!after.skipped.empty()) output.why_missing = after.skipped;
  if (after.file.empty()) return;
  const std::optional<decode::ElementType> type = record::element_type_named(dtype);
  output.is_typed = type && (output.is_typed || !dtype.starts_with("uint"));
  output.view = {type.value_or(decode::ElementType()), shape, std::vector<std::uint64_t>(shape.size())};
  output.tensor.dtype = dtype;
}

void take_data(Output& output, const record::Data& data) {
  if (!data.skipped.empty()) output.why_missing = data.skipped;
  if (data.after && data.shape) take_files(output, data.dtype, *data.shape, *data.after);
  if (data.before) output.before.file = data.before->file;
  output.is_idle = data.changed == false;
}

void add_pointers(const record::Launch& launch, const std::vector<Argument>& entries, const std::string& path,
                  Call& call) {
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const Argument& entry = entries[index];
    const std::string name = entry.name.empty()
                                 ? fmt::format("{}[{}]", path.empty() ? "args" : path, index)
                                 : fmt::format("{}{}{}", path, path.empty() ? "" : ".", entry.name);
    if (entry.members) add_pointers(launch, *entry.members, name, call);
    const auto* text = std::get_if<std::string_view>(&entry.value);
    if (!entry.buffer || text == nullptr) continue;
    const std::uint64_t address = std::strtoull(std::string(*text).c_str(), nullptr, 0);
    Use use = use_of(call, name, address, *entry.buffer, entry.tensor ? *entry.tensor : record::Tensor());
    if (call.site.is_gemm) {
      call.other_buffers.push_back(use.buffer_range());
      continue;
    }
    use.access = entry.access;
    use.is_workspace = entry.workspace;
    if (!launch.skipped.empty()) use.output.why_missing = launch.skipped;
    if (entry.data) take_data(use.output, *entry.data);
    call.uses.push_back(std::move(use));
  }
}

void add_operands(const record::Gemm& gemm, Call& call) {
  for (const auto& [name, operand] : operands_of(gemm)) {
    const bool is_result = gemm.result && operand == &*gemm.result;
    if (is_result && (!operand->buffer || operand->pointer_array || operand->strides.empty()) &&
        operand->file.empty())
      call.why_blind = "kspy cannot describe the result of its GEMM";
    if (!operand->buffer && operand->file.empty()) continue;
    Use use = use_of(call, std::string(name), operand->address(), operand->buffer.value_or(record::Buffer()),
                     {operand->dtype, operand->shape, operand->strides, operand->name});
    use.access = is_result ? Argument::kWrite : Argument::kRead;
    if (!gemm.skipped.empty()) use.output.why_missing = gemm.skipped;
    take_files(use.output, operand->dtype, operand->shape, *operand);
    call.uses.push_back(std::move(use));
  }
}

// Their number varies, and their inputs may be made up.
bool is_trial_frame(const record::Frame& frame) {
  return frame.file.ends_with("_dynamo/convert_frame.py") ||
         frame.file.ends_with("_inductor/runtime/benchmarking.py") ||
         frame.function.ends_with("autotune_to_one_config") ||
         (frame.file.ends_with("/autotuner.py") && frame.function.ends_with("_bench"));
}

Call call_of(const record::Launch& launch) {
  Call call{.site = {launch.seq.value_or(0), std::string(launch.label), std::string(launch.op.value_or("")),
                     std::string(launch.layer.value_or("")), std::string(launch.caller.value_or(""))},
            .tid = launch.tid};
  Output& site = call.site;
  site.is_gemm = launch.gemm != nullptr;
  site.is_compiled =
      record::is_compiled_region(site.op) ||
      (launch.op_parents && std::ranges::any_of(*launch.op_parents, record::is_compiled_region));
  site.is_backward = launch.op_parents && std::ranges::any_of(*launch.op_parents, record::is_autograd_step);
  const std::string shapes = launch.op_shapes ? fmt::format("{}", *launch.op_shapes) : "";
  site.form = std::hash<std::string>()(launch.op_shapes || call.site.is_gemm ? shapes : site.label);
  if (launch.op_args) call.whole = fmt::format("{} {} {} {}", site.op, site.layer, site.caller, shapes);
  if (call.site.is_gemm) {
    call.whole = fmt::format("gemm {}", launch.gemm->id);
    add_operands(*launch.gemm, call);
  }
  if (launch.args) add_pointers(launch, *launch.args, "", call);
  if (!launch.args && !call.site.is_gemm) call.why_blind = "the log lacks its arguments";
  if (launch.has_failed() || !launch.fault.empty()) call.why_blind = "its launch failed";
  return call;
}

// Finds the tensors of a capture's launches in its memory file.
class CaptureWalk {
 public:
  CaptureWalk(std::vector<Call>& calls, record::CapturedMemory& memory) : memory_(memory) {
    for (Call& call : calls) {
      calls_[call.site.seq] = &call;
      for (Use& use : call.uses) {
        if (use.output.why_missing == kNoValues) use.output.why_missing = "the capture lacks its bytes";
      }
    }
  }

  void take(const record::Captured::Event& event) {
    const auto* step = std::get_if<record::Step>(&event);
    if (step == nullptr) return memory_.apply(event);
    std::vector<Call*> calls;
    for (const record::Operation& operation : step->operations) {
      if (operation.is_launch() && calls_.contains(*operation.seq)) calls.push_back(calls_[*operation.seq]);
    }
    std::vector<Use*> uses;
    for (Call* call : calls) {
      for (Use& use : call->uses) {
        if (use.may_write() && use.output.after.empty()) uses.push_back(&use);
      }
    }
    for (Use* use : uses) {
      cut_to_region(*use, step->buffers);
      use->output.before = stored(*use);
    }
    memory_.apply(event);
    if (calls.empty() || !step->fault.empty()) return;

    RangeMap<bool> changed;
    for (const record::Result& result : step->results)
      changed.assign(result.bytes().address, result.bytes().end(), true);
    // Within a graph, only the last use of each place can be seen.
    RangeMap<const Use*> later;
    for (Use* use : uses | std::views::reverse) {
      const ByteRange span = use->span();
      const auto is_later = [&](const auto& entry) {
        return entry.second.value->output.seq != use->output.seq;
      };
      if (std::ranges::any_of(later.overlapping(span.address, span.end()), is_later)) {
        use->output.why_missing =
            "its graph was captured whole, and may overwrite it. Add --count to the capture";
        continue;
      }
      later.assign(span.address, span.end(), use);
      use->output.after = stored(*use);
      use->output.is_idle = changed.overlapping(span.address, span.end()).empty();
    }
    for (Use* use : uses) {
      if (!use->output.after.empty()) use->output.view = record::Pieces(use->output.view).packed;
    }
    add_other_writes(calls, changed);
  }

 private:
  // Of an arena, a small capture has only what the launch reaches.
  static void cut_to_region(Use& use, const std::vector<record::Range>& regions) {
    if (use.output.tensor.shape) return;
    for (const record::Range& region : regions) {
      if (region.bytes().overlaps({use.address, 1}) && region.bytes().end() < use.span().end())
        use.output.view = View::flat(use.output.view.type, region.bytes().end() - use.address);
    }
  }

  Stored stored(const Use& use) {
    const View& view = use.output.view;
    if (view.dense_bytes() > kMaxTensorBytes) return {};
    const record::Pieces parts(view);
    if (parts.size > kMaxTensorBytes / parts.offsets.size()) return {};
    Stored all;
    for (const std::uint64_t offset : parts.offsets) {
      const std::vector<record::Piece> pieces = memory_.pieces_of({use.address + offset, parts.size});
      if (pieces.empty()) return {};
      all.pieces.insert(all.pieces.end(), pieces.begin(), pieces.end());
    }
    return all;
  }

  // What went to a variable, or through a pointer in memory.
  void add_other_writes(const std::vector<Call*>& calls, RangeMap<bool>& changed) {
    for (const Call* call : calls) {
      for (const Use& use : call->uses) changed.erase(use.buffer_range().address, use.buffer_range().end());
      for (const ByteRange& buffer : call->other_buffers) changed.erase(buffer.address, buffer.end());
    }
    if (changed.size() == 0) return;
    Use other{calls.back()->site};
    std::uint64_t size = 0;
    bool is_whole = true;
    for (const auto& [begin, entry] : changed.overlapping(0, UINT64_MAX)) {
      const std::vector<record::Piece> pieces = memory_.pieces_of({begin, entry.end - begin});
      other.output.after.pieces.insert(other.output.after.pieces.end(), pieces.begin(), pieces.end());
      is_whole = is_whole && !pieces.empty();
      size += entry.end - begin;
    }
    if (!is_whole || size > kMaxTensorBytes) other.output.after = {};
    other.output.argument = "memory that no argument points to";
    other.output.view = View::flat({}, size);
    other.output.why_missing = "the capture lacks its bytes";
    calls.back()->uses.push_back(std::move(other));
  }

  record::CapturedMemory& memory_;
  std::map<std::uint64_t, Call*> calls_;
};

// Turns a process's calls into outputs, and notes which earlier ones each may have come from.
class OutputList {
 public:
  std::vector<Output> outputs;

  void add(Call& call) {
    Operator& current = operators_[call.tid];
    if (call.whole.empty() || call.whole != current.whole) current = {call.whole};
    std::set<std::size_t> sources = current.sources;
    for (const Use& use : call.uses) {
      if (use.access != Argument::kWrite) add_sources(use, sources);
    }
    if (call.site.is_gemm) note_feed(call);
    // A kernel that writes only a workspace passes its inputs on to the operator's next one.
    current.sources = sources;
    while (current.sources.size() > kMaxCarried) current.sources.erase(current.sources.begin());

    if (!call.why_blind.empty()) {
      call.site.why_missing = call.why_blind;
      call.site.view = View::flat({}, 1);
      outputs.push_back(call.site);
      return;
    }
    std::set<std::pair<std::uint64_t, std::uint64_t>> seen;
    for (Use& use : call.uses) {
      if (!use.may_write() || use.output.count() == 0 ||
          !seen.emplace(use.address, use.output.view.dense_bytes()).second)
        continue;
      Output& output = use.output;
      output.is_idle = output.is_idle && use.access.empty() && !call.follows_trial;
      if (call.follows_trial) output.before = {};
      output.sources.assign(sources.begin(), sources.end());
      if (const auto earlier = current.written.find({use.buffer.id, use.address});
          earlier != current.written.end()) {
        // An operator with one kernel is done with its output, so a second such launch is another call.
        Output& first = outputs[earlier->second];
        if ((call.site.is_gemm || use.access.empty() || first.label != output.label) &&
            first.view.dense_bytes() <= output.view.dense_bytes()) {
          first.is_partial = true;
          output.is_idle = output.is_idle && first.is_idle;
          if (first.view == output.view) output.before = first.before;
        }
      }
      current.written[{use.buffer.id, use.address}] = outputs.size();
      if (!output.is_idle) note_writer(use);
      outputs.push_back(std::move(output));
    }
  }

 private:
  // Calls in a loop look like one operator.
  static constexpr std::size_t kMaxCarried = 16;

  struct Operator {
    std::string whole;
    std::set<std::size_t> sources = {};
    std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> written = {};  // By buffer and address.
  };

  // However a compiler fuses the kernels before it, a layer multiplies the same numbers with its weight.
  void note_feed(const Call& call) {
    const auto operand = [&](const char* name) {
      return std::ranges::find(call.uses, name, [](const Use& use) { return use.output.argument; });
    };
    auto input = operand("a"), weight = operand("b");
    if (input == call.uses.end() || weight == call.uses.end()) return;
    if (weight->output.tensor.name.empty()) std::swap(input, weight);
    const auto slices = writers_.find(input->place());
    if (weight->output.tensor.name.empty() || slices == writers_.end() ||
        !slices->second.contains(input->address))
      return;
    Output& written = outputs[slices->second.at(input->address)];
    const record::Tensor& matrix = input->output.tensor;
    const std::optional<View> view = View::of(written.tensor, UINT64_MAX);
    if (!view || !view->is_row_major() || written.count() != input->output.count() || !matrix.shape ||
        !matrix.strides)
      return;
    const std::string feed = fmt::format("{} {} {} {}", weight->output.tensor.name, call.site.is_backward,
                                         *matrix.shape, *matrix.strides);
    if (std::ranges::count(written.feeds, feed) == 0) written.feeds.push_back(feed);
  }

  void note_writer(const Use& use) {
    // A tensor may be filled slice by slice.
    constexpr std::size_t kMaxSlices = 64;
    auto& slices = writers_[use.place()];
    if (slices.size() == kMaxSlices) slices.erase(slices.begin());
    slices[use.address] = outputs.size();
    unread_.insert(outputs.size());
  }

  void add_sources(const Use& use, std::set<std::size_t>& sources) {
    if (const auto found = writers_.find(use.place()); found != writers_.end()) {
      for (const auto& [address, writer] : found->second) {
        sources.insert(writer);
        unread_.erase(writer);
      }
    } else if (use.output.tensor.name.empty() && !unread_.empty()) {
      // No launch made it, so it may be a copy of the latest output that nothing has read.
      const std::size_t latest = *unread_.rbegin();
      if (outputs[latest].count() == use.output.count() && outputs[latest].layer == use.output.layer) {
        sources.insert(latest);
        unread_.erase(latest);
      }
    }
  }

  std::map<std::uint32_t, Operator> operators_;  // The latest of each thread.
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::map<std::uint64_t, std::size_t>> writers_;
  std::set<std::size_t> unread_;
};

std::vector<std::string> flaws_of(const record::LogHealth& health) {
  std::vector<std::string> flaws;
  if (health.is_incomplete() || health.is_damaged())
    flaws.emplace_back("is incomplete. Trace that run again, to its end");
  if (health.misfits.count > 0)
    flaws.push_back(fmt::format("has a record with no valid \"{}\"", health.first_misfit));
  if (health.blind_spots > 0) flaws.emplace_back("has a blind spot, in which kernels may have run unseen");
  return flaws;
}

struct Logged {
  Process process;
  std::vector<Call> calls;
  bool has_capture = false;
  std::set<std::uint32_t> trial_stacks = {};
  std::set<std::string> tried = {};  // The kernels whose latest launch was a trial.

  void take_launch_or_stack(const record::Record& record) {
    const auto* stack = record.as<record::Stack>();
    if (stack != nullptr && std::ranges::any_of(stack->frames, is_trial_frame))
      trial_stacks.insert(stack->id);
    const auto* launch = record.as<record::Launch>();
    if (launch == nullptr) return;
    if (launch->stack_id && trial_stacks.contains(*launch->stack_id)) {
      ++process.trials;
      tried.emplace(launch->label);
    } else {
      calls.push_back(call_of(*launch));
      calls.back().follows_trial = tried.erase(calls.back().site.label) > 0;
    }
  }
};

}  // namespace

Side::Side(const std::string& path) : name(path == "-" ? "stdin" : path) {
  folder_ = fs::is_directory(path) ? fs::path(path) : fs::path(path).parent_path();
  record::Reader reader(path, {.is_quiet = true});
  std::map<std::string, std::size_t, std::less<>> indices;
  std::deque<Logged> logged;
  while (const record::Record* record = reader.next()) {
    const auto [index, is_new] = indices.try_emplace(std::string(record->process), logged.size());
    if (is_new) logged.push_back({{index->first, record->pid, record->rank.value_or(0), true}});
    Logged& each = logged[index->second];
    each.take_launch_or_stack(*record);
    if (const auto* end = record->as<record::End>()) each.process.is_filtered = end->filtered > 0;
    each.has_capture = each.has_capture || record->as<record::Capture>() != nullptr;
  }
  const record::LogHealth& health = reader.health();
  if (health.records > 0 && !health.is_kspys) throw std::runtime_error(name + " is not a kspy log");
  flaws = flaws_of(health);

  for (auto& [process, calls, has_capture, trial_stacks, tried] : logged) {
    // A slow call's line comes after later ones.
    std::ranges::stable_sort(calls, {}, [](const Call& call) { return call.site.seq; });
    if (has_capture && path != "-") {
      const record::Captured capture = record::Captured::read(folder_.empty() ? "." : folder_, process.id);
      process.memory = std::make_unique<record::CapturedMemory>(capture);
      CaptureWalk walk(calls, *process.memory);
      for (const record::Captured::Event& event : capture.events) walk.take(event);
    }
    OutputList list;
    for (Call& call : calls) list.add(call);
    calls = {};
    process.outputs = std::move(list.outputs);
    process.is_filtered = process.is_filtered || health.missing > 0;
    if (!process.outputs.empty()) processes.push_back(std::move(process));
  }
  std::ranges::stable_sort(processes, {}, &Process::rank);
}

std::optional<decode::Array> Side::load(const Process& process, const Output& output,
                                        const Stored& stored) const {
  if (!stored.pieces.empty()) return output.view.gather(process.memory->bytes_of(stored.pieces));
  std::error_code ignored;
  if (stored.file.empty() || !fs::is_regular_file(folder_ / stored.file, ignored)) return std::nullopt;
  const binary::MappedFile file(folder_ / stored.file);
  decode::Array array{output.view.type, output.view.shape};
  const std::string header = array.npy_header();
  if (!binary::as_text(file.bytes()).starts_with(header)) return std::nullopt;
  const binary::Bytes body = file.bytes().subspan(header.size());
  // A type that NumPy lacks has been widened.
  if (array.type.scalar.encoding > decode::Encoding::kFloat ||
      (array.type.is_complex && array.type.size() < 8))
    array.type.scalar = {decode::Encoding::kFloat, sizeof(float)};
  if (body.size() / array.type.size() != output.count()) return std::nullopt;
  array.bytes.assign(body.begin(), body.end());
  return array;
}

}  // namespace kspy::analyze::numbers
