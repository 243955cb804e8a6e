// Why the driver refuses a launch or a module, in words: the limit, the value and the remedy.
#pragma once

#include "record/launch.h"

namespace kspy::check {

struct Breach {
  std::string_view limit;  // The same for every launch that breaks that limit, by however much.
  std::string message, remedy;
};

constexpr std::string_view kEmptyLaunch = "empty";

// Every limit that the launch is known to break. Where `limits` lacks one that all GPUs share, that is used.
std::vector<Breach> breaches_of(const record::KernelCall& launch, const record::Limits& limits);

// Which file it is in, why it cannot be loaded, and what it has.
std::string describe_load_failure(const record::Module& module);
std::string remedy_for(const record::Module& module);

bool lacks_code_for_gpu(std::string_view status);

}  // namespace kspy::check
