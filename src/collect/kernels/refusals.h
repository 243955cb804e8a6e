// The facts behind a refusal: what the driver allows a kernel, and what an image has that it cannot load.
#pragma once

#include "collect/kernels/images.h"
#include "collect/launch.h"

namespace kspy::collect {

std::shared_ptr<const record::Limits> read_limits(const wire::LimitsEvent& event, const Kernel& kernel,
                                                  ImageStore& images);

// `bytes` is a kLoadFailure event. Nothing if the failure is harmless.
std::optional<record::Module> read_load_failure(wire::Bytes bytes, ImageStore& images);

}  // namespace kspy::collect
