// Says where the GPU and the host's threads are: in records for the checks, and in text for `kspy ctl where`.
// Without --locate it knows only of faults, and of launches whose calls have not returned.
#pragma once

#include "collect/locate/streams.h"
#include "record/progress.h"
#include "wire/waits.h"

namespace kspy::collect {

struct TraceState;

class Locator {
 public:
  // The launches whose calls have not returned. A replay's first kernel stands for it.
  using OpenLaunches = std::function<std::vector<const Launch*>()>;

  Locator(TraceState& trace, OpenLaunches open_launches);

  // Only under --locate is it given anything.
  StreamProgress& streams() { return streams_; }

  void on_event(const wire::Event& event);
  void on_context_gone(std::uint64_t context);
  // A wait of kspy's has returned the fault. `suspects` are the launch or the replay that it waited for.
  void on_watched_fault(std::uint16_t status, wire::Api api, std::span<const Launch> suspects);

  // Call every few hundredths of a second while this is true.
  bool has_work() const { return has_work_; }
  void look();

  // `latest` may be null.
  std::string where(const Launch* latest);
  void dump();
  void finish(bool has_ended, bool has_exited);

 private:
  struct Wait {
    wire::WaitEvent event;
    std::uint64_t position;
    std::int64_t since_us;
    std::shared_ptr<Stack> stack;
  };
  // The program has begun to exit, or to end a context.
  struct Closing {
    std::int64_t since_us = INT64_MAX;
    bool is_exit = false;
    bool is_orderly = false;  // An exit with status 0, while no thread waits for the GPU.
  };
  // Takes each record, with the launches whose kernels and stacks it refers to.
  using Take = std::function<void(const record::Record&, std::initializer_list<const Launch*>)>;

  void read_marks();
  void on_wait_end(const wire::WaitEndEvent& event);
  void on_fault(const wire::FaultEvent& event);
  void name_caller(record::HostCall& record, const Launch& holder);
  void backdate(std::span<Sighting> sightings) const;
  void describe(std::vector<Sighting> sightings, std::string_view occasion, std::int64_t until_us,
                const Take& take);
  void describe_waits(std::string_view occasion, std::int64_t until_us, const Take& take);
  Take into_log(std::size_t kept);

  TraceState& trace_;
  OpenLaunches open_launches_;
  StreamProgress streams_;
  LaunchRecorder recorder_;
  std::map<std::uint32_t, Wait> waits_;  // By thread.
  std::string fault_;                    // The error's name, until its context ends.
  bool has_work_ = false;
  std::int64_t asked_us_ = 0;
  Closing closing_;
};

}  // namespace kspy::collect
