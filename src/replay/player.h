// Goes through a capture, and stops at some of its launches with memory as they found it.
#pragma once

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

}  // namespace kspy::replay
