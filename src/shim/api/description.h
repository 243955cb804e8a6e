// A kspy_kernel, with the memory that it points to.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kspy/kspy.h"
#include "shim/images.h"
#include "shim/kernels.h"

namespace kspy::shim {

struct KernelSource {
  std::string symbol;
  ImageBytes image;
  std::optional<Layout> layout;  // If the driver gave it. Otherwise the image is read.
  unsigned architecture = 0;
};

struct KernelDescription : kspy_kernel {
  virtual ~KernelDescription() = default;

  Layout layout;
};

struct Lookup {
  std::unique_ptr<const KernelDescription> kernel;
  kspy_status status = KSPY_OK;
  std::string error;
};

// The only code in the library that parses an image or a name, and the only one that throws. It catches all.
Lookup describe_kernel(const KernelSource& source);

}  // namespace kspy::shim
