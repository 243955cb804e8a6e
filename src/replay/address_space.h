// Puts the GPU's memory back at a capture's addresses, so that pointers inside opaque structs stay valid.
//
// Those addresses lie among a process's libraries and heaps. So they are claimed before the driver is loaded.
// If this process already uses one, it starts itself again, with its mappings moved out of the way.
#pragma once

#include <vector>

#include "log/capture.h"
#include "replay/driver.h"

namespace kspy::replay {

class AddressSpace {
 public:
  // Call it before anything has been written to stdout, since it may not return. Throws.
  explicit AddressSpace(const log::Capture& capture);

  // Hands the addresses to the driver, and puts memory behind them. Throws.
  void map(Driver& driver) const;

 private:
  std::vector<log::Capture::Range> claimed_;
  std::vector<log::Capture::Range> used_;
};

}  // namespace kspy::replay
