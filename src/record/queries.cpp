#include "record/queries.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "binary/bytes.h"

namespace kspy::record {
namespace {

// These bound the memory of SeenNames, and the time that it takes to compare them.
constexpr std::size_t kMaxSeenNames = 20'000;
constexpr std::size_t kMaxSeenNameBytes = 300;
constexpr std::size_t kMaxComparedBytes = 100;

constexpr std::size_t kClosestShown = 3;

// The fewest edits that turn `query` into some part of `name`, in any letter case.
std::size_t edits_to_part(std::string_view query, std::string_view name) {
  const auto lower = [](char c) { return std::tolower(static_cast<unsigned char>(c)); };
  std::vector<std::size_t> edits(query.size() + 1);  // For each start of the query, to a part that ends here.
  std::iota(edits.begin(), edits.end(), 0);
  std::size_t fewest = edits.back();
  for (const char c : name) {
    std::size_t diagonal = 0;
    for (std::size_t at = 1; at < edits.size(); ++at) {
      const std::size_t by_replacing = diagonal + (lower(c) == lower(query[at - 1]) ? 0 : 1);
      diagonal = edits[at];
      edits[at] = std::min({by_replacing, edits[at] + 1, edits[at - 1] + 1});
    }
    fewest = std::min(fewest, edits.back());
  }
  return fewest;
}

std::vector<std::string_view> parts_of(std::string_view path) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= path.size(); start += parts.back().size() + 1)
    parts.push_back(path.substr(start, path.find('.', start) - start));
  return parts;
}

// Each part of `query` counts against the nearest part of `name`, so `q.weight` is near
// `q.base_layer.weight`. A part that lies within another is nearer than one with a typo.
std::size_t distance_by_parts(std::string_view query, std::string_view name) {
  const std::vector<std::string_view> parts = parts_of(name);
  std::size_t sum = 0;
  for (const std::string_view wanted : parts_of(query)) {
    std::size_t least = SIZE_MAX;
    for (const std::string_view part : parts)
      least = std::min(least, 2 * edits_to_part(wanted, part) + (wanted.size() == part.size() ? 0 : 1));
    sum += least;
  }
  return sum;
}

}  // namespace

TensorQuery::TensorQuery(std::string_view text) : path_(text) {
  constexpr std::string_view kPrefix = "buf";
  if (text.starts_with(kPrefix))
    buffer_id_ = binary::whole_number<std::uint64_t>(text.substr(0, text.find('+')).substr(kPrefix.size()));
}

bool TensorQuery::matches(std::string_view name, std::optional<std::uint64_t> buffer_id) const {
  if (buffer_id_ && buffer_id == buffer_id_) return true;
  const bool may_find_gradients = path_.is_regex() || text() == "grad" || text().ends_with(".grad");
  return (may_find_gradients || !name.ends_with(".grad")) && path_.matches(name);
}

SeqRange SeqRange::parse(std::string_view text) {
  const auto read = [](std::string_view digits, std::uint64_t& number) {
    const auto found = digits.empty() ? number : binary::whole_number<std::uint64_t>(digits);
    number = found.value_or(0);
    return found.has_value();
  };
  SeqRange range;
  const std::size_t colon = text.find(':');
  if (colon == std::string_view::npos || !read(text.substr(0, colon), range.first) ||
      !read(text.substr(colon + 1), range.end) || range.first >= range.end) {
    throw std::invalid_argument("'" + std::string(text) +
                                "' is not A:B with A below B. B itself is left out");
  }
  return range;
}

void SeenNames::add(std::string_view name) {
  name = name.substr(0, kMaxSeenNameBytes);
  if (!name.empty() && names_.size() < kMaxSeenNames && !names_.contains(name)) names_.emplace(name);
}

void SeenNames::add(const SeenNames& other) {
  for (const std::string& name : other.names_) add(name);
}

std::string SeenNames::closest_to(std::string_view query) const {
  constexpr std::string_view kRegex = "regex:";
  query = query.substr(query.starts_with(kRegex) ? kRegex.size() : 0, kMaxComparedBytes);
  // Of equally near names, the shortest has the least that the user did not ask for.
  std::set<std::tuple<std::size_t, std::size_t, std::size_t, std::string_view>> closest;
  const bool is_path = query.find('.') != std::string_view::npos;
  for (const std::string& name : names_) {
    closest.emplace(is_path ? distance_by_parts(query, name) : 0, edits_to_part(query, name), name.size(),
                    name);
    if (closest.size() > kClosestShown) closest.erase(std::prev(closest.end()));
  }
  std::string list;
  for (const auto& [by_parts, edits, size, name] : closest)
    list += fmt::format("{}'{}'", list.empty() ? "" : ", ", name);
  return list;
}

}  // namespace kspy::record
