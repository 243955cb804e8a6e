// Goes through a capture, and stops at some of its launches with memory as they found it.
#pragma once

#include "replay/footprint.h"
#include "replay/machine.h"
#include "replay/opening.h"

namespace kspy::replay {

// `wanted` is in order. `visit(step, launch)` must leave memory as it was, and returns whether to go on.
// Steps whose results were saved are not run, so one that varies cannot change the inputs of the next.
void play(const Captured& capture, Machine& machine, std::span<const Operation* const> wanted, auto visit) {
  for (const Captured::Event& event : capture.events) {
    if (const auto* region = std::get_if<record::Region>(&event)) machine.add(*region);
    if (const auto* contents = std::get_if<record::Contents>(&event)) machine.write(contents->pieces);
    const auto* step = std::get_if<Step>(&event);
    if (step == nullptr) continue;
    const bool is_saved = has_saved_results(*step);
    for (const Operation& operation : step->operations) {
      if (&operation == wanted.front()) {
        wanted = wanted.subspan(1);
        if (!visit(*step, operation) || wanted.empty()) return;
      }
      if (!is_saved || !operation.is_launch() || step->operations.size() > 1) machine.run(operation);
    }
    machine.write_results(*step);
  }
}

// What a launch is to leave in its footprint.
struct Expected {
  // Where the capture has only hashes, it runs the captured kernel. Memory is then left as the launch leaves
  // it.
  Expected(Machine& machine, const Footprint& footprint, const Step& step, const Operation& launch) {
    const bool is_alone = step.operations.size() == 1;
    is_alone&& has_saved_results(step) ? machine.write_results(step) : machine.run(launch);
    images = footprint.read();
    const auto has_hash = [&](const Result& result) {
      return machine.hash_of(result.bytes()) == result.hash;
    };
    if (is_alone && !has_saved_results(step) && !std::ranges::all_of(step.results, has_hash))
      caveat =
          "the expected results are what the captured kernel gives now. The capture has only the hashes of "
          "its own, which differ";
  }

  Images images;
  std::string caveat;
};

}  // namespace kspy::replay
