// Tells the collector what Triton or Inductor knows of a kernel that it loads.
//
// Triton's cache has no constexprs, and no hook sees Inductor's static launcher. But when the driver has
// loaded the cubin, the thread's Python frames lead to the objects that have it all, warm cache or cold.
#pragma once

namespace kspy::shim {

// Call after a module has been loaded, with no lock held. It takes the GIL if they are what loaded it.
void report_if_tritons(const void* module);

// Call in a launch's hook, before taking the GIL. True if another tool's wrapper has called that hook.
[[gnu::cold]] bool is_launch_wrapped();

}  // namespace kspy::shim
