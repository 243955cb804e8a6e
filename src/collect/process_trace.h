// Turns the events of one process into its records. It makes no assumption that the events are sane.
#pragma once

#include "collect/graphs.h"
#include "collect/kernels/catalog.h"
#include "collect/launch_filter.h"
#include "collect/locate/locator.h"
#include "collect/order/recorder.h"
#include "collect/origin/origins.h"
#include "collect/output/process_log.h"
#include "collect/tensors/table.h"
#include "collect/timing.h"
#include "wire/ring_reader.h"

namespace kspy::collect {

// What happens around a launch. src/watch implements it, and the default does nothing.
class Observer {
 public:
  virtual ~Observer() = default;

  // A thread waits inside a watched call until it gets an answer on the channel. A graph replay has several
  // launches.
  virtual void watch_launch(const wire::WatchEvent& /*event*/, std::span<Launch> /*launches*/) {}
  virtual void watch_gemm(const wire::WatchEvent& /*event*/, const std::shared_ptr<Gemm>& /*gemm*/) {}
  virtual void watch_transfer(const wire::WatchEvent& /*event*/) {}

  // Sees each launch on its way to the log. If it returns true, it adds the launch itself, later.
  virtual bool holds(const Launch& /*launch*/) { return false; }
  virtual bool is_holding() const { return false; }

  // What else a process does. A memory event has been applied to the buffers already.
  virtual void on_memory(const wire::MemoryEvent& /*event*/) {}
  virtual void on_transfer(const BoundTransfer& /*transfer*/, const wire::Call& /*call*/,
                           bool /*is_in_graph*/) {}
  virtual void on_texture(std::uint64_t /*handle*/) {}
  virtual void on_blind_spot() {}
  // A PyTorch operator has returned, so its launches no longer await their outputs.
  virtual void on_outputs() {}
  // Comes every few milliseconds, and before a dump.
  virtual void on_flush() {}

  virtual void finish() {}
  // By --check-finite or --check-inf, so far.
  virtual Coverage scanned() const { return {}; }
  // By --check-bounds.
  virtual Coverage guarded() const { return {}; }
};

// What the collector knows of one process. ProcessTrace keeps it up to date, and shares it with its observer
// and with the decoders of calls.
struct TraceState {
  const ProcessInfo& process;
  const TraceOptions& options;
  TickClock& clock;
  Channel& channel;
  ProcessLog log;
  SavedFiles values;
  KernelCatalog kernels;
  BufferMap buffers;
  GraphTable graphs{buffers};
  OriginTable origins{process, options};
  TensorTable tensors{buffers, options};
  LaunchFilter filter{options};
  std::unique_ptr<Observer> observer = std::make_unique<Observer>();
  std::set<std::string, std::less<>> notices;
  std::unique_ptr<Locator> locator;
  std::unique_ptr<OrderRecorder> order;       // Only under --check.
  std::set<std::uint64_t> multicast_handles;  // Those that are still to be mapped.

  std::int64_t seen_alive_us() const { return clock.unix_us(channel.seen_alive_ns()); }
  // Adds a record with the present time.
  void add(auto record) { log.add(std::move(record), clock.now_us()); }
  // Writes a `notice` and says it on stderr, unless this process has had the same one.
  void add_notice(std::string_view kind, std::string_view message, std::optional<record::Module> module = {});
  // Sees to it that the launch's kernel and stack have definitions.
  void prepare_records(const Launch& launch);
  // The same for only its stack, if it has one. It needs no kernel.
  void prepare_stack(const Launch& launch);

  // The checks see the records of --check in any case, but those would swamp a log that the user keeps short.
  bool writes_order() const { return !filter.is_paused() && !filter.is_selective(); }
  bool records_memory() const { return options.memory && !filter.is_paused() && !filter.is_over(); }
  // These two also tell the observer, and write the records of --memory.
  void change_memory(const wire::MemoryEvent& event);
  void add_transfer(const BoundTransfer& transfer, const wire::Call& call, const GraphPlace& graph = {});
};

// Decodes a kCall event, which a KSPY_CALL row of shim/hook_table.h has sent. It is in calls.cpp.
void decode_call(wire::Bytes bytes, TraceState& trace);

class ProcessTrace final : public wire::EventHandler {
 public:
  ProcessTrace(const ProcessInfo& process, const TraceOptions& options, const Destination& destination,
               TickClock& clock, Channel& channel);

  template <std::derived_from<Observer> T>
  void attach() {
    state_.observer = std::make_unique<T>(state_);
  }

  void on_event(const wire::Event& event) override;
  void on_lost_slot() override;

  // Writes out what has gathered. Called every few milliseconds.
  void flush();
  // Gives back memory that only a burst of new kernels needs.
  void rest() { state_.kernels.images().close(); }

  void add_gap(std::uint64_t lost, std::string_view reason) { state_.log.add_gap(lost, reason); }
  void add_blind_spot(std::string_view kind, std::string_view message, const GraphPlace& graph = {});
  void set_paused(bool paused);
  void dump(std::string_view why_untimed = "its time had not come when the log was dumped");
  // The text of `kspy ctl where`.
  std::string where() {
    return locator().where(launch_.kernel && !launch_.is_graph_capture() ? &launch_ : nullptr);
  }

  Locator& locator() const { return *state_.locator; }
  const LaunchFilter& filter() const { return state_.filter; }
  void end_selection() { state_.filter.end_selection(); }
  const log::Sink& sink() const { return state_.log.sink(); }
  std::uint64_t recorded() const { return state_.log.counts().recorded; }
  // True until every launch selected so far has returned, and has all that the options ask for.
  bool has_unfinished_launch() const;

  // Without an ending, the log is left as a killed collector would leave it: with no `end`.
  Outcome finish(std::optional<Ending> ending);

 private:
  // A call that had not returned when the collector read past it.
  struct OpenCall {
    std::vector<Launch> launches;
    bool is_announced = false;
  };

  bool read_launch(wire::Bytes bytes, Launch& launch) const;
  void bind(Launch& launch) const;
  void on_launch(const wire::Event& event);
  void submit(Launch& launch, const wire::Event& event, std::uint64_t cupti_node = 0);
  void deliver(Launch& launch, std::uint16_t status);
  void on_limits(wire::Bytes bytes);
  void on_return(const wire::ReturnEvent& event);
  void announce_open_calls(std::int64_t until_us, bool again);
  void release_held(std::string_view why_untimed);
  void on_edges(wire::Bytes bytes);
  void write_coverage(bool is_last);

  void on_transfer(const BoundTransfer& transfer, const wire::Call& call, std::uint64_t position,
                   const GraphPlace& graph = {});
  void on_replay(const wire::Event& event);
  void replay(Graph& graph, const wire::GraphLaunchEvent& replay, std::int64_t time_us,
              const wire::Event& event);
  void locate_replay(Graph* graph, const wire::GraphLaunchEvent& replayed, std::int64_t time_us,
                     const wire::Event& event);
  void add_unseen_node(wire::NodeKind kind, const GraphPlace& place);
  void on_graph_node(wire::Bytes bytes);
  void on_graph(const wire::GraphEvent& event);

  void on_kernel(wire::Bytes bytes);
  void on_watch(const wire::WatchEvent& event);
  void on_steer(wire::Bytes bytes);
  void set_paused(bool paused, std::int64_t time_us);
  void on_driver(const wire::DriverEvent& event);
  void on_load_failure(wire::Bytes bytes);
  void on_notice(wire::Bytes bytes);

  TraceState state_;
  Launch launch_;                                 // The one at hand.
  std::map<std::uint64_t, OpenCall> open_calls_;  // By their position in the ring.
  std::map<std::uint32_t, Launch> superseded_;    // By thread, whose next launch event retells the call.
  GraphCaptures graph_captures_;
  GpuTimes times_;
  Coverage synced_;  // By --sync.
  std::unordered_map<std::uint32_t, std::shared_ptr<Gemm>> gemm_by_thread_;
  std::uint64_t last_gemm_id_ = 0;
  std::set<std::string, std::less<>> mentioned_;
  std::string first_blind_spot_, driver_failure_;
  KernelMatches kernel_matches_;
};

}  // namespace kspy::collect
