// The names by which a user selects launches, in a run and in a log alike.
#pragma once

#include "binary/kernel_query.h"

namespace kspy::record {

// The NAME of --range: `regex:...`, or a whole name with or without its domain, so `step 1` is not `step 10`.
class RangeQuery {
 public:
  // Throws std::invalid_argument for a bad regular expression.
  explicit RangeQuery(std::string_view text) : text_(text), regex_(binary::Regex::from_query(text)) {}

  const std::string& text() const { return text_; }

  bool matches(std::string_view name, std::string_view with_domain) const {
    return regex_ ? regex_->is_found_in(with_domain) : text_ == name || text_ == with_domain;
  }

  // A log does not say if a range has a domain, so whatever comes before the first colon may be one.
  bool matches_logged(std::string_view range) const {
    return matches(range.substr(range.find(':') + 1), range);
  }

 private:
  std::string text_;
  std::optional<binary::Regex> regex_;
};

// The NAME of a layer or a tensor: `regex:...`, or whole parts of its dotted path. So `layers.1` finds
// `model.layers.1.mlp`, and not `model.layers.10`.
class PathQuery {
 public:
  // Throws std::invalid_argument for a bad regular expression.
  explicit PathQuery(std::string_view text) : text_(text), regex_(binary::Regex::from_query(text)) {}

  const std::string& text() const { return text_; }
  bool is_regex() const { return regex_.has_value(); }

  bool matches(std::string_view path) const {
    if (path.empty()) return false;
    if (regex_) return regex_->is_found_in(path);
    for (std::size_t at = path.find(text_); at != std::string_view::npos; at = path.find(text_, at + 1)) {
      const std::size_t end = at + text_.size();
      if ((at == 0 || path[at - 1] == '.') && (end == path.size() || path[end] == '.')) return true;
    }
    return false;
  }

 private:
  std::string text_;
  std::optional<binary::Regex> regex_;
};

// The NAME of --tensor: `buf12`, or a path. A gradient is other memory than its weight, so a path finds one
// only if it ends in `grad` itself.
class TensorQuery {
 public:
  // Throws std::invalid_argument for a bad regular expression.
  explicit TensorQuery(std::string_view text);

  const std::string& text() const { return path_.text(); }
  bool is_buffer() const { return buffer_id_.has_value(); }
  bool matches(std::string_view name, std::optional<std::uint64_t> buffer_id) const;

 private:
  PathQuery path_;
  std::optional<std::uint64_t> buffer_id_;
};

// From `first` up to but not including `end`.
struct SeqRange {
  std::uint64_t first = 0;
  std::uint64_t end = UINT64_MAX;

  // Reads N, A:B, A: or :B. Throws std::invalid_argument.
  static SeqRange parse(std::string_view text);
  bool contains(std::uint64_t seq) const { return seq >= first && seq < end; }
  friend bool operator==(const SeqRange&, const SeqRange&) = default;
};

// The filters that `kspy run` and the readers of logs both have. A launch must pass each list that is not
// empty, by any one of its queries.
struct LaunchQueries {
  std::vector<binary::KernelQuery> kernels;
  std::vector<binary::KernelQuery> excluded;
  std::vector<RangeQuery> ranges;
  std::vector<PathQuery> layers;
  SeqRange seq;
};

}  // namespace kspy::record
