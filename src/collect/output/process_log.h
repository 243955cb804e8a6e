// The records of one process, from its `process` record to its `end`:
//
//   add -> the hold of --last -> the hold of --time and --tensors -> a finished record -> the checks,
//   --print, and the writer
#pragma once

#include "collect/output/holds.h"
#include "collect/output/live_findings.h"
#include "collect/output/shared_log.h"
#include "collect/process_info.h"

namespace kspy::collect {

enum class Ending : std::uint8_t {
  kExit,      // The process ran its exit handlers.
  kGone,      // _exit, exec or a signal.
  kStopped,   // The collector could not stay.
  kDamaged,   // The ring was overwritten.
  kUntraced,  // The process could not be admitted.
  kFailed,    // The collector met an error of its own.
};

class ProcessLog {
 public:
  ProcessLog(const ProcessInfo& process, const TraceOptions& options, std::shared_ptr<SharedLog> sink,
             std::int64_t time_us);

  const log::Sink& sink() const { return writer_.sink(); }
  const Author& author() const { return *author_; }
  // Launches that the log had no room for count as recorded here. The LossTally hears of them.
  const Counts& counts() const { return counts_; }
  const LabelCounts& recorded_by_label() const { return recorded_by_label_; }
  // Records wait in memory for a dump or the end: under --last, and in a log that is out of room.
  bool is_holding() const { return flight_ || writer_.is_holding(); }
  bool awaits_outputs() const { return timed_.awaits_outputs(); }
  // The log has dropped some record for want of room.
  bool has_overflowed() const { return writer_.has_dropped(); }

  // They have views of the ProcessInfo.
  std::vector<record::Finding> findings() const;

  // Takes every launch, selected or not.
  void add(const Launch& launch);
  // Fills the fields that all records have.
  template <typename T>
  void add(T record, std::int64_t time_us) {
    add(author_->share(std::move(record), time_us));
  }
  // Writes a `pending` record, which --last does not hold back.
  void add_pending(Launch launch);
  // Writes what a check needs at once, ahead of all that is held. A full log keeps it if `is_cited`.
  void add_fact(const record::Record& record, bool is_cited) {
    checks_.take_promptly(record);
    write(record).is_cited = is_cited;
  }
  // For a record of --check, which also passes both holds. A finding that it makes gets the text of `launch`.
  void add_order(const record::Record& record, bool is_written, const Launch* launch = nullptr);
  // Shows the checks a stack that such a record has.
  void define_for_checks(const std::shared_ptr<StackDefinition>& stack, bool is_written);
  // Of --check, so far.
  record::Coverage order_coverage() const { return checks_.coverage(); }
  // Writes a `gap` record here, and makes the log incomplete. `reason` is one of the schema's words.
  void add_gap(std::uint64_t lost, std::string_view reason);
  // A ring slot could not be read. Neighbouring ones share a `gap`.
  void add_lost() { ++unreadable_; }
  // Writes a `kernel` or `stack` record, unless that has been done. Launches refer to it while `owner` lives.
  void define(Definition& definition, const std::weak_ptr<const void>& owner);

  // Passes on the records that need wait no longer.
  void release_ready() { release_timed(0); }
  // Passes on what --last has kept.
  void release_last();
  // Passes on what --time has kept, without the times that have not come.
  void release_untimed(std::string_view why_untimed);
  void flush(std::int64_t now_us, std::int64_t attended_us);
  // Writes the findings that wait, and the newest of the records that wait in a log that is out of room.
  void dump();
  // Must follow both releases. No record may follow. Without an ending, the process gets no `end`.
  void end(std::optional<Ending> ending, std::int64_t time_us);

 private:
  void add(std::shared_ptr<const record::Record> record);
  void check_promptly(const Launch& launch);
  void publish(LiveFindings::Occasion occasion);
  void await_time(Held held);
  void release_timed(std::int64_t attended_us);
  void write(const Held& held);
  void write(const Launch& launch);
  LineFacts& write(const record::Record& record);
  void flush_lines();
  void mark_unreadable();
  void follow_rank(std::int64_t launch_us);

  const ProcessInfo& process_;
  const TraceOptions& options_;
  std::shared_ptr<Author> author_;
  std::optional<FlightRecorder> flight_;
  TimeHold timed_;
  LaunchRecorder recorder_;
  record::Launch launch_;  // These three are reused.
  record::GraphNode graph_node_;
  record::Pending pending_;
  Counts counts_;
  LabelCounts recorded_by_label_;
  std::string unprinted_;
  LogWriter writer_;
  check::Checks checks_;
  LiveFindings live_findings_;
  std::uint64_t unreadable_ = 0;
  std::int64_t latest_us_;
  int rank_looks_left_;  // Each look reads all of /proc, and a lone rank never learns more.
  std::int64_t last_launch_us_ = 0;
};

// Gives a process that could not be admitted a `process`, a `blind_spot` and an `end` that is not complete,
// so that every reader warns of it.
void log_untraced(const ProcessInfo& process, const TraceOptions& options, std::shared_ptr<SharedLog> sink,
                  const std::string& message);

// Says each message on stderr once in the collector's life, and only the first few of each kind.
void say_once(std::string_view kind, std::string_view message);
void say_blind_spot(std::string_view kind, std::string_view message);

}  // namespace kspy::collect
