// The filters that print, summary and export share.
#pragma once

#include <map>
#include <unordered_map>

#include "base/suggestions.h"
#include "record/queries.h"
#include "record/reader.h"

namespace kspy::analyze {

inline constexpr std::string_view kHowToGetLayers = "kspy run --tensors records those of a PyTorch model";

struct LogQueries : record::LaunchQueries {
  std::vector<record::TensorQuery> tensors;
  std::vector<std::uint32_t> ranks;
  std::string process;  // An id or a pid, or empty for all.

  // As against selecting by process or by `seq`.
  bool select_by_name() const {
    return !kernels.empty() || !excluded.empty() || !ranges.empty() || !layers.empty() || !tensors.empty();
  }
};

// Applies the queries, and remembers enough of the logs to say why one of them matched nothing.
class LogFilter {
 public:
  explicit LogFilter(const LogQueries& queries);

  const LogQueries& queries() const { return queries_; }

  // For every record.
  bool takes_process_of(const record::Record& record);
  // For the reader's last record, if its process is taken. --tensor needs `defers_arguments`.
  bool takes(record::Reader& reader, const record::Launch& launch);

  // Of the processes that were taken.
  std::uint64_t launches_left_out() const { return launches_ - taken_; }

  // Says on stderr what is near each query that has matched nothing. Throws if that is --process.
  void finish() const;

 private:
  // The least and the greatest.
  struct Bounds {
    std::uint64_t least = UINT64_MAX, most = 0;

    bool empty() const { return least > most; }
    void add(std::uint64_t number) { *this = {std::min(least, number), std::max(most, number)}; }
  };

  template <typename Query>
  bool any_matches(const std::vector<Query>& queries, const auto& matches);
  bool has_kernel(const record::Launch& launch);
  bool has_range(const record::Launch& launch);
  bool has_layer(const record::Launch& launch);
  bool has_tensor(const record::Launch& launch);

  void note_if_tied(std::string_view layer, std::string_view name);

  void explain_ranks() const;
  void explain_names() const;
  std::string hint_for(const binary::KernelQuery& query) const;
  std::string hint_for(const record::TensorQuery& query) const;

  const LogQueries& queries_;
  std::set<const void*> unmatched_;                // The queries by name that no launch has matched yet.
  std::unordered_map<std::string, bool> kernels_;  // Whether it is taken, by label and symbol.
  std::string kernel_key_;
  std::uint64_t launches_ = 0, taken_ = 0;
  bool has_found_process_ = false, has_found_seq_ = false, has_seen_arguments_ = false;

  std::set<std::uint32_t> ranks_;
  Bounds seqs_, buffer_ids_;
  SeenNames labels_, ranges_, layers_, tensors_;
  std::map<std::string, SeenNames, std::less<>> labels_by_op_;
  std::map<const record::TensorQuery*, std::string> tied_hints_;
};

}  // namespace kspy::analyze
