#include "watch/part.h"

#include "check/finding_list.h"

namespace kspy::watch {

CallScans::CallScans(const WatchedCall& call, bool has_queue) {
  bool is_known = !call.launches.front().is_in_graph();
  if (call.graph == nullptr) {
    step_by_launch = {0};
  } else {
    // A graph's disabled kernels have a step too.
    steps = 0;
    for (const collect::GraphNode& node : call.graph->nodes) {
      if (node.kind() != wire::NodeKind::kKernel) continue;
      if (node.is_enabled) step_by_launch.push_back(steps);
      ++steps;
    }
    is_known =
        step_by_launch.size() == call.launches.size() &&
        std::ranges::count(call.graph->nodes, wire::NodeKind::kUnreadable, &collect::GraphNode::kind) == 0;
  }
  if (!has_queue) {
    why_impossible = "kspy could not get shared memory for its scans";
  } else if (!is_known) {
    why_impossible = "kspy does not know all of its graph";
  } else if (call.graph != nullptr && call.graph->probing == wire::Probing::kCannotChange) {
    why_impossible = "its graph allocates memory, or the GPU may launch or update it";
  } else if (call.graph != nullptr && call.graph->probing != wire::Probing::kProbed) {
    why_impossible = "kspy could not add its scans to the graph";
  }
}

std::string why_unwatched(const Launch& launch) {
  if (!launch.is_selected) return "the filters or a pause left it out";
  if (launch.observation && !launch.observation->skipped.empty()) return launch.observation->skipped;
  return "kspy was not watching";
}

void count_launch(collect::Coverage& coverage, const Launch& launch, std::string_view reason) {
  if (reason.empty()) return coverage.add_checked();
  coverage.add_unchecked(
      reason,
      {launch.is_selected ? fmt::format("launch {}, {}", launch.seq, launch.kernel->name.label) : ""});
}

record::Named name_of(TraceState& trace, const Launch& launch) {
  // The check takes the frames from the stack's record, which --last may be holding back.
  if (const collect::Stack* stack = launch.origin.stack.get(); stack != nullptr && stack->definition)
    trace.log.define(*stack->definition, stack->definition);
  collect::LaunchRecorder recorder(trace.options.arguments, trace.process.host);
  record::Launch call;
  recorder.fill(trace.log.author().sign(call, launch.time_us), launch);
  static_cast<record::Observation&>(call) = {};
  return check::name_launch(call, launch.kernel->constants, trace.options.readers.launch_text);
}

}  // namespace kspy::watch
