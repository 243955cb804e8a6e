// From the handle in a launch call to the kernel's id and the sizes of its parameters.
#pragma once

#include "shim/state/modules.h"

namespace kspy::shim {

// Where a kernel's parameters lie. Kernels with equal layouts share one, which is never freed.
using Layout = std::pmr::vector<wire::Param>;

inline std::uint32_t byte_count(const Layout& layout) {
  return layout.empty() ? 0 : layout.back().offset + layout.back().size;
}

struct Kernel {
  std::uint32_t id = wire::kUnknownKernel;
  const Layout* layout = nullptr;                 // Null if it could not be found.
  std::atomic<bool>* is_never_watched = nullptr;  // The collector's answer, so that a kernel asks once.
};

struct KernelEntry;

// Between two of a framework's launches, everything here has left the processor's cache. So a
// runtime hook starts fetching what the driver's hook will need, which arrives while the runtime
// works. Null unless the function has reached the driver before. The result is only a hint, checked before
// use.
const KernelEntry* prefetch_kernel(const wire::RingWriter& ring, const void* function);

// For a CUfunction or a CUkernel. The first use of a handle describes it to the collector.
Kernel driver_kernel(wire::RingWriter& ring, const void* handle, const KernelEntry* hint = nullptr);

// For a host function. Only with `need_layout` does the collector read its image for the layout, since the
// driver can usually give that.
[[gnu::cold, gnu::noinline]] Kernel host_kernel(wire::RingWriter& ring, const void* function,
                                                bool need_layout);

// Runtimes and libraries ask the driver for the same handle before every launch, which must not take the
// lock.
bool is_handed_out_again(const void* handle);
void note_handed_out(const ColdSection& cold, const void* handle);

// Whether a launch of this host function has been seen to reach a hook on the driver.
bool reaches_driver(const void* function);
[[gnu::cold, gnu::noinline]] void note_reaches_driver(const void* function, const void* driver_handle);

// Called before anything that lets a handle come to mean another kernel.
void forget_driver_kernels();
void forget_host_kernels();
// Changes with each call of those two.
std::uint64_t handle_epoch();

// What the driver says about a CUfunction or a CUkernel. Before CUDA 12.3 that is only the architecture.
struct DriverAnswer {
  const void* handle = nullptr;
  const char* name = nullptr;
  void* owner = nullptr;
  std::optional<Layout> layout;
  std::uint16_t architecture = 0;
  wire::Resources resources{};

  // Adds what the hooks have seen. The name is empty if the handle is no kernel.
  KernelCode code(const ColdSection& cold) const;
};

DriverAnswer ask_driver(const void* handle);

}  // namespace kspy::shim
