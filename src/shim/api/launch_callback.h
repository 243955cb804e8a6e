// The callback of kspy_set_launch_callback.
#pragma once

#include "kspy/kspy.h"

namespace kspy::shim {

struct LaunchRequest;

void set_launch_callback(kspy_launch_callback function, void* user_data);
// For a launch call of the runtime or the driver that has ended with that status.
[[gnu::cold]] void call_back(const LaunchRequest& request, bool is_runtime_call, int status);

}  // namespace kspy::shim
