// Numbers a process's launches, and decides which of them to record.
#pragma once

#include "base/suggestions.h"
#include "collect/launch.h"
#include "collect/options.h"

namespace kspy::collect {

class LaunchFilter {
 public:
  explicit LaunchFilter(const TraceOptions& options) : options_(options), is_paused_(options.paused) {}

  void admit(Launch& launch) {
    if (!launch.is_graph_capture()) launch.seq = next_seq_++;
    select(launch);
  }

  // For a call that was admitted as `earlier`, before the driver had told more about it.
  void readmit(Launch& launch, const Launch& earlier) {
    if (earlier.is_graph_capture()) return admit(launch);
    launch.seq = earlier.seq;
    launch.time_us = earlier.time_us;
    if (earlier.kernel->is_selected) {
      launch.is_selected = earlier.is_selected && launch.kernel->is_selected;
    } else {
      select(launch);
    }
  }

  bool is_paused() const { return is_paused_; }
  void set_paused(bool paused) { is_paused_ = paused; }

  std::uint64_t next_seq() const { return next_seq_; }
  std::uint64_t selected() const { return selected_; }
  bool has_matched() const { return matches_ > 0; }
  bool has_counted_all() const { return has_ended_ || (options_.count && selected_ >= *options_.count); }
  // For --kill, when another process has reached its count.
  void end_selection() { has_ended_ = true; }

  // Under --layer, those of the launches so far.
  const SeenNames& layers() const { return layers_; }

  bool is_over() const { return has_counted_all() || next_seq_ >= options_.seq.end; }

  // It may leave some launch out, in another way than by a pause.
  bool is_selective() const {
    return selects_by_number() || options_.gemm_only || !options_.kernels.empty() ||
           !options_.excluded.empty() || !options_.ranges.empty() || !options_.layers.empty();
  }

  // False if none of the next few launches can be selected, whatever their names.
  bool may_select_soon() const {
    constexpr std::uint64_t kFew = 16;
    return !is_paused_ && launches_until_next() < kFew;
  }

  // At least this many launches will pass before one is selected.
  std::uint64_t launches_until_next() const {
    const std::uint64_t matches_to_go =
        matches_ < options_.skip
            ? options_.skip - matches_
            : (options_.every - (matches_ - options_.skip) % options_.every) % options_.every;
    return is_over() ? UINT64_MAX
                     : std::max(matches_to_go, options_.seq.first - std::min(options_.seq.first, next_seq_));
  }

  bool is_in_layer(const Launch& launch) const {
    return options_.layers.empty() ||
           std::ranges::any_of(options_.layers, [&](const record::PathQuery& query) {
             return launch.origin.tensors && query.matches(launch.origin.tensors->layer);
           });
  }

  // By --layer, --range and --gemm.
  bool is_in_place(const Launch& launch) const {
    return (!options_.gemm_only || launch.gemm) &&
           (options_.ranges.empty() || (launch.origin.ranges && launch.origin.ranges->is_selected)) &&
           is_in_layer(launch);
  }

 private:
  void select(Launch& launch) {
    if (!options_.layers.empty() && launch.origin.tensors) layers_.add(launch.origin.tensors->layer);
    const bool is_wanted = !is_paused_ && launch.kernel->is_selected && is_in_place(launch);
    // A node that is being captured has no number, so a selection by number cannot mean that node.
    launch.is_selected = is_wanted && launch.is_graph_capture() && !selects_by_number();
    if (!is_wanted || launch.is_graph_capture() || launch.seq < options_.seq.first ||
        launch.seq >= options_.seq.end || has_counted_all()) {
      return;
    }
    const std::uint64_t match = matches_++;
    launch.is_selected =
        match >= options_.skip && (options_.every == 1 || (match - options_.skip) % options_.every == 0);
    selected_ += launch.is_selected ? 1 : 0;
  }

  bool selects_by_number() const {
    return options_.skip > 0 || options_.every > 1 || options_.count || options_.last > 0 ||
           options_.seq != record::SeqRange();
  }

  const TraceOptions& options_;
  bool is_paused_;
  bool has_ended_ = false;
  std::uint64_t next_seq_ = 0;
  std::uint64_t matches_ = 0;
  std::uint64_t selected_ = 0;
  SeenNames layers_;
};

}  // namespace kspy::collect
