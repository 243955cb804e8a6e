// Finds out about a kernel within the process, with no help from a collector.
#pragma once

#include "shim/api/description.h"

namespace kspy::shim {

Lookup look_up_host_function(const void* function, unsigned architecture);
Lookup look_up_driver_handle(const void* handle);

}  // namespace kspy::shim
