#include "base/suggestions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <vector>

namespace kspy {
namespace {

// These bound the memory of SeenNames, and the time that it takes to compare them.
constexpr std::size_t kMaxSeenNames = 20'000;
constexpr std::size_t kMaxSeenNameBytes = 300;
constexpr std::size_t kMaxComparedBytes = 100;

constexpr std::size_t kClosestShown = 3;

enum class Target : std::uint8_t { kWhole, kSomePart };

// The fewest edits that turn `query` into `name`, in any letter case. A swap of two neighbours is one edit.
std::size_t edits_to(Target target, std::string_view query, std::string_view name) {
  const auto same = [&](std::size_t in_query, std::size_t in_name) {
    return std::tolower(static_cast<unsigned char>(query[in_query])) ==
           std::tolower(static_cast<unsigned char>(name[in_name]));
  };
  // For each start of the query, the edits to what ends at this letter of the name, and at the two before.
  std::vector<std::size_t> edits(query.size() + 1);
  std::iota(edits.begin(), edits.end(), 0);
  std::vector<std::size_t> last = edits;
  std::vector<std::size_t> last_but_one = edits;
  std::size_t fewest = edits.back();
  for (std::size_t end = 0; end < name.size(); ++end) {
    last_but_one.swap(last);
    last.swap(edits);
    edits[0] = target == Target::kWhole ? end + 1 : 0;
    for (std::size_t at = 1; at < edits.size(); ++at) {
      edits[at] = std::min({last[at - 1] + (same(at - 1, end) ? 0 : 1), last[at] + 1, edits[at - 1] + 1});
      if (at > 1 && end > 0 && same(at - 1, end - 1) && same(at - 2, end))
        edits[at] = std::min(edits[at], last_but_one[at - 2] + 1);
    }
    fewest = std::min(fewest, edits.back());
  }
  return target == Target::kWhole ? edits.back() : fewest;
}

// What all options, or all variables, begin with says nothing about which one is meant.
std::string_view without_prefix(std::string_view word) {
  constexpr std::string_view kVariable = "KSPY_";
  word.remove_prefix(std::min(word.find_first_not_of('-'), word.size()));
  return word.substr(word.starts_with(kVariable) ? kVariable.size() : 0);
}

// A typo counts by its edits. A word that is cut short or has more added, as `--out` or `--output-file`,
// comes after any typo. Nothing if it is neither.
std::optional<std::size_t> slip_between(std::string_view word, std::string_view name) {
  constexpr std::size_t kMostEdits = 2;
  constexpr std::size_t kShortestPart = 3;
  const auto [shorter, longer] = std::minmax(word, name, [](auto a, auto b) { return a.size() < b.size(); });
  const std::size_t edits = edits_to(Target::kWhole, word, name);
  if (edits <= std::min(longer.size() / kShortestPart, kMostEdits)) return edits;
  if (shorter.size() >= kShortestPart && edits_to(Target::kSomePart, shorter, longer) == 0)
    return kMostEdits + (longer.starts_with(shorter) ? 1 : 2);
  return std::nullopt;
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
      least = std::min(
          least, 2 * edits_to(Target::kSomePart, wanted, part) + (wanted.size() == part.size() ? 0 : 1));
    sum += least;
  }
  return sum;
}

}  // namespace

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
    closest.emplace(is_path ? distance_by_parts(query, name) : 0, edits_to(Target::kSomePart, query, name),
                    name.size(), name);
    if (closest.size() > kClosestShown) closest.erase(std::prev(closest.end()));
  }
  std::string list;
  for (const auto& [by_parts, edits, size, name] : closest)
    list += fmt::format("{}'{}'", list.empty() ? "" : ", ", name);
  return list;
}

std::string SeenNames::did_you_mean(std::string_view word) const {
  word = without_prefix(word).substr(0, kMaxComparedBytes);
  std::map<std::size_t, std::vector<std::string_view>> by_slip;
  for (const std::string& name : names_) {
    if (const auto slip = slip_between(word, without_prefix(name))) by_slip[*slip].push_back(name);
  }
  if (by_slip.empty()) return "";
  return fmt::format(". Did you mean {}?", fmt::join(by_slip.begin()->second, " or "));
}

}  // namespace kspy
