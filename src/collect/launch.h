// A raw launch, as it goes through selection, watching and the holds, and the one function that makes its
// record.
#pragma once

#include "binary/kernel_name.h"
#include "collect/gemm.h"
#include "collect/kernels/arguments.h"
#include "collect/tensors/scope.h"

namespace kspy::collect {

// A `kernel` or `stack` record. It is prepared at the first selected launch, while the code is still loaded,
// and written before the first launch that is written.
struct Definition {
  std::uint32_t id = 0;
  std::shared_ptr<const record::Record> unwritten;
};

struct KernelUses;

// Shared, because a launch that is held back may outlive the handle that the kernel had.
struct Kernel {
  binary::KernelName name;
  std::optional<ArgumentFormat> arguments;
  std::optional<KernelCode> code;  // Only with `arguments`, whose fields it refers to.
  std::string layout_error;        // Why there is no `arguments`.
  bool is_selected = true;         // By --kernel and --exclude.
  bool may_launch_from_device = false;
  bool has_plain_names = false;  // They need no escapes in JSON.
  std::vector<binary::Param> params;
  std::vector<record::NamedValue> constants;                   // Triton's.
  std::map<std::uint32_t, std::string_view> access_by_offset;  // Under --tensors, what Triton's code does.
  wire::KernelEvent event{};
  mutable std::shared_ptr<const record::Limits>
      last_limits;  // Spares a repeated refusal from reading the image.
  mutable Definition definition;
  mutable std::shared_ptr<KernelUses> uses;  // These two under --check.
  mutable bool has_run = false;
  mutable std::uint64_t* label_count = nullptr;  // In the log's counts, to save a search for each launch.
};

struct StackDefinition : Definition {
  std::string caller;
  bool is_shown_to_checks = false;
};

struct Stack {
  bool is_python = false;
  bool is_truncated = false;
  std::vector<record::Frame> frames;            // Innermost first. Native ones have no symbols yet.
  std::shared_ptr<StackDefinition> definition;  // From its first selected launch on.
};

struct NvtxRanges {
  std::vector<std::string> names;
  bool is_selected = false;  // By --range.
  std::size_t bytes = 0;
};

struct Operator {
  std::string name;
  std::shared_ptr<const std::vector<std::string>> parents;
  std::shared_ptr<const std::vector<std::vector<std::int64_t>>> shapes;
  std::size_t bytes = 0;

  // `names` are those of nested operators, outermost first.
  static Operator innermost_of(std::vector<std::string> names) {
    Operator op{std::move(names.back())};
    names.pop_back();
    if (!names.empty()) op.parents = std::make_shared<std::vector<std::string>>(std::move(names));
    return op;
  }
};

// An operation of XLA's, or else the module that a launch is in. Only --tensors gives more than `op`.
struct HloOperation {
  std::uint64_t module = 0;
  std::shared_ptr<const Operator> op;
  std::string layer;
  std::shared_ptr<Stack> stack;  // Where it was traced, up to the jitted function.
  std::shared_ptr<const std::vector<record::NamedValue>> arguments;
  std::vector<PointerTensor> parameters;  // Of its kernel, if XLA generated that.
  std::uint64_t largest_bytes = 0;        // Of its operands and results. 0 unless all are known.
  bool is_custom_call = false;
};

// Who made a launch. Each part is shared by many launches, and null if there is nothing to say.
struct Origin {
  std::shared_ptr<Stack> stack;
  std::shared_ptr<const NvtxRanges> ranges;
  std::shared_ptr<const Operator> op;
  std::shared_ptr<TensorScope> tensors;
  std::shared_ptr<const HloOperation> hlo;
};

struct Observation : record::Observation {
  PointerData pointers;
  // Set while some `data` waits for the operator's outputs. It does without them, for a record that cannot
  // wait.
  std::function<void()> complete_data;
  bool awaits_verdict = false;     // Of --check-finite.
  bool is_cited = false;           // A message points to the record, so --last and a full log keep it.
  std::uint16_t fault_status = 0;  // The error with which the wait after the launch ended.
};

struct GraphPlace {
  std::uint32_t id = 0;  // 0 outside a graph.
  std::uint32_t node = 0;
  std::uint64_t replay = 0;
  std::uint64_t handle = 0;  // Of the executable graph.
};

// When a launch ran on the GPU. CUPTI tells that later.
struct GpuTime {
  bool is_awaited = true;
  std::string_view why_missing;  // A literal.
  std::int64_t start_ns = 0;     // In Unix time.
  std::int64_t duration_ns = 0;
  bool is_inferred = false;

  void give_up(std::string_view reason) {
    if (std::exchange(is_awaited, false)) why_missing = reason;
  }
};

inline std::uint64_t ns_between(std::int64_t since_us, std::int64_t until_us) {
  return static_cast<std::uint64_t>(std::max<std::int64_t>(until_us - since_us, 0)) * 1000;
}

// A wait that --sync has ordered, and that has not ended.
struct SyncWait {
  std::int64_t since_us = 0;
  std::int64_t until_us = 0;   // When the process was last seen to live.
  bool is_for_kernel = false;  // Or else for the work before it.
};

// ProcessTrace fills the same one again and again, so that a plain launch allocates nothing.
struct Launch {
  wire::LaunchEvent event{};
  std::vector<std::byte> params;
  std::vector<Binding> bindings;
  std::shared_ptr<const Kernel> kernel;
  std::int64_t time_us = 0;
  std::int64_t read_us = 0;  // When the collector read it, by TickClock::attended_us().
  std::uint64_t seq = 0;
  GraphPlace graph;
  std::uint16_t status = 0;
  bool is_selected = false;
  bool is_pending = false;   // The call has not returned, so it has no status.
  bool was_awaited = false;  // kspy has seen it finish without a fault.
  std::optional<SyncWait> wait;
  std::shared_ptr<const record::LaunchAttributes> attributes;
  std::shared_ptr<const record::Limits> limits;
  std::shared_ptr<Gemm> gemm;
  std::shared_ptr<Observation> observation;
  Origin origin;
  std::shared_ptr<GpuTime> time;

  // Resets all that the event does not give, and keeps the vectors' memory. Assigning a new Launch would cost
  // a twentieth of the collector's time.
  void clear() {
    bindings.clear();
    time_us = 0;
    seq = 0;
    graph = {};
    status = 0;
    is_selected = is_pending = was_awaited = false;
    wait.reset();
    limits.reset();
    gemm.reset();
    observation.reset();
    origin = {};
    time.reset();
  }

  // A stream is capturing a graph, so the launch only becomes a node.
  bool is_graph_capture() const { return event.call.capturing != 0; }
  bool is_in_graph() const { return graph.id != 0; }
  bool is_cited() const { return observation && observation->is_cited; }
  bool awaits_verdict() const { return observation && observation->awaits_verdict && !is_pending; }
  // Its operator has not returned, so the outputs among its pointers are not known yet.
  bool awaits_outputs() const { return origin.tensors && origin.tensors->awaits_outputs() && !is_pending; }
  bool has_flag(wire::LaunchFlag flag) const { return (event.flags & flag) != 0; }
  bool has_arguments() const {
    return event.arguments == wire::Arguments::kCopied && kernel->arguments &&
           kernel->arguments->param_bytes() == params.size();
  }
  decode::Arguments arguments() const { return {params.data(), event.shape.grid}; }
  std::uint64_t word_at(std::uint32_t offset) const { return decode::load<std::uint64_t>(&params[offset]); }

  // Visits each field of the arguments that is in use and is not composite.
  void for_each_leaf(const auto& visit) const {
    for (const decode::Field& param : kernel->arguments->fields())
      decode::for_each_leaf(param, arguments(), visit);
  }

  // Visits each binding's index, with the field that its pointer lies in.
  void for_each_binding(const auto& visit) const {
    std::size_t index = 0;
    for_each_leaf([&](const decode::Field& field) {
      for (; index < bindings.size() && bindings[index].offset - field.offset < field.size; ++index)
        visit(index, field);
    });
  }

  Observation& observe() {
    if (!observation) observation = std::make_shared<Observation>();
    return *observation;
  }

  // About how much memory it takes to hold the launch.
  std::size_t footprint() const;
};

// One for each of the launch's bindings, or none if nothing is known of any. It is in tensors/pointers.cpp.
std::vector<PointerTensor> tensors_of(const Launch& launch);

// `bytes` begins with `count` wire::LaunchAttributes. Null if there are none.
std::shared_ptr<const record::LaunchAttributes> read_launch_attributes(wire::Bytes bytes, std::size_t count);

// Sets the fields that launches, copies and memsets share.
void fill_call(record::Call& record, const wire::Call& call, const GraphPlace& graph);

class LaunchRecorder {
 public:
  LaunchRecorder(ArgumentDetail detail, std::string_view host);

  // Sets every field but those that all records have. Views in `record` are valid until the next call.
  void fill(record::KernelCall& record, const Launch& launch);

 private:
  void fill_arguments(record::KernelCall& record, const Launch& launch);

  ArgumentDetail detail_;
  bool has_plain_host_;
  // Until a launch has had one of these, no record has any to clear.
  bool has_seen_origin_ = false, has_seen_observation_ = false, has_seen_time_ = false;
  std::string status_;
  Text args_, undecoded_;
};

}  // namespace kspy::collect
