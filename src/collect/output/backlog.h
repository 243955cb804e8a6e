// The lines of one process that its log had no room for. The oldest are dropped, and counted for a `gap`.
// `kernel` and `stack` records are kept aside for as long as a launch may refer to them.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <span>

#include "record/records.h"

namespace kspy::collect {

// The fields that all of a process's records have. The log may write the last ones when the process has long
// gone.
struct Author {
  std::string id, host;
  std::int64_t pid = 0;
  std::uint32_t rank = 0;

  // The record then has views of this object.
  template <typename T>
  T&& sign(T&& record, std::int64_t time_us) const {
    static_cast<record::Record&>(record) = {std::remove_cvref_t<T>::kType, id, host, pid, rank, time_us};
    return std::forward<T>(record);
  }

  template <typename T>
  std::shared_ptr<const record::Record> share(T record, std::int64_t time_us) const {
    return std::make_shared<T>(sign(std::move(record), time_us));
  }
};

// The lines that a `gap` record stands for.
struct Dropped {
  std::uint64_t lines = 0;
  std::uint64_t launches = 0;
  std::uint64_t lost_earlier = 0;  // By the `gap` records among the lines.
  std::int64_t time_us = 0;        // Of the first line.

  void add(const Dropped& later);
};

// What the backlog must know of a line, so that it never has to parse one.
struct LineFacts {
  Dropped if_dropped;  // Nothing for a definition, which is kept aside.
  std::size_t size = 0;
  std::uint32_t kernel_id = 0, stack_id = 0;  // What the line defines or refers to.
  bool is_cited = false;                      // A finding, or a launch that a message points to.
  std::weak_ptr<const void> owner;            // Later launches can refer to a definition until this expires.

  void describe(const record::Record& record);
};

class Backlog {
 public:
  using DefinitionId = std::pair<std::uint32_t, std::uint32_t>;  // A kernel's id and 0, or 0 and a stack's.

  // Lines to write, and what writing them takes out of the backlog.
  struct Excerpt {
    std::vector<bool> is_kept;  // For each line that it takes out.
    std::size_t kept_bytes = 0;
    // The essential lines are the findings, the launches that a message points to, and the last launch.
    std::size_t essential_bytes = 0;
    bool lacks_essential = false;
    Dropped dropped;
    std::set<DefinitionId> definitions;
    std::string text;
  };

  Backlog(std::string opening, std::shared_ptr<const Author> author)
      : opening_(std::move(opening)), author_(std::move(author)) {}

  // Whether the `process` record is in the log.
  bool has_opened() const { return opening_.empty(); }
  bool is_empty() const { return has_opened() && lines_.empty(); }
  bool has_dropped() const { return has_dropped_; }
  bool has_cited() const { return has_cited_; }
  std::size_t bytes() const { return bytes_; }

  void add(std::string_view text, std::span<const LineFacts> lines);
  // Drops about an eighth. Returns false if too little would be left.
  bool trim();
  void forget_unused_definitions();

  // The essential lines, and the newest others that fit in `bytes`. The rest count as dropped.
  Excerpt newest(std::size_t bytes, std::string_view reason) const;
  // About the first `bytes`, with every definition, so that later lines can go straight to the log.
  Excerpt oldest(std::size_t bytes, std::string_view reason) const;
  void remove(const Excerpt& excerpt);

  record::Gap gap_record(const Dropped& dropped, std::string_view reason) const;

 private:
  // With a size of 0, it stands for lines that have been dropped.
  struct Line : LineFacts {
    std::string text;
    bool is_in_long_run = false;  // Of records that are not launches.
  };

  struct Definition {
    std::weak_ptr<const void> owner;
    std::string text;
  };

  Excerpt choose_newest(std::size_t bytes) const;
  void compose(Excerpt& excerpt, std::string_view reason) const;

  std::string opening_;
  std::shared_ptr<const Author> author_;
  std::deque<Line> lines_;
  std::size_t bytes_ = 0;
  std::size_t bytes_since_launch_ = 0;
  bool has_dropped_ = false, has_cited_ = false;  // Since the backlog was last empty.
  std::map<DefinitionId, Definition> definitions_;
  std::size_t definitions_when_tidied_ = 0;
};

}  // namespace kspy::collect
