// When a running process's findings are said on stderr, and when their records are written.
#pragma once

#include "check/checks.h"
#include "collect/output/backlog.h"

namespace kspy::collect {

class LiveFindings {
 public:
  enum class Occasion : std::uint8_t { kFlush, kDump, kEnd };

  // Says what is due, and returns the records that are.
  std::vector<std::shared_ptr<const record::Record>> take_due(const check::FindingList& findings,
                                                              const Author& author, std::int64_t now_us,
                                                              Occasion occasion);

 private:
  struct Told {
    std::int64_t since_us = 0;
    std::string said_as, written_as;  // A severity, or empty.
    std::uint64_t written_revision = 0;
  };

  std::vector<Told> told_;  // For each of the list's entries.
  std::set<std::string> capped_kinds_;
};

}  // namespace kspy::collect
