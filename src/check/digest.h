// The findings of many processes, with each bug once and the likeliest cause first.
#pragma once

#include <map>
#include <set>

#include "record/findings.h"

namespace kspy::check {

class Digest {
 public:
  static constexpr std::size_t kMaxOfKind = 1000;

  // It copies the text that the finding only has views of.
  void add(record::Finding finding);

  // They are valid while this object lives.
  std::vector<record::Finding> in_order() const;
  // How many findings had no room.
  std::uint64_t left_out() const { return left_out_; }

 private:
  struct Group {
    record::Finding earliest;
    std::string_view last_process;
    std::uint64_t count = 0, processes = 0;
    std::set<std::uint32_t> ranks;
  };

  std::set<std::string, std::less<>> texts_;
  std::vector<Group> groups_;
  std::map<std::string, std::size_t> index_by_trait_;
  std::map<std::string, std::size_t> count_by_kind_;
  std::uint64_t left_out_ = 0;
};

}  // namespace kspy::check
