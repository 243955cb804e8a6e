// Follows bad values from the launch where they began, until it is clear what becomes of them. Programs make
// some on purpose, and remove them again.
#pragma once

#include "record/nonfinite.h"
#include "watch/finite/verdict.h"

namespace kspy::watch {

using SharedLaunch = std::shared_ptr<const Launch>;

struct Involved {
  std::string role;
  SharedLaunch launch;  // Null for a copy.
};

// The launch that made some bad values, or the first that was seen to use them.
struct Source {
  SharedLaunch launch;
  Sort sort = kNan;
  std::string_view cause;  // As in record::Nonfinite.
  std::string doubt;
  std::uint64_t made = 0;
  std::vector<record::Scan> scans;
  std::vector<Involved> involved;

  bool is_mask = false;      // Infinities by design.
  bool is_negative = false;  // They are all -inf.
  // They are harmless unless the program computes with them, and then uses the result.
  bool is_weak = false;
  bool is_computed_with = false;
  // It is in a backward pass under a GradScaler, which had made so many checks by then.
  std::optional<std::uint64_t> scaler_checks;

  // How many of the launches that wrote them have had no reader. With none, all ways have ended.
  std::uint64_t unread = 0;
  bool was_removed = false;
  SharedLaunch remover, last_user;
  std::uint64_t spread = 0;
  // As of when all ways had last ended.
  std::uint64_t earlier_spread = 0;
  std::int64_t since_us = 0;
  bool is_waiting = false;
  struct Story* story = nullptr;
};

// The sources that have one kernel, line and fate. They share a record.
struct Story {
  record::Nonfinite record;
  std::int64_t time_us = 0;
  std::uint64_t count = 0, spread = 0;
  SharedLaunch last_user;
};

class Sources {
 public:
  Sources(TraceState& trace, Judge& judge, const LastWriters& writers)
      : trace_(trace), judge_(judge), writers_(writers) {}

  // Sees each judged launch, and sets the fields of its record. Returns the writer of its bad values, or null
  // if it has surely written none. `describe` gives its `scans`.
  std::shared_ptr<Writer> follow(const SharedLaunch& launch, const Verdict& verdict,
                                 const std::function<std::vector<record::Scan>()>& describe);
  void on_host_read(const Writer& writer);
  // All launches that were read before then have been judged.
  void decide(std::int64_t read_us);
  void finish();

 private:
  // What is known of the launch at hand.
  struct Case {
    const SharedLaunch& launch;
    const Verdict& verdict;
    BySort<const BadInput*> inputs;  // The likeliest cause of each sort.
    bool is_mover, is_trial;
  };

  bool is_skipped(const Source& source) const;
  bool is_reportable(const Source& source) const;
  void follow_scaler(const Case& at);
  void end_ways(const Case& at);
  std::shared_ptr<Source> inherit(const Case& at, Sort sort) const;
  std::shared_ptr<Source> begin(const Case& at, Sort sort);
  void trace_back(Source& source, const Case& at) const;
  void pass_on(const std::shared_ptr<Source>& source, const Case& at, bool is_new);
  bool find_source(Writer& writer, const Case& at, Sort sort,
                   const std::function<std::vector<record::Scan>()>& describe);
  static std::shared_ptr<Writer> open_way(const std::shared_ptr<Writer>& writer, const Case& at);
  void set_fields(const Case& at, bool is_asked) const;
  void tell(Source& source, std::string_view fate);
  void write(Story& story);

  TraceState& trace_;
  Judge& judge_;
  const LastWriters& writers_;
  bool with_infinities_ = trace_.options.check_infinities;
  std::vector<std::shared_ptr<Source>> waiting_;
  std::map<std::string, Story> stories_;
  std::set<std::uint32_t> cited_kernels_;

  // Of torch.amp.GradScaler.
  struct {
    bool is_in_use = false;
    bool is_skipping = false;  // From a check that has found bad gradients to the update of the scale.
    std::uint64_t checks = 0, skips_in_row = 0;
    std::shared_ptr<Source> first;  // Since the latest check. One of NaNs counts before any of infinities.
    std::shared_ptr<Source> cause;  // Of the latest step that it skipped.
  } scaler_;
};

}  // namespace kspy::watch
