#include "collect/launch.h"

#include "collect/status_names.h"
#include "record/attributes.h"
#include "record/writer.h"

namespace kspy::collect {
namespace {

template <typename T>
std::optional<T> only_if(bool condition, const T& value) {
  return condition ? std::optional(value) : std::nullopt;
}

std::string_view why_no_arguments(const Launch& launch) {
  switch (launch.event.arguments) {
    case wire::Arguments::kNotPassed: return "the call passed no arguments, or a null pointer for one";
    case wire::Arguments::kShortBuffer: return "the buffer in extra is shorter than the kernel's parameters";
    case wire::Arguments::kNeverFinished: return "the thread died while its arguments were being read";
    default: break;
  }
  if (!launch.kernel->layout_error.empty()) return launch.kernel->layout_error;
  return "the arguments do not fit the kernel's layout";
}

void fill_times(record::KernelCall& record, const Launch& launch) {
  const GpuTime time = launch.time ? *launch.time : GpuTime();
  const bool is_timed = launch.time && !time.is_awaited && time.why_missing.empty();
  record.gpu_start_us = only_if(is_timed, time.start_ns / 1000);
  record.gpu_delay_ns = only_if(is_timed, time.start_ns - launch.time_us * 1000);
  record.gpu_duration_ns = only_if(is_timed, time.duration_ns);
  record.gpu_inferred = time.is_inferred;
  record.untimed = time.why_missing;
}

void fill_origin(record::KernelCall& record, const Origin& origin) {
  const StackDefinition* stack = origin.stack ? origin.stack->definition.get() : nullptr;
  record.caller = stack != nullptr ? std::optional<std::string_view>(stack->caller) : std::nullopt;
  record.stack_id = stack != nullptr ? std::optional(stack->id) : std::nullopt;
  record.ranges = origin.ranges ? decltype(record.ranges)(origin.ranges, &origin.ranges->names) : nullptr;
  record.op = origin.op ? std::optional<std::string_view>(origin.op->name) : std::nullopt;
  record.op_shapes = origin.op ? origin.op->shapes : nullptr;
  record.op_parents = origin.op ? origin.op->parents : nullptr;
  const TensorScope* scope = origin.tensors.get();
  record.layer = scope != nullptr && !scope->layer.empty() ? std::optional<std::string_view>(scope->layer)
                                                           : std::nullopt;
  record.op_args = scope != nullptr && scope->call ? scope->call->arguments : nullptr;
  if (origin.hlo) record.op_args = origin.hlo->arguments;
}

}  // namespace

std::size_t Launch::footprint() const {
  std::size_t bytes = sizeof *this + params.size() + bindings.size() * sizeof(Binding);
  if (gemm) bytes += sizeof(Gemm);
  if (limits) bytes += sizeof(record::Limits);
  if (origin.op) bytes += origin.op->bytes;
  if (origin.ranges) bytes += origin.ranges->bytes;
  if (origin.tensors) bytes += origin.tensors->footprint();
  if (observation) bytes += sizeof(Observation) + observation->pointers.size() * sizeof(WatchedPointer);
  if (observation && observation->writes) bytes += observation->writes->size() * sizeof(record::Write);
  return bytes;
}

std::shared_ptr<const record::LaunchAttributes> read_launch_attributes(wire::Bytes bytes, std::size_t count) {
  std::shared_ptr<record::LaunchAttributes> all;
  for (; count > 0 && bytes.size() >= sizeof(wire::LaunchAttribute); --count) {
    const auto [id, value] = wire::take<wire::LaunchAttribute>(bytes).value();
    if (!all) all = std::make_shared<record::LaunchAttributes>();
    record::set_attribute(*all, {id, value});
  }
  return all;
}

void fill_call(record::Call& record, const wire::Call& call, const GraphPlace& graph) {
  record.tid = call.tid;
  record.device = only_if<std::int32_t>(call.device >= 0, call.device);
  record.stream = only_if(call.stream != wire::kUnknownStream, call.stream);
  record.graph = only_if(graph.id != 0, record::GraphPlace{graph.id, graph.replay, graph.node});
}

LaunchRecorder::LaunchRecorder(ArgumentDetail detail, std::string_view host)
    : detail_(detail), has_plain_host_(!record::needs_escapes(host)) {}

void LaunchRecorder::fill(record::KernelCall& record, const Launch& launch) {
  static const record::Observation unwatched;
  const Kernel& kernel = *launch.kernel;
  const wire::Call& call = launch.event.call;
  const wire::Shape& shape = launch.event.shape;
  fill_call(record, call, launch.graph);
  record.seq = only_if(!launch.is_graph_capture(), launch.seq);
  record.api = api_name(call.api);
  record.status = launch.is_pending ? std::string_view() : std::string_view("ok");
  if (launch.status != 0) record.status = status_ = status_name(call.api, launch.status);
  record.awaited = {};
  record.awaited_ns.reset();
  if (launch.status == wire::kStatusUnfinished && launch.wait) {
    record.awaited = launch.wait->is_for_kernel ? record::Awaited::kKernel : record::Awaited::kEarlierWork;
    record.awaited_ns = ns_between(launch.wait->since_us, launch.wait->until_us);
  }
  record.label = kernel.name.label;
  record.name = kernel.name.name;
  record.demangled = kernel.name.demangled;
  record.mangled = kernel.name.mangled;
  record.kernel_id = kernel.definition.id;
  record.grid = shape.grid;
  record.block = shape.block;
  record.shared_bytes = shape.shared_bytes;
  record.cluster = only_if(shape.cluster[0] != 0, shape.cluster);
  record.cooperative = launch.has_flag(wire::kCooperative);
  record.priority = only_if(launch.has_flag(wire::kHasPriority), shape.priority);
  record.programmatic = launch.has_flag(wire::kProgrammatic);
  record.device_updatable = launch.has_flag(wire::kDeviceUpdatable);
  record.launch_attributes = launch.attributes;
  record.limits = launch.limits;
  record.may_launch_from_device = kernel.may_launch_from_device;
  has_seen_time_ = has_seen_time_ || launch.time;
  if (has_seen_time_) fill_times(record, launch);
  has_seen_origin_ = has_seen_origin_ || launch.origin.stack || launch.origin.ranges || launch.origin.op ||
                     launch.origin.tensors;
  if (has_seen_origin_) fill_origin(record, launch.origin);
  has_seen_observation_ = has_seen_observation_ || launch.observation;
  if (has_seen_observation_)
    static_cast<record::Observation&>(record) = launch.observation ? *launch.observation : unwatched;
  if (has_seen_observation_ && launch.awaits_verdict() && record.skipped.empty())
    record.skipped = "its scans had not come back when its record had to be written";
  record.gemm = launch.gemm;
  if (detail_ != ArgumentDetail::kNone) fill_arguments(record, launch);
  // The other views hold kspy's own words.
  record.has_plain_views = kernel.has_plain_names && has_plain_host_ && record.args_error.empty();
}

void LaunchRecorder::fill_arguments(record::KernelCall& record, const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  args_.clear();
  undecoded_.clear();
  record.first_uses.clear();
  record.code_hash = {};
  record.args_error = {};
  if (launch.has_arguments()) {
    record.code_hash = kernel.code->hash();
    kernel.code->write_undecoded(undecoded_, launch.arguments());
    kernel.arguments->write(args_, launch.arguments(), launch.bindings, tensors_of(launch),
                            launch.observation ? &launch.observation->pointers : nullptr);
    if (record.seq && !launch.is_in_graph()) {
      for (const Binding& binding : launch.bindings) record.first_uses.push_back(binding.buffer.first_use);
    }
  } else {
    args_ << "null";
    record.args_error = why_no_arguments(launch);
  }
  record.args.json = args_.view();
  record.undecoded.json = undecoded_.view();
}

}  // namespace kspy::collect
