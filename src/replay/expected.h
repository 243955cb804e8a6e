// What a launch is to leave in its footprint.
#pragma once

#include "replay/footprint.h"
#include "replay/machine.h"

namespace kspy::replay {

// Where the capture has only hashes, it runs the captured kernel. Memory is afterwards as in
// `footprint.before`.
//
// A launch in a loop often writes what was there already, and then a kernel that does nothing would match.
// Such results are cleared in `footprint.before`.
struct Expected {
  Expected(Machine& machine, Footprint& footprint, const Step& step, const Operation& launch);

  // Whether that may apply.
  static bool may_clear(const Footprint& footprint);

  Images images;
  std::string note;  // For the user, if either was done and matters.
  bool has_cleared = false;
};

// Memory holds `from`, and gets `to`.
void change_memory(Machine& machine, const Footprint& footprint, const Images& from, const Images& to);

}  // namespace kspy::replay
