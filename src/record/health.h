// What a log lacks or has twice, by its `seq` numbers and its `process`, `gap` and `end` records.
#pragma once

#include <map>

#include "record/records.h"

namespace kspy::record {

// The `seq` numbers that have been read of one process. It keeps runs of numbers, so a whole log takes one
// entry. Beyond kMaxRuns it forgets new runs, and can then miss a repeat.
class SeqSet {
 public:
  static constexpr std::size_t kMaxRuns = 100'000;

  // Adds `first` to `last`, and returns how many of them it had already.
  std::uint64_t add(std::uint64_t first, std::uint64_t last);
  std::uint64_t add(const SeqSet& other);

  // The lowest number that is missing between two that are there.
  std::optional<std::uint64_t> first_hole() const;

 private:
  std::map<std::uint64_t, std::uint64_t> last_by_first_;
};

struct LogHealth {
  struct Lines {
    std::uint64_t count = 0, first = 0;

    void add(std::uint64_t line) {
      if (count++ == 0) first = line;
    }
  };

  std::uint64_t records = 0;
  bool is_kspys = false;  // Other programs write JSON Lines with a `type` too.

  bool is_cut = false;        // It ends inside a record or a frame.
  std::uint64_t unended = 0;  // Processes with a `process` record and no `end`.
  bool ended_early = false;   // It has a `gap`, or an `end` that is not complete.
  std::uint64_t lost = 0;     // Launches, by those records.

  Lines damaged;     // NULs, torn records and frames that do not decompress.
  Lines other_text;  // Text that was never a record, as after 2>&1.
  Lines misfits;     // Records with a field of another type, which was passed over.
  std::string_view first_misfit;

  std::uint64_t missing = 0;   // Launches that an `end` counts as recorded, and that jq or damage took out.
  std::uint64_t skipped = 0;   // Holes in `seq` where no `end` tells whether kspy's own filters made them.
  std::uint64_t repeated = 0;  // Launches that it has more than once.
  std::uint64_t blind_spots = 0;

  bool is_damaged() const { return damaged.count > 0; }
  bool is_incomplete() const { return is_cut || unended > 0 || ended_early || lost > 0; }
};

// For a `gap` record: "12 launches were lost here (reason: max_size)".
std::string describe_gap(const Gap& gap);

// "rank 1, node7, pid 812", from any record of the process. Machines can have the same pid.
std::string name_of_process(const Record& record);

// The launches of the logs that one command has read so far.
struct EarlierLaunches {
  struct Process {
    std::string log;  // The first that had it.
    SeqSet seqs;
  };
  std::map<std::string, Process> processes;
};

// Its memory grows with the processes, and not with the launches.
class Ledger {
 public:
  LogHealth health;  // The reader adds what it finds in the text.

  void note(const Record& record);

  // For the end of the log. It adds the log's launches to `earlier`, which may be null.
  void close(const std::string& name, EarlierLaunches* earlier);

  // Says a sentence on stderr for each kind of trouble, with the text or with the launches.
  void warn_of_text(const std::string& name) const;
  void warn_of_launches(const std::string& name, std::uint64_t last_line, bool is_being_written,
                        bool counts_repeats_once) const;

 private:
  struct Process {
    std::int64_t pid = 0;
    SeqSet seqs;
    std::uint64_t lowest = UINT64_MAX, highest = 0;
    std::uint64_t numbered = 0;    // Launches with a `seq`, each once.
    std::uint64_t unnumbered = 0;  // jq may have dropped the field.
    bool has_begun = false;
    std::optional<End> end;  // Only its numbers are still valid.
    std::uint64_t lost_by_gaps = 0;
  };

  Process& process_of(const Record& record);
  void note_launch(const Launch& launch);
  void note_early_end(std::string_view reason);
  void count(const Process& process);

  std::map<std::string, Process, std::less<>> processes_;
  std::uint64_t unowned_launches_ = 0, lost_processes_ = 0, shared_with_earlier_ = 0;
  std::int64_t first_unended_pid_ = 0;
  std::string early_reason_, first_hole_, earlier_log_;  // For the warnings.
};

}  // namespace kspy::record
