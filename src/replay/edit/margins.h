// The memory on both sides of a launch's buffers. A replay has some there, so an overrun need not fault.
#pragma once

#include "replay/address_space.h"
#include "replay/footprint.h"

namespace kspy::replay {

// The members throw DriverError.
class Margins {
 public:
  Margins(const Footprint& footprint, const AddressSpace& space);

  // What they hold after `launch`. They then hold again what the constructor found.
  Images after(const std::function<void()>& launch) const;
  bool are_untouched(const Images& after) const { return after == marked_; }

  // Says where the changed kernel has written and the captured one has not.
  std::vector<std::string> overruns(const Images& changed, const Images& captured) const;

 private:
  struct Margin {
    ByteRange range;
    const Area *below, *above;  // The buffers that a write here may be meant for. One can be null.
  };

  Images read() const;
  void write(const Images& images) const;

  std::vector<Margin> margins_;
  Images found_, marked_;
};

}  // namespace kspy::replay
