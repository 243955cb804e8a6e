// Hooks on the calls that start the driver, hand out its functions, and make and end the handles that
// launches use.
#pragma once

#include <map>

#include "shim/hook_table.h"
#include "shim/hooks/memory.h"
#include "shim/probes/context.h"
#include "shim/probes/faults.h"
#include "shim/python/triton.h"
#include "shim/state/kernels.h"
#include "shim/timing/timing.h"
#include "shim/watch/watch.h"

namespace kspy::shim {

inline void init_driver(CUresult result) {
  static std::atomic<std::uint32_t> reported_in;
  wire::RingWriter* ring = active_ring();
  if (ring == nullptr || reported_in.exchange(connection_number()) == connection_number()) return;
  const KeepErrno keep_errno;
  wire::DriverEvent event{result, 0};
  driver().version(&event.version);
  ring->send(wire::EventKind::kDriver, event);
  look_for_pytorch(*ring);
  if (ring->collector().records_times && result == CUDA_SUCCESS) start_timing(event.version);
}

// A runtime passes cuGetProcAddress the version of each function's form, which reveals a newer CUDA.
inline void report_newer_program(int version) {
  static std::atomic_flag is_said;
  if (!is_said.test_and_set())
    report_notice("cuda_version", wire::unsupported_cuda_message("the program", version));
}

template <typename... Status>
CUresult get_proc_address(CUresult (*real)(const char*, void**, int, cuuint64_t, Status...), const char* name,
                          void** function, int version, cuuint64_t flags, Status... status) {
  const CUresult result = real(name, function, version, flags, status...);
  if (version > wire::kNewestKnownCuda) report_newer_program(version);
  if (result != CUDA_SUCCESS || name == nullptr || function == nullptr || *function == nullptr) return result;
  const Hook* hook = hook_for_request(name, version, flags);
  if (hook == nullptr) return result;
  // A later CUDA may change a signature. The signature is known if the older version gives the same function.
  void* known = *function;
  if (version > wire::kNewestKnownCuda) real(name, &known, wire::kNewestKnownCuda, flags, Status()...);
  if (known == *function) {
    *function = wrap(*hook, *function);
  } else {
    report_untraced(name);
  }
  return result;
}

enum Container : std::uint8_t { kModule, kLibrary };

inline void load_image(CUresult result, Container container, void** handle, const char* path,
                       FunctionRef<Image, const ColdSection&> read_image) {
  std::optional<Image> refused;
  report_if_refused(result, nullptr, path,
                    [&](const ColdSection& cold) { return &refused.emplace(read_image(cold)); });
  if (refused) refused->retire();
  if (result != CUDA_SUCCESS) return;
  const KeepErrno keep_errno;
  CUcontext context = nullptr;  // A library outlives its context.
  if (container == kModule) driver().current_context(&context);
  {
    const ColdSection cold;
    add_module(cold, *handle, read_image(cold), context);
  }
  if (container == kModule) report_if_tritons(*handle);
}

template <Container Kind>
void load_data(CUresult result, void** handle, const void* code) {
  load_image(result, Kind, handle, nullptr,
             [&](const ColdSection& cold) { return Image::from_memory(cold, code, this_thread.loader); });
}

template <Container Kind>
void load_file(CUresult result, void** handle, const char* path) {
  load_image(result, Kind, handle, path,
             [&](const ColdSection& cold) { return Image::from_file(cold, path); });
}

[[gnu::cold, gnu::noinline]] inline void remember_member(const void* member, const void* parent,
                                                         std::string_view name) {
  const ColdSection cold;
  add_member(cold, member, parent, name);
  note_handed_out(cold, member);
}

inline void get_named_member(CUresult result, void** member, void* parent, const char* name) {
  if (result != CUDA_SUCCESS) return report_if_module_refused(result, parent, name);
  if (!driver().kernel.owner.exists() && !is_handed_out_again(*member))
    remember_member(*member, parent, name);
}

inline void get_library_module(CUresult result, void** module, void* library) {
  if (result != CUDA_SUCCESS) return report_if_module_refused(result, library);
  if (!is_handed_out_again(*module)) remember_member(*module, library, {});
}

inline void get_kernel_function(CUresult result, void** function, void* kernel) {
  if (result != CUDA_SUCCESS) return report_if_kernel_refused(result, kernel);
  if (is_handed_out_again(*function)) return;
  void* parent = kernel;
  driver().kernel.owner(&parent, kernel);
  remember_member(*function, parent, {});
}

// Under lazy loading, either of these may be the first call that needs the code.
inline void use_kernel_attribute(CUresult result, Word, int, void* kernel) {
  if (result != CUDA_SUCCESS) report_if_kernel_refused(result, kernel);
}

inline void get_library_variable(CUresult result, const std::uint64_t* address, void*, void* library) {
  if (result != CUDA_SUCCESS) report_if_module_refused(result, library);
  if_succeeded(result, kLegacy, [&](Succeeded call) { note_foreign_memory(call, address); });
}

// These three forget before the real call. After it, another thread may already have been given the handles.
inline void unload(Before, void* module) {
  forget_driver_kernels();
  remove_module(ColdSection(), module);
}

inline void destroy_stream(Before) { forget_streams(); }

inline void forget_handles() {
  forget_driver_kernels();
  forget_streams();
}

inline void end_unknown_context(Before) {
  const ContextEnding ending(false);
  forget_handles();
  forget_faults(nullptr);
}

// A context takes its modules and memory with it. After a call that succeeded, `ended` names the context that
// has ended, if one has.
inline CUresult remove_context(Real real, bool is_certain, FunctionRef<std::optional<CUcontext>> ended) {
  const ContextEnding ending(is_certain);
  const Turn turn(active_ring());
  const std::uint64_t modules_before = modules_loaded(ColdSection());
  forget_handles();
  const auto result = static_cast<CUresult>(turn.blocking(real));
  if (const std::optional<CUcontext> context = result == CUDA_SUCCESS ? ended() : std::nullopt) {
    remove_modules_of(ColdSection(), *context, modules_before);
    forget_watched_context(*context);
    forget_probe_context(*context);
    forget_faults(*context);
    report_order(real.symbol, OrderCall::kStreamIdle, std::nullopt);
    report_memory({0, 0, wire::MemoryChange::kContextGone, number_of(*context)});
  }
  return result;
}

inline CUresult destroy_context(Real real, CUcontext context) {
  return remove_context(real, true, [&] { return context; });
}

using PrimaryContexts = std::map<CUdevice, CUcontext>;

inline void retain_primary_context(CUresult result, CUcontext* context, CUdevice device) {
  if (result == CUDA_SUCCESS) ColdSection().state<PrimaryContexts>()[device] = *context;
}

inline CUresult reset_primary_context(Real real, CUdevice device) {
  return remove_context(real, true, [&] { return ColdSection().state<PrimaryContexts>()[device]; });
}

// Only the release by its last user ends a primary context.
inline CUresult release_primary_context(Real real, CUdevice device) {
  return remove_context(real, false, [&] {
    CUcontext context = ColdSection().state<PrimaryContexts>()[device];
    unsigned flags = 0;
    int is_active = 1;
    driver().primary_context_state(device, &flags, &is_active);
    return is_active == 0 ? std::optional(context) : std::nullopt;
  });
}

}  // namespace kspy::shim
