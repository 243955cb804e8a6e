// The target for the collector, which reads events from memory that the traced program can write to.
#include "analyze/launch_text.h"
#include "fuzz/targets.h"
#include "support/python_values.h"
#include "watch/watcher.h"
#include "wire/tensors.h"

namespace kspy::test {
namespace {

struct EventHeader {
  std::uint8_t kind;
  std::uint8_t state;  // And the status, in its upper six bits.
  std::uint8_t words;  // Of the payload, which follows.
};

// The input is a byte of options, and then events.
void fuzz_events(binary::Bytes input) {
  static const auto sink = std::make_shared<collect::SharedLog>("/dev/null", log::IfTaken::kFail, false);
  static const collect::ProcessInfo process(1, "", "");
  const std::uint8_t bits = wire::take<std::uint8_t>(input).value_or(0);
  const auto is_on = [&](int bit) { return (bits >> bit & 1) != 0; };
  collect::TraceOptions options;
  options.readers.launch_text = analyze::launch_text;
  options.check = is_on(0);
  options.stack = options.ops = options.tensors = is_on(0) || is_on(1);
  options.time = is_on(2);
  options.memory = options.locate = is_on(3);
  options.check_layouts = options.stats = options.sync = is_on(4);
  options.check_finite = is_on(5);
  options.check_bounds = is_on(6);
  options.last = is_on(7) ? 2 : 0;
  collect::TickClock clock(wire::TickSource::kMonotonic);
  collect::Channel nobody;
  collect::ProcessTrace trace(process, options, {sink}, clock, nobody);
  watch::attach(trace);
  for (std::uint64_t position = 0; const auto header = wire::take<EventHeader>(input); ++position) {
    const wire::Bytes given = wire::take_part(input, header->words * sizeof(std::uint64_t));
    // A slot has whole cells, and its first word is not part of the payload.
    std::vector<std::byte> payload(binary::align_up(given.size() + 8, wire::kCellBytes) - 8);
    std::ranges::copy(given, payload.begin());
    const auto kind = header->kind % (static_cast<unsigned>(wire::EventKind::kEnd) + 1);
    const auto status =
        static_cast<std::uint16_t>(header->state == 0xFF ? wire::kStatusSuperseded : header->state / 4);
    trace.on_event({static_cast<wire::EventKind>(kind), static_cast<wire::SlotState>(header->state % 4),
                    status, position, payload});
  }
  trace.finish(collect::Ending::kGone);
}

// A program with two streams, a graph and an operator of each framework.
class SeedProgram {
 public:
  std::string events;

  SeedProgram() {
    add_definitions();
    add_operator();
    add_waits();
    add_graph();
    add_xla();
    add(kMemory, wire::MemoryEvent{kData, 0, wire::MemoryChange::kFreed, 0, 1, 1});
    add_launch(1);
    add(kFault, wire::FaultEvent{.stack = 1, .tid = 1, .status = 700});
    add(kClosing, wire::ClosingEvent());
  }

 private:
  using enum wire::EventKind;
  using Three = std::array<std::uint64_t, 3>;

  static constexpr std::uint64_t kData = 0x7000'0000'0000, kGraphHandle = 9;

  static wire::Call call_on(std::uint64_t stream) {
    wire::Call call{1, stream, 1, 0, wire::Api::kCuLaunchKernel};
    call.stream_kind = wire::StreamKind::kNonBlocking;
    return call;
  }
  static wire::LaunchEvent launch_on(std::uint64_t stream) {
    return {call_on(stream), {{4, 1, 1}, {32, 1, 1}}, 1, sizeof kData};
  }
  static std::uint32_t size_of(const std::string& text) { return static_cast<std::uint32_t>(text.size()); }
  static wire::Bytes part_of(const std::string& text) { return binary::as_bytes(text); }
  static wire::Bytes part_of(const auto& value) { return wire::bytes_of(value); }

  void add(wire::EventKind kind, const auto&... parts) {
    std::string payload;
    (payload.append(binary::as_text(part_of(parts))), ...);
    payload.resize(binary::align_up(payload.size(), 8));
    const EventHeader header{static_cast<std::uint8_t>(kind),
                             static_cast<std::uint8_t>(wire::SlotState::kDone),
                             static_cast<std::uint8_t>(payload.size() / 8)};
    events.append(binary::as_text(wire::bytes_of(header))) += payload;
  }

  void add_launch(std::uint64_t stream) { add(kLaunch, launch_on(stream), kData); }

  void add_definitions() {
    const std::string ptx =
        ".version 8.0\n.target sm_90\n.entry k(.param .u64 p) { ld.param.u64 %p, [p];"
        "mad.wide.u32 %a, %tid.x, 4, %p; st.global.f32 [%a], 0; }" +
        std::string(1, '\0');
    const std::string triton = python_list("", {python_list("arg_names", {python_text("", "x")}),
                                                python_list("signature", {python_text("x", "*fp32")})});
    add(kImageBytes, wire::ImageBytesEvent{0, ptx.size(), 1, size_of(ptx)}, ptx);
    add(kImageTriton, wire::TritonEvent{1, size_of(triton)}, triton);
    add(kKernel, wire::KernelEvent{1, 1, 1, 0, 1, 1, 90}, wire::Param{0, 8}, 'k');
    add(kStack, wire::StackEvent{1, 1, 1}, wire::FrameHeader{7, 4, 1}, std::string("a.pyf"));
    add(kMemory, wire::MemoryEvent{kData, 1 << 20, wire::MemoryChange::kDeviceAllocated, 1, 1, 1});
    add(kMemory, wire::MemoryEvent{kData, 4096, wire::MemoryChange::kTensorAllocated, 1, 1, 1});
    add(kTiming, wire::TimingEvent{wire::TimingState::kRunning});
  }

  void add_operator() {
    const wire::Value tensor{wire::ValueKind::kTensor, 6, 0, 2, static_cast<std::int64_t>(kData)};
    const std::array<std::int64_t, 5> view = {0, 8, 4, 16, 1};
    const std::string name = std::string("aten::mul_") + '\0', schema = std::string("mself") + '\0';
    add(kTensorName, wire::TensorNameEvent{1, 1, 7, 3}, tensor, view, std::string("a.w"));
    add(kForward, wire::ForwardEvent{{1, 0}, 1}, 'a');
    add(kOrigin, wire::OriginEvent{.stack = 1, .tid = 1, .operator_bytes = 11}, name);
    add(kScope, wire::ScopeEvent{{1, 0}, 1, 1, 1, 7, 7, size_of(schema), 1}, tensor, view, tensor, view,
        schema, 'a');
    add_launch(1);
    add(kCorrelation, wire::CorrelationEvent{1, 5});
    add(kTimes, std::uint64_t{1}, wire::KernelTime{1, 1000, 0, 0, 5, 4, 32});
    add(kOutputs, wire::OutputsEvent{1, 1, 1, 0, 7}, tensor, view);
    add(kWorkspace, wire::WorkspaceEvent{kData + 8192, 4096});
    add(kGemm,
        wire::GemmEvent{
            2, 3, 4, 2, {kData, 2, 8}, {kData, 4}, {kData, 2}, {kData + 512, 2}, {}, {}, {}, {}, 0, 1});
    wire::LaunchEvent launch = launch_on(2);
    launch.flags = wire::kInGemm;
    add(kLaunch, launch, kData);
  }

  void add_waits() {
    add(kOrder, wire::OrderEvent{call_on(1), 3, 1, {}, wire::OrderCall::kRecordEvent});
    add(kOrder, wire::OrderEvent{call_on(2), 3, 1, {}, wire::OrderCall::kWaitEvent});
    add(kOrder, wire::OrderEvent{call_on(2), kData, 1, {}, wire::OrderCall::kAllocate});
    add(kWait,
        wire::WaitEvent{call_on(2), 0, 1, wire::FunctionName::of("cuMemcpy"), wire::Awaited::kTransfer});
    add(kWaitEnd, wire::WaitEndEvent{2, 1});
    add(kTransfer, wire::TransferEvent{call_on(2), {{64, 16, 0, 1}, {kData, 64, 256}, 16, 2, 2}});
    add(kStream, wire::StreamEvent{2, 1});
  }

  void add_graph() {
    for (const std::uint64_t node : {1, 2})
      add(kGraphNode, wire::GraphNodeEvent{kGraphHandle, node}, launch_on(0), kData);
    add(kGraphNode, wire::GraphNodeEvent{kGraphHandle, 3, 0, wire::NodeKind::kTransfer},
        wire::Transfer{{kData}, {}, 16, 1, 1, 0, 4});
    for (const std::uint64_t node : {1, 2, 3})
      add(kEdges, wire::EdgesEvent{kGraphHandle, node, node == 3 ? 2U : 0U}, Three{1, 2});
    add(kEdges, Three{8, 1, 0x0202'0000'0000});  // Its flags are neither 0 nor 1.
    add(kGraph, wire::GraphEvent{kGraphHandle});
    add(kGraphLaunch, wire::GraphLaunchEvent{call_on(1), kGraphHandle});
  }

  void add_xla() {
    std::uint64_t key = 0;
    for (const std::string text :
         {"jit_f",
          R"(f = f32[8]{0} fusion(), kind=kLoop, metadata={op_name="jit(f)/m/exp" stack_frame_id=1})",
          "\n- a.py:4[f] exp\n"})
      add(kXlaText, wire::XlaTextEvent{++key, text.size()}, text);
    add(kXlaScope, wire::XlaScopeEvent{1, 2}, wire::XlaRange{1, 1}, wire::XlaRange{1, 2, 3});
    add(kXlaNode, wire::XlaNodeEvent{1, 1});
    add_launch(2);
  }
};

Seeds event_seeds() {
  const std::string events = SeedProgram().events;
  return {'\x05' + events, '\x0E' + events, '\x79' + events, '\x89' + events};
}

}  // namespace

std::vector<Target> event_targets() { return {{"events", fuzz_events, event_seeds}}; }

}  // namespace kspy::test
