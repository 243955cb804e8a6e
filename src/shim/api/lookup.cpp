#include "shim/api/lookup.h"

#include "shim/driver.h"
#include "shim/kernel_queries.h"
#include "shim/loaded_objects.h"
#include "shim/registrations.h"

namespace kspy::shim {

Lookup look_up_host_function(const void* function, unsigned architecture) {
  const KeepErrno keep_errno;
  KernelSource source{.architecture = architecture};
  if (const ColdSection cold;
      const std::optional<RegisteredKernel> registered = find_registered(cold, function)) {
    source.symbol = registered->name;
    source.image = registered->image.loaded_bytes();
  }
  if (!source.symbol.empty()) return describe_kernel(source);
  return {nullptr, KSPY_ERROR_UNKNOWN_KERNEL,
          "no kernel is registered at that address. Link what holds the kernel with kspy::kspy, or with "
          "pkg-config's flags for kspy"};
}

Lookup look_up_driver_handle(const void* handle) {
  const KeepErrno keep_errno;
  if (!has_driver() && definitions_of("cuInit").empty())
    return {nullptr, KSPY_ERROR_UNKNOWN_KERNEL,
            "the driver is not loaded, or was linked ahead of libkspy.so"};
  const DriverAnswer answer = ask_driver(handle);
  KernelSource source{.layout = answer.layout, .architecture = answer.architecture};
  {
    const ColdSection cold;
    const Origin origin = answer.origin(cold);
    source.symbol = origin.name;
    if (origin.image != nullptr) source.image = origin.image->lasting_bytes();
  }
  if (!source.symbol.empty()) return describe_kernel(source);
  return {nullptr, KSPY_ERROR_UNKNOWN_KERNEL, "the handle is no CUfunction or CUkernel"};
}

}  // namespace kspy::shim
