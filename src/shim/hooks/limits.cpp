// Asks the driver what it would have allowed a launch that has just been refused.
#include "shim/hooks/launches.h"

namespace kspy::shim {
namespace {

using wire::LimitsEvent;

// Null if the handle is no kernel. A CUkernel's attributes lack what has been set on its CUfunction.
const void* function_behind(const void* handle) {
  const char* name = nullptr;
  if (!driver().function.name.exists() || driver().function.name(&name, handle) == CUDA_SUCCESS)
    return handle;
  const void* function = nullptr;
  const bool is_kernel = driver().kernel.name(&name, handle) == CUDA_SUCCESS &&
                         driver().kernel_function(&function, handle) == CUDA_SUCCESS;
  return is_kernel ? function : nullptr;
}

void ask_device_limits(LimitsEvent& limits, CUdevice device) {
  const auto ask = [&](CUdevice_attribute attribute) {
    int value = 0;
    return driver().device_attribute(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
  };
  limits.max_grid = {ask(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X), ask(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y),
                     ask(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)};
  limits.max_block = {ask(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X), ask(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y),
                      ask(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)};
  limits.max_threads = ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  limits.max_registers = ask(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
  limits.max_shared_bytes = ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  limits.multiprocessors = ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

void ask_kernel_limits(LimitsEvent& limits, const void* function) {
  const auto ask = [&](CUfunction_attribute attribute) {
    int value = 0;
    return driver().function_attribute(&value, attribute, function) == CUDA_SUCCESS ? value
                                                                                    : LimitsEvent::kUntold;
  };
  limits.registers = ask(CU_FUNC_ATTRIBUTE_NUM_REGS);
  limits.static_shared_bytes = ask(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  limits.kernel_max_threads = ask(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  limits.max_dynamic_shared_bytes = ask(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  limits.required_cluster = {ask(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH),
                             ask(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT),
                             ask(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)};
  limits.needs_cluster = ask(CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET);
  limits.non_portable_cluster = ask(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
}

void ask_occupancy(LimitsEvent& limits, const void* function, const LaunchRequest& request) {
  const auto& [grid, block, cluster, shared_bytes, priority] = request.shape;
  // The driver is not asked about a block that cannot be.
  const double threads = 1.0 * block[0] * block[1] * block[2];
  if (threads < 1 || threads > limits.kernel_max_threads) return;
  int blocks = 0;
  if ((request.flags & wire::kCooperative) != 0 &&
      driver().resident_blocks(&blocks, function, static_cast<int>(threads), shared_bytes) == CUDA_SUCCESS)
    limits.blocks_per_multiprocessor = blocks;
  const CUlaunchConfig config{grid[0], grid[1], grid[2], block[0], block[1], block[2], shared_bytes};
  if ((cluster[0] != 0 || limits.required_cluster[0] > 0) &&
      driver().largest_cluster(&blocks, function, &config) == CUDA_SUCCESS)
    limits.max_cluster_blocks = blocks;
}

}  // namespace

void report_limits(wire::RingWriter& ring, const wire::Slot& slot, const LaunchRequest& request,
                   const void* handle, int status) {
  // The driver and the runtime number these alike.
  const bool is_down = status == CUDA_ERROR_NOT_INITIALIZED || status == CUDA_ERROR_DEINITIALIZED ||
                       status == CUDA_ERROR_NO_DEVICE || wire::is_fault(status);
  if (!slot || is_down || !has_driver()) return;
  const KeepErrno keep_errno;
  CUdevice device = 0;
  if (driver().current_device(&device) != CUDA_SUCCESS) return;
  LimitsEvent limits{.position = slot.position, .status = status, .architecture = query_architecture()};
  driver().version(&limits.driver_version);
  ask_device_limits(limits, device);
  const bool has_code =
      handle != nullptr && status != CUDA_ERROR_INVALID_HANDLE && !wire::is_load_failure(status);
  if (const void* function = has_code ? function_behind(handle) : nullptr) {
    ask_kernel_limits(limits, function);
    ask_occupancy(limits, function, request);
  }
  ring.detach(slot);
  ring.send_small(wire::EventKind::kLimits, limits);
}

}  // namespace kspy::shim
