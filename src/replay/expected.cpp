#include "replay/expected.h"

#include "replay/opening.h"

namespace kspy::replay {
namespace {

// Zeros in the place of an index or a pointer could make the kernel fault.
bool can_be_cleared(const Part& part) { return !part.is_rest && part.view.type.is_floating(); }

// Runs the launch with zeros in that tensor. If it only puts back what was there, those bytes become zeros in
// `cleared`.
bool clear_if_rewritten(Machine& machine, const Footprint& footprint, const Operation& launch,
                        std::size_t area, const Part& part, Images& cleared) {
  const Images& original = footprint.before;
  const auto span_in = [&](auto& images) {
    return std::span(images[area]).subspan(part.offset, part.view.span_bytes());
  };
  Images probe = original;
  std::ranges::fill(span_in(probe), std::byte{0});
  change_memory(machine, footprint, original, probe);
  machine.run(launch);
  probe = footprint.read();
  change_memory(machine, footprint, probe, original);

  const std::vector<std::byte> written(span_in(probe).begin(), span_in(probe).end());
  const auto is_old_or_zero = [](std::byte now, std::byte old) { return now == old || now == std::byte{0}; };
  std::ranges::copy(span_in(original), span_in(probe).begin());
  if (probe != original || !std::ranges::equal(written, span_in(original), is_old_or_zero)) return false;
  std::ranges::transform(written, span_in(cleared), span_in(cleared).begin(),
                         [](std::byte now, std::byte old) { return old & ~now; });
  return std::ranges::any_of(written, [](std::byte now) { return now != std::byte{0}; });
}

}  // namespace

void change_memory(Machine& machine, const Footprint& footprint, const Images& from, const Images& to) {
  for (std::size_t area = 0; area < footprint.areas.size(); ++area) {
    if (from[area] != to[area]) machine.write(footprint.areas[area].range.address, to[area]);
  }
}

bool Expected::may_clear(const Footprint& footprint) {
  return std::ranges::any_of(
      footprint.areas, [](const Area& area) { return std::ranges::any_of(area.parts, can_be_cleared); });
}

Expected::Expected(Machine& machine, Footprint& footprint, const Step& step, const Operation& launch) {
  const bool is_alone = step.operations.size() == 1;
  is_alone&& has_saved_results(step) ? machine.write_results(step) : machine.run(launch);
  images = footprint.read();
  const auto has_hash = [&](const Result& result) { return machine.hash_of(result.bytes()) == result.hash; };
  if (is_alone && !has_saved_results(step) && !std::ranges::all_of(step.results, has_hash))
    note =
        "the expected results are what the captured kernel gives now. The capture has only the hashes of its "
        "own, which differ";
  if (images != footprint.before) {
    change_memory(machine, footprint, images, footprint.before);
    return;
  }

  Images cleared = images;
  std::vector<std::string> names;
  for (std::size_t area = 0; area < footprint.areas.size(); ++area) {
    for (const Part& part : footprint.areas[area].parts) {
      if (can_be_cleared(part) && clear_if_rewritten(machine, footprint, launch, area, part, cleared))
        names.push_back(part.name);
    }
  }
  has_cleared = !names.empty();
  if (has_cleared)
    note =
        fmt::format("{} already held what the launch wrote, and is cleared first", fmt::join(names, " and "));
  change_memory(machine, footprint, images, cleared);
  footprint.before = std::move(cleared);
}

}  // namespace kspy::replay
