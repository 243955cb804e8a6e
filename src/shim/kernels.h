// From the handle in a launch call to the kernel's id and the sizes of its parameters.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "shim/cold_section.h"
#include "wire/ring_writer.h"

namespace kspy::shim {

// Never freed. Kernels with equal layouts share one.
using Layout = std::vector<wire::Param>;

inline std::uint32_t byte_count(const Layout& layout) {
  return layout.empty() ? 0 : layout.back().offset + layout.back().size;
}

struct Kernel {
  std::uint32_t id = wire::kUnknownKernel;
  const Layout* layout = nullptr;                 // Null if it could not be found.
  std::atomic<bool>* is_never_watched = nullptr;  // The collector's answer, kept so that it is asked once.
};

struct KernelEntry;

// Between two of a framework's launches, everything here has left the processor's cache. So a
// runtime hook starts fetching what the driver's hook will need, which arrives while the runtime
// works. Null unless the function has reached the driver before. Only a hint: it is checked before use.
[[gnu::hot]] const KernelEntry* prefetch_kernel(const wire::RingWriter& ring, const void* function);

// For a CUfunction or a CUkernel. The first use of a handle describes it to the collector.
[[gnu::hot]] Kernel driver_kernel(wire::RingWriter& ring, const void* handle,
                                  const KernelEntry* hint = nullptr);

// The same, but it never asks the driver, so the handle may be anything.
Kernel known_driver_kernel(const void* handle);

// For what the runtime's launch calls take. Finding its layout means reading its image, which is
// left undone until `need_layout`, since the driver can usually be asked instead.
[[gnu::cold]] Kernel host_kernel(wire::RingWriter& ring, const void* function, bool need_layout);

// Runtimes and libraries ask the driver for the same handle before every launch, which must not cost the
// lock.
bool is_handed_out_again(const void* handle);
void note_handed_out(const ColdSection& cold, const void* handle);

// Whether a launch of this host function has been seen to reach a hook on the driver.
bool reaches_driver(const void* function);
[[gnu::cold]] void note_reaches_driver(const void* function, const void* driver_handle);

// Called before anything that lets a handle come to mean another kernel.
void forget_driver_kernels();
void forget_host_kernels();
// Changes with each of those.
std::uint64_t handle_epoch();

}  // namespace kspy::shim
