#include "replay/differences.h"

#include <fmt/format.h>

#include "base/text.h"

namespace kspy::replay {
namespace {

std::string shortest(double number) {
  const auto narrow = static_cast<float>(number);
  return narrow == number ? fmt::to_string(narrow) : fmt::to_string(number);
}

Difference difference_of(const Part& part, binary::Bytes actual, binary::Bytes expected,
                         std::optional<decode::Tolerance> tolerance) {
  // An index that is off by one is wrong, however large it is.
  if (!part.view.type.is_floating()) tolerance.reset();
  const decode::Comparison found = decode::compare(part.view.type, actual, expected, tolerance);
  Difference difference{part.name, part.has_type ? part.view.type.name() : "", part.view.shape, found.count,
                        found.differing};
  if (!found.worst) return difference;
  std::vector<std::uint64_t>& index = difference.index.emplace(part.view.shape.size());
  std::uint64_t rest = *found.worst;
  for (std::size_t axis = index.size(); axis-- > 0; rest /= part.view.shape[axis])
    index[axis] = rest % part.view.shape[axis];
  if (!part.has_type) return difference;
  difference.max_error = found.max_absolute;
  difference.max_relative_error = found.max_relative;
  difference.actual = found.worst_actual;
  difference.expected = found.worst_expected;
  return difference;
}

}  // namespace

std::string Difference::text() const {
  std::string line =
      fmt::format("{} {}[{}]{}: ", printable(name), dtype.empty() ? "bytes" : dtype, fmt::join(shape, ", "),
                  is_result ? "" : ", which the captured launch left alone");
  if (!index && differing == 0) return line + "equal";
  line += fmt::format("{} of {} differ", differing, count);
  if (is_unwritten) line += ", and still have their old values, as under too small a grid";
  if (max_error)
    line += fmt::format(". Greatest error {:.3g}, relative {:.3g}", *max_error, *max_relative_error);
  if (index) line += fmt::format(". {} at [{}]", max_error ? "Worst" : "One is", fmt::join(*index, ", "));
  return actual ? fmt::format("{}: {}, not {}", line, shortest(*actual), shortest(*expected)) : line;
}

Differences::Differences(const Footprint& footprint, const Images& actual, const Images& expected,
                         std::optional<decode::Tolerance> tolerance)
    : has_tolerance_(tolerance.has_value()) {
  for (std::size_t index = 0; index < footprint.areas.size(); ++index) {
    const Area& area = footprint.areas[index];
    const std::array<const std::vector<std::byte>*, 3> all = {&footprint.before[index], &actual[index],
                                                              &expected[index]};
    if (area.is_scratch || (*all[0] == *all[1] && *all[0] == *all[2])) continue;
    std::array<std::vector<std::byte>, 3> rests;
    if (area.parts.front().is_rest)
      std::ranges::transform(all, rests.begin(),
                             [&](const auto* image) { return area.without_tensors(*image); });
    for (const Part& part : area.parts) {
      const auto elements = [&](std::size_t which) {
        return part.gather(part.is_rest ? rests[which] : *all[which]).bytes;
      };
      const std::vector<std::byte> was = elements(0), got = elements(1), wanted = elements(2);
      const bool is_result = wanted != was;
      if (!is_result && got == wanted) continue;
      push_back(difference_of(part, got, wanted, tolerance));
      back().is_result = is_result;
      // An element can keep its value by chance, so this is said only if it explains all.
      const std::size_t size = part.view.type.size();
      std::uint64_t kept = 0;
      for (std::size_t at = 0; back().differing > 0 && at < got.size(); at += size)
        kept += std::memcmp(&got[at], &was[at], size) == 0 && std::memcmp(&got[at], &wanted[at], size) != 0
                    ? 1
                    : 0;
      back().is_unwritten = back().differing > 0 && kept >= back().differing;
    }
  }
}

std::string Differences::lack_of_types() const {
  std::vector<std::string> names;
  for (const Difference& each : *this) {
    if (each.differing == 0) continue;
    if (!has_tolerance_ || !each.dtype.empty() || !each.is_result) return "";
    names.push_back(each.name);
  }
  if (names.empty()) return "";
  return fmt::format(
      "the code gives no element type for {}. Give one as in --dtype float32, or --dtype {}=float32",
      fmt::join(names, ", "), names[0]);
}

}  // namespace kspy::replay
