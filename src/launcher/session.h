// One traced process, read by a thread of its own so that busy processes do not wait for each other.
#pragma once

#include <sys/eventfd.h>

#include <deque>
#include <future>

#include "collect/locate/standstill.h"
#include "collect/process_trace.h"
#include "launcher/processes.h"
#include "log/headway.h"

namespace kspy::launcher {

inline bool has_moved(std::uint64_t count, std::uint64_t& seen) {
  return count != std::exchange(seen, count);
}

class Session final : private collect::Channel {
 public:
  // The session raises the eventfd `wake_fd` when --kill may have become due. `pid` is in the collector's pid
  // namespace. Throws if `ring_file` is no ring.
  Session(collect::TraceOptions options, const wire::CollectorPage& page, int wake_fd,
          collect::ProcessInfo process, pid_t pid, Fd ring_file, collect::Destination destination);

  // Returns when the process has gone, or cannot be traced any further. Throws if it cannot even log that.
  collect::Outcome run(bool starts_paused);

  // The rest is for other threads.
  pid_t pid() const { return pid_; }
  bool is_gone() const;
  bool has_exited() const { return ring_.is_exiting(); }
  bool is_counting() const { return has_matched_ && !has_selected_all_; }
  bool has_selected_all() const { return has_selected_all_; }
  // Under --kill: ending the process now would cut a selected launch short.
  bool is_mid_launch() const { return now_ns() < mid_launch_until_; }

  // Under --kill: no launch is selected but those that the process has begun. One that turns out to be
  // counting may be spared. The session has as long for this as --kill gives a launch.
  void end_selection(bool spares_counting);
  bool is_ending_selection() const { return !has_selected_all_ && now_ns() < selection_ends_by_; }

  // The program has noticeably waited for its launches to be written, as of the last check_on().
  bool has_stalled() const { return std::cmp_greater(stalled_by_log_ns_, 200 * kMillisecond); }
  std::string stall_message() const;

  // The main thread calls this every few hundredths of a second. It wakes a dozing session that has work.
  // While the sink's reader or long work holds the session up, it shows the process that the collector is
  // alive.
  void check_on();
  // These three tell what check_on() has found.
  bool is_stuck() const { return stuck_.is_worth_saying(); }
  bool is_hopeless() const { return stuck_.is_too_long() && is_gone(); }
  bool awaits_reader() const { return awaits_reader_; }

  // Changes for as long as the session's work advances.
  std::uint64_t pulse() const { return rounds_ + headway_.pieces + sink_activity(); }

  // Takes effect between the launches that have been made and those that have not.
  // The result is the text of kWhere.
  std::future<std::string> steer(wire::Purpose purpose);

  // Makes run() return although the process lives.
  void stop(bool write_end);

  // Lets the process go on, or finish its exit.
  void release() { ring_.close(); }

 private:
  enum class Stop : std::uint8_t { kNo, kWithEnd, kWithoutEnd };

  struct Command {
    std::uint64_t position;
    std::function<std::string()> act;
    std::promise<std::string> done;
  };

  void reply(std::uint32_t request, std::optional<wire::Bytes> answer) override {
    ring_.reply(request, answer);
    replied_ns_ = now_ns();
  }
  std::optional<std::int32_t> command(std::uint32_t request, const wire::Order& order, wire::Bytes details,
                                      std::span<std::byte> answer) override;
  wire::PinnedArea* pinned() const override { return has_pinned_area_ ? &memory_.pinned() : nullptr; }
  std::int64_t seen_alive_ns() const override { return seen_alive_ns_; }
  std::optional<std::int64_t> marks_still_since_ns() const override;
  bool is_thread_gone(std::uint32_t tid) const;
  std::future<std::string> post(std::function<std::string()> act);
  std::uint64_t obey_commands();
  std::uint64_t sink_activity() const;
  void extend_mid_launch();
  void flush_and_publish();
  void count_stall(bool is_writing);
  void count_missed();
  std::int64_t sleep(std::int64_t idle_ns);
  void read_up_to_head();
  collect::Outcome follow();
  collect::Outcome finish(std::optional<collect::Ending> ending);

  collect::TraceOptions options_;
  bool is_supervised_;
  int wake_fd_;
  collect::ProcessInfo process_;
  pid_t pid_;
  Fd ring_file_;
  wire::RingMemory memory_;
  bool has_pinned_area_;  // The process could overwrite what its ring says of that.
  wire::RingReader ring_{memory_, [this](std::uint32_t tid) { return is_thread_gone(tid); }};
  collect::Destination destination_;  // Until run() begins.
  std::weak_ptr<const log::Sink> sink_ =
      destination_.sink;  // A process's own file closes when its trace ends.
  std::string sink_name_ = destination_.sink->name();
  bool is_sink_file_ = destination_.sink->is_file();
  collect::TickClock clock_;
  std::optional<collect::ProcessTrace> trace_;
  std::atomic<Stop> stop_ = Stop::kNo;
  std::atomic<bool> has_matched_ = false;
  std::atomic<bool> has_selected_all_ = false;
  std::atomic<std::int64_t> mid_launch_until_ = 0;
  std::uint64_t selected_when_extended_ = 0;
  std::optional<std::uint64_t> missed_;  // As last put in the log.
  bool has_rested_ = true;
  std::int64_t replied_ns_ = 0;

  std::atomic<std::uint64_t> rounds_ = 0;
  std::atomic<std::uint64_t> recorded_ = 0;
  std::atomic<std::int64_t> seen_alive_ns_ = 0;
  collect::Standstill standstill_;
  log::Headway headway_;
  std::atomic<bool> is_dozing_ = false;
  std::atomic<bool> is_finishing_ = false;
  std::atomic<bool> has_news_ = false;  // From another thread, since the round began.

  // Only the main thread uses these.
  wire::Silence stuck_{patience()};
  std::uint64_t seen_life_ = 0;
  std::uint64_t seen_activity_ = 0;
  std::uint64_t seen_pieces_ = 0;
  std::uint64_t seen_log_writes_ = 0;
  std::uint64_t seen_recorded_ = 0;
  std::uint64_t seen_stalled_ns_ = 0;
  std::uint64_t stalled_by_log_ns_ = 0;
  std::int64_t next_look_for_death_ = 0;
  std::optional<bool> has_spared_counting_;
  std::int64_t selection_ends_by_ = 0;
  bool awaits_reader_ = false;

  std::mutex mutex_;
  std::deque<Command> commands_;
  bool takes_commands_ = true;
};

}  // namespace kspy::launcher
