// A captured launch with the user's changes.
#pragma once

#include "replay/edit/build.h"
#include "replay/machine.h"

namespace kspy::replay {

using record::volume_of;

// The launch with the arguments of --arg. Throws std::invalid_argument.
Operation with_arguments(Operation launch, const std::vector<Entry>& entries,
                         const std::vector<std::string>& arguments);

// A build on the GPU.
class LoadedBuild {
 public:
  // `launch` is any of the captured kernel's.
  LoadedBuild(Build build, const std::string& file, const Captured& capture, const Operation& launch,
              Machine& machine);

  struct Variant {
    Operation launch;
    std::vector<Machine::Twin> variables = {};
    std::vector<std::string> notes = {};
    bool may_lack_shared = false;  // Nothing says how much dynamic shared memory it needs.
  };

  // Throws if the build cannot have that block.
  Variant variant_of(const Operation& launch, const Changes& changes);

 private:
  void pair_variables(CUmodule module, const Captured& capture, const Operation& launch);
  void choose_block(Variant& variant, const Changes& changes) const;
  void choose_shared_bytes(Variant& variant, const Operation& captured, const Changes& changes) const;
  void pack_params(Operation& launch);

  Build build_;
  Machine& machine_;
  std::uint32_t kernel_id_ = 0;
  std::vector<Machine::Twin> variables_;
  std::vector<std::string> notes_;
  ByteRange scratch_;
};

// The grid, block and shared memory that the user gave.
Operation with_shape(Operation launch, const Changes& changes);
Operation with_shared_bytes(Operation launch, std::uint32_t bytes);

}  // namespace kspy::replay
